"""Lets a block's threads work together: what they compute for one another goes in shared memory, between barriers."""

from __future__ import annotations

from dataclasses import replace

from nbgrad.compile.ir.grid import padded
from nbgrad.compile.ir.kernel import Array, Kernel, Memory, Mode, Stage, loads_in
from nbgrad.compile.ir.loops import (
    Allocate,
    Barrier,
    Body,
    For,
    Statement,
    Store,
    expressions_of,
    statements_in,
    with_inner,
)
from nbgrad.compile.ir.node import Node
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.rewrite import Rewriter, Rules


def share_scratch(kernel: Kernel) -> Kernel:
    """A stage that is placed outside every loop over threads is computed once for the block, in shared memory."""
    grouped = {_root(kernel, stage).name for stage in kernel.stages if stage.threads}
    shared = {
        write.array: padded(write.array)._replace(memory=Memory.SHARED)
        for stage in kernel.stages
        if stage.within and not kernel.threads_around(stage) and _root(kernel, stage).name in grouped
        for write in stage.writes
    }

    def read_shared(load: Node) -> Node | None:
        return shared[load.arg].load(*load.inputs) if load.arg in shared else None

    rules = Rules(once=True)
    rules.rule(Op.LOAD)(read_shared)
    rewrite = Rewriter(rules, quiet=True)

    def moved(stage: Stage) -> Stage:
        writes = tuple(write._replace(array=shared.get(write.array, write.array)) for write in stage.writes)
        return replace(stage, writes=writes).map(rewrite)

    return replace(kernel, stages=tuple(map(moved, kernel.stages))) if shared else kernel


def _root(kernel: Kernel, stage: Stage) -> Stage:
    return [stage, *kernel.hosts(stage)][-1]


def place_barriers(body: Body, is_repeated: bool = False) -> Body:
    """Wait before reading what other threads have written, and, in a loop, before writing over what they may read."""
    shared = {one.array for one in body if isinstance(one, Allocate) and one.array.memory is Memory.SHARED}
    result: list[Statement] = []
    unsettled: set[Array] = set()
    for statement in body:
        if unsettled and not unsettled.isdisjoint(_arrays_read(statement)):
            result.append(Barrier())
            unsettled.clear()
        repeats = is_repeated or (isinstance(statement, For) and statement.mode is not Mode.BLOCKS)
        result.append(with_inner(statement, lambda inner, repeats=repeats: place_barriers(inner, repeats)))  # type: ignore[misc]
        unsettled |= shared & _arrays_written(statement)
    return (*result, Barrier()) if shared and is_repeated else tuple(result)


def _arrays_read(statement: Statement) -> set[Array]:
    expressions = tuple(node for one in statements_in((statement,)) for node in expressions_of(one))
    return {load.argument(Array) for load in loads_in(expressions)}


def _arrays_written(statement: Statement) -> set[Array]:
    return {write.array for one in statements_in((statement,)) if isinstance(one, Store) for write in one.writes}
