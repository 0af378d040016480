"""Two passes over a traced kernel: copy propagation for its reads, and perfect nesting for its parallel loops.

Tracing copies every read into a temporary, a *snapshot*, in case the array is written before the value is used.
`inline_reads` removes the snapshots that turn out not to be needed. `nest_loops` then moves whatever stands between two
parallel loops into the inner one, so that the nest can become one grid.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from nbgrad.compile.custom.statements import TASKS, arrays_in, has_barrier, is_loop
from nbgrad.compile.ir.custom import KernelMistake
from nbgrad.compile.ir.kernel import STATUS, Array, Memory, Mode
from nbgrad.compile.ir.loops import Allocate, Body, For, If, Statement, Store, arrays_read, arrays_written, with_inner
from nbgrad.compile.ir.node import FALSE, TRUE, Axis
from nbgrad.compile.ir.rewrite import NO_RULES, Rewriter
from nbgrad.lang.source_text import SourceLine


def inline_reads(body: Body, snapshots: Collection[Array], inline: Rewriter | None = None) -> Body:
    """t = a[i]; b[i] = t  →  b[i] = a[i], unless `a` may change before t's last use."""
    inline = inline or Rewriter(NO_RULES, {})
    last_use = {array: at for at, statement in enumerate(body) for array in arrays_read((statement,))}
    written = [arrays_written((statement,)) for statement in body]
    waits = [has_barrier((statement,)) for statement in body]
    result: list[Statement] = []
    for at, statement in enumerate(body):
        if isinstance(statement, Store):
            statement = Store((write := statement.writes[0].map(inline),))
            if write.array in snapshots:
                last, sources = last_use.get(write.array, at), arrays_in([write.value])
                between = slice(at + 1, last + (not isinstance(body[last], Store)))
                others_write = any(waits[between]) and any(array.memory is Memory.SHARED for array in sources)
                if not others_write and all(map(sources.isdisjoint, written[between])):
                    inline.done[write.array.load()] = write.value
                    continue
                result.append(Allocate(write.array))
        elif isinstance(statement, For):
            statement = replace(statement, stop=inline(statement.stop))
        elif isinstance(statement, If):
            statement = replace(statement, condition=inline(statement.condition))
        statement = with_inner(statement, lambda inner: inline_reads(inner, snapshots, inline))
        if isinstance(statement, If) and (statement.condition is TRUE or statement.condition is FALSE):
            result += statement.body if statement.condition is TRUE else statement.otherwise
        elif not isinstance(statement, For | If) or statement.body or getattr(statement, "otherwise", ()):
            result.append(statement)
    return tuple(result)


def nest_loops(body: Body, lines: Mapping[Axis, SourceLine]) -> Body:
    """Loops over cores and blocks come outermost, and those over threads stand directly inside one another."""

    def nested(loop: For, modes: Collection[Mode], may_have_threads: bool) -> For:
        inner = _sole_loop(loop.body, modes)
        body = within(loop.body, may_have_threads) if inner is None else (nested(inner, modes, may_have_threads),)
        return replace(loop, body=body)

    def within(body: Body, may_have_threads: bool) -> Body:
        return tuple(placed(statement, may_have_threads) for statement in body)

    def placed(statement: Statement, may_have_threads: bool) -> Statement:
        if isinstance(statement, For):
            line = lines.get(statement.axis)
            if statement.mode is Mode.THREADS and may_have_threads:
                return nested(statement, [Mode.THREADS], False)
            if line and statement.mode in (Mode.THREADS, Mode.BLOCKS):
                raise KernelMistake(_MISPLACED[statement.mode].format(line=line) + line.quoted)
            may_have_threads &= statement.mode is not Mode.VECTOR
            statement = replace(statement, mode=Mode.SERIAL) if statement.mode is Mode.CORES else statement
        return with_inner(statement, lambda inner: within(inner, may_have_threads))

    def outermost(statement: Statement) -> Statement:
        if isinstance(statement, For) and is_loop(statement, *TASKS):
            return nested(statement, TASKS, True)
        return placed(statement, True)

    return tuple(map(outermost, body))


_MISPLACED = {
    Mode.BLOCKS: "the loop over blocks on {line} must be outermost, or all that another such loop contains: a GPU "
    "launches the whole grid at once. Move what is around it inside, or repeat it with Python's own range.",
    Mode.THREADS: "the loop over threads on {line} is inside a vector loop, or is only part of another loop over "
    "threads. Nested loops over threads are one team with several axes, so put all the work in the innermost.",
}


def _sole_loop(body: Body, modes: Collection[Mode]) -> For | None:
    """The loop of these modes that a body amounts to. Tests around it, and reads before it, are moved inside."""
    *before, last = body or (None,)
    if isinstance(last, If) and not last.otherwise and (inner := _sole_loop(last.body, modes)):
        last = replace(inner, body=(If(last.condition, inner.body),))
    if not (isinstance(last, For) and last.mode in modes):
        return None
    declared = {statement.array for statement in before if isinstance(statement, Allocate)}
    own = {array for array in declared if array.memory is Memory.SCRATCH}
    only_reads = arrays_written(tuple(before)) <= own | {STATUS} and not has_barrier(tuple(before))
    is_undisturbed = arrays_written(last.body).isdisjoint((declared | arrays_read(tuple(before))) - {STATUS})
    return replace(last, body=(*before, *last.body)) if only_reads and is_undisturbed else None
