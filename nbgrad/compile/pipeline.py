"""Every pass, in order, from a graph to source."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import ParamSpec, TypeVar

from nbgrad.compile.custom.blocks import check_room, give_to_threads
from nbgrad.compile.custom.compiled import CompiledCustom
from nbgrad.compile.custom.cores import run_threads_in_turn, share_among_cores
from nbgrad.compile.custom.fragments import tiles_on_threads
from nbgrad.compile.custom.phases import cut_into_phases
from nbgrad.compile.custom.tiles import tiles_on_cores
from nbgrad.compile.custom.vectors import fit_vectors
from nbgrad.compile.fitting import arguments_to_spare, check_bindings, check_dtypes, check_memory
from nbgrad.compile.fusion.attribution import Attribution
from nbgrad.compile.fusion.costs import MOST_PARTS, stored_form
from nbgrad.compile.fusion.formulas import Piece, cut, write_formulas
from nbgrad.compile.fusion.kernels import Group, group_stages
from nbgrad.compile.fusion.parameters import share_kernels
from nbgrad.compile.fusion.stages import Root, find_stages
from nbgrad.compile.ir.custom import Custom, Result, results_of
from nbgrad.compile.ir.graph import Graph
from nbgrad.compile.ir.kernel import Kernel
from nbgrad.compile.ir.loops import Body, Procedure, map_expressions, task_loop
from nbgrad.compile.ir.node import Node, Scalar
from nbgrad.compile.ir.op import Op
from nbgrad.compile.lower.blocks import nest_long_sums
from nbgrad.compile.lower.groups import place_barriers, share_scratch
from nbgrad.compile.lower.hoisting import hoist
from nbgrad.compile.lower.integers import choose_integers, plain_divisions
from nbgrad.compile.lower.lanes import separate_lanes
from nbgrad.compile.lower.nest import build_loops
from nbgrad.compile.lower.safety import protect_loads
from nbgrad.compile.lower.shuffles import shuffles, transpose_tiles
from nbgrad.compile.lower.tails import resolve_tails
from nbgrad.compile.lower.tasks import number_tasks
from nbgrad.compile.lower.threads import number_threads
from nbgrad.compile.lower.unrolling import unroll
from nbgrad.compile.lower.vectors import flatten, vectorize
from nbgrad.compile.lower.warps import accumulation, spread_over_warps
from nbgrad.compile.opts.apply import apply_opt
from nbgrad.compile.opts.axes import IllegalOpt
from nbgrad.compile.opts.text import Opt, parse_opts
from nbgrad.compile.recipes.choose import recipe
from nbgrad.compile.render.dialects import RENDERERS
from nbgrad.compile.render.source import Source
from nbgrad.compile.rewrite import Rewriter, Rules
from nbgrad.compile.rules.algebra import contraction
from nbgrad.compile.rules.numerics import numeric_passes
from nbgrad.compile.rules.switches import switched_off
from nbgrad.compile.schedule import Call, CompiledKernel, Schedule
from nbgrad.compile.sharding.distribute import distribute
from nbgrad.compile.sharding.exchanges import place_exchanges
from nbgrad.compile.simplifying import simplify_graph
from nbgrad.compile.target import Options, Target
from nbgrad.compile.trace import begin_kernel, begin_stage, current_trace, if_wanted, record_step, untraced

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")
Pass = tuple[str, str, Callable[[Body], Body]]  # a name, what it does, and the function
#: Enough for `where`, which has three operands and a result.
_FEWEST_ARGUMENTS = 4


def compile_graph(graph: Graph, target: Target, options: Options) -> Schedule:
    """The kernels that compute a graph's outputs."""
    if options.tf32 and target.gpu:
        target = replace(target, gpu=replace(target.gpu, rounds_to_tf32=True))
    # What fusion may use of a kernel's arguments. The rest are for the status word and the recipes' scratch arrays.
    most_arguments = target.gpu.arguments * 3 // 4 if target.gpu else sys.maxsize
    with switched_off(options.without):
        schedule = _compile_graph(graph, target, options, most_arguments)
        while most_arguments > _FEWEST_ARGUMENTS and not all(_has_room(call.kernel) for call in schedule.calls):
            most_arguments = max(most_arguments * 2 // 3, _FEWEST_ARGUMENTS)
            schedule = _compile_graph(graph, target, options, most_arguments)
    return schedule


def _has_room(kernel: CompiledKernel) -> bool:
    """Whether the driver takes that many arguments. Fusion can do nothing about a hand-written kernel's."""
    gpu = kernel.target.gpu
    return gpu is None or isinstance(kernel.formula, Custom) or arguments_to_spare(kernel.loops, gpu) >= 0


def _compile_graph(graph: Graph, target: Target, options: Options, most_arguments: int) -> Schedule:
    most_parts = min(MOST_PARTS, most_arguments - 1)
    nodes, outputs, faults, together, origins = simplify_graph(graph, options, most_parts)
    held = dict(enumerate(nodes))  # what a buffer would hold of each position
    # After algebra, which has made each check a result: a device then learns of the others' as of any maximum.
    if spread := graph.sharding and distribute([*faults, *outputs], graph.sharding, origins):
        outputs, faults, together = map(spread.parts_of, (outputs, faults, together))
        origins, (held, splits) = spread.origins, spread.place(nodes)
    roots = find_stages(outputs, faults, options.fuse, most_arguments)
    groups = group_stages(roots, options.fuse, together, most_arguments)
    groups = _one_for_each_launch(groups)
    groups, exchanges = place_exchanges(groups, spread.reasons) if spread else (groups, [])
    given = dict(options.opts)
    if stray := [number for number in given if number >= len(groups)]:
        raise IllegalOpt(f"there is no kernel {stray[0]} to give opts to: this schedule has {len(groups)}.")
    cuts = {group: cut(group) for group in groups if group.roots[-1].node.op is not Op.CUSTOM}
    names = {variable.argument(Scalar).name for variable in graph.variables}
    shared = share_kernels([piece for piece, _, _ in cuts.values()], names)
    attribution, calls = Attribution(origins), []
    for number, group in enumerate(groups):
        opts = parse_opts(given[number]) if number in given else None if options.optimise else ()
        with if_wanted(number):
            if group in cuts:
                piece, inputs, base = cuts[group]
                piece, literals = shared.get(piece) or (piece, {})
                call = _compile_group(group, piece, attribution.positions_of(group), target, opts)
                calls.append(replace(call, inputs=tuple(inputs), base=base, literals=literals))
            else:
                calls.append(_call_custom(group.roots[-1], origins, target, opts))
    stored = {node for step in (calls, exchanges) for one in step for node in one.outputs}
    homes = {
        position: home
        for position, node in held.items()
        if (home := stored_form(node)) in stored or home.op is Op.INPUT
    }
    return Schedule(graph, tuple(calls), homes, origins, tuple(exchanges), splits if spread else {})


def _one_for_each_launch(groups: list[Group]) -> list[Group]:
    """Each output of a custom kernel has a group, and the first stands for them all."""
    launches: dict[Node | Group, Group] = {}
    for group in groups:
        node = group.roots[-1].node
        launches.setdefault(results_of(node)[0] if node.op is Op.CUSTOM else group, group)
    return list(launches.values())


def _compile_group(
    group: Group, piece: Piece, positions: frozenset[int], target: Target, opts: tuple[Opt, ...] | None
) -> Call:
    """A call that is yet to be given its inputs."""
    reasons = tuple(root.reason for root in group.stored if root.reason)
    begin_kernel(piece.name, positions)
    begin_stage("fusion")
    if current_trace():
        computed = Graph.of(*(node for results in piece.stages for _, node in results))
        why = " ".join(reason.template.format(it="The result", reader="its reader") for reason in reasons)
        record_step("fuse", why or "A check with no kernel to join.", f"{len(group.members)} operations", computed)
    kernel = compile_kernel(_formulas(piece), target, opts)
    outputs, faults = (tuple(root.node for root in roots) for roots in (group.stored, group.checks))
    return Call(kernel, (), outputs, None, faults, reasons, positions)


def _call_custom(root: Root, origins: dict[Node, frozenset[int]], target: Target, opts: tuple[Opt, ...] | None) -> Call:
    custom, outputs = root.node.argument(Result).kernel, results_of(root.node)
    positions = frozenset().union(*(origins.get(node, ()) for node in outputs))
    begin_kernel(custom.name, positions)
    inputs, reasons = tuple(map(stored_form, root.node.inputs)), (root.reason,) if root.reason else ()
    return Call(compile_kernel(custom, target, opts), inputs, outputs, None, (), reasons, positions)


def _remembered(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Keep recent results. A trace wants to see the work, so it does not use them."""
    cached: Callable[Arguments, Returned] = lru_cache(maxsize=1024)(function)  # type: ignore[assignment]
    return lambda *arguments, **named: (function if current_trace() else cached)(*arguments, **named)


@_remembered
def _formulas(piece: Piece) -> Kernel:
    begin_stage("formulas")
    return write_formulas(piece)


@_remembered
def compile_kernel(formula: Kernel, target: Target, opts: tuple[Opt, ...] | None) -> CompiledKernel:
    """Apply `opts`, or the recipe's if they are None, and lower the result to source."""
    begin_stage("opts")
    check_dtypes(formula, target)
    if isinstance(formula, Custom):
        return _compile_custom(formula, target, opts)
    kernel = formula
    if opts is None:
        with untraced():
            opts, kernel = recipe(formula, target)
    if kernel is formula or current_trace():
        kernel = formula
        for opt in opts:
            kernel = apply_opt(kernel, opt)
    check_bindings(kernel, target)
    levels = dict(lower(kernel, target))
    procedure = levels["hoisting"]
    if target.gpu:
        check_memory(procedure, target.gpu)
    return CompiledKernel(target, formula, opts, kernel, levels["tails"], *_rendered(procedure, target))


def _compile_custom(custom: Custom, target: Target, opts: tuple[Opt, ...] | None) -> CompiledKernel:
    if opts:
        raise IllegalOpt(f"cannot give {opts[0]} to {custom.name}: its loops are written by hand. Edit them instead.")
    if custom.payload is not None:
        return CompiledCustom(target, custom, (), custom, custom.procedure, Source(custom.text, (), 0), ())
    levels = dict(lower_custom(custom, target))
    procedure = levels["hoisting"]
    if target.gpu:
        check_room(procedure, target.gpu, target.name)
    return CompiledCustom(target, custom, (), custom, levels["loops"], *_rendered(procedure, target))


def _rendered(procedure: Procedure, target: Target) -> tuple[Source, tuple[int, ...], Procedure | None]:
    """The source, each phase's number of tasks and, for a GPU, the procedure itself."""
    begin_stage("source")
    source = RENDERERS[target.dialect](procedure, target)
    record_step("render", "Each statement is spelled in the target's language.", procedure, source.text)
    tasks = tuple(loop.axis.limit if (loop := task_loop(phase)) else 1 for phase in procedure.phases)
    return source, tasks, procedure if target.gpu else None


def lower(kernel: Kernel, target: Target) -> Iterator[tuple[str, Procedure]]:
    """The procedure after each pass."""
    begin_stage("loops")
    spread = spread_over_warps(kernel)
    record_step("spread_over_warps", "Each of a warp's threads holds a fragment of a matrix tile.", kernel, spread)
    nested = nest_long_sums(spread)
    record_step("nest_long_sums", "A long float sum adds up blocks, to keep its rounding error small.", spread, nested)
    ready = share_scratch(nested)
    procedure = build_loops(ready, target)
    record_step("build_loops", "Each axis becomes a loop, and each reduction an accumulator.", nested, procedure)
    yield from _through(procedure, [*_passes_for_formulas(ready, target), *_passes(target)])


def lower_custom(custom: Custom, target: Target) -> Iterator[tuple[str, Procedure]]:
    """`lower`, for loops that are written by hand."""
    begin_stage("loops")
    procedure = cut_into_phases(custom)
    record_step("trace", "The function ran once, and what it did to its buffers became loops.", custom, procedure)
    yield from _through(procedure, [*_passes_for_custom(target), *_passes(target)])


def _through(procedure: Procedure, passes: list[Pass | None]) -> Iterator[tuple[str, Procedure]]:
    yield "loops", procedure
    for name, purpose, change in filter(None, passes):
        begin_stage(name)
        before, procedure = procedure, procedure.with_bodies(change)
        if purpose:
            record_step(getattr(change, "func", change).__name__, purpose, before, procedure)
        yield name, procedure


def _passes_for_formulas(kernel: Kernel, target: Target) -> list[Pass | None]:
    gpu, as_threads = target.gpu, partial(number_threads, kernel=kernel, target=target)
    return [
        # Before loops are peeled, so that each copy of one has its barriers.
        ("barriers", "Threads wait for one another around each use of shared memory.", place_barriers) if gpu else None,
        # While the guards are still there to prove loads safe by.
        ("safety", "", protect_loads),
        ("tails", "Loops end early, and whole tiles skip the tests that the last one needs.", resolve_tails),
        ("threads", "Loops over blocks and threads become arithmetic on their numbers.", as_threads) if gpu else None,
    ]


def _passes_for_custom(target: Target) -> list[Pass | None]:
    def given(change: Callable[[Body, Target], Body]) -> Callable[[Body], Body]:
        return partial(change, target=target)  # type: ignore[call-arg]

    on_cores: list[Pass] = [
        ("tiles", "A product of tiles is summed a piece at a time, in registers.", given(tiles_on_cores)),
        ("threads", "A block's threads take turns, from one barrier to the next.", run_threads_in_turn),
        ("cores", "The outermost parallel loops are cut into tasks.", given(share_among_cores)),
    ]
    on_a_gpu: list[Pass] = [
        ("tiles", "Each thread holds a fragment of every register tile.", given(tiles_on_threads)),
        ("threads", "Loops over blocks and threads become arithmetic on their numbers.", given(give_to_threads)),
    ]
    # Last, since the others make vector loops of their own.
    vectors = "vector loops", "Each vector loop is cut to the machine's width, and goes innermost.", given(fit_vectors)
    return [*(on_a_gpu if target.gpu else on_cores), vectors]


def _passes(target: Target) -> list[Pass | None]:
    """Those that every kernel takes."""
    gpu, as_lanes = target.gpu, partial(separate_lanes, target=target)
    is_llvm, shuffles_vectors = target.dialect == "llvm", gpu.lanes if gpu else target.dialect == "llvm"
    return [
        # Before functions are expanded, whose polynomials place their own roundings.
        ("contraction", "", _by(contraction + accumulation if gpu else contraction)),
        # While each expression exists once, and is scalar.
        *((name, "", _by(rules)) for name, rules in numeric_passes(target)),
        ("addresses", "Each index becomes one offset into its array.", flatten),
        ("vectors", "Each vector loop becomes one statement on all of its lanes.", vectorize),
        ("unrolling", "Each unrolled loop is written out.", unroll),
        # After unrolling, which is what puts a tile's columns side by side.
        ("transposes", "", transpose_tiles) if shuffles_vectors else None,
        ("shuffles", "", _by(shuffles)) if shuffles_vectors else None,
        None if is_llvm else ("lanes", "What the target cannot do as a vector is done a lane at a time.", as_lanes),
        None if gpu else ("tasks", "The loops over cores become one range of tasks.", number_tasks),
        ("divisions", "", _by(plain_divisions)) if gpu else None,
        ("integers", "", choose_integers),
        ("hoisting", "Each value is computed once, in the outermost loop where it can be.", hoist),
    ]


def _by(rules: Rules) -> Callable[[Body], Body]:
    return lambda body: map_expressions(body, Rewriter(rules))
