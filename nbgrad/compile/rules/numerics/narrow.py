"""float16, bfloat16 and the fp8s are for storage: each operation widens to float32, computes, and rounds back."""

from __future__ import annotations

import math

from nbgrad.compile.ir.dtype import BFLOAT16, FLOAT16, FLOAT32, FP8E4M3, FP8E5M2, INT32, UINT32, DType, Family
from nbgrad.compile.ir.node import Node, constant
from nbgrad.compile.ir.op import ELEMENTWISE, Op
from nbgrad.compile.ir.rewrite import Rules
from nbgrad.compile.rules.numerics.formulas import LAYOUTS, UNSIGNED, bits_of, is_nan, magnitude, sign_bit

widening = Rules(families=[Family.NARROW_FLOAT])
conversions = Rules(families=[Family.NARROW_FLOAT])
float16_conversions = Rules(families=[Family.NARROW_FLOAT])  # for machines that have no instruction for them

_WIDE = LAYOUTS[FLOAT32]

#: The bits that a value too large rounds to. They are infinity's, except in fp8e4m3, which has none and stops at 448.
_OVERFLOW = {FLOAT16: 0x7C00, FP8E5M2: 0x7C, FP8E4M3: 0x7E}


@widening.rule(*ELEMENTWISE - {Op.CAST, Op.BITCAST, Op.WHERE})
def compute_in_float32(node: Node) -> Node | None:
    """f(x, y) → narrow(f(float32(x), float32(y)))"""
    if not node.inputs[0].dtype.is_narrow_float:
        return None
    first, *others = (constant(x.value, FLOAT32) if x.is_constant else x.cast(FLOAT32) for x in node.inputs)
    result = first.apply(node.op, *others)
    return result.cast(node.dtype)


@widening.rule(Op.CAST)
def cast_through_float32(node: Node) -> Node | None:
    """t(x) → t(float32(x)), when t or x is a narrow float"""
    (x,) = node.inputs
    if FLOAT32 in (x.dtype, node.dtype) or not (x.dtype.is_narrow_float or node.dtype.is_narrow_float):
        return None
    return x.cast(FLOAT32).cast(node.dtype)


@conversions.rule(Op.CAST)
def widen_bfloat16(node: Node) -> Node | None:
    """float32(x) → bits(x) << 16"""
    (x,) = node.inputs
    return (bits_of(x).cast(UINT32) << 16).bitcast(FLOAT32) if x.dtype is BFLOAT16 else None


@conversions.rule(Op.CAST)
def round_to_bfloat16(node: Node) -> Node | None:
    """bfloat16(x) → bits(x) / 2¹⁶, rounded to nearest even"""
    (x,) = node.inputs
    if node.dtype is not BFLOAT16:
        return None
    return _from_bits(is_nan(x).where(0x7FC0, _shift_and_round(bits_of(x), 16)), BFLOAT16)


@conversions.rule(Op.CAST)
def widen_fp8(node: Node) -> Node | None:
    """float32(x) → x's fields moved into place, its exponent biased anew"""
    return _widen(node.inputs[0]) if node.inputs[0].dtype in (FP8E4M3, FP8E5M2) else None


@conversions.rule(Op.CAST)
def round_to_fp8(node: Node) -> Node | None:
    """fp8(x) → x's exponent biased anew, its fraction rounded to nearest even"""
    return _round(node.inputs[0], node.dtype) if node.dtype in (FP8E4M3, FP8E5M2) else None


@float16_conversions.rule(Op.CAST)
def widen_float16(node: Node) -> Node | None:
    """float32(x) → x's fields moved into place, its exponent biased anew"""
    return _widen(node.inputs[0]) if node.inputs[0].dtype is FLOAT16 else None


@float16_conversions.rule(Op.CAST)
def round_to_float16(node: Node) -> Node | None:
    """float16(x) → x's exponent biased anew, its fraction rounded to nearest even"""
    return _round(node.inputs[0], FLOAT16) if node.dtype is FLOAT16 else None


def _widen(x: Node) -> Node:
    fraction_bits, bias = LAYOUTS[x.dtype]
    sign = sign_bit(x).cast(UINT32) << (32 - x.dtype.bits)
    fields = bits_of(x).cast(INT32) & ((1 << (x.dtype.bits - 1)) - 1)
    moved = fields << (_WIDE.fraction_bits - fraction_bits)
    normal = (moved + ((_WIDE.bias - bias) << _WIDE.fraction_bits)).bitcast(FLOAT32)
    denormal = fields.cast(FLOAT32) * 2.0 ** (1 - bias - fraction_bits)
    value = (fields < 1 << fraction_bits).where(denormal, normal)
    if x.dtype is not FP8E4M3:
        value = (fields >= _OVERFLOW[x.dtype]).where(math.inf, value)
    value = (fields > _OVERFLOW[x.dtype]).where(math.nan, value)
    return (bits_of(value) | sign).bitcast(FLOAT32)


def _round(x: Node, dtype: DType) -> Node:
    fraction_bits, bias = LAYOUTS[dtype]
    size = magnitude(x)
    rebiased = bits_of(size) - ((_WIDE.bias - bias) << _WIDE.fraction_bits)
    normal = _shift_and_round(rebiased, _WIDE.fraction_bits - fraction_bits).apply(Op.MIN, _OVERFLOW[dtype])
    # Floats near the anchor are as far apart as the narrow denormals, so adding it rounds to one and counts them.
    anchor = x.like(2.0 ** (1 - bias - fraction_bits + _WIDE.fraction_bits))
    denormal = bits_of(size + anchor) - bits_of(anchor)
    fields = is_nan(x).where((1 << (dtype.bits - 1)) - 1, (size < 2.0 ** (1 - bias)).where(denormal, normal))
    return _from_bits(fields | (sign_bit(x) >> (32 - dtype.bits)), dtype)


def _shift_and_round(bits: Node, count: int) -> Node:
    """bits / 2^count, ties to even. A carry out of a fraction raises the exponent, as it should."""
    return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count


def _from_bits(bits: Node, dtype: DType) -> Node:
    return bits.cast(UNSIGNED[dtype.itemsize]).bitcast(dtype)
