"""The one expression node that every level shares, with interval arithmetic and the walk over a graph.

Nodes are immutable and *hash-consed*: building one first looks in a table for a node with the same operation, operands
and argument, and returns that if there is one. So `is` compares whole expressions at no cost, and a subexpression that
is written twice exists once, which gives common subexpression elimination for free.

>>> i = Axis("i", 8).node
>>> i * 2 + 1 is i * 2 + 1
True

Each index also knows its least and greatest value, from `bounds_of`:

>>> (i * 2 + 1).bounds
Bounds(low=1, high=15)
"""

from __future__ import annotations

import math
import struct
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from enum import Enum
from numbers import Real
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from weakref import ref

from nbgrad.compile.ir.dtype import BOOL, INDEX, DType, Number
from nbgrad.compile.ir.op import COMPARISONS, ELEMENTWISE, Op

if TYPE_CHECKING:
    from nbgrad.compile.ir.linear import LinearForm
    from nbgrad.compile.ir.size import Shape, Size

Argument = TypeVar("Argument")
Vertex = TypeVar("Vertex")


class Role(Enum):
    """What the order of an axis's iterations means."""

    __hash__ = object.__hash__

    PARALLEL = "parallel"  # any order, or all at once
    REDUCING = "reducing"  # any order, combined into one value
    ORDERED = "ordered"  # each may read or overwrite what an earlier one wrote


class Axis(NamedTuple):
    """A named range, 0 ≤ position < extent."""

    name: str
    extent: Size
    role: Role = Role.PARALLEL

    @property
    def node(self) -> Node:
        return Node(Op.RANGE, INDEX, (), self)

    @property
    def limit(self) -> int:
        """The largest that the extent can be."""
        return self.extent if isinstance(self.extent, int) else self.extent.node.bounds.high


class Scalar(NamedTuple):
    """What a VARIABLE is. An index has inclusive bounds; `value` is set only until the graph is compiled."""

    name: str
    low: int = 0
    high: int = 0
    value: int | None = None


class Folding(NamedTuple):
    """What a FOLD does: which combiner, over which axes."""

    combiner: Any
    axes: tuple[Axis, ...]
    in_attention: bool = False  # see `ir.graph.AttentionMaximum`
    is_fallback: bool = False  # see `ir.graph.Fallback`


class Bounds(NamedTuple):
    """low ≤ value ≤ high."""

    low: int
    high: int

    def within(self, start: Any, stop: Any) -> bool:
        """Whether start ≤ value < stop."""
        return bool(start <= self.low and self.high < stop)


#: The hash-consing table. Its references are weak, so a node that nothing else holds is freed.
_interned: dict[Hashable, ref[Node]] = {}
_NO_AXES: frozenset[Axis] = frozenset()
_CONSTANT, _INPUTS = Op.CONSTANT, attrgetter("inputs")
#: Passes make the same small expressions again and again, so the latest nodes are kept alive for a while.
_recent: deque[Node] = deque(maxlen=1 << 14)


class _Link(ref):  # type: ignore[type-arg]
    __slots__ = ("key",)
    key: Hashable


def _forget(dead: Any, interned: dict[Hashable, ref[Node]] = _interned) -> None:
    if interned.get(key := dead.key) is dead:
        del interned[key]


class Node:
    """An operation on `inputs`. Its `shape` is a tensor's in a graph, `()` in a formula and `(lanes,)` in a vector."""

    __slots__ = ("__weakref__", "_rank", "arg", "axes", "bounds", "contents", "dtype", "form", "inputs", "op", "shape")

    op: Op
    dtype: DType
    inputs: tuple[Node, ...]
    arg: Hashable  # read it through `argument`, or one of the properties below
    shape: Shape
    axes: frozenset[Axis]  # the axes that its value depends on
    contents: int  # a bit for each operation in it, by family of dtype, so that a pass can tell that it has no work
    bounds: Bounds  # indices only
    form: LinearForm | None  # kept by `linear_form`
    _rank: int | None

    def __new__(
        cls, op: Op, dtype: DType, inputs: tuple[Node, ...] = (), arg: Hashable = None, shape: Shape = ()
    ) -> Node:
        # Floats are told apart by their bits: 0.0 equals -0.0, and NaN does not equal itself.
        key = (op, dtype, inputs, struct.pack("d", arg) if type(arg) is float else arg, shape)
        known = _interned.get(key)
        if known is not None and (node := known()) is not None:
            return node
        node = object.__new__(_Constant if op is _CONSTANT else Node)
        node.op, node.dtype, node.inputs, node.arg, node.shape = op, dtype, inputs, arg, shape
        node.form = node._rank = None
        axes = frozenset((arg,)) if type(arg) is Axis else inputs[0].axes if inputs else _NO_AXES
        contents = op.bits[inputs[0].dtype.family] if inputs else 0
        if op not in COMPARISONS:  # which give booleans, and yet are no arithmetic on them
            contents |= op.bits[dtype.family]
        for operand in inputs:
            contents |= operand.contents
            if operand.axes and not operand.axes <= axes:
                axes = axes | operand.axes if axes else operand.axes
        node.contents = contents
        node.axes = axes.difference(arg.axes) if type(arg) is Folding else axes
        if dtype is INDEX:
            node.bounds = bounds_of(node)
        link = _Link(node, _forget)
        link.key, _interned[key] = key, link
        _recent.append(node)
        return node

    def __reduce__(self) -> tuple[Any, ...]:
        return Node, (self.op, self.dtype, self.inputs, self.arg, self.shape)

    def __repr__(self) -> str:
        from nbgrad.compile.ir.printing.expression import show_expression

        return show_expression(self)

    def __bool__(self) -> bool:
        raise TypeError("a node has no truth value until its kernel runs")

    def argument(self, kind: type[Argument]) -> Argument:
        """The node's argument, which must be a `kind`."""
        assert isinstance(self.arg, kind), f"{self.op.name} has no {kind.__name__}"
        return self.arg

    @property
    def is_constant(self) -> bool:
        return self.op is _CONSTANT

    @property
    def value(self) -> Any:
        """A constant's Python number."""
        assert self.op is _CONSTANT, "only a constant has a value: test is_constant first, or use equals()"
        return self.arg

    @property
    def rank(self) -> int:
        """A number that orders scalar expressions the same way in every process."""
        if self._rank is None:
            spelled = f"{self.op.name}{self.dtype.name}{self.arg!r}{[operand.rank for operand in self.inputs]}"
            self._rank = zlib.crc32(spelled.encode())
        return self._rank

    def equals(self, number: Number) -> bool:
        """Whether this is the constant `number`."""
        return self.op is _CONSTANT and self.arg == number

    def with_inputs(self, inputs: tuple[Node, ...]) -> Node:
        """The same operation on other operands. Arithmetic on a vector is a vector."""
        if inputs == self.inputs:
            return self
        op, shape = self.op, self.shape
        if op in ELEMENTWISE or (not shape and (op is Op.READ or op is Op.WARP_SHUFFLE)):
            shape = _widest(inputs)
        return Node(op, self.dtype, inputs, self.arg, shape)

    def apply(self, op: Op, *others: Node | Number) -> Node:
        """`op(self, *others)`, where a Python number takes this node's dtype."""
        inputs: tuple[Node, ...] = (self,)
        for other in others:
            inputs += (other if isinstance(other, Node) else constant(other, self.dtype),)
        return Node(op, BOOL if op in COMPARISONS else self.dtype, inputs, None, self.shape or _widest(inputs))

    def cast(self, dtype: DType) -> Node:
        return self if dtype is self.dtype else Node(Op.CAST, dtype, (self,), None, self.shape)

    def bitcast(self, dtype: DType) -> Node:
        return self if dtype is self.dtype else Node(Op.BITCAST, dtype, (self,), None, self.shape)

    def where(self, chosen: Node | Number, otherwise: Node | Number) -> Node:
        """`chosen` where this condition holds, else `otherwise`. At least one of them is a node."""
        typed = chosen if isinstance(chosen, Node) else otherwise
        assert isinstance(typed, Node)
        inputs = (self, typed.like(chosen), typed.like(otherwise))
        return Node(Op.WHERE, typed.dtype, inputs, None, _widest(inputs))

    def like(self, other: Node | Number) -> Node:
        """`other` as a node of this one's dtype."""
        return other if isinstance(other, Node) else constant(other, self.dtype)

    def __neg__(self) -> Node:
        return self.apply(Op.NEG)

    def __invert__(self) -> Node:
        return self.apply(Op.NOT)

    def __add__(self, other: Node | Number) -> Node:
        return self.apply(Op.ADD, other)

    def __radd__(self, other: Number) -> Node:
        return self.apply(Op.ADD, other)

    def __sub__(self, other: Node | Number) -> Node:
        return self.apply(Op.SUB, other)

    def __rsub__(self, other: Number) -> Node:
        return self.like(other).apply(Op.SUB, self)

    def __mul__(self, other: Node | Number) -> Node:
        return self.apply(Op.MUL, other)

    def __rmul__(self, other: Number) -> Node:
        return self.apply(Op.MUL, other)

    def __truediv__(self, other: Node | Number) -> Node:
        return self.apply(Op.DIV, other)

    def __rtruediv__(self, other: Number) -> Node:
        return self.like(other).apply(Op.DIV, self)

    def __floordiv__(self, other: Node | int) -> Node:
        return self.apply(Op.FLOOR_DIV, other)

    def __mod__(self, other: Node | int) -> Node:
        return self.apply(Op.MOD, other)

    def __and__(self, other: Node | int) -> Node:
        return self.apply(Op.AND, other)

    def __or__(self, other: Node | int) -> Node:
        return self.apply(Op.OR, other)

    def __xor__(self, other: Node | int) -> Node:
        return self.apply(Op.XOR, other)

    def __lshift__(self, other: Node | int) -> Node:
        return self.apply(Op.SHL, other)

    def __rshift__(self, other: Node | int) -> Node:
        return self.apply(Op.SHR, other)

    def __lt__(self, other: Node | Number) -> Node:
        return self.apply(Op.LT, other)

    def __le__(self, other: Node | Number) -> Node:
        return self.apply(Op.LE, other)

    def __gt__(self, other: Node | Number) -> Node:
        return self.like(other).apply(Op.LT, self)

    def __ge__(self, other: Node | Number) -> Node:
        return self.like(other).apply(Op.LE, self)


class _Constant(Node):
    """It equals its number, so that a rule can ask `node == 2`. Other nodes keep `object`'s comparison, for speed."""

    __slots__ = ()
    __hash__ = Node.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other or (not isinstance(other, Node) and isinstance(other, Real) and bool(self.arg == other))


def _widest(inputs: tuple[Node, ...]) -> Shape:
    for operand in inputs:
        if operand.shape:
            return operand.shape
    return ()


UNKNOWN = Bounds(-(2**63), 2**63 - 1)


def bounds_of(node: Node) -> Bounds:
    """Interval arithmetic: the least and the greatest value of an index, from those of its operands."""
    op, arg = node.op, node.arg
    argument: Any = arg
    if type(arg) is Bounds:  # handed down from the node that this one replaced
        return arg
    if op is _CONSTANT:
        return Bounds(argument, argument)
    if of_two := _INTERVAL_ARITHMETIC.get(op):
        return of_two(*node.inputs[-2].bounds, *node.inputs[-1].bounds)
    if op is Op.RANGE:
        return Bounds(0, max(argument.limit - 1, 0))
    if op is Op.VARIABLE:
        return Bounds(argument.low, argument.high)
    if op is Op.IOTA:
        (lanes,) = node.shape
        return Bounds(0, lanes - 1) if isinstance(lanes, int) else UNKNOWN
    if op is Op.CAST:
        source = node.inputs[0].dtype
        return Bounds(int(source.lowest), int(source.highest)) if source.bits < 64 and not source.is_float else UNKNOWN
    if op in (Op.PACK, Op.LANE):
        return _hull(*(end for operand in node.inputs for end in operand.bounds))
    if op is Op.NEG:
        return Bounds(-node.inputs[0].bounds.high, -node.inputs[0].bounds.low)
    return UNKNOWN


def _hull(*values: int) -> Bounds:
    return Bounds(min(values), max(values))


def _of_quotient(a: int, b: int, c: int, d: int) -> Bounds:
    return Bounds(0, b) if a >= 0 and c >= 0 else _hull(a, b, -a, -b)


def _of_modulo(a: int, b: int, c: int, d: int) -> Bounds:
    return Bounds(0, max(min(b, d - 1) if a >= 0 else d - 1, 0)) if c >= 0 else _hull(c, d, -c, -d)


#: The bounds of an operation whose last two operands are from a to b, and from c to d.
_INTERVAL_ARITHMETIC: dict[Op, Callable[[int, int, int, int], Bounds]] = {
    Op.ADD: lambda a, b, c, d: Bounds(a + c, b + d),
    Op.SUB: lambda a, b, c, d: Bounds(a - d, b - c),
    Op.MUL: lambda a, b, c, d: _hull(a * c, a * d, b * c, b * d),
    Op.MAX: lambda a, b, c, d: Bounds(max(a, c), max(b, d)),
    Op.MIN: lambda a, b, c, d: Bounds(min(a, c), min(b, d)),
    Op.WHERE: _hull,
    Op.FLOOR_DIV: lambda a, b, c, d: _hull(a // c, a // d, b // c, b // d) if c > 0 else _of_quotient(a, b, c, d),
    Op.TRUNC_DIV: _of_quotient,
    Op.MOD: _of_modulo,
    Op.REM: lambda a, b, c, d: _hull(c, d, -c, -d),
}


def constant(number: Number, dtype: DType = INDEX, shape: Shape = ()) -> Node:
    """The constant nearest to `number` that `dtype` holds."""
    return Node(_CONSTANT, dtype, (), number if dtype is INDEX and type(number) is int else dtype.wrap(number), shape)


def iota(lanes: int) -> Node:
    """The vector 0, 1, 2, … of indices."""
    return Node(Op.IOTA, INDEX, (), None, (lanes,))


def lanes_of(node: Node) -> int:
    """How many lanes a vector has. A scalar has one."""
    return node.shape[0] if node.shape else 1  # type: ignore[return-value]


def points(axes: Iterable[Axis]) -> int:
    """How many iterations some nested loops have, at most."""
    return math.prod([axis.limit for axis in axes])


TRUE, FALSE, ZERO = constant(True, BOOL), constant(False, BOOL), constant(0)


def all_of(conditions: Iterable[Node]) -> Node:
    """The conjunction of some conditions."""
    result = TRUE
    for condition in conditions:
        result = condition if result is TRUE else result if condition is TRUE else result & condition
    return result


def conjuncts(condition: Node) -> list[Node]:
    """The conditions that `all_of` would join to make this one."""
    if condition.op is Op.AND:
        return [part for operand in condition.inputs for part in conjuncts(operand)]
    return [] if condition is TRUE else [condition]


def in_order(
    roots: Iterable[Vertex],
    operands: Callable[[Vertex], Sequence[Vertex]],
    stop: Callable[[Vertex], bool] | None = None,
) -> list[Vertex]:
    """A topological order of everything under `roots`: once each, operands first. Any depth will do.

    A vertex at which `stop` holds is listed but not entered.
    """
    order: list[Vertex] = []
    seen: set[Vertex] = set()
    stack: list[tuple[Vertex, Iterator[Vertex]]] = []
    waiting = iter(roots)
    while True:
        for vertex in waiting:
            if vertex not in seen:
                seen.add(vertex)
                if (below := operands(vertex)) and not (stop and stop(vertex)):
                    stack.append((vertex, waiting))
                    waiting = iter(below)
                    break
                order.append(vertex)
        else:
            if not stack:
                return order
            vertex, waiting = stack.pop()
            order.append(vertex)


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """`in_order`, for nodes."""
    return in_order(roots, _INPUTS, stop)
