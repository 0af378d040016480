"""Scalar expressions as the C family spells them.

Signed overflow is undefined in C, and small integers are promoted, so a tensor's integers are computed as unsigned and
cast back. Indices never overflow, so they are written plainly, in 32 bits wherever their bounds allow.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from nbgrad.compile.ir.dtype import BOOL, FLOAT32, INDEX, INT32, INT64, UINT8, UINT32, UINT64, DType, Number
from nbgrad.compile.ir.kernel import Array
from nbgrad.compile.ir.node import Node
from nbgrad.compile.ir.op import COMPARISONS, Op
from nbgrad.compile.rules.numerics.formulas import UNSIGNED
from nbgrad.compile.target import Target

# How tightly things bind. The bitwise signs get brackets wherever they meet another sign, as WGSL demands.
LOOSEST, BITWISE, COMPARISON, SUM, PRODUCT, PREFIX, ATOM = range(7)
# fmt: off
SIGNS = {
    Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.TRUNC_DIV: "/", Op.REM: "%", Op.AND: "&", Op.OR: "|",
    Op.XOR: "^", Op.SHL: "<<", Op.SHR: ">>", Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!=",
}
_BINDINGS = {"+": SUM, "-": SUM, **dict.fromkeys("*/%", PRODUCT), **dict.fromkeys(("<", "<=", "==", "!="), COMPARISON)}
_FUNCTIONS = {Op.ABS: "fabs", Op.ROUND: "rint", Op.REM: "fmod"}
# fmt: on
_LOGICAL = {Op.AND: "&&", Op.OR: "||", Op.XOR: "!=", Op.EQ: "==", Op.NE: "!="}
OVERFLOWING = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.SHL})


class Text(NamedTuple):
    text: str
    binding: int = ATOM

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


def call(function: str, *arguments: Text) -> Text:
    return Text(f"{function}({', '.join(argument.text for argument in arguments)})")


def prefixed(sign: str, operand: Text) -> Text:
    return Text(sign + operand.within(ATOM), PREFIX)


def held_in(node: Node) -> DType:
    """The type that holds a node's value. A narrow float is held as its bits."""
    if node.dtype is INDEX:
        return INT32 if node.bounds.within(1 - 2**31, 2**31 - 1) else INT64
    return UNSIGNED[node.dtype.itemsize] if node.dtype.is_narrow_float else node.dtype


def stored_as(dtype: DType) -> DType:
    """The type of an array's elements."""
    return UNSIGNED[dtype.itemsize] if dtype.is_narrow_float or dtype is BOOL else INT64 if dtype is INDEX else dtype


def passed_as(variable: Node) -> DType:
    """The type of a variable's argument, which whatever launches the kernel must match."""
    return UINT8 if variable.dtype is BOOL else held_in(variable)


class ExpressionWriter(ABC):
    """`names` holds what is in scope, and `helpers` the functions that the source needs above it."""

    types: dict[DType, str]
    suffixes: dict[DType, str]  # of literals
    casts_by_call = False  # `int(x)`, not `(int)x`
    has_min_and_max = False  # for integers of 32 bits and more
    float32_suffix = "f"  # of functions: `sqrtf`

    def __init__(self, target: Target) -> None:
        self.target = target
        self.names: dict[Node | Array, str] = {}
        self.helpers: dict[str, str] = {}

    @abstractmethod
    def bitcast(self, value: Text, old: DType, new: DType) -> Text:
        """Between a float and an integer of its size."""

    def type_of(self, node: Node) -> str:
        return self.types[held_in(node)]

    def helper(self, name: str, definition: str, *arguments: Text) -> Text:
        self.helpers[name] = definition.strip()
        return call(name, *arguments)

    def repeats_operands(self, node: Node) -> bool:
        """Whether a node's text has its operands' more than once, so that they had better have names."""
        return node.op is Op.LANE

    def spell(self, node: Node, operands: list[Text]) -> Text:
        op, held = node.op, held_in(node)
        if held in self.target.lacks:
            raise TypeError(
                f"{self.target.name} has no {held.name}, which a step of this kernel uses. "
                "Cast to a dtype that it has, or compute that step on another device."
            )
        if op is Op.CONSTANT:
            return self.constant(node)
        if op is Op.READ:
            return self.read(node, operands[0])
        old = held_in(node.inputs[-1])
        if op is Op.CAST:
            if node.dtype.is_narrow_float or node.inputs[0].dtype.is_narrow_float:
                return self.convert_float16(node, operands[0])
            return self.converted(operands[0], old, held)
        if op is Op.BITCAST:
            return (self.bitcast if old.is_float or held.is_float else self.converted)(operands[0], old, held)
        if node.inputs[-1].dtype is INDEX:
            return self.index_operation(node, operands)
        if op is Op.WHERE:
            return self.select(*operands)
        if old is BOOL:
            return prefixed("!", operands[0]) if op is Op.NOT else self.infix(operands[0], _LOGICAL[op], operands[1])
        if op in COMPARISONS:
            return self.infix(operands[0], SIGNS[op], operands[1])
        return self.float_operation(node, operands) if held.is_float else self.integer_operation(op, held, operands)

    def constant(self, node: Node) -> Text:
        if node.dtype.is_narrow_float:
            return self.literal(int(np.array(node.value, node.dtype.numpy).view(held_in(node).numpy)), held_in(node))
        return self.literal(node.value, held_in(node))

    def literal(self, value: Number, dtype: DType) -> Text:
        suffix = self.suffixes.get(dtype, "")
        if dtype is BOOL:
            return Text("true" if value else "false")
        if not math.isfinite(value):
            return self.unbounded(value, dtype)
        if dtype in (INT32, INT64) and value == dtype.lowest:  # its magnitude is no literal
            return Text(f"{value + 1}{suffix} - 1{suffix}", SUM)
        digits = str(dtype.numpy.type(value)) if dtype.kind != "unsigned" or value < 4096 else hex(int(value))
        return Text(digits + suffix, PREFIX if digits.startswith("-") else ATOM)

    def unbounded(self, value: float, dtype: DType) -> Text:
        text = Text("NAN" if math.isnan(value) else "INFINITY")
        return self.converted(prefixed("-", text) if value < 0 else text, FLOAT32, dtype)

    def read(self, node: Node, address: Text) -> Text:
        return Text(f"{self.names[node.argument(Array)]}[{address.text}]")

    def infix(self, left: Text, sign: str, right: Text) -> Text:
        if sign in ("&&", "||"):
            return Text(f"{left.within(COMPARISON)} {sign} {right.within(COMPARISON)}", BITWISE)
        if (binding := _BINDINGS.get(sign)) is None:
            return Text(f"{left.within(PREFIX)} {sign} {right.within(PREFIX)}", BITWISE)
        return Text(f"{left.within(binding + (binding == COMPARISON))} {sign} {right.within(binding + 1)}", binding)

    def select(self, condition: Text, chosen: Text, otherwise: Text) -> Text:
        return Text(f"{condition.within(BITWISE)} ? {chosen.within(BITWISE)} : {otherwise.within(BITWISE)}", LOOSEST)

    def converted(self, value: Text, old: DType, new: DType) -> Text:
        if old is new:
            return value
        if new is BOOL:
            return self.infix(value, "!=", self.literal(0, old))
        if new.is_integer and value.text.isdigit() and int(value.text) <= new.highest:
            return self.literal(int(value.text), new)
        return Text(f"({self.types[new]}){value.within(PREFIX)}", PREFIX)

    def convert_float16(self, node: Node, value: Text) -> Text:
        """To or from float32, where the target says that it can."""
        raise NotImplementedError

    def float_operation(self, node: Node, operands: list[Text]) -> Text:
        op = node.op
        if op is Op.NEG:
            return prefixed("-", operands[0])
        if op in SIGNS and op is not Op.REM:
            return self.infix(operands[0], SIGNS[op], operands[1])
        return call(_FUNCTIONS.get(op, op.name.lower()) + self.float32_suffix * (node.dtype is FLOAT32), *operands)

    def index_operation(self, node: Node, operands: list[Text]) -> Text:
        widest = INT64 if INT64 in map(held_in, (node, *node.inputs)) else INT32
        pairs = zip(node.inputs, operands, strict=True)
        operands = [self.converted(text, held_in(x), widest) if x.dtype is INDEX else text for x, text in pairs]
        result = self.select(*operands) if node.op is Op.WHERE else self.plain_operation(node.op, widest, operands)
        return result if node.dtype is BOOL else self.converted(result, widest, held_in(node))

    def plain_operation(self, op: Op, dtype: DType, operands: list[Text]) -> Text:
        """The language's own operation on integers."""
        if op in (Op.NEG, Op.NOT):
            return prefixed("-" if op is Op.NEG else "~", operands[0])
        if op in SIGNS:
            return self.infix(operands[0], SIGNS[op], operands[1])
        return self.integer_function(op, dtype, operands)

    def integer_function(self, op: Op, dtype: DType, operands: list[Text]) -> Text:
        """min, max or abs. C has none that fits every type, and its abs of the lowest integer is undefined."""
        if self.has_min_and_max and op is not Op.ABS and dtype.bits >= 32:
            return call(op.name.lower(), *operands)
        kind, name = self.types[dtype], f"{op.name.lower()}_{dtype.name}"
        if op is Op.ABS:
            negated = self.integer_operation(Op.NEG, dtype, [Text("a")]).text
            return self.inline(name, kind, f"{kind} a", f"a < 0 ? {negated} : a", *operands)
        result = "a < b ? a : b" if op is Op.MIN else "a < b ? b : a"
        return self.inline(name, kind, f"{kind} a, {kind} b", result, *operands)

    def inline(self, name: str, kind: str, parameters: str, result: str, *arguments: Text) -> Text:
        return self.helper(name, f"static inline {kind} {name}({parameters}) {{ return {result}; }}", *arguments)

    def integer_operation(self, op: Op, dtype: DType, operands: list[Text]) -> Text:
        if op in OVERFLOWING:
            unsigned = UINT64 if dtype.bits == 64 else UINT32
            operands = [self.converted(operand, dtype, unsigned) for operand in operands]
            return self.converted(self.plain_operation(op, unsigned, operands), unsigned, dtype)
        result = self.plain_operation(op, dtype, operands)
        return self.converted(result, INT32, dtype) if op is Op.NOT and dtype.bits < 32 else result
