"""The exact float operations that machines lack: extremes in which NaN wins, and division that rounds down."""

from __future__ import annotations

import math

from nbgrad.compile.ir.dtype import Family
from nbgrad.compile.ir.node import Node
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.rewrite import Rules
from nbgrad.compile.rules.numerics.formulas import equal, is_nan, sign_bit, unequal

floats = Rules(families=[Family.FLOAT])


@floats.rule(Op.MAX, Op.MIN)
def extreme_with_constant(node: Node) -> Node | None:
    """max(x, c) → where(x < c, c, x), which lets a NaN x through; min likewise"""
    if node.dtype.is_float:
        for x, limit in (node.inputs, node.inputs[::-1]):
            if limit.is_constant and not math.isnan(limit.value):
                return _extreme(node.op, x, limit)
    return None


@floats.rule(Op.MAX, Op.MIN)
def extreme_with_nan(node: Node) -> Node | None:
    """max(a, b) → where(b ≠ b, b, where(a < b, b, a)); min likewise"""
    a, b = node.inputs
    return is_nan(b).where(b, _extreme(node.op, a, b)) if node.dtype.is_float else None


def _extreme(op: Op, a: Node, b: Node) -> Node:
    """The larger or the smaller, and `a` if either is NaN."""
    return (a < b if op is Op.MAX else a > b).where(b, a)


@floats.rule(Op.MOD)
def floor_float_remainder(node: Node) -> Node | None:
    """a % b → rem(a, b), plus b where their signs differ"""
    if not node.dtype.is_float:
        return None
    a, b = node.inputs
    remainder = a.apply(Op.REM, b)
    return _signs_differ(remainder, b).where(remainder + b, remainder)


@floats.rule(Op.FLOOR_DIV)
def floor_float_quotient(node: Node) -> Node | None:
    """a // b → the whole number nearest to (a - a % b) / b

    floor(a / b) would be wrong where the division rounds up to a whole number: 1 // 0.1 is 9.
    """
    if not node.dtype.is_float:
        return None
    a, b = node.inputs
    remainder = a.apply(Op.REM, b)
    truncated = (a - remainder) / b
    quotient = _signs_differ(remainder, b).where(truncated - 1, truncated)
    below = quotient.apply(Op.FLOOR)
    nearest = (quotient - below > 0.5).where(below + 1, below)
    zero = sign_bit(a / b).bitcast(node.dtype)
    return equal(b, 0).where(a / b, equal(quotient, 0).where(zero, nearest))


def _signs_differ(remainder: Node, divisor: Node) -> Node:
    return unequal(remainder, 0) & ((remainder < 0) ^ (divisor < 0))
