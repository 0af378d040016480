"""Joins a phase's loops over cores into one, whose iterations are the tasks that a launch hands out."""

from __future__ import annotations

import math
from dataclasses import replace

from nbgrad.compile.ir.indices import simplify_index
from nbgrad.compile.ir.kernel import Mode
from nbgrad.compile.ir.loops import Body, For
from nbgrad.compile.ir.node import ZERO, Axis, constant
from nbgrad.compile.ir.op import Op


def number_tasks(body: Body) -> Body:
    loops: list[For] = []
    while len(body) == 1 and isinstance(loop := body[0], For) and loop.mode is Mode.CORES:
        loops.append(loop)
        body = loop.body
    if not loops or (len(loops) == 1 and loops[0].stop.is_constant):
        return (replace(loops[0], body=body),) if loops else body
    # Each axis is left as a loop of one iteration, which names its position. The count of tasks is fixed when the
    # kernel is built, so one that lies beyond a variable extent has no iteration at all.
    task = Axis("task", math.prod(loop.axis.limit for loop in loops))
    rest = task.node
    for loop in reversed(loops):
        start, rest = simplify_index(rest % loop.axis.limit), rest // loop.axis.limit
        body = (For(loop.axis, start, simplify_index((start + 1).apply(Op.MIN, loop.stop)), Mode.SERIAL, body),)
    return (For(task, ZERO, constant(task.limit), Mode.CORES, body),)
