"""Tensors that go to or come from other libraries, other processes, `copy` and `pickle`."""

import array
import copy
import multiprocessing
import operator
import pickle

import numpy as np
import onnx.parser
import pytest
import torch

import nbgrad
from nbgrad import Context, Op, Tensor, Variable, dtypes, jit, nn, rule, vmap
from nbgrad.compile.ir.dtype import TENSOR_DTYPES
from nbgrad.formats.onnx import OnnxRunner
from nbgrad.models import GPT2, GPT2Config


@pytest.mark.parametrize("dtype", TENSOR_DTYPES, ids=repr)
def test_every_way_in_and_out_keeps_the_dtype(dtype):
    x = Tensor([1, 0], dtype=dtype)
    theirs = torch.from_dlpack(x)
    assert np.asarray(x).dtype == dtype.numpy and str(theirs.dtype) == f"torch.{dtype.numpy.name}"
    for source in (x, np.asarray(x), theirs):
        assert (Tensor(source).dtype, Tensor.from_dlpack(source).dtype) == (dtype, dtype)
        nested = Tensor([[source], (source,)])
        assert nested.dtype is dtype and nested.tolist() == [[x.tolist()]] * 2
    assert Tensor(list(np.asarray(x))).dtype is pickle.loads(pickle.dumps(x)).dtype is dtype


def test_arrays_in_a_list_are_promoted_and_lose_no_digits():
    assert Tensor([np.float64([0.1]), np.float64([1e-300])]).tolist() == [[0.1], [1e-300]]
    assert Tensor([np.int64([2**62 + 1]), [1]]).tolist() == [[2**62 + 1], [1]]
    assert Tensor([np.uint8([1]), np.int8([-1])]).dtype is dtypes.int16
    assert Tensor([np.uint8(1), 0.5]).dtype is dtypes.float32
    assert Tensor(array.array("d", [0.1])).item() == 0.1


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"])
def test_an_array_is_written_in_place_and_otherwise_gives_a_tensor(name):
    a = b = np.array([3.0, 4.0])
    x, plain, in_place = Tensor([1.0, 2.0]), getattr(operator, name), getattr(operator, f"i{name}")
    expected = plain(a, x.numpy()).tolist()
    assert isinstance(plain(a, x), Tensor) and plain(a, x).tolist() == expected
    assert plain(np.float64(3), x).dtype is dtypes.float32
    assert in_place(a, x) is b and b.tolist() == expected


def test_numpys_functions_take_tensors_and_never_write_to_a_copy():
    x = Tensor([0.0, 1.0])
    assert np.exp2(x).tolist() == [1, 2] and np.maximum.reduce(x) == 1 and (np.ones(2) > x).tolist() == [True, False]
    for write in (lambda: np.add(1, 2, out=x), lambda: np.add.at(x, [0], 1)):
        with pytest.raises(TypeError, match="cannot write to a tensor"):
            write()


def test_no_assignment_does_nothing():
    w = Tensor([1.0], requires_grad=True)
    w.data = Tensor([5.0])
    assert (w.item(), (w * w).sum().gradient(w)[0].item(), w.data().readonly) == (5, 10, True)
    for owner, name, error in [
        (w, "data", TypeError),
        (w, "training", AttributeError),
        (Tensor, "no_grad", AttributeError),
    ]:
        with pytest.raises(error, match=name):
            setattr(owner, name, True)


def test_a_dtype_equals_its_name_and_numpys():
    assert dtypes.float32 == "float32" and dtypes.float32 == np.float32 and dtypes.int8 == np.dtype("int8")
    assert dtypes.float32 not in ("float64", np.float64, dtypes.int32, None, 4)


def test_a_deep_copy_keeps_what_pytorchs_does():
    base, w = Tensor([1.0, 2.0, 3.0]), Tensor([1.0], requires_grad=True)
    (w * 3).sum().backward()
    w.tags = ["no decay"]
    view, other, new_base = copy.deepcopy([base[1:], w, base])
    view += 10
    assert (new_base.tolist(), base.tolist()) == ([1, 12, 13], [1, 2, 3])
    (other * 4).sum().backward()
    assert (other.grad.item(), w.grad.item()) == (7, 3) and other.tags == w.tags and other.tags is not w.tags
    assert pickle.loads(pickle.dumps(w)).tags == w.tags


def double(x):
    return x * 2


@rule(Op.NEG)
def idle(node):
    return None


def one_cycle():
    frozen = Tensor([1.0], requires_grad=False)
    return nn.lr_scheduler.OneCycleLR(nn.optim.Adam([Tensor([1.0]), frozen]), 0.1, 9)


MODEL = '<opset_import: ["" : 21]> scale (float[2] x) => (float[2] y) <float[2] w = {2, 2}> { y = Mul(x, w) }'
#: Each makes a public object, and gets something from it or from its copy.
OBJECTS = {
    "jit": (lambda: jit(double), lambda f: f(Tensor(2)).item()),
    "vmap": (lambda: vmap(double), lambda f: f(Tensor([2])).item()),
    "rule": (lambda: idle, lambda made: made.name),
    "variable": (lambda: Variable("n", 1, 9).bind(3) + 1, int),
    "context": (lambda: Context(THREADS=3), lambda block: block(nbgrad.runtime.settings.current)().threads),
    "no_grad": (Tensor.no_grad, lambda block: block(double)(Tensor(1.0, requires_grad=True)).requires_grad),
    "dtypes": (lambda: dtypes.half, id),
    "Device": (lambda: nbgrad.Device, lambda devices: devices.DEFAULT),
    "counters": (lambda: nbgrad.GlobalCounters, lambda counters: counters.kernel_count),
    "scheduler": (one_cycle, lambda scheduler: (scheduler.step(), float(scheduler.optimizer.b1))),
    "quantised": (lambda: nn.quantize(nn.Linear(64, 2), "nf4"), lambda layer: layer(Tensor.ones(64)).tolist()),
    "model": (lambda: GPT2(GPT2Config(vocab_size=9, n_embd=4, n_head=1, n_layer=1)), lambda x: [*x.generate([1], 2)]),
    "onnx": (lambda: OnnxRunner(onnx.parser.parse_model(MODEL)), lambda runner: runner({"x": [1, 2]})["y"].tolist()),
}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])
@pytest.mark.parametrize("name", OBJECTS)
def test_a_public_object_can_be_copied_and_pickled(name, clone):
    make, use = OBJECTS[name]
    thing = make()
    assert use(clone(thing)) == use(thing)


def draw(results):
    results.put(Tensor.rand(1).item())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_draw_their_own_numbers_which_the_seed_fixes():
    def epochs():
        Tensor.manual_seed(1)
        context = multiprocessing.get_context("fork")
        results, found = context.SimpleQueue(), []
        for _ in range(4):
            (worker := context.Process(target=draw, args=(results,))).start()
            found.append(results.get())
            worker.join()
        return [*found, Tensor.rand(1).item()]

    numbers = epochs()
    Tensor.manual_seed(1)
    assert len(set(numbers)) == 5 and numbers[-1] == Tensor.rand(1).item() and numbers == epochs()
