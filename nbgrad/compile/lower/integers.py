"""Integer legalisation and narrowing: from exact index arithmetic to what a machine's integers do.

Indices divide as Python's do, rounding down, and machines round toward zero. The two agree unless a sign is negative,
and an index's bounds usually show that none is:

    i // 4       →    trunc_div(i, 4)                          when i ≥ 0
    i // 4       →    trunc_div(i, 4) - (rem(i, 4) < 0)        otherwise

A vector of indices is then narrowed from 64 bits to 32 where its bounds allow, since twice as many fit a register.
"""

from __future__ import annotations

from functools import lru_cache

from nbgrad.compile.ir.dtype import INDEX, INT32, Family
from nbgrad.compile.ir.kernel import Write
from nbgrad.compile.ir.loops import Body, map_writes
from nbgrad.compile.ir.node import Node, constant
from nbgrad.compile.ir.op import COMPARISONS, Op
from nbgrad.compile.ir.rewrite import Rules

divisions = Rules(once=True, families=[Family.INDEX])


@divisions.rule(Op.FLOOR_DIV, Op.MOD)
def divide_by_truncating(node: Node) -> Node | None:
    """i // n → trunc_div(i, n), less 1 where that rounded up; and i % n likewise"""
    dividend, divisor = node.inputs
    if node.dtype is not INDEX:
        return None
    raw = Op.TRUNC_DIV if node.op is Op.FLOOR_DIV else Op.REM
    if dividend.bounds.low >= 0 and divisor.bounds.low > 0:
        return dividend.apply(raw, divisor)
    is_zero = divisor.apply(Op.EQ, 0)
    divisor = divisor if divisor.bounds.low > 0 else is_zero.where(1, divisor)
    remainder = dividend.apply(Op.REM, divisor)
    rounded_up = remainder < 0
    if divisor.bounds.low <= 0:
        rounded_up = remainder.apply(Op.NE, 0) & (rounded_up ^ (divisor < 0))
    if node.op is Op.MOD:
        return rounded_up.where(remainder + divisor, remainder)
    quotient = dividend.apply(raw, divisor) - rounded_up.cast(INDEX)
    return quotient if divisor is node.inputs[1] else is_zero.where(0, quotient)


plain_divisions = Rules(once=True, families=[Family.INDEX])


@plain_divisions.rule(Op.FLOOR_DIV, Op.MOD)
def truncate_within_bounds(node: Node) -> Node | None:
    """i // n → trunc_div(i, n) with the same bounds, when i ≥ 0 and n > 0; and i % n likewise

    On a GPU every index is built from such quotients. Their bounds keep the divisions above them plain, and in 32 bits.
    """
    if node.dtype is not INDEX or node.inputs[0].bounds.low < 0 or node.inputs[1].bounds.low <= 0:
        return None
    return Node(Op.TRUNC_DIV if node.op is Op.FLOOR_DIV else Op.REM, INDEX, node.inputs, node.bounds, node.shape)


widths = Rules(once=True, families=[Family.INDEX])


def _fits(index: Node) -> bool:
    return index.bounds.within(-(2**31), 2**31)


@lru_cache(maxsize=4096)
def _narrow(index: Node) -> Node:
    """An index that fits 32 bits, computed in 32 bits as far down as its operands fit too."""
    if index.is_constant:
        return constant(index.value, INT32)
    if index.op is Op.CAST:
        return index.inputs[0].cast(INT32)
    if not index.shape or not all(_fits(operand) for operand in index.inputs if operand.dtype is INDEX):
        return index.cast(INT32)
    operands = tuple(_narrow(operand) if operand.dtype is INDEX else operand for operand in index.inputs)
    return Node(index.op, INT32, operands, index.arg, index.shape)


@widths.rule(Op.CAST, Op.READ, *COMPARISONS)
def use_narrow_lanes(node: Node) -> Node | None:
    """a vector of indices → a vector of int32, when its bounds allow"""
    kept, indices = (node.inputs[:2], node.inputs[2:]) if node.op is Op.READ else ((), node.inputs)
    if not node.shape or not indices or not all(index.dtype is INDEX and _fits(index) for index in indices):
        return None
    narrowed = tuple(map(_narrow, indices))
    return narrowed[0].cast(node.dtype) if node.op is Op.CAST else node.with_inputs(kept + narrowed)


def narrow_offsets(body: Body) -> Body:
    """Give a scattered store its lanes' offsets in 32 bits, where they fit."""

    def narrowed(write: Write) -> Write:
        return write._replace(position=tuple(_narrow(at) if at.shape and _fits(at) else at for at in write.position))

    return map_writes(body, narrowed)
