"""jit: the tensors that a function reads and writes without being given them."""

import gc
import weakref
from collections import OrderedDict, deque
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest

from nbgrad import GlobalCounters, Tensor, jit
from nbgrad.runtime.observers import observing
from nbgrad.tensor.tensor import value_in
from tests.tracing import live_records


def address(tensor):
    return id(value_in(tensor).owner.buffer)


def test_a_closed_over_tensor_is_followed_however_it_changes():
    model = SimpleNamespace(w=Tensor([1, 2]))
    f, x = jit(lambda x: x * model.w), Tensor([10, 10])
    assert f(x).tolist() == [10, 20]
    model.w.assign(Tensor([3, 4]))
    assert f(x).tolist() == [30, 40]
    model.w[0] = 7
    assert f(x).tolist() == [70, 40]
    model.w.replace(Tensor([5, 6]))
    assert f(x).tolist() == [50, 60] and f.trace_count == 1
    model.w.replace(Tensor([0.5, 1.5]))
    assert f(x).tolist() == [5, 15]
    model.w = Tensor([8.0, 9.0])
    assert f(x).tolist() == [80, 90]


class Scaler:
    def __init__(self):
        self.layers = [SimpleNamespace(weights={"w": Tensor(2)})]

    def __call__(self, x):
        return x * self.layers[0].weights["w"]


@pytest.mark.parametrize(
    "wrap",
    [
        jit,
        lambda model: jit(model.__call__),
        lambda model: jit(lambda x: model(x)),
        lambda model: jit(lambda x: model(x)),
        lambda model: jit(jit(model.__call__)),
        lambda model: jit(partial(Scaler.__call__, model)),
        lambda model: partial(jit(lambda given, x: given(x)), model),
    ],
)
def test_a_replaced_tensor_is_noticed_though_the_old_one_lives(wrap):
    model, x = Scaler(), Tensor(10)
    f, (layer,) = wrap(model), model.layers
    old = layer.weights["w"]
    assert f(x).item() == 20
    layer.weights["w"] = Tensor(3)
    assert f(x).item() == 30
    model.layers[0] = SimpleNamespace(weights={"w": Tensor(4)})
    assert f(x).item() == 40
    model.layers = [SimpleNamespace(weights={"w": Tensor(5)})]
    assert f(x).item() == 50
    model.layers[0].weights = {"w": old}
    assert f(x).item() == 20


class Affine:
    def __init__(self, weight, bias=None):
        self.weight, self.bias = weight, bias

    def __call__(self, x):
        return x * self.weight + (0 if self.bias is None else self.bias)


class Adapted(Affine):
    def __call__(self, x):
        return super().__call__(x) + x


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda model: model.layers.append(Tensor.neg), -20),
        (lambda model: setattr(model, "layers", [*model.layers, Affine(Tensor(3))]), 60),
        (lambda model: setattr(model, "layers", [model.layers[0], Tensor.square]), 400),
        (lambda model: model.layers.__setitem__(0, Adapted(model.layers[0].weight)), 30),
        (lambda model: setattr(model.layers[0], "bias", Tensor(1)), 21),
    ],
)
def test_a_change_around_the_same_tensors_is_noticed(change, expected):
    model = SimpleNamespace(layers=[Affine(Tensor(2)), Tensor.relu], steps=0)
    f = jit(lambda x: x.sequential(model.layers))
    for model.steps in range(3):
        assert f(Tensor(10)).item() == 20
    change(model)
    assert (f(Tensor(10)).item(), f(Tensor(10)).item(), f.trace_count) == (expected, expected, 2)


def test_a_new_order_is_noticed():
    layers = OrderedDict(a=Affine(Tensor(2)), b=Affine(Tensor(1), Tensor(1)))
    f = jit(lambda x: x.sequential(list(layers.values())))
    assert f(Tensor(10)).item() == 21
    layers.move_to_end("a")
    assert f(Tensor(10)).item() == 22


def test_tensors_are_followed_through_every_usual_holder():
    @dataclass(slots=True)
    class Slotted:
        w: Tensor

    class Listed(list):
        w = None

    class Shared:
        w = Tensor(1)

        def __call__(self):
            return self.w * enclosed

    slotted, listed, shared, given = Slotted(Tensor(1)), Listed(), Shared(), SimpleNamespace(w=Tensor(1))
    listed.w, enclosed, keyed, queue = Tensor(1), Tensor(1), {(0, 1): Tensor(1)}, deque([Tensor(1)], 1)
    old = [slotted.w, listed.w, Shared.w, given.w, enclosed, keyed[0, 1], queue[0]]
    f = jit(lambda given=given: slotted.w * listed.w * shared() * given.w * keyed[0, 1] * queue[0])
    changes = [partial(setattr, holder, "w") for holder in (slotted, listed, Shared, given)]
    changes += [partial(keyed.__setitem__, (0, 1)), queue.append]
    for count, change in enumerate(changes):
        assert f().item() == 2**count
        change(Tensor(2))
    assert f().item() == 64
    enclosed = Tensor(2)
    assert f().item() == 128 and all(x.item() == 1 for x in old)


def test_buffers_that_are_swapped_outside_need_two_traces():
    grid = SimpleNamespace(now=Tensor([1]), next=Tensor([0]), unused=Tensor([0]))
    step = jit(lambda: grid.next.assign(grid.now * 2))
    for _ in range(6):
        step()
        grid.now, grid.next, grid.unused = grid.next, grid.now, Tensor([0])
    assert (grid.now.item(), step.trace_count) == (64, 2)


@pytest.mark.parametrize("as_attributes", [True, False])
def test_buffers_that_are_swapped_inside_are_swapped_on_every_call(as_attributes):
    now, later = Tensor([1]), Tensor([0])
    grid = SimpleNamespace(now=now, later=later)

    def with_attributes():
        grid.now, grid.later = grid.later.assign(grid.now * 2), grid.now

    def with_names():
        nonlocal now, later
        now, later = later.assign(now * 2), now

    step = jit(with_attributes if as_attributes else with_names)
    with pytest.warns(UserWarning, match=r"changes Python state that it reads \(`(now|later)`, on line"):
        for _ in range(6):
            step()
    assert (grid.now if as_attributes else now).item() == 64


def test_the_ways_to_a_tensor_keep_nothing_alive():
    class Model:
        def __init__(self):
            self.w, self.scale = Tensor(2), lambda x: x * self.w

        @jit
        def __call__(self, x):
            return self.scale(x)

    model = Model()
    assert model(Tensor(3)).item() == 6
    link = weakref.ref(model)
    del model
    gc.collect()
    assert link() is None


def test_the_search_for_tensors_ends_on_rings_data_and_dead_proxies():
    model = SimpleNamespace(w=Tensor(2), data=[[n] for n in range(20_000)], gone=weakref.proxy(Scaler()))
    model.itself = model
    f = jit(lambda x: x * model.w)
    assert [f(Tensor(n)).item() for n in (1, 2)] == [2, 4] and f.trace_count == 1


def test_two_weights_that_start_equal_stay_two():
    w = Tensor([1])
    average = w.clone()
    f = jit(lambda: w * 10 + average)
    assert f().item() == 11
    w.assign(2)
    assert f().item() == 21 and f.trace_count == 1


def test_state_is_updated_in_place():
    state = Tensor([0.0] * 8)
    f, before = jit(lambda x: state.assign(state + x).sum()), address(state)
    assert [f(Tensor(1.0)).item() for _ in range(3)] == [8, 16, 24]
    assert address(state) == before and f.trace_count == 1


def test_a_parameter_is_updated_in_place():
    w = Tensor([1.0, 2.0], requires_grad=True)

    @jit
    def step():
        w.grad = None
        loss = (w * w).sum().backward()
        w.assign(w - 0.25 * w.grad)
        return loss

    overwritten = []
    with observing(lambda launch: overwritten.append(len(launch.plan.memory.overwritten))):
        losses = [step() for _ in range(3)]
    assert [loss.item() for loss in losses] == [5, 1.25, 0.3125] and overwritten == [1, 1, 1]


@pytest.mark.parametrize("hold", [Tensor.clone, lambda x: x * 1, lambda x: x.flip(0), lambda x: (x * 1).realize()])
def test_an_old_value_that_is_still_held_is_not_overwritten(hold):
    state = Tensor([0, 0])
    f = jit(lambda: state.assign(state + 1))
    held = [hold(f()) for _ in range(4)]
    assert [x.tolist() for x in held] == [[n, n] for n in (1, 2, 3, 4)]


def test_swapping_and_copying_state():
    a, b, c = Tensor([1]), Tensor([2]), Tensor([0])

    @jit
    def rotate():
        c.assign(a)
        a.assign(b)
        b.assign(c)

    for expected in ([2, 1, 1], [1, 2, 2], [2, 1, 1]):
        rotate()
        assert [x.item() for x in (a, b, c)] == expected
    b.assign(b + 5).realize()
    assert (c.item(), rotate.trace_count) == (1, 1)


def test_views_of_state_follow_its_writes():
    state = Tensor([[0, 0], [0, 0]])
    first, column = state[0], state.T[1]

    @jit
    def f():
        before = column.sum()
        first.assign(first + 1)
        return before, column.sum()

    for n in range(4):
        assert [x.item() for x in f()] == [n, n + 1]
    assert state.tolist() == [[4, 4], [0, 0]] and column.tolist() == [4, 0] and f.trace_count <= 2


def test_a_write_to_an_argument_reaches_the_caller():
    @jit
    def f(x, y):
        x[1:] += 1
        return x + y

    a, b = Tensor([0, 0]), Tensor([10, 10])
    view = a[1]
    assert (f(a, b).tolist(), f(b, a).tolist(), view.item(), f.trace_count) == ([10, 11], [10, 12], 1, 1)
    assert f(a, a).tolist() == [0, 4]
    assert f(a, a[::-1]).tolist() == [3, 3]
    rows = Tensor.zeros(3, 2, dtype="int32")
    for row in (0, 2, 0):
        f(rows[row], b)
    assert rows.tolist() == [[0, 2], [0, 0], [0, 1]]


def test_replace_inside_leaves_views_behind():
    w = Tensor([1, 2])
    f = jit(lambda: w.replace(w + 1))
    for n in range(3):
        view = w[:1]
        f()
        assert (view.item(), w.tolist()) == (n + 1, [n + 2, n + 3])
    assert f.trace_count == 1


@pytest.mark.parametrize("passed", [False, True])
def test_a_cache_first_made_inside_is_made_once(passed):
    kept = {}

    @jit
    def append(x, given):
        state = given if passed else kept
        if not state:
            state["cache"] = Tensor.zeros(4).contiguous().realize()
        state["cache"].assign(state["cache"][1:].cat(x))
        return state["cache"].sum()

    assert [append(Tensor([float(n)]), kept if passed else None).item() for n in range(1, 6)] == [1, 3, 6, 10, 14]
    assert kept["cache"].tolist() == [2, 3, 4, 5] and append.trace_count == 2


def test_state_that_is_rebound_is_right_and_warns():
    model, seen = SimpleNamespace(h=Tensor([0])), []

    @jit
    def step(x):
        model.h = model.h + x
        seen.append(x)
        return model.h

    with pytest.warns(UserWarning, match="Python of step on every call, because it changes Python state .*`h`"):
        results = [step(Tensor([n])) for n in range(6)]
    assert [x.item() for x in results] == [0, 1, 3, 6, 10, 15] and results[-1] is model.h
    assert [x.item() for x in seen] == list(range(6))


def test_a_change_to_a_given_container_happens_on_every_call():
    @jit
    def swap(pair):
        pair.reverse()
        return pair[0] + 0

    pair = [Tensor(1), Tensor(2)]
    assert [swap(pair).item() for _ in range(3)] == [2, 1, 2]


def test_a_failed_replay_leaves_state_as_it_was():
    table, count = Tensor([1, 2]), Tensor([0])

    @jit
    def look_up(index):
        count.assign(count + 1)
        return table[index]

    for _ in range(2):
        with pytest.raises(IndexError, match=r"index 5 .*test_jit_state"):
            look_up(Tensor([5]))
        assert look_up(Tensor([1])).item() == 2
    assert count.item() == 2


@pytest.mark.parametrize("wrap", [jit, lambda function: function])
def test_an_interrupt_after_the_launch_leaves_every_tensor_new(wrap):
    a, b = Tensor([0]), Tensor([10])
    step = wrap(lambda: a.assign(a + 1).realize(b.assign(b + 1)))

    def interrupt(launch):
        raise KeyboardInterrupt

    for count in (1, 2):
        with pytest.raises(KeyboardInterrupt), observing(interrupt):
            step()
        assert (a.item(), b.item()) == (count, 10 + count)


def test_writes_before_an_error_in_the_function_stand():
    count = Tensor([0])

    @jit
    def f():
        count.assign(count + 1)
        raise KeyError

    for _ in range(2):
        with pytest.raises(KeyError):
            f()
    assert count.item() == 2


def test_memory_is_flat_over_many_replays():
    w, mean, total = Tensor([1.0, 2.0], requires_grad=True), Tensor.zeros(2), Tensor(0.0)

    @jit
    def step(x):
        w.grad = None
        mean.assign(0.9 * mean + 0.1 * (x * w).detach())
        loss = ((x * w - 1) ** 2).sum().backward()
        w.assign(w - 0.1 * w.grad)
        return loss

    usage = []
    for steps in (10, 2000):
        for _ in range(steps):
            total += step(Tensor([1.0, 0.5])).detach()
        usage.append((live_records(), GlobalCounters.mem_used))
    assert usage[1][0] <= usage[0][0] and usage[1][1] <= usage[0][1] and step.trace_count == 1
    assert w.tolist() == pytest.approx([1, 2])
