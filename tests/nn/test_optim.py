import contextlib
import copy

import numpy as np
import pytest
import torch

from nbgrad import Tensor, jit, nn
from nbgrad.nn import optim
from nbgrad.nn.state import get_state_dict, load_state_dict, safe_load, safe_save
from tests.oracle import assert_close, sample

SHAPES = (3, 4), ()


def loss_of(weights, scale=1.0):
    return sum((w * w * w * w).sum() * scale + w.sum() for w in weights)


def trained(optimizer, weights, steps=4, wrap=lambda step: step):
    @wrap
    def step():
        optimizer.zero_grad()
        loss_of(weights).backward()
        optimizer.step()

    for _ in range(steps):
        step()
    return weights


def both_weights(shapes=SHAPES, dtype=np.float32):
    arrays = [sample(*shape, dtype=dtype) for shape in shapes]
    return [Tensor(x) for x in arrays], [torch.tensor(x, requires_grad=True) for x in arrays]


def assert_all_close(ours, theirs, **tolerances):
    for a, b in zip(ours, theirs, strict=True):
        assert_close(a, b, **tolerances)


@pytest.mark.parametrize("wrap", [lambda step: step, jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "name, options",
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adam", {}),
        ("AdamW", {"weight_decay": 0.3}),
    ],
)
def test_follows_pytorch(name, options, wrap):
    ours, theirs = both_weights()
    trained(getattr(optim, name)(ours, lr=0.01, **options), ours, wrap=wrap)
    assert_all_close(ours, trained(getattr(torch.optim, name)(theirs, lr=0.01, **options), theirs))


@pytest.mark.parametrize("betas", [(0.0, 0.0), (0.5, 0.99999)])
def test_adam_in_double_precision(betas):
    ours, theirs = both_weights([(5,)], np.float64)
    trained(optim.Adam(ours, 0.1, *betas), ours)
    assert_all_close(ours, trained(torch.optim.Adam(theirs, 0.1, betas), theirs), rtol=1e-10, atol=0)


def test_muon_follows_pytorch_to_its_bfloat16_precision():
    ours, theirs = both_weights([(6, 2), (2, 5)])
    start = [w.numpy() for w in ours]
    trained(optim.Muon(ours, lr=0.1, weight_decay=0.2), ours, steps=2)
    trained(torch.optim.Muon(theirs, lr=0.1, weight_decay=0.2), theirs, steps=2)
    for a, b, w in zip(ours, theirs, start, strict=True):
        assert np.linalg.norm(a.numpy() - b.detach().numpy()) < 0.05 * np.linalg.norm(a.numpy() - w)


def test_muon_maps_the_singular_values_of_any_shape():
    weights, _ = both_weights([(2, 2, 2), (3,)])
    for w, start in zip(weights, [w.numpy() for w in weights], strict=True):
        trained(optim.Muon([w], lr=0.1, ns_steps=2), [w], steps=1)
        u, s, vt = np.linalg.svd((4 * start**3 + 1).reshape(2 if w.ndim > 1 else 1, -1), full_matrices=False)
        s /= np.linalg.norm(s)
        for _ in range(2):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        assert_close(w, start - 0.1 * (u * s @ vt).reshape(w.shape), atol=1e-5)


@pytest.mark.parametrize("classic", [True, False])
def test_lars_follows_its_paper(classic):
    w, velocity = sample(5).astype(np.float64), 0
    for _ in range(4):
        g = 4 * w**3 + 1
        rate = 0.5 * 0.1 * np.linalg.norm(w) / (np.linalg.norm(g) + 0.2 * np.linalg.norm(w))
        velocity = 0.9 * velocity + (g + 0.2 * w) * (rate if classic else 1)
        w = w - velocity * (1 if classic else rate)
    ours = [Tensor(sample(5))]
    assert_close(trained(optim.LARS(ours, 0.5, weight_decay=0.2, classic=classic, tcoef=0.1), ours)[0], w)


@pytest.mark.parametrize("start", [sample(5), np.zeros(5, np.float32)])
def test_lamb_follows_its_paper(start):
    w, m, v = start.astype(np.float64), 0, 0
    for t in range(1, 5):
        g = 4 * w**3 + 1
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        direction = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-6) + 0.2 * w
        w = w - 0.1 * (np.linalg.norm(w) / np.linalg.norm(direction) or 1) * direction
    ours = [Tensor(start)]
    assert_close(trained(optim.LAMB(ours, 0.1, weight_decay=0.2), ours)[0], w)


def test_a_parameter_counts_only_the_steps_that_reach_it():
    results = []
    for module, weights in zip((optim, torch.optim), both_weights(), strict=True):
        optimizer = module.AdamW(weights, lr=0.1)
        for used in (weights[:1], weights, weights[1:], weights):
            trained(optimizer, used, steps=1)
        results.append(weights)
    assert_all_close(*results)


def test_half_precision_weights_have_float32_state():
    w = Tensor([1.0, 2.0], dtype="half")
    optimizer = optim.Adam([w], lr=0.25)
    (w * 1e-4).sum().backward()  # its square is 0 in half precision
    optimizer.step()
    assert w.dtype.name == "float16" and w.tolist() == [0.75, 1.75]


def test_which_tensors_are_parameters():
    w, frozen, count = Tensor([1.0]), Tensor([1.0], requires_grad=False), Tensor([1])
    optimizer = optim.SGD(iter([w, frozen, w, count]), lr=0.5)
    assert len(optimizer.params) == 1 and w.requires_grad is True and frozen.requires_grad is False
    (w * frozen).sum().backward()
    optimizer.step()
    assert w.is_realized and (w.item(), frozen.item()) == (0.5, 1)


def test_a_jitted_step_follows_the_rate():
    w = Tensor([0.0])
    optimizer = optim.SGD([w], lr=Tensor(1.0))

    @jit
    def step():
        optimizer.zero_grad()
        w.sum().backward()
        optimizer.step()

    for rate in (1, 2, 4, 8):
        optimizer.lr = rate
        step()
    optimizer.lr *= 2
    step()
    optimizer.lr.assign(Tensor([32.0]))
    step()
    assert w.item() == -63


def test_a_group():
    ours, theirs = both_weights()
    group = optim.OptimizerGroup(optim.SGD(ours[:1]), optim.OptimizerGroup(optim.SGD(ours[1:])))
    group.lr = [0.01, 0.02]
    reference = torch.optim.SGD([{"params": theirs[:1], "lr": 0.01}, {"params": theirs[1:], "lr": 0.02}])
    for optimizer, weights in ((group, ours), (reference, theirs)):
        trained(optimizer, weights)
        trained(optimizer, weights[:1], steps=1)
    assert_all_close(ours, theirs)
    assert_close(group.lr, [0.01, 0.02])


def test_training_resumes_from_a_checkpoint(tmp_path):
    (first, _), (second, _) = both_weights(), both_weights()
    optimizer, resumed = optim.Adam(first, lr=0.1), optim.Adam(second)
    trained(optimizer, first)
    safe_save(get_state_dict(optimizer), tmp_path / "adam")
    load_state_dict(resumed, safe_load(tmp_path / "adam"))
    assert_all_close(trained(resumed, second), trained(optimizer, first), rtol=0, atol=0)


@pytest.mark.parametrize("norm_type", [2, 1, 3, "inf"])
def test_clipping_by_norm(norm_type):
    for limit in (0.5, 1000):
        ours, theirs = both_weights()
        for weights in (ours, theirs):
            loss_of([w.requires_grad_() for w in weights]).backward()
        norm = nn.clip_grad_norm_([*ours, ours[0], Tensor([1.0])], limit, norm_type)
        assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs, limit, norm_type))
        assert_all_close([w.grad for w in ours], [w.grad for w in theirs])


def test_clipping_by_value():
    ours, theirs = both_weights()
    for weights, clip in ((ours, nn.clip_grad_value_), (theirs, torch.nn.utils.clip_grad_value_)):
        loss_of([w.requires_grad_() for w in weights], 0.5).backward()
        clip(weights, 1.5)
    assert_all_close([w.grad for w in ours], [w.grad for w in theirs])


@pytest.mark.parametrize(
    "make, error, match",
    [
        (lambda w: optim.SGD([]), ValueError, "nothing to optimise"),
        (lambda w: optim.SGD(w), TypeError, "not one tensor"),
        (lambda w: optim.SGD({"w": w}), TypeError, "not str"),
        (lambda w: optim.SGD([w], lr=-1), ValueError, "lr"),
        (lambda w: optim.SGD([w], momentum=-1), ValueError, "momentum"),
        (lambda w: optim.Adam([w], b2=1), ValueError, "b2"),
        (lambda w: optim.Adam([w], eps=np.nan), ValueError, "eps"),
        (lambda w: optim.Adam([w]).step(), RuntimeError, "backward"),
        (lambda w: optim.OptimizerGroup(optim.SGD([w])).step(), RuntimeError, "backward"),
        (lambda w: optim.OptimizerGroup(optim.SGD([w]), optim.Adam([w])), ValueError, "more than one"),
        (lambda w: nn.clip_grad_norm_(w, -1), ValueError, "max_norm"),
        (lambda w: nn.clip_grad_value_(w, -1), ValueError, "clip_value"),
    ],
)
def test_errors(make, error, match):
    with pytest.raises(error, match=match):
        make(Tensor([1.0]))


@pytest.mark.parametrize("grouped", [False, True])
def test_a_step_on_a_bad_label_changes_nothing(grouped):
    def trained(*batches):
        Tensor.manual_seed(0)
        layer, x = nn.Linear(4, 3), Tensor.randn(2, 4).realize()
        optimizer = nn.optim.Adam(nn.state.get_parameters(layer), 0.1)
        optimizer = nn.optim.OptimizerGroup(optimizer) if grouped else optimizer
        for labels in batches:
            optimizer.zero_grad()
            layer(x).cross_entropy(Tensor(labels)).backward()
            with pytest.raises(IndexError) if 7 in labels else contextlib.nullcontext():
                optimizer.step()
        return [tensor.tolist() for tensor in nn.state.get_parameters(optimizer)]

    assert trained([0, 7], [0, 1], [7, 1], [2, 2]) == trained([0, 1], [2, 2])


@pytest.mark.parametrize("wrap", [lambda step: step, jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("kind", "options"), [("SGD", {"momentum": 0.5}), ("Adam", {})])
def test_a_parameter_that_is_unfrozen_is_trained(kind, options, wrap):
    def train(weights, optimizer, wrap):
        @wrap
        def step():
            optimizer.zero_grad()
            (weights[0] * weights[1] * weights[2]).sum().backward()
            optimizer.step()

        for number in range(6):
            weights[1].requires_grad, weights[0].requires_grad = number >= 2, number >= 4
            step()
        return [weight.item() for weight in weights]

    theirs = [torch.tensor([value], requires_grad=value > 2) for value in (1.0, 2.0, 3.0)]
    expected = train(theirs, getattr(torch.optim, kind)(theirs, lr=0.1, **options), lambda step: step)
    ours = [Tensor([value], requires_grad=value > 2) for value in (1.0, 2.0, 3.0)]
    ours, optimizer = copy.deepcopy([ours, getattr(nn.optim, kind)(ours, lr=0.1, **options)])
    assert len(nn.state.get_parameters(optimizer.params)) == 1
    assert train(ours, optimizer, wrap) == pytest.approx(expected, rel=1e-5)

    fresh = getattr(nn.optim, kind)([Tensor([0.0]) for _ in ours], **options)
    nn.state.load_state_dict(fresh, nn.state.get_state_dict(optimizer), verbose=False)
    assert [weight.item() for weight in fresh.params] == pytest.approx(expected, rel=1e-5)


def test_settings_that_are_given_later_take_effect():
    w, v = Tensor([0.0]), Tensor([0.0])
    sgd, adam = nn.optim.SGD([w], lr=1), nn.optim.Adam([v], lr=1)
    sgd.momentum, adam.betas = 0.5, (0, 0)
    for slope in (1, -3):
        w.grad, v.grad = Tensor([1.0]), Tensor([float(slope)])
        nn.optim.OptimizerGroup(sgd, adam).step()
    assert (w.item(), v.item()) == pytest.approx((-2.5, 0))
