"""A value: one recorded operation, which becomes a buffer when it is realised.

Recording must be cheap, so values are not interned and nothing rewrites them. They become nodes only when the compiler
has not seen their graph before.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
import sys
from enum import Enum, auto
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any
from weakref import ref

from nbgrad.compile.ir.dtype import BOOL, DType
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.size import Shape
from nbgrad.devices.buffer import Buffer
from nbgrad.devices.site import Site

if TYPE_CHECKING:
    from nbgrad.tensor.history import History
    from nbgrad.tensor.lineage import Cut


class Mark(Enum):
    """What a value or a history can be, besides an operation of the graph. The compiler sees none of these."""

    __hash__ = object.__hash__

    # These pass their first input through.
    COPY = auto()
    DETACH = auto()
    CUSTOM = auto()  # its argument is the rule that gives its other inputs their gradients

    MOVE = auto()  # its input, at the `Destination` that is its argument
    SIZE = auto()  # its argument, a symbolic size, as a number
    ABSENT = auto()  # cannot be computed; its argument says why

    # Where a history starts.
    PARAMETER = auto()
    GIVEN = auto()  # an operand that wants no gradient


#: Operations whose result has the same bytes as their first input.
SAME_BYTES = frozenset({Mark.COPY, Mark.DETACH, Mark.CUSTOM, Op.RESHAPE, Op.CONTIGUOUS, Op.FUSE})

#: Numbers values and realisations alike, so that any two can be put in order.
tick = itertools.count(1).__next__

_INPUT = Op.INPUT
_TENSOR_PACKAGE = os.path.dirname(__file__) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
#: No line of these is the user's. contextlib is what calls a function that `no_grad` or `Context` decorates.
_PASSED_OVER = (_PACKAGE, contextlib.__file__)
#: A network's own lines say more than the one that called it.
_MODELS = _PACKAGE + "models" + os.sep


class Value:
    """An immutable tensor. Realising makes it an INPUT with a `buffer`, which it alone owns, and drops its `inputs`."""

    __slots__ = (
        "__weakref__",
        "arg",
        "buffer",
        "code",
        "consumed",
        "cut",
        "device",
        "dtype",
        "history",
        "inputs",
        "method",
        "offset",
        "op",
        "serial",
        "shape",
    )

    def __init__(
        self, op: Op | Mark, dtype: DType, shape: Shape, inputs: tuple[Value, ...], arg: Any, device: str
    ) -> None:
        self.op = op
        self.dtype = dtype
        self.shape = shape
        self.inputs = inputs
        self.arg = arg
        self.device = device
        self.buffer: Buffer | None = None
        self.history: ref[History] | None = None
        self.consumed = 0  # when a realisation first read it
        self.cut: Cut | None = None  # set by the realisation that dropped its inputs
        self.serial = tick()

        frame: FrameType | None = sys._getframe(1)
        method: CodeType | None = None
        code: CodeType | None = None
        while frame is not None:
            code = frame.f_code
            if code.co_filename.startswith(_TENSOR_PACKAGE):
                method = code
            elif not code.co_filename.startswith(_PASSED_OVER) or code.co_filename.startswith(_MODELS):
                break
            frame = frame.f_back
        self.code, self.method = code, method
        self.offset = frame.f_lasti if frame else 0

    @property
    def site(self) -> Site:
        return Site(self.code, self.offset, self.method.co_name if self.method else "", self.serial)

    @property
    def owner(self) -> Value | None:
        """The value whose buffer holds this one's elements, if they have been computed."""
        value = self
        while value.op in SAME_BYTES:
            value = value.inputs[0]
        return None if value.buffer is None else value

    def make_contiguous(self) -> None:
        """Move this value's operation beneath a CONTIGUOUS, so that all who read it, old and new, read it stored."""
        if self.op is not Op.CONTIGUOUS and self.owner is None:
            self.op, self.inputs, self.arg = Op.CONTIGUOUS, (copy.copy(self),), None


def users_site() -> Site:
    """The user's line that is running."""
    return Value(Mark.ABSENT, BOOL, (), (), None, "").site


def stored(buffer: Buffer, dtype: DType, shape: Shape, device: str) -> Value:
    """The value that owns a buffer."""
    value = Value(Op.INPUT, dtype, shape, (), None, device)
    value.buffer = buffer
    return value


def stored_at(site: tuple[Any, ...], buffer: Buffer | None, dtype: DType, shape: Shape, device: str) -> Value:
    """`stored`, without the search for the user's line. `site` is an earlier value's code, method and offset."""
    value = object.__new__(Value)
    value.op, value.dtype, value.shape = _INPUT, dtype, shape
    value.inputs, value.device, value.buffer = (), device, buffer
    value.arg = value.history = value.cut = None
    value.consumed, value.serial = 0, tick()
    value.code, value.method, value.offset = site
    return value
