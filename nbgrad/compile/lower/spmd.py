"""Turns a phase inside out, from loops over blocks and threads into the program that each thread runs.

A bound axis becomes arithmetic on the block's or the thread's number. A thread keeps only its own part of each
accumulator, and whatever lies outside all loops over threads is left to thread 0.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import groupby

from nbgrad.compile.ir.grid import BLOCK_NAMES, THREAD_NAME
from nbgrad.compile.ir.kernel import Array, Kernel, Memory, Mode
from nbgrad.compile.ir.loops import (
    Allocate,
    Barrier,
    Body,
    For,
    If,
    Section,
    Statement,
    Store,
    map_expressions,
    statements_in,
    with_inner,
)
from nbgrad.compile.ir.matrix import WARP
from nbgrad.compile.ir.node import ZERO, Axis, Node, constant
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.rewrite import Rewriter, Rules, Substitution
from nbgrad.compile.opts.axes import IllegalOpt
from nbgrad.compile.rules.algebra import simplify
from nbgrad.compile.target import Gpu, Target


def number_threads(body: Body, kernel: Kernel, target: Target) -> Body:
    assert target.gpu
    outer: list[For] = []
    while len(body) == 1 and isinstance(loop := body[0], For) and loop.mode is Mode.BLOCKS:
        outer.append(loop)
        body = loop.body
    used = {one.axis for one in statements_in(body) if isinstance(one, For)}
    stages = [stage for stage in kernel.stages if not used.isdisjoint(stage.threads)]
    teams = [stage.threads for stage in stages]
    unit = WARP if any(stage.needs_whole_warps for stage in stages) else 1
    thread = Axis(THREAD_NAME, -(-max(map(_count, teams), default=1) // unit) * unit)
    sizes = {axis: _count(team) for team in teams for axis in team}
    body = _for_one_thread(_keep_own_accumulators(body, set(sizes)), thread.node, sizes)

    # The grid is fixed when the kernel is built, so a block that lies beyond a variable extent does nothing.
    for loop in outer:
        body = body if loop.stop.is_constant else (If(loop.axis.node < loop.stop, body),)
    positions = {axis: position for team in teams for axis, position in positions_in(team, thread.node).items()}
    return on_a_grid(body, [loop.axis for loop in outer], thread, positions, target.gpu)


def on_a_grid(body: Body, axes: Sequence[Axis], thread: Axis, positions: dict[Axis, Node], gpu: Gpu) -> Body:
    """One thread's program, inside the loops of a launch that has a block for each point of `axes`."""
    grid = _grid(_count(axes), gpu)
    block = sum((axis.node * _count(grid[:at]) for at, axis in enumerate(grid)), ZERO)
    if _count(grid) > _count(axes):
        body = (If(block < _count(axes), body),)
    positions = positions_in(axes, block) | positions
    body = (
        For(
            thread, ZERO, constant(thread.limit), Mode.THREADS, map_expressions(body, Substitution(positions, simplify))
        ),
    )
    for axis in grid:
        body = (For(axis, ZERO, constant(axis.limit), Mode.BLOCKS, body),)
    return body


def _count(axes: Sequence[Axis]) -> int:
    return math.prod(axis.limit for axis in axes)


def _grid(blocks: int, gpu: Gpu) -> list[Axis]:
    """As few dimensions as hold this many blocks, with hardly any left over."""
    rank = next((rank for rank in (1, 2, 3) if blocks <= math.prod(gpu.grid[:rank])), None)
    if rank is None:
        raise IllegalOpt(f"this kernel would need {blocks} blocks, and a grid holds at most {math.prod(gpu.grid)}.")
    grid: list[Axis] = []
    for at in reversed(range(rank)):
        grid.insert(0, Axis(BLOCK_NAMES[at], max(-(-blocks // math.prod(gpu.grid[:at])), 1)))
        blocks = -(-blocks // grid[0].limit)
    return grid


def positions_in(axes: Sequence[Axis], number: Node) -> dict[Axis, Node]:
    """Each of some nested loops' position, in their iteration with this number."""
    quotients = {axis: number // _count(axes[at + 1 :]) for at, axis in enumerate(axes)}
    return {axis: quotient if axis == axes[0] else quotient % axis.limit for axis, quotient in quotients.items()}


def _for_one_thread(body: Body, thread: Node, sizes: dict[Axis, int]) -> Body:
    """`sizes` has, for each axis that is bound to threads, how many of them its stage uses."""
    result: list[Statement] = []
    for is_for_all, statements in groupby(body, _involves_every_thread):
        if not is_for_all:
            result += _by_the_first(1, thread, tuple(statements))
            continue
        for statement in statements:
            if isinstance(statement, For) and statement.mode is Mode.THREADS:
                result += _by_the_first(sizes[statement.axis], thread, _without_thread_loops((statement,)))
            else:
                result.append(with_inner(statement, lambda inner: _for_one_thread(inner, thread, sizes)))
    return tuple(result)


def _involves_every_thread(statement: Statement) -> bool:
    return isinstance(statement, Allocate) or any(
        isinstance(one, Barrier) or (isinstance(one, For) and one.mode is Mode.THREADS)
        for one in statements_in((statement,))
    )


def _by_the_first(count: int, thread: Node, body: Body) -> Body:
    return body if thread.bounds.high < count else (If(thread < count, body),)


def _without_thread_loops(body: Body) -> Body:
    opened = (with_inner(statement, _without_thread_loops) for statement in body)
    return tuple(
        Section(one.axis.name, one.body) if isinstance(one, For) and one.mode is Mode.THREADS else one for one in opened
    )


def _keep_own_accumulators(body: Body, threads: set[Axis]) -> Body:
    """acc[thread, i] → acc[i]"""
    dropped: dict[Array, set[int]] = {}
    for store in (one for one in statements_in(body) if isinstance(one, Store)):
        for write in (write for write in store.writes if write.array.memory is Memory.ACCUMULATOR):
            if found := {at for at, position in enumerate(write.position) if position.axes & threads}:
                dropped[write.array] = found

    def own(array: Array, index: tuple[Node, ...] = ()) -> tuple[Array, tuple[Node, ...]]:
        gone = dropped.get(array, ())
        shape = tuple(size for at, size in enumerate(array.shape) if at not in gone)
        return array._replace(shape=shape), tuple(position for at, position in enumerate(index) if at not in gone)

    def read_own(load: Node) -> Node:
        array, index = own(load.argument(Array), load.inputs)
        return array.load(*index)

    def write_own(body: Body) -> Body:
        result: list[Statement] = []
        for statement in body:
            if isinstance(statement, Allocate):
                statement = Allocate(own(statement.array)[0])
            elif isinstance(statement, Store):
                places = [(write, *own(write.array, write.position)) for write in statement.writes]
                statement = Store(tuple(write._replace(array=array, position=at) for write, array, at in places))
            result.append(with_inner(statement, write_own))
        return tuple(result)

    rules = Rules(once=True)
    rules.rule(Op.LOAD)(read_own)
    return write_own(map_expressions(body, Rewriter(rules, quiet=True))) if dropped else body
