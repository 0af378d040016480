"""Kernel fission: cuts a custom kernel into *phases*, each of which finishes everywhere before the next begins.

Blocks cannot wait for one another within a launch. So each outermost loop over cores or blocks is a phase, and so is
each stretch of statements between two of them:

    for i in cores(8): partial[i] = …                part1: for i in cores(8): partial[i] = …
    for i in range(8): out[0] += partial[i]     →    part2: for i in range(8): out[0] += partial[i]
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from itertools import groupby

from nbgrad.compile.custom.statements import TASKS, is_loop
from nbgrad.compile.ir.custom import Custom, KernelMistake
from nbgrad.compile.ir.kernel import STATUS, Memory
from nbgrad.compile.ir.loops import Allocate, Body, Procedure, Section, arrays_read, arrays_written


def cut_into_phases(custom: Custom) -> Procedure:
    """A local array that several phases use becomes workspace, which the launch provides."""
    declared = [statement.array for statement in custom.body if isinstance(statement, Allocate)]
    rest = tuple(statement for statement in custom.body if not isinstance(statement, Allocate))
    bodies: list[Body] = []
    for are_tasks, group in groupby(rest, lambda statement: is_loop(statement, *TASKS)):
        run = tuple(group)
        bodies += [(loop,) for loop in run] if are_tasks else [run]
    uses = [arrays_read(body) | arrays_written(body) for body in bodies]
    counts = Counter(array for used in uses for array in used)
    in_tasks = {array for body, used in zip(bodies, uses, strict=True) if is_loop(body[0], *TASKS) for array in used}
    workspace = [array for array in declared if counts[array] > 1 or array in in_tasks]
    for array in workspace:
        if array.memory is not Memory.SCRATCH:
            raise KernelMistake(
                f"{array.name} is used both before and after a loop over blocks in {custom.name}, but shared memory "
                "and register tiles do not last that long. Make it a lang.local array."
            )
    phases = [
        Section(f"part{number}", (*(Allocate(x) for x in declared if x in used and x not in workspace), *body))
        for number, (body, used) in enumerate(zip(bodies, uses, strict=True), 1)
    ]
    arrays = (*custom.inputs, *custom.outputs, *workspace, STATUS)
    return replace(custom.procedure, arrays=arrays, phases=tuple(phases) or (Section("nothing", ()),))
