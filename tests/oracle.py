"""Compares nbgrad with PyTorch: values, gradients, second derivatives and errors."""

import numpy as np
import pytest
import torch

from nbgrad import Tensor
from nbgrad.compile.ir.node import walk
from nbgrad.compile.ir.rewrite import Rewriter
from nbgrad.compile.rules.composites import composites
from nbgrad.tensor.structure import build, describe
from nbgrad.tensor.tensor import value_in

SPECIAL = np.array([0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, np.inf, -np.inf, np.nan], np.float32)


def sample(*shape, low=-2.0, high=2.0, dtype=np.float32, seed=0):
    """A reproducible array, uniform from `low` up to `high`."""
    values = np.random.default_rng([seed, *shape]).uniform(low, high, shape)
    return np.asarray(np.floor(values) if np.dtype(dtype).kind in "iu" else values).astype(dtype)


def as_array(value):
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()
    return np.asarray(value)


def assert_close(ours, expected, rtol=1e-5, atol=1e-6, what="value"):
    """Same shape and values, NaNs and infinities included. Integers and bools must be equal."""
    ours, expected = as_array(ours), as_array(expected)
    assert ours.shape == expected.shape, f"{what} has shape {ours.shape}, not {expected.shape}"
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(ours, expected, err_msg=what)
    else:
        np.testing.assert_allclose(ours, expected, rtol=rtol, atol=atol, err_msg=what)


def compare(ours, theirs, *inputs, order=1, rtol=1e-5, atol=1e-6):
    """Check `ours` on Tensors against `theirs` on torch tensors; None means the same function.

    An input is an array, or a shape to draw float32 for. A function returns a tensor or a sequence of them. `order`
    is how many times to differentiate with respect to the float inputs: 0, 1 or 2. Everything is realised in one
    schedule. Float dtypes must match; integer ones need only both be integers, since our indices are int32.
    """
    arrays = [sample(*x, seed=i) if isinstance(x, tuple) else np.asarray(x) for i, x in enumerate(inputs)]
    tracked = [order > 0 and array.dtype.kind == "f" for array in arrays]
    mine = [Tensor(array, requires_grad=flag) for array, flag in zip(arrays, tracked, strict=True)]
    others = [torch.tensor(array.copy(), requires_grad=flag) for array, flag in zip(arrays, tracked, strict=True)]
    pairs = list(zip(_listed(ours(*mine)), _listed((theirs or ours)(*others)), strict=True))
    checks = [("value", *pair) for pair in pairs]
    mine, others = ([x for x, flag in zip(side, tracked, strict=True) if flag] for side in (mine, others))
    for degree in range(1, order + 1):
        pairs = [(a, b) for a, b in pairs if b.requires_grad]
        if not pairs:
            break
        weights = [sample(*b.shape, low=0.5, high=1.5, seed=100 * degree + i) for i, (_, b) in enumerate(pairs)]
        loss = sum((a * Tensor(w).cast(a.dtype)).sum() for (a, _), w in zip(pairs, weights, strict=True))
        reference = sum((b * torch.tensor(w).to(b.dtype)).sum() for (_, b), w in zip(pairs, weights, strict=True))
        expected = torch.autograd.grad(reference, others, create_graph=degree < order, materialize_grads=True)
        pairs = list(zip(loss.gradient(*mine, materialize_grads=True), expected, strict=True))
        checks += [(f"derivative {degree} for float input {i}", *pair) for i, pair in enumerate(pairs)]
    Tensor.realize(*[a for _, a, _ in checks])
    for what, a, b in checks:
        if b.dtype.is_floating_point or b.dtype == torch.bool:
            assert f"torch.{a.dtype.name}" == str(b.dtype), f"{what} is {a.dtype.name}, not {b.dtype}"
        else:
            assert a.dtype.is_integer, f"{what} is {a.dtype.name}, not {b.dtype}"
        assert_close(a, b, rtol, atol, what)


def compare_errors(ours, theirs, *inputs, match=None):
    """Check that `ours` raises, by the time its value is read, the type of error that `theirs` raises."""
    arrays = [sample(*x) if isinstance(x, tuple) else np.asarray(x) for x in inputs]
    with pytest.raises((RuntimeError, IndexError, ValueError, TypeError)) as expected:
        (theirs or ours)(*map(torch.tensor, arrays))
    kind = RuntimeError if isinstance(expected.value, RuntimeError) else expected.type
    with pytest.raises(kind, match=match):
        Tensor.realize(*_listed(ours(*map(Tensor, arrays))))


def _listed(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def primitives_in(tensor):
    """The nodes of a lazy tensor's graph, with its composites expanded."""
    _, rows, outputs, numbers = describe([value_in(tensor)])
    return walk(map(Rewriter(composites), build(rows, outputs, (), numbers, ())[0].results))
