"""Rough costs, in additions, and the limits that keep kernels small. Fusion and the recipes go by these."""

from __future__ import annotations

from nbgrad.compile.ir.node import Node
from nbgrad.compile.ir.op import ELEMENTWISE, TRANSCENDENTAL, Op
from nbgrad.compile.ir.size import capacity

#: Writing an element to memory and reading it back costs about as much as this many additions.
STORE_COST = 10
#: So little that it is recomputed however often it is read.
CHEAP = 2
#: The most operations in a stage, stages in a kernel, and distinct places that one node may be recomputed in.
#: With these fixed, compile time grows linearly with the graph.
MOST_OPERATIONS = 256
MOST_STAGES = 8
MOST_COPIES = 16
#: A concatenation of more parts than this is written part by part, since choosing among them costs more than that.
MOST_CHOICES = 4
#: One of more parts than this takes a launch for each, so that parts that are alike share a kernel.
MOST_PARTS = 16
#: Each reshape that cuts across axes doubles the size of the index arithmetic, so a copy is made after this many.
MOST_RESHAPES = 5

#: What one element costs, given its operands.
COSTS = {
    **dict.fromkeys(Op, 0),
    **dict.fromkeys(ELEMENTWISE, 1),
    **dict.fromkeys(TRANSCENDENTAL, 20),
    **dict.fromkeys((Op.DIV, Op.SQRT, Op.FLOOR_DIV, Op.MOD, Op.TRUNC_DIV, Op.REM), 4),
    **dict.fromkeys((Op.PAD, Op.CONCATENATE, Op.GATHER), 2),
    Op.THREEFRY: 80,
}


def terms_of(reduce: Node) -> int:
    return capacity(reduce.inputs[0].shape) // max(capacity(reduce.shape), 1)
