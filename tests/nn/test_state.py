import copy
import logging
import pickle
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from nbgrad import Tensor, jit, nn
from nbgrad.nn.state import get_parameters, get_state_dict, load_state_dict


@dataclass(slots=True)
class Slotted:
    w: Tensor


def test_names():
    w = Tensor([1.0])
    model = SimpleNamespace(
        layers=[Tensor.relu, nn.Linear(1, 1, bias=False)],
        table={"a": w, 3: (w, None)},
        pair=namedtuple("Pair", "left right")(w, "text"),
        slotted=Slotted(w),
        other=[np, Tensor, np.zeros(3), logging.getLogger(), w.dtype],
    )
    model.child = SimpleNamespace(parent=model, w=w)
    names = ["layers.1.weight", "table.a", "table.3.0", "pair.left", "slotted.w", "child.w"]
    assert list(get_state_dict(model)) == names
    assert list(get_state_dict(model, "net.")) == [f"net.{name}" for name in names]
    assert list(get_state_dict(w, "w.")) == ["w"]
    assert len(get_parameters(model)) == 2


def test_a_name_is_never_taken_twice():
    with pytest.raises(ValueError, match=r"'a\.b'"):
        get_state_dict({"a.b": Tensor(1), "a": {"b": Tensor(2)}})


def test_a_jitted_method_adds_no_names_and_follows_a_load():
    model = SimpleNamespace(w=Tensor([1.0]))
    model.forward = jit(lambda x: x * model.w)
    assert [model.forward(Tensor([2.0])).item() for _ in range(3)] == [2, 2, 2]
    assert list(get_state_dict(model)) == ["w"]
    load_state_dict(model, {"w": Tensor([5.0])})
    assert model.forward(Tensor([2.0])).item() == 10


def test_loading_keeps_the_tensor_its_dtype_and_its_views():
    w = Tensor([[0.0, 0.0]], requires_grad=True)
    view, source = w.T, Tensor([[1, 2]], dtype="half")
    assert load_state_dict({"w": w}, {"w": source})[0] is w
    assert w.is_realized and w.requires_grad and w.dtype.name == "float32" and view.tolist() == [[1], [2]]


def test_the_model_and_the_state_dict_share_no_writes():
    w, source = Tensor([0.0]), Tensor([1.0])
    load_state_dict({"w": w}, {"w": source})
    w += 1
    assert (w.item(), source.item()) == (2, 1)


def test_a_model_can_be_loaded_from_its_own_tensors():
    a, b = Tensor([1.0]), Tensor([2.0])
    load_state_dict({"a": a, "b": b}, {"a": b, "b": a})
    assert (a.item(), b.item()) == (2, 1)


def test_options(capsys):
    model = {"a": Tensor([0.0]), "b": Tensor(0.0), "c": Tensor([0.0])}
    state = {"a": Tensor([1.0]) + 1, "b": np.array([3.0]), "extra": Tensor(0)}
    load_state_dict(model, state, strict=False, verbose=False, consume=True, realize=False)
    assert list(state) == ["extra"] and not model["a"].is_realized and capsys.readouterr().err == ""
    assert [x.item() for x in model.values()] == [2, 3, 0]
    load_state_dict(model, {"a": Tensor([1.0])}, strict=False)
    assert "not in the state dict: b, c" in capsys.readouterr().err


@pytest.mark.parametrize("realize", [True, False])
def test_a_tied_weight_that_is_given_two_values_is_refused(recwarn, realize):
    model, options = dict.fromkeys("ab", Tensor.zeros(2)), {"verbose": False, "realize": realize}
    load_state_dict(model, {"a": Tensor([7.0, np.nan]), "b": Tensor([7.0, np.nan])}, **options)
    differing = {"a": Tensor([1.0, 2.0]), "b": Tensor([1.0, 3.0])}
    with pytest.raises(RuntimeError, match="a and b are one tensor in the model, but differ"):
        load_state_dict(model, differing, **options)
    assert not recwarn and model["a"][0].item() == 7
    with pytest.warns(UserWarning, match="a and b are one tensor in the model, but differ"):
        load_state_dict(model, differing, strict=False, **options)
    assert model["b"].tolist() == [1, 2]


def test_a_tied_weight_needs_one_name():
    w = Tensor([0.0])
    load_state_dict({"embed": w, "head": w}, {"head": Tensor([4.0])})
    assert w.item() == 4


def test_an_unused_name_is_a_warning():
    with pytest.warns(UserWarning, match="has no extra"):
        load_state_dict({"w": Tensor(0)}, {"w": Tensor(1), "extra": Tensor(1)})


@pytest.mark.parametrize(
    "second, match",
    [
        ({"B": Tensor([1.0])}, "has no b.*lacks: B"),
        ({"b": Tensor([1.0])}, r"b has the shape \(1,\) in the state dict, but \(2,\)"),
        ({"b": "text"}, "b in the state dict is str"),
    ],
)
def test_a_failed_load_changes_nothing(second, match):
    model, state = {"a": Tensor([0.0]), "b": Tensor([0.0, 0.0])}, {"a": Tensor([1.0]), **second}
    with pytest.raises(RuntimeError, match=match):
        load_state_dict(model, state, consume=True)
    assert model["a"].item() == 0 and len(state) == 2


def test_a_load_inside_jit_is_replayed():
    online, target = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)

    @jit
    def copy_and_apply(x):
        load_state_dict(target, get_state_dict(online), verbose=False)
        return target(x)

    x = Tensor([2.0])
    Tensor.realize(online.weight, target.weight)
    for weight in (1, 2, 3):
        online.weight.assign(weight)
        assert (copy_and_apply(x).item(), target.weight.item()) == (2 * weight, weight)
    assert copy_and_apply.trace_count == 1


#: What users have saved. These names and meanings must load in every later release.
VERSION_1 = {
    "optimizer.params.0": [4.0],
    "optimizer.lr": [0.25],
    "optimizer.initial_lr": [1.0],
    "optimizer.version": 1,
    "steps": 2,
    "version": 1,
}
ADAM_VERSION_1 = {"optimizer.m.0": [1.0], "optimizer.v.0": [1.0], "optimizer.steps": [1]}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("make", "state", "expected"),
    [
        (lambda w: nn.optim.SGD([w], momentum=0.5), {"optimizer.velocity.0": [2.0]}, 4 - 0.25 * 2),
        (lambda w: nn.optim.Adam([w], b1=0.5, b2=0.5), ADAM_VERSION_1, 4 - 0.25 * (4 / 3) ** 0.5),
    ],
)
def test_a_checkpoint_of_version_1_resumes(make, state, expected):
    w = Tensor([0.0])
    scheduler = nn.lr_scheduler.StepLR(make(w), step_size=1, gamma=0.5)
    load_state_dict(scheduler, {name: Tensor(x) for name, x in (VERSION_1 | state).items()}, verbose=False)
    w.sum().backward()
    scheduler.optimizer.step()
    scheduler.step()
    assert (w.item(), scheduler.optimizer.lr.item()) == pytest.approx((expected, 0.125))


@pytest.mark.parametrize("strict", [True, False])
def test_a_later_version_is_refused(strict):
    optimizer = copy.deepcopy(pickle.loads(pickle.dumps(nn.optim.SGD([Tensor([1.0])]))))
    with pytest.raises(RuntimeError, match="version is 2 in the state dict, but this nbgrad reads version 1"):
        load_state_dict(optimizer, {"version": Tensor(2), "params.0": Tensor([5.0])}, strict)
    assert (optimizer.params[0].item(), optimizer.version.item()) == (1, 1)
