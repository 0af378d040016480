"""Threefry-2x32, the counter-based random number generator, as additions, rotations and exclusive ors.

It is from Salmon, Moraes, Dror and Shaw, "Parallel Random Numbers: As Easy as 1, 2, 3" (2011).
"""

from __future__ import annotations

from nbgrad.compile.ir.dtype import UINT32, UINT64
from nbgrad.compile.ir.node import Node
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.rewrite import Rules

threefry = Rules()

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA


@threefry.rule(Op.THREEFRY)
def expand_threefry(node: Node) -> Node:
    """threefry(counter, key) → 20 rounds of (a, b) ← (a + b, rotate(b) ^ (a + b)), adding the key after every fourth"""
    (a, b), (key_low, key_high) = (_halves(operand) for operand in node.inputs)
    keys = (key_low, key_high, key_low ^ key_high ^ _KEY_PARITY)
    a, b = a + key_low, b + key_high
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = ((b << rotation) | (b >> (32 - rotation))) ^ a
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + group)
    return a.cast(UINT64) | (b.cast(UINT64) << 32)


def _halves(bits: Node) -> tuple[Node, Node]:
    return bits.cast(UINT32), (bits >> 32).cast(UINT32)
