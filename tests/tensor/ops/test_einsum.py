import numpy as np
import pytest
import torch

from nbgrad import Tensor, Variable
from nbgrad.compile.ir.node import in_order
from nbgrad.compile.ir.size import product
from nbgrad.tensor.tensor import value_in
from tests.oracle import SPECIAL, assert_close, compare, compare_errors, sample


def both(formula):
    return lambda *xs: Tensor.einsum(formula, *xs), lambda *xs: torch.einsum(formula, *xs)


@pytest.mark.parametrize(
    "formula, shapes, order",
    [
        ("ij,jk->ki", [(2, 3), (3, 4)], 1),
        (" b i j , b j K ", [(2, 2, 3), (2, 3, 4)], 0),
        ("ji", [(2, 3)], 0),
        ("ij->", [(2, 3)], 1),
        ("ii", [(3, 3)], 1),
        ("ijiji,j->ji", [(2, 3, 2, 3, 2), (3,)], 1),
        ("i,j", [(2,), (3,)], 1),
        (",i->i", [(), (3,)], 1),
        ("", [()], 0),
        ("...ij,...jk->...ik", [(2, 1, 2, 3), (4, 3, 2)], 1),
        ("i...j,j...", [(2, 3, 4), (4, 3)], 0),
        ("...i->i", [(2, 3, 4)], 0),
        ("ij,jk->ik", [(2, 1), (3, 4)], 1),
        ("ij,kl->il", [(2, 3), (3, 2)], 1),
        ("bi,oij,bj->bo", [(2, 3), (4, 3, 2), (2, 2)], 2),
        ("ij,jk,kl,li", [(2, 3), (3, 4), (4, 2), (2, 2)], 0),
        ("ij,jk", [(2, 0), (0, 3)], 1),
        ("ii->i", [(0, 0)], 0),
    ],
)
def test_einsum(formula, shapes, order):
    compare(*both(formula), *shapes, order=order, atol=1e-4)


def test_a_diagonal_selects():
    compare(*both("ii->i"), SPECIAL[1:].reshape(3, 3))


def test_dtypes_and_a_list_of_operands():
    a = Tensor([100, 100], dtype="int8")
    assert Tensor.einsum("i,i", [a, a]).dtype == a.dtype
    assert Tensor.einsum("i,i", a, a, dtype="int32").item() == 20000
    assert Tensor.einsum("i,i", a, Tensor([0.5, 0.25])).item() == 75


def test_the_result_shares_no_writes():
    x = Tensor([[1, 2]])
    Tensor.einsum("ij->ji", x).assign(0)
    assert x.tolist() == [[1, 2]]


def test_the_cheapest_pair_goes_first():
    matrix, vector = Tensor(sample(20, 20)), Tensor(sample(20))
    for result in (Tensor.einsum("ij,jk,k", matrix, matrix, vector), Tensor.einsum("i,ij,jk", vector, matrix, matrix)):
        assert max(product(value.shape) for value in in_order([value_in(result)], lambda value: value.inputs)) == 400


def test_more_operands_than_are_planned_at_once():
    x = sample(3, low=0.9, high=1.1)
    assert_close(Tensor.einsum(",".join("i" * 20), *[Tensor(x)] * 20), np.sum(x**20))


def test_a_variable_size():
    ours, theirs = both("ij,kj->ik")
    n = Variable("n", 1, 5).bind(3)
    compare(lambda x: ours(x[:n, :n], x[:, :n]), lambda x: theirs(x[:3, :3], x[:, :3]), (5, 5), atol=1e-5)


@pytest.mark.parametrize(
    "formula, shapes, match",
    [
        ("ij,jk", [(2, 3)], "2 terms for 1"),
        ("ijk", [(2, 3)], "names 3 axes"),
        ("i", [(2, 3)], "names 1 axes"),
        ("i1", [(2, 3)], "letters"),
        ("...i...", [(2, 3)], "at most one"),
        ("ij->i->j", [(2, 3)], "letters"),
        ("ij->ik", [(2, 3)], "k is in no operand"),
        ("ij->ii", [(2, 3)], "i appears twice"),
        ("ii", [(1, 3)], "different sizes"),
        ("ij,jk", [(2, 3), (4, 2)], "j has both the sizes 3 and 4"),
        ("...,...", [(2,), (3,)], "sizes 2 and 3"),
        ("i", [], "at least one"),
    ],
)
def test_errors(formula, shapes, match):
    compare_errors(*both(formula), *shapes, match=match)


def test_a_sum_of_one_integer_operand_does_not_wrap():
    assert Tensor.einsum("i->", Tensor.arange(100_000)).item() == 4_999_950_000
    assert Tensor.einsum("ij->i", Tensor.full((1, 4), 200, dtype="uint8")).tolist() == [800]
