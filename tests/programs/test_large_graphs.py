"""Programs with hundreds of inputs, outputs, layers or movements: right on every device, in few kernels."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest

from nbgrad import Context, Tensor, Variable, nn
from nbgrad.compile.pipeline import compile_graph
from nbgrad.compile.target import TARGETS, Options
from nbgrad.runtime.observers import observing
from tests.compile.running import seeds
from tests.programs.machines import strict
from tests.sampler import sample
from tests.tracing import Programs

DEVICES = ["CPU", "CL", "WEBGPU"]


class NumPy:
    tensor, stack, cat = staticmethod(np.array), staticmethod(np.stack), staticmethod(np.concatenate)
    where, maximum, permute, pad = map(staticmethod, (np.where, np.maximum, np.transpose, np.pad))
    roll, flip = staticmethod(np.roll), staticmethod(np.flip)


class Ours:
    tensor, stack, cat = Tensor, staticmethod(Tensor.stack), staticmethod(Tensor.cat)
    where, maximum, permute, pad = map(staticmethod, (Tensor.where, Tensor.maximum, Tensor.permute, Tensor.pad))
    roll, flip = staticmethod(Tensor.roll), staticmethod(Tensor.flip)


def integers(library, chance, *shape):
    """Whole numbers, so that results must be exact."""
    return library.tensor(np.random.default_rng(chance.getrandbits(32)).integers(-9, 10, shape, np.int32))


def wide(library, chance):
    """Hundreds of inputs, joined in a chain or a tree, with some of the results on the way."""
    size = chance.choice([1, 3, 17])
    terms = [integers(library, chance, size) for _ in range(chance.randint(60, 300))]
    table, outputs = integers(library, chance, 19), []
    steps = [
        lambda a, b: a + b,
        lambda a, b: a - b * 2,
        lambda a, b: library.maximum(a, b),
        lambda a, b: library.where(a > b, a, b + 1),
        lambda a, b: a + b.max(),
        lambda a, b: a + table[b % 19],
    ]
    steps, in_a_chain = chance.sample(steps, chance.randint(1, 2)), chance.random() < 0.5
    while len(terms) > 1:
        joined = chance.choice(steps)(terms.pop(), terms.pop())
        terms.insert(len(terms) if in_a_chain else 0, joined)
        outputs += [joined] * (chance.random() < 0.02)
    return [*outputs, *terms]


def many_outputs(library, chance):
    """Hundreds of results of a few inputs, which differ in a constant or an offset."""
    x, y, count = integers(library, chance, 300, 5), integers(library, chance, 5), chance.randint(50, 290)
    result = chance.choice([lambda n: y * n + 3, lambda n: x[n] + y, lambda n: x[n : n + 9 : 2].max(0) - n])
    return [result(n) for n in chance.sample(range(290), count)]


def joined(library, chance):
    count, axis = chance.randint(5, 300), chance.randrange(2)
    change = chance.choice([lambda x: x, lambda x: x * 2 + 1, lambda x: x - x.max()])
    if chance.random() < 0.5:
        return [library.stack([change(integers(library, chance, 3, 2)) for _ in range(count)], axis) + 1]
    shapes = [(chance.randrange(1, 4), 3)[:: 1 - 2 * axis] for _ in range(count)]
    return [library.cat([change(integers(library, chance, *shape)) for shape in shapes], axis).max(1 - axis)]


def recurrent(library, chance):
    """Hundreds of steps, each of which reads one row and writes another."""
    steps, size = chance.randint(50, 250), chance.choice([4, 9])
    xs, w, h = (integers(library, chance, *shape) for shape in [(steps, size), (size, size), (size,)])
    history, step = xs * 0, chance.choice([1, -1])
    for t in range(steps)[::step]:
        h = history[t] = (h @ w + xs[t] * t) % 101
    return [h, history]


def moved(library, chance):
    """A long chain of movement, of about 210 elements."""
    x = integers(library, chance, 210)
    for _ in range(chance.randint(20, 60)):
        axis, move = chance.randrange(x.ndim), chance.choice([0, 0, 0, 1, 1, 1, 2, 3, 4])
        if move == 0:
            primes, cuts = chance.sample([2, 3, 5, 7], 4), sorted(chance.sample([1, 2, 3], chance.randrange(3)))
            x = x.reshape([math.prod(primes[a:b]) for a, b in zip([0, *cuts], [*cuts, 4], strict=True)])
        elif move == 1:
            x = library.permute(x, chance.sample(range(x.ndim), x.ndim))
        elif move == 2:
            x = library.flip(x, axis)
        elif move == 3:
            x = library.roll(x, chance.randint(1, 9), axis)
        else:
            x = library.pad(x, [(0, int(one == axis)) for one in range(x.ndim)])[
                (slice(None),) * axis + (slice(1, None),)
            ]
    return [x]


def written_through_views(library, chance):
    base = view = integers(library, chance, 40, 41)
    for _ in range(chance.randint(3, 60)):
        view = chance.choice(
            [view.T, view[::-1], view[:, 1:] if view.shape[1] > 2 else view, view[: max(len(view) - 1, 2)]]
        )
    view[...] = integers(library, chance, *view.shape)
    view[0] += 1
    return [base, view]


PROGRAMS = [wide, many_outputs, joined, recurrent, moved, written_through_views]


def check(program, seed, device):
    with Context(DEV=device):
        found = program(Ours, random.Random(seed))
        Tensor.realize(*found)
    for one, other in zip(found, program(NumPy, random.Random(seed)), strict=True):
        np.testing.assert_array_equal(one.numpy(), other)


@pytest.mark.parametrize("seed", seeds(24))
def test_a_large_random_program_agrees_with_numpy(seed, monkeypatch):
    check(PROGRAMS[seed % len(PROGRAMS)], seed, random.Random(seed).choice(strict(monkeypatch)))


@pytest.mark.parametrize("seed", seeds(6))
@pytest.mark.parametrize("device", ["CL", "WEBGPU", "PYTHON"])
def test_a_large_random_program_agrees_with_numpy_on_other_devices(seed, device, needs_device):
    check(PROGRAMS[seed % len(PROGRAMS)], seed, needs_device(device))


@pytest.mark.parametrize("arguments", [8, 128])
@pytest.mark.parametrize("seed", seeds(6))
def test_no_kernel_has_more_arguments_than_its_target_takes(seed, arguments):
    target = replace(TARGETS["opencl"], gpu=replace(TARGETS["opencl"].gpu, arguments=arguments))
    graph = Tensor.schedule(*PROGRAMS[seed % 3](Ours, random.Random(seed))).graph
    for call in compile_graph(graph, target, Options()).calls:
        assert len(call.kernel.loops.arrays) + len(call.kernel.loops.variables) <= arguments


@pytest.mark.parametrize("device", DEVICES)
def test_the_norm_of_many_gradients(device, needs_device):
    arrays = [sample(1 + n % 3, 5, seed=n) for n in range(150)]
    weights = [Tensor(array, needs_device(device)) for array in arrays]
    for weight in weights:
        weight.grad = weight * 2
    norm = nn.clip_grad_norm_(weights, 1.0).item()
    assert norm == pytest.approx(2 * math.sqrt(sum((array**2).sum() for array in arrays)), rel=1e-5)
    np.testing.assert_allclose(weights[-1].grad.numpy(), arrays[-1] * 2 / norm, rtol=1e-5)


def test_no_input_takes_the_name_of_an_accumulator():
    assert sum(Tensor([1.0, 1.0]).sum() for _ in range(91)).item() == 182
    assert sum(Tensor([1.0, 1.0]) for _ in range(250)).sum().item() == 500


def kernels_of(*tensors):
    return {call.kernel for call in Tensor.schedule(*tensors).calls}


@pytest.mark.parametrize("start", [0, Variable("start", 0, 9).bind(3)], ids=["int", "variable"])
def test_steps_that_differ_in_an_offset_or_a_constant_share_a_kernel(start):
    h, w, xs = Tensor(sample(4, 8)), Tensor(sample(8, 8) / 4), Tensor(sample(270, 4, 8))
    expected = h.numpy()
    for t in range(256):
        h, expected = (
            (h @ w + xs[start + t] * 0.99**t).tanh(),
            np.tanh(expected @ w.numpy() + xs.numpy()[int(start) + t] * 0.99**t),
        )
    assert len(kernels_of(h)) <= 4
    np.testing.assert_allclose(h.numpy(), expected, atol=1e-4)


def test_a_window_that_moves_between_runs_still_has_few_kernels():
    w, xs = Tensor(sample(8, 8) / 4), sample(200, 8)
    with observing(programs := Programs()):
        for start in (0, 50, 100):
            h, expected = Tensor(xs[0]), xs[0]
            for t in range(start, start + 50):
                h, expected = (h @ w + Tensor(xs)[t]).tanh(), np.tanh(expected @ w.numpy() + xs[t])
            np.testing.assert_allclose(h.numpy(), expected, atol=1e-4)
    assert len({call.kernel for program in programs for call in program.schedule.calls}) <= 4


def test_draws_of_one_shape_share_a_kernel_and_keep_their_own_numbers():
    together = [Tensor.rand(33, 3).contiguous() @ Tensor.ones(3) for _ in range(30)]
    assert len(kernels_of(*together)) <= 4
    Tensor.realize(*together)
    Tensor.manual_seed(0)
    assert [x.tolist() for x in together] == [
        (Tensor.rand(33, 3).contiguous() @ Tensor.ones(3)).tolist() for _ in range(30)
    ]


def test_a_call_is_credited_with_its_own_operations_alone():
    x, w = Tensor(sample(16, 16)), Tensor(sample(16, 16))
    for _ in range(300):
        x = (x @ w).relu()
    assert max(len(call.positions) for call in x.schedule().calls) < 20


def test_the_index_of_a_long_chain_of_reshapes_stays_short():
    x = Tensor(sample(210))
    for step in range(60):
        x = x.reshape([(6, 35), (10, 21), (14, 15)][step % 3]).T
    assert max(len(kernel.source.text) for kernel in kernels_of(x)) < 200_000


def test_a_write_through_hundreds_of_slices_is_one_kernel():
    base = view = Tensor(np.zeros(808, np.int32))
    for _ in range(800):
        view = view[1:]
    view.assign(2)
    assert len(base.schedule().calls) == 1 and base.tolist() == [0] * 800 + [2] * 8
