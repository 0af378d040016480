"""Constant folding for shape arithmetic: the values that follow from a model's constants and its tensors' shapes.

Every operator is written once, on tensors. When one needs Python numbers, as Reshape does, the lazy operations behind
them are interpreted here. So they cost no kernel, and are available inside `jit`, which cannot read data.
"""

from __future__ import annotations

import math
from typing import Any
from weakref import WeakKeyDictionary

from numpy.typing import NDArray

from nbgrad.compile.interpret.graph import run_graph
from nbgrad.compile.ir.node import in_order
from nbgrad.compile.ir.op import Op
from nbgrad.tensor import Tensor
from nbgrad.tensor.dtypes import to_dtype
from nbgrad.tensor.mode import mode
from nbgrad.tensor.structure import build, describe
from nbgrad.tensor.tensor import value_in
from nbgrad.tensor.value import Mark, Value

#: Anything with more elements is data.
_LARGEST = 4096
_FROM_OUTSIDE = (Op.INPUT, Op.VARIABLE, Mark.SIZE, Mark.MOVE, Mark.ABSENT)

_constants: WeakKeyDictionary[Value, NDArray[Any]] = WeakKeyDictionary()
_worked_out: WeakKeyDictionary[Value, NDArray[Any]] = WeakKeyDictionary()


def constant(array: NDArray[Any]) -> Tensor:
    """A tensor of values that are part of the model. A single number is compiled into the kernels that use it."""
    dtype = to_dtype(array.dtype)
    tensor = Tensor.full(array.shape, array.item(), dtype=dtype) if array.size == 1 else Tensor(array)
    if array.size <= _LARGEST:
        _constants[value_in(tensor)] = array.copy()
    return tensor


def _may_change(value: Value) -> bool:
    """Whether the function that `jit` is tracing found this value, and so may find another in its place next time."""
    return mode.trace is not None and value.serial < mode.trace.start


def _recalled(value: Value) -> NDArray[Any] | None:
    return _constants.get(value) if value in _constants or _may_change(value) else _worked_out.get(value)


def _is_arithmetic(value: Value) -> bool:
    sizes = [size if isinstance(size, int) else math.inf for size in value.shape]
    return value.op not in _FROM_OUTSIDE and not _may_change(value) and math.prod(sizes) <= _LARGEST


def known(tensor: Tensor) -> NDArray[Any] | None:
    """A tensor's values, unless they depend on data."""
    root = value_in(tensor)
    if (array := _recalled(root)) is not None:
        return array
    values = in_order([root], lambda value: value.inputs if _recalled(value) is None and _is_arithmetic(value) else ())
    given = {value: array for value in values if (array := _recalled(value)) is not None}
    if not all(value in given or _is_arithmetic(value) for value in values):
        return None
    description = describe([root], list(given))
    graph, _ = build(description.rows, description.outputs, (), description.numbers, ())
    (_worked_out[root],) = run_graph(graph, list(given.values()))
    return _worked_out[root]


def read(tensor: Tensor, what: str) -> NDArray[Any]:
    """A tensor's values, for an operator that cannot go on without them. If they depend on data, they are computed."""
    if (array := known(tensor)) is not None:
        return array
    if mode.trace is not None:
        raise RuntimeError(f"{what} depends on data, which a jit function cannot read: call this model outside jit")
    return tensor.numpy()
