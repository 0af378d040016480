"""Arithmetic on booleans, as logic."""

from __future__ import annotations

from nbgrad.compile.ir.dtype import BOOL, UINT8, Family
from nbgrad.compile.ir.node import FALSE, Node
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.rewrite import Rules
from nbgrad.compile.rules.numerics.formulas import bits_of, unequal

booleans = Rules(families=[Family.BOOL])


@booleans.rule(Op.NEG, Op.ABS, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND)
def keep_boolean(node: Node) -> Node | None:
    """-p, |p|, round(p) → p"""
    return node.inputs[0] if node.dtype is BOOL else None


@booleans.rule(Op.ADD, Op.MAX)
def add_booleans(node: Node) -> Node | None:
    """p + q, max(p, q) → p | q"""
    return node.inputs[0] | node.inputs[1] if node.dtype is BOOL else None


@booleans.rule(Op.SUB)
def subtract_booleans(node: Node) -> Node | None:
    """p - q → p ^ q"""
    return node.inputs[0] ^ node.inputs[1] if node.dtype is BOOL else None


@booleans.rule(Op.MUL, Op.MIN, Op.FLOOR_DIV, Op.TRUNC_DIV)
def multiply_booleans(node: Node) -> Node | None:
    """p·q, min(p, q), p // q → p & q"""
    return node.inputs[0] & node.inputs[1] if node.dtype is BOOL else None


@booleans.rule(Op.MOD, Op.REM)
def boolean_remainder(node: Node) -> Node | None:
    """p % q → false"""
    return FALSE if node.dtype is BOOL else None


@booleans.rule(Op.POW)
def boolean_power(node: Node) -> Node | None:
    """pow(p, q) → p | ~q"""
    return node.inputs[0] | ~node.inputs[1] if node.dtype is BOOL else None


@booleans.rule(Op.SHL, Op.SHR)
def shift_boolean(node: Node) -> Node | None:
    """p << q, p >> q → p & ~q"""
    return node.inputs[0] & ~node.inputs[1] if node.dtype is BOOL else None


@booleans.rule(Op.LT, Op.LE)
def order_booleans(node: Node) -> Node | None:
    """p < q → ~p & q, and p ≤ q → ~p | q"""
    p, q = node.inputs
    if p.dtype is not BOOL:
        return None
    return ~p & q if node.op is Op.LT else ~p | q


@booleans.rule(Op.BITCAST)
def bitcast_boolean(node: Node) -> Node | None:
    """bitcast(x, bool) → bits(x) ≠ 0, and bitcast(p, t) → bitcast(uint8(p), t)"""
    (x,) = node.inputs
    if x.dtype is BOOL:
        return x.cast(UINT8).bitcast(node.dtype)
    return unequal(bits_of(x), 0) if node.dtype is BOOL else None
