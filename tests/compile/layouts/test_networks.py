"""Layouts, packing and Winograd's algorithm change how a network is computed, and not what it gives."""

import random
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import nbgrad
from nbgrad import Context, Tensor, Variable, jit
from nbgrad.compile.ir.graph import is_valid
from nbgrad.compile.ir.node import walk
from nbgrad.compile.layouts import costs
from nbgrad.report.kernel_check import check_launch
from nbgrad.report.report import record_of
from tests.compile.running import seeds
from tests.programs.machines import LIKE, strict


@pytest.fixture(autouse=True)
def poisoned(monkeypatch):
    strict(monkeypatch)


@pytest.fixture
def eager_for_winograd(monkeypatch):
    """Small convolutions take Winograd's form too."""
    monkeypatch.setattr(costs, "_LEAST_SAVING", -1e12)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_near(found, expected, share=2e-5):
    found, expected = found.numpy(), expected.detach().numpy()
    finite = np.isfinite(expected)
    np.testing.assert_allclose(found, expected, 0, share * np.abs(expected[finite]).max(initial=0))


def rules_in(report):
    return [step.rule for step in report.rewrites if step.stage == "layouts"]


def random_layer(chance, channels, side):
    """Our function and PyTorch's, of an image and a weight, and the weight's shape."""
    outputs, pick = chance.choice([1, 5, 16, 24, 32, 48]), chance.choice
    kind = pick(["3x3", "3x3", "conv", "depthwise", "transposed", "pool", "norm", "residual", "cat", "moved"])
    if kind in ("3x3", "conv", "depthwise"):
        taps, groups = pick([1, 2, 3]), pick([g for g in (1, 1, 2, 4) if channels % g == outputs % g == 0])
        options = {"stride": pick([1, 2]), "padding": pick([1, (1, 2)]), "dilation": pick([1, 1, min(side, 2)])}
        if kind == "3x3":
            taps, groups, options = 3, 1, {"padding": pick([1, 1, 2, (int(side > 2) ^ 1, 1)])}
        outputs, groups = (channels, channels) if kind == "depthwise" else (outputs, groups)
        options["groups"], shape = groups, (outputs, channels // groups, taps, taps)
        return lambda x, w: x.conv2d(w, **options), lambda x, w: F.conv2d(x, w, **options), shape
    if kind == "transposed":
        options, taps = {"stride": pick([1, 2]), "padding": int(side > 1)}, pick([3, 4])
        ours, theirs = Tensor.conv_transpose2d, F.conv_transpose2d
        return lambda x, w: ours(x, w, **options), lambda x, w: theirs(x, w, **options), (channels, outputs, taps, taps)
    ours, theirs = {
        "pool": (lambda x, w: x.max_pool2d(3, 2, padding=1) * w, lambda x, w: F.max_pool2d(x, 3, 2, 1) * w),
        "norm": (lambda x, w: (x - x.mean((0, 2, 3), True) * w) * x.softmax(1),) * 2,
        "residual": (lambda x, w: (x * w).asinh() + x.mean((2, 3), True),) * 2,  # tanh's slope would underflow
        "cat": (lambda x, w: x.cat(x[:, :3] * w[:3], dim=1), lambda x, w: torch.cat([x, x[:, :3] * w[:3]], 1)),
        "moved": (lambda x, w: (x.transpose(2, 3).flatten(2).cumsum(2) * w[..., 0]).reshape(x.shape),) * 2,
    }[kind]
    return ours, theirs, (channels, 1, 1)


def random_network(chance, seed, batches):
    """Our function of an image and weights, arrays for those, the same as PyTorch's tensors, and PyTorch's result."""
    image = normal(chance.choice(batches), chance.choice([3, 16, 32]), *chance.choices(range(5, 19), k=2), seed=seed)
    arrays, layers, theirs = [image], [], [torch.tensor(image, dtype=torch.float64, requires_grad=True)]
    expected = theirs[0]
    for _ in range(4):
        ours, layer, shape = random_layer(chance, expected.shape[1], min(expected.shape[2:]))
        arrays.append(normal(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[1:]))))
        theirs.append(torch.tensor(arrays[-1], dtype=torch.float64, requires_grad=True))
        expected = layer(expected, theirs[-1])
        layers.append(ours)

    def network(x, weights):
        for layer, weight in zip(layers, weights, strict=True):
            x = layer(x, weight)
        return x

    return network, arrays, theirs, expected


def assert_near_with_gradients(found, ours, expected, theirs):
    gradients = found.square().sum().gradient(*ours)
    Tensor.realize(found, *gradients)
    wanted = torch.autograd.grad(expected.square().sum(), theirs)
    for pair in zip([found, *gradients], [expected, *wanted], strict=True):
        assert_near(*pair, 1e-4)


@pytest.mark.parametrize("seed", seeds(10))
def test_a_random_network_and_its_gradients_are_pytorchs(seed, eager_for_winograd):
    network, arrays, theirs, expected = random_network(chance := random.Random(seed), seed, [1, 2, 3])
    with Context(DEV=chance.choice(list(LIKE))):
        x, *weights = (Tensor(array, requires_grad=bool(seed % 2)) for array in arrays)
        if seed % 2:
            assert_near_with_gradients(network(x, weights), [x, *weights], expected, theirs)
        else:
            assert_near(jit(lambda x: network(x, weights))(x), expected, 1e-4)


@pytest.mark.parametrize("seed", seeds(4))
def test_a_random_network_on_a_split_image_is_pytorchs(seed, eager_for_winograd):
    network, arrays, theirs, expected = random_network(chance := random.Random(f"split {seed}"), seed, [2, 5, 6])
    devices, axis = [f"CPU:{n}" for n in range(chance.choice([2, 3]))], chance.choice([0, 0, 1, 2, 3])
    x, *weights = (Tensor(array).shard(devices, None if at else axis).realize() for at, array in enumerate(arrays))
    ours = [tensor.requires_grad_() for tensor in (x, *weights)]
    assert_near_with_gradients(network(x, weights), ours, expected, theirs)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_winograd_on_a_split_image_keeps_an_infinity_where_it_belongs(axis, eager_for_winograd):
    image, weight, both = normal(4, 16, 9, 9), np.abs(normal(48, 16, 3, 3)), ("CPU:0", "CPU:1")
    image[3, 5, 4, 4] = np.inf
    x, w = Tensor(image).shard(both, axis).realize(), Tensor(weight).shard(both).realize().requires_grad_()
    theirs = torch.tensor(weight, dtype=torch.float64, requires_grad=True)
    expected = F.conv2d(torch.tensor(image).double(), theirs, padding=1)
    with nbgrad.capture() as report:
        (gradient,) = ((found := x.conv2d(w, padding=1)) * 2).sum().gradient(w)
        Tensor.realize(found, gradient)
    assert_near(found, expected)
    assert_near(gradient, *torch.autograd.grad((expected * 2).sum(), theirs))
    assert rules_in(report).count("winograd") == 2
    if axis == 0:  # the devices exchange the gradient itself, and nothing larger
        exchanges = record_of(report).runs[0].schedule.exchanges
        assert list(map(str, exchanges)) == ["all_reduce of float32[48, 16, 3, 3]"]


def convolve(image, weight, seed_of_gradient=1):
    """The convolution and both of its gradients, ours and then PyTorch's in float64."""
    ours = [Tensor(array, requires_grad=True) for array in (image, weight)]
    theirs = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in (image, weight)]
    found, expected = Tensor.conv2d(*ours, padding=1), F.conv2d(*theirs, padding=1)
    above = normal(*found.shape, seed=seed_of_gradient)
    results = [found, *(found * Tensor(above)).sum().gradient(*ours)]
    Tensor.realize(*results)
    return results, [expected, *torch.autograd.grad(expected, theirs, torch.tensor(above).double())]


@pytest.mark.parametrize("sizes", [(2, 64, 64, 56), (8, 256, 128, 14), (16, 512, 256, 6)])
def test_winograd_is_chosen_and_stays_within_its_error(sizes):
    n, c, f, side = sizes
    with nbgrad.capture() as report:
        results = convolve(np.abs(normal(n, c, side, side)), normal(f, c, 3, 3))
    assert rules_in(report).count("winograd") == 3
    for found, expected in zip(*results, strict=True):
        assert_near(found, expected)


def test_winograds_graph_is_valid_and_its_kernels_pass_the_check(eager_for_winograd, monkeypatch):
    monkeypatch.setattr("nbgrad.report.kernel_check._MOST_WORK", 100_000)
    with nbgrad.capture() as report:
        convolve(normal(1, 32, 5, 6), normal(32, 32, 3, 3))
    assert rules_in(report).count("winograd") == 3
    run = report.kernels[-1].run
    assert all(map(is_valid, walk([node for call in run.schedule.calls for node in call.outputs])))
    assert all(check.passed and check.compared for check in check_launch(run.scratch_plan, run.held_inputs(), ()))


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, 1e37])
@pytest.mark.parametrize("in_weight", [False, True])
def test_an_extreme_input_gives_what_the_direct_form_gives(value, in_weight):
    image, weight = normal(2, 32, 30, 30), normal(32, 32, 3, 3)
    (weight if in_weight else image)[1, 5, 2, 0] = value
    with nbgrad.capture() as report:
        fast, _ = convolve(image, weight)
    with Context(WINOGRAD=0), nbgrad.capture() as other:
        direct, _ = convolve(image, weight)
    assert "winograd" in rules_in(report) and "winograd" not in rules_in(other)
    for found, expected in zip(fast, direct, strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), 1e-3, 2e-3)


def test_the_stepper_lists_layouts_before_the_passes_that_follow():
    with nbgrad.capture() as report:
        Tensor(normal(1, 32, 5, 5)).conv2d(Tensor(normal(32, 32, 3, 3))).realize()
    passes = re.findall(r"\b(layouts|algebra|fusion)\s+\d+\sstep", re.sub("<[^>]*>", " ", report.to_html()))
    assert passes == ["layouts", "algebra", "fusion"]


def test_a_batch_of_any_size_takes_one_program():
    images, weights = normal(5, 32, 30, 30), [normal(32, 32, 3, 3), normal(16, 32, 1, 1)]
    first, second = (Tensor(weight).realize() for weight in weights)
    network, whole = jit(lambda x: x.conv2d(first, padding=1).relu().conv2d(second)), Tensor(images).realize()
    for count in (5, 2, 3):
        x, *theirs = (torch.tensor(array).double() for array in (images[:count], *weights))
        found = network(whole[: Variable("n", 1, 5).bind(count)])
        assert_near(found, F.conv2d(F.conv2d(x, theirs[0], padding=1).relu(), theirs[1]))
    assert network.trace_count == 1


@pytest.mark.parametrize("device", LIKE)
@pytest.mark.parametrize("sizes", [(48, 700, 192), (7, 2100, 96), (130, 33, 40), (5, 64, 7)])
def test_a_packed_weight_gives_the_same_product(device, sizes):
    rows, terms, columns = sizes
    x, w = normal(2, rows, terms), normal(columns, terms)
    with Context(DEV=device):
        weight = Tensor(w).realize()
        assert_near(jit(lambda x: (x @ weight.T).relu())(Tensor(x)), (torch.tensor(x) @ torch.tensor(w).T).relu())


def test_only_the_edges_of_a_network_are_transposed():
    weights = [Tensor(normal(32, 32, size, size)).realize() for size in (1, 3, 1)]

    def network(x):
        y = x.conv2d(weights[0]).relu()
        return (y.conv2d(weights[1], padding=1).relu() + y).conv2d(weights[2])

    with nbgrad.capture() as report:
        jit(network)(Tensor(normal(2, 32, 40, 40)).realize())
    shapes = [[size for size in kernel.call.outputs[0].shape if size != 1] for kernel in report.kernels]
    assert shapes == [[2, 40, 40, 32], [2, 40, 40, 32], [2, 32, 40, 40]]


def test_batch_norm_is_folded_into_one_fma_and_follows_its_statistics():
    conv, norm, x = nbgrad.nn.Conv2d(16, 32, 1), nbgrad.nn.BatchNorm2d(32), normal(2, 16, 9, 9)
    network = jit(lambda x: norm(conv(x)).relu())
    for seed in range(2):
        for number, tensor in enumerate((norm.running_mean, norm.running_var, norm.weight, norm.bias)):
            tensor.assign(Tensor(np.abs(normal(32, seed=4 * seed + number))))
        with Tensor.no_grad(), nbgrad.capture() as report:
            found = network(Tensor(x))
        given = (conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.weight, norm.bias)
        weight, bias, *rest = (torch.tensor(tensor.numpy()) for tensor in given)
        assert_near(found, F.batch_norm(F.conv2d(torch.tensor(x), weight, bias), *rest).relu())
    assert len(report.kernels[-1].call.inputs) == 4  # the image, the weight, a scale and a shift


def test_groups_of_two_channels_keep_their_pixels_last():
    x, first, second = normal(2, 32, 12, 12), normal(32, 32, 3, 3), normal(64, 1, 3, 3)
    with nbgrad.capture() as report:
        found = Tensor(x).conv2d(Tensor(first)).relu().conv2d(Tensor(second), groups=32).realize()
    assert rules_in(report).count("channels_last") == 1
    x, first, second = map(torch.tensor, (x, first, second))
    assert_near(found, F.conv2d(F.conv2d(x, first).relu(), second, groups=32))
