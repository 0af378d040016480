import pytest
import torch

from nbgrad import Tensor, jit
from nbgrad.nn import lr_scheduler, optim
from nbgrad.nn.state import get_state_dict, load_state_dict
from tests.oracle import assert_close


def warm_up_then_cosine(module, optimizer):
    parts = [module.LinearLR(optimizer, 0.1, total_iters=3), module.CosineAnnealingLR(optimizer, 7)]
    return module.SequentialLR(optimizer, parts, [3])


MAKERS = {
    "linear": lambda module, optimizer: module.LinearLR(optimizer, 0.25, 0.75, 4),
    "step": lambda module, optimizer: module.StepLR(optimizer, 3, 0.5),
    "cosine": lambda module, optimizer: module.CosineAnnealingLR(optimizer, 7, 0.01),
    "one cycle": lambda module, optimizer: module.OneCycleLR(optimizer, 0.8, 10, pct_start=0.35),
    "one straight cycle": lambda module, optimizer: module.OneCycleLR(optimizer, 0.8, 10, anneal_strategy="linear"),
    "one falling cycle": lambda module, optimizer: module.OneCycleLR(optimizer, 0.8, 10, pct_start=0.0),
    "sequence": warm_up_then_cosine,
}


def both_of(*names):
    return lambda module, optimizer: [MAKERS[name](module, optimizer) for name in names]


def warm_up_then_cycle(module, optimizer):
    parts = [module.OneCycleLR(optimizer, 12.5, 6), module.StepLR(optimizer, 2, 0.5)]
    return module.SequentialLR(optimizer, parts, [4])


MAKERS |= {
    "cycle and then step": warm_up_then_cycle,
    "linear and step": both_of("linear", "step"),
    "step and cosine": both_of("step", "cosine"),
    "cosine and linear": both_of("cosine", "linear"),
    "sequence and step": both_of("sequence", "step"),
}


@pytest.mark.filterwarnings("error:jit")
@pytest.mark.parametrize(
    ("jitted", "kind", "set_by_hand"),
    [("nothing", "SGD", False), ("nothing", "Adam", True), ("the optimiser", "Adam", False), ("both", "SGD", True)],
)
@pytest.mark.parametrize("name", MAKERS)
def test_follows_pytorch(name, jitted, kind, set_by_hand):
    def listed(made):
        return made if isinstance(made, list) else [made]

    their_w = torch.zeros(1, requires_grad=True, dtype=torch.float64)
    reference = getattr(torch.optim, kind)([their_w], lr=0.5)
    expected, theirs, (group,) = [], listed(MAKERS[name](torch.optim.lr_scheduler, reference)), reference.param_groups
    for number in range(10):
        group["lr"] = 0.125 if set_by_hand and number == 4 else group["lr"]
        expected.append([group["lr"], group["momentum"] if kind == "SGD" else group["betas"][0]])
        their_w.grad = their_w.detach() - 9
        reference.step()
        for scheduler in theirs:
            scheduler.step()

    w = Tensor([0.0])
    optimizer = getattr(optim, kind)([w], lr=0.5)
    schedulers = listed(MAKERS[name](lr_scheduler, optimizer))

    def descend():
        optimizer.zero_grad()
        ((w - 9).square() / 2).sum().backward()
        optimizer.step()

    def step():
        descend()
        for scheduler in schedulers:
            scheduler.step()

    descend = jit(descend) if jitted == "the optimiser" else descend
    step = jit(step) if jitted == "both" else step
    rates = []
    for number in range(10):
        if set_by_hand and number == 4:
            optimizer.lr = 0.125
        rates.append([optimizer.lr.item(), float(optimizer.momentum if kind == "SGD" else optimizer.b1)])
        step()
    assert_close(rates, expected, atol=0)
    assert_close(w, their_w)


def test_rounding_errors_do_not_add_up():
    optimizer = optim.SGD([Tensor([0.0])], lr=0.3)
    step = jit(lr_scheduler.CosineAnnealingLR(optimizer, 20_000, 0.001).step)
    for _ in range(10_000):
        step()
    assert_close(optimizer.lr, [0.1505], rtol=1e-6, atol=0)


def test_a_warm_up_may_start_from_zero():
    optimizer = optim.SGD([Tensor([0.0])], lr=8)
    scheduler = lr_scheduler.LinearLR(optimizer, 0, total_iters=2)
    assert [(optimizer.lr.item(), scheduler.step())[0] for _ in range(4)] == [0, 4, 8, 8]


def test_each_of_a_group_keeps_its_own_rate():
    group = optim.OptimizerGroup(optim.SGD([Tensor([0.0])], lr=1), optim.Adam([Tensor([0.0])], lr=4))
    lr_scheduler.StepLR(group, 1, 0.5).step()
    assert group.lr.tolist() == [0.5, 2]


def test_one_cycle_stays_at_its_end():
    optimizer = optim.SGD([Tensor([0.0])])
    scheduler = lr_scheduler.OneCycleLR(optimizer, 1, 4, pct_start=0.5, div_factor=2, final_div_factor=4)
    for _ in range(6):
        scheduler.step()
    assert_close(optimizer.lr, [0.125])


def test_resumes_from_a_state_dict():
    first, second = (warm_up_then_cosine(lr_scheduler, optim.SGD([Tensor([0.0])], lr=lr)) for lr in (0.5, 0.1))
    for _ in range(5):
        first.step()
    load_state_dict(second, get_state_dict(first))
    first.step()
    second.step()
    assert second.optimizer.lr.item() == first.optimizer.lr.item()


@pytest.mark.parametrize(
    "make, match",
    [
        (lambda optimizer: lr_scheduler.LinearLR(optimizer, 2), "factors"),
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 0), "step_size"),
        (lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 0), "T_max"),
        (lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1, 9, pct_start=2), "pct_start"),
        (lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1, 9, anneal_strategy="step"), "anneal_strategy"),
        (lambda optimizer: lr_scheduler.SequentialLR(optimizer, [], [3]), "milestone"),
    ],
)
def test_errors(make, match):
    with pytest.raises(ValueError, match=match):
        make(optim.SGD([Tensor([0.0])]))


def test_a_cycled_momentum_reads_as_a_number():
    optimizer = optim.Adam([Tensor([1.0])])
    lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
    assert f"{optimizer.b1:.2f} {optimizer.betas[0] * 2:.1f}" == "0.95 1.9"
