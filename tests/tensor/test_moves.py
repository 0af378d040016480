"""Tensors on several devices. The second device is the CPU under another name, so that no driver is needed."""

import numpy as np
import pytest

from nbgrad import Context, GlobalCounters, Tensor, Variable, capture, jit, nn, vmap
from nbgrad.devices.cpu.device import CpuDevice
from nbgrad.devices.registry import KINDS, Kind, canonical_name
from nbgrad.runtime.settings import GuestContext


class Twin(CpuDevice):
    def __init__(self, name, number):
        self.name = name


@pytest.fixture(autouse=True)
def _twin(monkeypatch):
    monkeypatch.setitem(KINDS, "TWIN", Kind(f"{__name__}:Twin", is_numbered=True))


@pytest.mark.parametrize(("given", "name"), [("twin", "TWIN"), (" Twin:0", "TWIN"), ("twin : 01", "TWIN:1")])
def test_names_as_people_type_them(given, name):
    assert canonical_name(given) == name


@pytest.mark.parametrize("given", ["CPU:10000", "TWIN:", "TWIN:-1", "TWIN:x", "", "TWIN:1:2"])
def test_bad_names_are_refused(given):
    with pytest.raises(ValueError, match="there is no device"):
        Tensor([1], device=given)


def test_values_cross_back_and_forth():
    x = Tensor([1.0, 2.0])
    y = ((x + 1).to("twin") * 2).to("twin:1") - x.to("twin:1")
    z = y.to("cpu") + x
    assert (y.device, z.device, z.is_realized) == ("TWIN:1", "CPU", False)
    assert (z.tolist(), y.tolist()) == ([4, 6], [3, 4])


def test_a_move_is_a_copy():
    x = Tensor([1, 2])
    moved = x.to("twin")
    x += 1
    moved[0] = 7
    assert (x.tolist(), moved.tolist()) == ([2, 3], [7, 2])


def test_tensors_of_two_devices_realise_together():
    a, b = Tensor([1]) + 1, Tensor([5], "twin") + 1
    with capture() as report:
        a.realize(b)
    assert [kernel.device for kernel in report.kernels] == ["CPU", "TWIN"]
    assert (a.item(), b.item()) == (2, 6)
    with pytest.raises(RuntimeError, match="CPU and TWIN"):
        (a + 1).schedule(b + 1)
    assert len((a.to("twin") + b).schedule().calls) == 1


def test_a_long_chain_of_moves_needs_no_recursion():
    x = Tensor([0])
    for step in range(3000):
        x = (x + 1).to("twin" if step % 2 else "cpu")
    assert x.item() == 3000


@pytest.mark.parametrize("combine", [Tensor.add, Tensor.cat, Tensor.dot, Tensor.stack, Tensor.maximum])
def test_mixing_devices_says_how_to_move(combine):
    with pytest.raises(RuntimeError, match=r'on CPU with one on TWIN: move .*\.to\("TWIN"\)'):
        combine(Tensor([1.0]), Tensor([2.0], "twin"))


def test_indices_and_assigned_values_follow_the_tensor():
    x = Tensor([1, 2, 3], "twin")
    x[Tensor([0])] = Tensor([9])
    assert (x.device, x[Tensor([2, 0])].tolist()) == ("TWIN", [3, 9])


@pytest.mark.parametrize("realised", [False, True])
def test_gradients_come_back(realised):
    x = Tensor([1.0, 2.0], requires_grad=True)
    loss = (x.to("twin") ** 3).sum()
    if realised:
        loss.item()
    (slope,) = loss.gradient(x)
    (curve,) = slope.sum().gradient(x)
    assert (slope.device, slope.tolist(), curve.tolist()) == ("CPU", [3, 12], [6, 12])


def test_a_gradient_through_a_finished_move_is_not_dropped():
    x = Tensor([1.0, 2.0])
    moved = x.to("twin").realize()
    with pytest.raises(RuntimeError, match="has been realised"):
        (moved.to("cpu") + x).sum().gradient(x)


def test_a_model_moves_with_its_gradients_and_trains():
    layer = nn.Linear(2, 1)
    for parameter in nn.state.get_parameters(layer):
        parameter.requires_grad_().sum().backward()
        assert (parameter.to_("twin").device, parameter.grad.device) == ("TWIN", "TWIN")
    optimiser, x = nn.optim.SGD(nn.state.get_parameters(layer), lr=0.2), Tensor([[1.0, 0.5]], "twin")
    with Tensor.train():
        for _ in range(20):
            optimiser.zero_grad()
            (layer(x) - 3).square().sum().backward()
            optimiser.step()
    assert layer(x).item() == pytest.approx(3, abs=1e-4)


def test_vmap_and_variables_cross():
    x = Tensor([[1.0, 2.0], [3.0, 4.0]])
    assert vmap(lambda row: row.to("twin").sum())(x).tolist() == [3, 7]
    assert (x[:, : Variable("n", 1, 2).bind(1)].to("twin") + 1).tolist() == [[2], [4]]


def test_jit_follows_the_device_and_says_when_it_cannot_replay():
    double = jit(lambda x: x * 2)
    assert [double(Tensor([1]).to(name)).device for name in ("cpu", "twin", "cpu")] == ["CPU", "TWIN", "CPU"]
    across = jit(lambda x: x.to("twin") * 2)
    with pytest.warns(UserWarning, match="uses CPU and TWIN"):
        assert [across(Tensor([n])).item() for n in range(6)] == [0, 2, 4, 6, 8, 10]


def test_a_guest_does_the_work_and_the_tensors_stay():
    total, step = Tensor([1.0, 2.0]), jit(lambda: total.assign(total * 2))
    with GuestContext("twin"), capture() as report:
        made = (total + Tensor([1.0, 1.0])).realize()
        step(), step()
    assert {kernel.device for kernel in report.kernels} == {"TWIN"}
    assert (made.device, made.tolist(), total.tolist()) == ("CPU", [2, 3], [4, 8])


def test_null_counts_a_model_that_no_memory_would_hold():
    GlobalCounters.reset()
    before = GlobalCounters.mem_used
    with Context(DEV="null"), capture() as report:
        weight = Tensor.empty(2**20, 2**20).realize()
        y = (Tensor(np.ones((1, 2**20), np.float32)) @ weight).relu().realize()
    assert GlobalCounters.mem_used - before >= 2**42
    assert GlobalCounters.global_ops >= 2**41
    assert "on NULL" in str(report) and report.kernels[-1].seconds is None and "no values" in repr(y)
    assert "<html" in report.to_html()
    with pytest.raises(RuntimeError, match="NULL has no values"):
        y.to("cpu").numpy()
