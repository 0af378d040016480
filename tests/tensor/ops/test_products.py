import numpy as np
import pytest
import torch

from nbgrad import Tensor, Variable, dtypes
from nbgrad.compile.ir.op import Op
from tests.oracle import SPECIAL, assert_close, compare, compare_errors, primitives_in, sample


def matmul(a, b):
    return a @ b


@pytest.mark.parametrize(
    "left, right, order",
    [
        ((3, 4), (4, 5), 2),
        ((4,), (4,), 2),
        ((4,), (2, 4, 5), 1),
        ((2, 3, 4), (4,), 1),
        ((2, 3, 4), (4, 5), 1),
        ((2, 1, 3, 4), (3, 4, 2), 2),
        ((1, 1, 1), (1, 1), 1),
        ((3, 0), (0, 2), 1),
        ((0, 3, 4), (1, 4, 2), 1),
        ((37, 67), (67, 71), 1),
    ],
)
def test_matmul(left, right, order):
    compare(matmul, None, left, right, order=order, atol=2e-5)


def test_matmul_of_non_finite_values():
    compare(matmul, None, SPECIAL.reshape(5, 2), SPECIAL[::-1].reshape(2, 5))


@pytest.mark.parametrize("left, right", [((), (3,)), ((2, 3), (4, 2)), ((2, 1), (4, 2)), ((2, 3, 4), (3, 4, 2))])
def test_matmul_errors(left, right):
    compare_errors(matmul, None, left, right, match="shapes")


def test_an_operand_must_be_a_tensor():
    with pytest.raises(TypeError, match="int"):
        Tensor.ones(2) @ 3


def test_operator_forms():
    a, b = sample(3, 3), sample(3, 3, seed=1)
    assert_close(a @ Tensor(b), a @ b)
    assert_close(Tensor(a) @ b, a @ b)
    x = alias = Tensor(a)
    x @= Tensor(b)
    assert_close(alias, a @ b)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_integers_keep_their_dtype_and_wrap(dtype):
    a, b = (sample(3, 3, low=0, high=100, dtype=np.int64, seed=seed).astype(dtype) for seed in (0, 1))
    product = Tensor(a) @ Tensor(b)
    assert product.dtype.name == dtype
    assert_close(product, a @ b)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "fp8e4m3", "fp8e5m2"])
def test_narrow_floats_accumulate_in_32_bits(dtype):
    a, b = Tensor(np.full(4096, 0.25), dtype=dtype), Tensor(np.full(4096, 0.25), dtype=dtype)
    assert (a @ b).dtype == a.dtype
    assert (a @ b).item() == 256


def test_dtypes_promote_or_are_given():
    assert (Tensor([1, 2]) @ Tensor([0.5, 0.25])).item() == 1.0
    big = Tensor([300.0, 300.0], dtype="half")
    assert big.dot(big, dtype=dtypes.float32).item() == 180000
    assert Tensor([100], dtype="int8").matmul(Tensor([100], dtype="int8"), dtype="int32").item() == 10000
    compare(matmul, None, sample(2, 3, dtype=np.float16), sample(3, 2, dtype=np.float16), rtol=1e-3)


def test_linear():
    compare(Tensor.linear, lambda x, w, b: torch.nn.functional.linear(x, w.T, b), (2, 3, 4), (4, 5), (5,))
    compare(Tensor.linear, lambda x, w, b: x * w + b, (2, 4), (4,), (4,))


def test_transposed_operands():
    compare(lambda a, b: a.permute(2, 0, 1) @ b.T, None, (3, 4, 2), (5, 4), order=2, atol=1e-5)


def test_the_gradient_of_a_transposed_weight_is_made_in_the_weights_own_order():
    x, w = Tensor(sample(2, 3)), Tensor(sample(5, 3))
    (gradient,) = (x @ w.T).gradient(w, gradient=Tensor(sample(2, 5)))
    values = primitives_in(gradient)
    assert [value.shape for value in values if value.op is Op.REDUCE] == [w.shape]


def test_each_gradient_is_one_reduction():
    a, b = Tensor(sample(2, 1, 3, 4)), Tensor(sample(5, 4, 6))
    for gradient in (a @ b).gradient(a, b, gradient=Tensor(sample(2, 5, 3, 6))):
        ops = [value.op for value in primitives_in(gradient)]
        assert (ops.count(Op.REDUCE), ops.count(Op.MUL)) == (1, 1)


@pytest.mark.parametrize("length", [1, 5])
def test_variable_sizes(length):
    n = Variable("n", 1, 8).bind(length)
    compare(
        lambda a, b: a[:n, :n] @ b[:n, :, None].transpose(0, 1),
        lambda a, b: a[:length, :length] @ b[:length, :, None].transpose(0, 1),
        (8, 8),
        (8, 3),
    )
