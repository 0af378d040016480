"""The integer operations that machines lack: division that rounds down, and powers."""

from __future__ import annotations

from functools import reduce
from operator import mul

from nbgrad.compile.ir.dtype import BOOL, INTEGERS, Family
from nbgrad.compile.ir.node import Node
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.rewrite import Rules
from nbgrad.compile.rules.numerics.formulas import equal, unequal

integers = Rules(families=[Family.INTEGER, Family.BOOL])


@integers.rule(Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND)
def round_integer(node: Node) -> Node | None:
    """round(n) → n"""
    return node.inputs[0] if node.dtype in INTEGERS else None


@integers.rule(Op.ABS)
def unsigned_magnitude(node: Node) -> Node | None:
    """|n| → n, when n is unsigned"""
    return node.inputs[0] if node.dtype.kind == "unsigned" else None


@integers.rule(Op.FMA)
def split_integer_fma(node: Node) -> Node | None:
    """fma(a, b, c) → a·b + c"""
    a, b, c = node.inputs
    return a * b + c if node.dtype in INTEGERS or node.dtype is BOOL else None


@integers.rule(Op.FLOOR_DIV, Op.MOD)
def divide_by_power_of_two(node: Node) -> Node | None:
    """a // 2ⁿ → a >> n, and a % 2ⁿ → a & (2ⁿ - 1)"""
    a, b = node.inputs
    if node.dtype not in INTEGERS or not b.is_constant or b.value <= 0 or b.value.bit_count() != 1:
        return None
    divisor: int = b.value
    return a >> (divisor.bit_length() - 1) if node.op is Op.FLOOR_DIV else a & (divisor - 1)


@integers.rule(Op.FLOOR_DIV)
def floor_integer_quotient(node: Node) -> Node | None:
    """a // b → trunc_div(a, b), less 1 where that rounded up"""
    if node.dtype not in INTEGERS:
        return None
    a, b = node.inputs
    quotient = a.apply(Op.TRUNC_DIV, b)
    return quotient if node.dtype.kind == "unsigned" else quotient - _rounded_up(a, b).cast(node.dtype)


@integers.rule(Op.MOD)
def floor_integer_remainder(node: Node) -> Node | None:
    """a % b → rem(a, b), plus b where their signs differ"""
    if node.dtype not in INTEGERS:
        return None
    a, b = node.inputs
    remainder = a.apply(Op.REM, b)
    return remainder if node.dtype.kind == "unsigned" else _rounded_up(a, b).where(remainder + b, remainder)


def _rounded_up(a: Node, b: Node) -> Node:
    """Whether a / b is negative and not whole, so that rounding toward zero took it up."""
    remainder = a.apply(Op.REM, b)
    if b.is_constant:
        return remainder < 0 if b.value > 0 else remainder > 0
    return unequal(remainder, 0) & ((remainder ^ b) < 0)


@integers.rule(Op.POW)
def square_and_multiply(node: Node) -> Node | None:
    """aⁿ → the product of a, a², a⁴, … for each bit that is set in n"""
    if node.dtype not in INTEGERS:
        return None
    base, exponent = node.inputs
    signed = node.dtype.kind == "signed"
    squares = [base]
    for _ in range(node.dtype.bits - signed - 1):
        squares.append(squares[-1] * squares[-1])
    if exponent.is_constant:
        if exponent.value < 0:
            return _reciprocal_power(base, exponent)
        factors = [square for bit, square in enumerate(squares) if exponent.value >> bit & 1]
        return reduce(mul, factors) if factors else base.like(1)
    power: Node = reduce(mul, [equal(exponent & (1 << bit), 0).where(1, square) for bit, square in enumerate(squares)])
    return (exponent < 0).where(_reciprocal_power(base, exponent), power) if signed else power


def _reciprocal_power(base: Node, exponent: Node) -> Node:
    """A negative power, rounded toward zero: only those of 1 and -1 are not 0."""
    return (equal(base, 1) | equal(base, -1)).where(equal(exponent & 1, 0).where(1, base), 0)
