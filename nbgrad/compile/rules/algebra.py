"""Algebra on elementwise operations, for whole tensors and for formulas alike.

Every rule keeps NaN, the infinities and the sign of zero. So there is no x·0 → 0, and no x + 0.0 → x.
"""

from __future__ import annotations

import math

from nbgrad.compile.interpret.elementwise import apply_elementwise, leaf_value
from nbgrad.compile.ir.dtype import BOOL, FLOAT32, FLOAT64, INDEX, Family
from nbgrad.compile.ir.indices import indices
from nbgrad.compile.ir.linear import is_index_comparison
from nbgrad.compile.ir.node import Node, constant
from nbgrad.compile.ir.op import ELEMENTWISE, Op
from nbgrad.compile.ir.rewrite import Rules

algebra = Rules()


def _instead(node: Node, operand: Node) -> Node:
    """An operand in a node's place. In a graph, a 0-d constant or variable takes on the node's shape."""
    if operand.shape == node.shape or not node.shape or operand.inputs or node.axes or operand.dtype is INDEX:
        return operand
    return Node(operand.op, operand.dtype, (), operand.arg, node.shape)


@algebra.rule(*ELEMENTWISE)
def fold_constants(node: Node) -> Node | None:
    """f(c₁, c₂, …) → c"""
    for operand in node.inputs:
        if operand.inputs or not operand.is_constant:
            return None
    if node.dtype is INDEX and node.op in (Op.ADD, Op.SUB, Op.MUL):
        return None  # `collect_terms` is quicker, and exact at any size
    value = apply_elementwise(node.op, node.dtype, *(leaf_value(operand, {}) for operand in node.inputs))
    if node.op is Op.BITCAST and value != value:
        return None  # a Python float would not keep this NaN's bits
    return constant(value.item(), node.dtype, node.shape)


@algebra.rule(Op.MUL, Op.DIV)
def drop_times_one(node: Node) -> Node | None:
    """x·1 → x, and x / 1 → x"""
    left, right = node.inputs
    if right.equals(1):
        return _instead(node, left)
    return _instead(node, right) if node.op is Op.MUL and left.equals(1) else None


@algebra.rule(Op.ADD, Op.SUB)
def drop_plus_zero(node: Node) -> Node | None:
    """x + 0 → x and x - 0 → x, except that -0.0 + 0.0 is 0.0"""
    for kept, zero in (node.inputs, node.inputs[::-1]) if node.op is Op.ADD else (node.inputs,):
        if zero.equals(0) and not (node.dtype.is_float and (math.copysign(1, zero.value) > 0) == (node.op is Op.ADD)):
            return _instead(node, kept)
    return None


@algebra.rule(Op.DIV)
def multiply_by_exact_reciprocal(node: Node) -> Node | None:
    """x / 2ⁿ → x·2⁻ⁿ"""
    dividend, divisor = node.inputs
    if node.dtype not in (FLOAT32, FLOAT64) or not divisor.is_constant:
        return None
    mantissa, exponent = math.frexp(divisor.value)
    is_exact = abs(mantissa) == 0.5 and abs(exponent) < 100
    return dividend * constant(1 / divisor.value, node.dtype, divisor.shape) if is_exact else None


@algebra.rule(Op.NEG, Op.NOT)
def drop_double_negation(node: Node) -> Node | None:
    """-(-x) → x, and ~(~x) → x"""
    return node.inputs[0].inputs[0] if node.inputs[0].op is node.op else None


@algebra.rule(Op.WHERE)
def choose_known_branch(node: Node) -> Node | None:
    """where(true, a, b) → a, where(false, a, b) → b, and where(c, a, a) → a"""
    condition, chosen, otherwise = node.inputs
    if condition.is_constant:
        return _instead(node, chosen if condition.value else otherwise)
    return _instead(node, chosen) if chosen is otherwise else None


@algebra.rule(Op.AND, Op.OR)
def simplify_logic(node: Node) -> Node | None:
    """x & true → x, x & false → false, x & x → x, and the same for | with true and false exchanged"""
    if node.inputs[0] is node.inputs[1]:
        return node.inputs[0]
    for other, known in (node.inputs, node.inputs[::-1]):
        if node.dtype is BOOL and known.is_constant:
            return _instead(node, other if known.value == (node.op is Op.AND) else known)
    return None


@algebra.rule(Op.NOT)
def negate_comparison(node: Node) -> Node | None:
    """~(i < j) → j ≤ i, for indices"""
    (comparison,) = node.inputs
    if not is_index_comparison(comparison):
        return None
    return comparison.inputs[1].apply(Op.LE if comparison.op is Op.LT else Op.LT, comparison.inputs[0])


@algebra.rule(Op.CAST, Op.BITCAST)
def drop_needless_cast(node: Node) -> Node | None:
    """T(x) → x when x is a T, and T(Wider(x)) → x likewise"""
    (operand,) = node.inputs
    if operand.dtype is node.dtype:
        return operand
    if operand.op is not node.op or operand.inputs[0].dtype is not node.dtype or node.dtype is INDEX:
        return None
    is_wider = operand.dtype.kind == node.dtype.kind and operand.dtype.bits >= max(32, node.dtype.bits)
    return operand.inputs[0] if is_wider or (node.op is Op.BITCAST and operand.dtype is not BOOL) else None


_in_loops = Rules()


@_in_loops.rule(Op.VARIABLE)
def keep_variable_scalar(node: Node) -> Node | None:
    """vector(n) → n

    Algebra gives a variable the shape of what it replaces, as a graph needs. In loops it is one argument of the kernel.
    """
    return Node(node.op, node.dtype, (), node.arg) if node.shape else None


#: Everything that makes a formula simpler.
simplify = algebra + indices + _in_loops

fma_formation = Rules(families=[Family.FLOAT])


@fma_formation.rule(Op.ADD)
def fuse_multiply_add(node: Node) -> Node | None:
    """a·b + c → fma(a, b, c)

    Subtraction is left alone: softmax counts on s·x - max(s·x) being exactly 0 at the maximum.
    """
    if node.dtype not in (FLOAT32, FLOAT64):
        return None
    for addend, product in (node.inputs, node.inputs[::-1]):
        if product.op is Op.MUL:
            return product.inputs[0].apply(Op.FMA, product.inputs[1], addend)
    return None
