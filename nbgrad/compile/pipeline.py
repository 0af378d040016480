"""Every pass, in order, from a graph to source. The file reads from top to bottom.

    Graph ──schedule_graph──▶ Kernels ──compile_kernel: opts, then `lower`──▶ Loops ──render──▶ Source

`schedule_graph` sees the whole program: algebra, sharding, fusion, deduplication and formulas. Everything after it sees
one kernel. A hand-written kernel has loops already, and takes `lower_custom` in place of the opts and `lower`.

The memory plan is the one pass that is not here. It depends on which inputs a launch may overwrite, so the runtime asks
`memory.plan_memory` for it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import lru_cache, partial, reduce

from nbgrad.compile.binary import Source
from nbgrad.compile.custom.blocks import bind_to_grid, check_room
from nbgrad.compile.custom.compiled import CompiledCustom
from nbgrad.compile.custom.cores import run_threads_in_turn, share_among_cores
from nbgrad.compile.custom.fragments import tiles_on_threads
from nbgrad.compile.custom.phases import cut_into_phases
from nbgrad.compile.custom.tiles import shared_by_hand, tiles_on_cores
from nbgrad.compile.custom.vectors import fit_vectors
from nbgrad.compile.fusion.attribution import Attribution
from nbgrad.compile.fusion.costs import MOST_PARTS
from nbgrad.compile.fusion.deduplication import MOST_VARIANTS, share_kernels
from nbgrad.compile.fusion.formulas import Subgraph, cut, write_formulas
from nbgrad.compile.fusion.kernels import FusionGroup, group_stages
from nbgrad.compile.fusion.prologue import split_prologue
from nbgrad.compile.fusion.regions import Regions, place_boundaries
from nbgrad.compile.fusion.stages import Root, find_stages
from nbgrad.compile.ir.custom import Custom, Result, results_of
from nbgrad.compile.ir.dtype import Family
from nbgrad.compile.ir.graph import Graph, beneath, composite_name, has_bytes, stored_form
from nbgrad.compile.ir.kernel import Array, Kernel, Mode
from nbgrad.compile.ir.log import begin_kernel, begin_pass, current_log, logging_kernel, record_step, unlogged
from nbgrad.compile.ir.loops import Body, Procedure, atomics_in, map_expressions
from nbgrad.compile.ir.matrix import WARP
from nbgrad.compile.ir.node import Node, Scalar
from nbgrad.compile.ir.op import VIEWS, WARP_BITS, Op
from nbgrad.compile.ir.rewrite import NO_RULES, Rewriter, Rules, leaving_out
from nbgrad.compile.layouts.plan import has_replicated_filters, plan_layouts
from nbgrad.compile.lower.async_copies import copies_asynchronously, select_async_copies
from nbgrad.compile.lower.banks import spread_over_banks
from nbgrad.compile.lower.barriers import place_barriers
from nbgrad.compile.lower.blocked_sums import LONGEST, nest_long_sums
from nbgrad.compile.lower.clamping import protect_loads
from nbgrad.compile.lower.dots import dot_products
from nbgrad.compile.lower.hoisting import hoist
from nbgrad.compile.lower.integers import divisions, narrow_offsets, plain_divisions, widths
from nbgrad.compile.lower.loop_kinds import flatten, number_tasks, unroll, vectorize
from nbgrad.compile.lower.loop_nest import build_loops
from nbgrad.compile.lower.matrix_loads import select_matrix_loads
from nbgrad.compile.lower.peeling import MOST_PEELED, resolve_tails
from nbgrad.compile.lower.pipelining import run_copies_ahead
from nbgrad.compile.lower.scalarize import separate_lanes
from nbgrad.compile.lower.shared_memory import share_scratch
from nbgrad.compile.lower.spmd import number_threads
from nbgrad.compile.lower.warps import accumulation, spread_over_warps
from nbgrad.compile.opts.apply import Opt, apply_opt, parse_opts
from nbgrad.compile.opts.axes import IllegalOpt
from nbgrad.compile.opts.limits import arguments_to_spare, check_arguments, check_bindings, check_dtypes, check_memory
from nbgrad.compile.recipes.choose import recipe, recipe_for_one_use
from nbgrad.compile.render.dialects import RENDERERS
from nbgrad.compile.rules.algebra import fma_formation
from nbgrad.compile.rules.numerics import numeric_passes
from nbgrad.compile.rules.regions import open_loops
from nbgrad.compile.rules.shuffles import shuffles, transpose_tiles
from nbgrad.compile.rules.switches import check_optional
from nbgrad.compile.rules.tensors import simplify_graph
from nbgrad.compile.schedule import Call, CompiledKernel, Schedule
from nbgrad.compile.sharding.distribute import distribute
from nbgrad.compile.sharding.exchanges import place_exchanges
from nbgrad.compile.target import Options, Target

#: Enough for `where`, which has three operands and a result.
_FEWEST_ARGUMENTS = 4
#: A recipe gives a stage at most this many scratch arrays.
_MOST_SCRATCH = 4
_BARRIERS = "Threads wait for one another around each use of shared memory."


def compile_graph(graph: Graph, target: Target, options: Options) -> Schedule:
    """The kernels that compute a graph's outputs, each lowered to source."""
    schedule = schedule_graph(graph, target, options)
    for call in schedule.distinct_calls:
        _ = call.kernel
    return schedule


def schedule_graph(graph: Graph, target: Target, options: Options) -> Schedule:
    """The formulas that compute a graph's outputs. Each is lowered when its `kernel` is first asked for.

    A GPU's driver limits a kernel's arguments. Fusion cannot know how many the recipes will add, so it leaves them a
    quarter, and the graph is fused again with more left over if that was too few. The user's opts have no say in that,
    since they are written for the kernels that the graph has without them.
    """
    if options.without:
        check_optional(options.without)
    if options.tf32 and target.gpu:
        target = replace(target, gpu=replace(target.gpu, rounds_to_tf32=True))
    most_arguments = target.gpu.arguments * 3 // 4 if target.gpu else sys.maxsize
    is_trial = bool(target.gpu and options.opts)
    usual = replace(options, opts=()) if is_trial else options
    with leaving_out(options.without):
        with unlogged() if is_trial else nullcontext():
            schedule = _schedule(graph, target, usual, most_arguments)
            while most_arguments > _FEWEST_ARGUMENTS and not all(map(_has_room, schedule.distinct_calls)):
                most_arguments = max(most_arguments * 2 // 3, _FEWEST_ARGUMENTS)
                schedule = _schedule(graph, target, usual, most_arguments)
        return _schedule(graph, target, options, most_arguments) if is_trial else schedule


def _schedule(graph: Graph, target: Target, options: Options, most_arguments: int) -> Schedule:
    # Loops become regions, and work that is the same on every trip leaves them.
    opened = open_loops(graph) if graph.has_loops else graph

    # Algebra on whole tensors, with the user's rules. It also expands composites and sets range checks aside. On the
    # way, while the composites still have their names, come layouts, packed weights and Winograd's algorithm.
    layouts = partial(plan_layouts, target=target, options=options) if _has_layouts(opened, target, options) else None
    most_parts, keeps_narrow = min(MOST_PARTS, most_arguments - 1), target.has_threads and options.fuse
    # A GPU expands sorts, scans and scatters into parallel algorithms. On several devices, each does so for its part.
    algorithms = _parallel_algorithms(target, options)
    nodes, outputs, faults, together, first, origins = simplify_graph(
        opened, options, most_parts, layouts, keeps_narrow, NO_RULES if graph.sharding else algorithms
    )
    held = dict(enumerate(nodes))  # what a buffer would hold of each position

    # Sharding. It follows algebra, where each check became a maximum, so an all-reduce tells every device of a failure.
    if sharded := graph.sharding and distribute([*faults, *outputs], graph.sharding, origins, algorithms):
        outputs, faults, together, first = map(sharded.parts_of, (outputs, faults, together, first))
        origins, (held, splits) = sharded.origins, sharded.place(nodes)

    # Fusion: which values are computed once, as stages, and which stages share a kernel.
    weights = graph.weights if options.prologue_bytes and not sharded else ()
    regions = Regions([*faults, *first, *outputs]) if graph.has_loops else None
    forced = dict.fromkeys(_chosen("store", nodes, options), "{it} is stored: a search found that faster.")
    forced |= regions.stored if regions else {}
    roots = find_stages(first, outputs, faults, options.fuse, most_arguments, weights, forced, keeps_narrow)
    joined = _chosen("fuse", nodes, options)
    fuse = partial(group_stages, fuse=options.fuse, together=together, most_arguments=most_arguments, chosen=joined)
    fuse = partial(fuse, cores=0 if target.has_threads else target.cores)
    steps = regions.group(roots, fuse) if regions else [*fuse(roots)]
    groups = _one_for_each_launch([step for step in steps if isinstance(step, FusionGroup)])
    groups, exchanges = place_exchanges(groups, sharded.reasons) if sharded else (groups, [])

    # Partial evaluation: kernels that read only weights run once. They are numbered after the others.
    once, groups = split_prologue(groups, options.prologue_bytes) if weights else ([], groups)
    boundaries = place_boundaries(steps, groups) if regions else ()
    given, launched, groups = dict(options.opts), len(groups), groups + once
    if stray := [number for number in given if number >= launched]:
        raise IllegalOpt(f"there is no kernel {stray[0]} to give opts to: this schedule has {launched}.")

    # Deduplication: kernels that differ only in some numbers become one.
    known: dict[Hashable, Subgraph] = {}
    cuts = {group: cut(group, known) for group in groups if group.roots[-1].node.op is not Op.CUSTOM}
    names = {variable.argument(Scalar).name for variable in graph.variables}
    shared = share_kernels([subgraph for subgraph, _, _ in cuts.values()], names) if len(cuts) > MOST_VARIANTS else {}

    # Formulas: each group becomes a Kernel, and a call of it.
    attribution, calls, is_logged = Attribution(origins), [], current_log() is not None
    for number, group in enumerate(groups):
        opts = parse_opts(given[number]) if number in given else None if options.optimise else ()
        call = partial(Call, target=target, opts=opts, without=options.without, compile=compile_kernel)
        with logging_kernel(number):
            if group in cuts:
                subgraph, inputs, base = cuts[group]
                subgraph, literals = shared.get(subgraph) or (subgraph, {})
                call = partial(call, inputs=tuple(inputs), base=base, literals=literals)
                positions = partial(attribution.positions_of, group)
                calls.append(_call_formula(call, group, subgraph, positions, options.without))
                if number >= launched and opts is None:
                    calls[-1] = replace(calls[-1], opts=recipe_for_one_use(calls[-1].formula, target))
            else:
                calls.append(_call_custom(call, group.roots[-1], origins))
            if is_logged:  # so that each kernel's steps are logged together
                _ = calls[-1].kernel

    calls, prologue = calls[:launched], tuple(calls[launched:])
    stored = {node for each in (calls, exchanges, boundaries) for step in each for node in step.outputs}
    homes = {at: home for at, node in held.items() if (home := stored_form(node)) in stored or home.op is Op.INPUT}
    return Schedule(
        graph, tuple(calls), homes, origins, tuple(exchanges), splits if sharded else {}, prologue, boundaries
    )


def compile_kernel(
    formula: Kernel, target: Target, opts: tuple[Opt, ...] | None, without: frozenset[str] = frozenset()
) -> CompiledKernel:
    """Apply `opts`, or the recipe's if they are None, and lower the result to source.

    Recent results are remembered. A log of rewrites wants to see the work, so it does not use them.
    """
    with leaving_out(without):
        return (_compile if current_log() else _remembered_kernel)(formula, target, opts, without)


def _compile(formula: Kernel, target: Target, opts: tuple[Opt, ...] | None, without: frozenset[str]) -> CompiledKernel:
    begin_pass("opts")
    if target.lacks:
        check_dtypes(formula, target)
    if isinstance(formula, Custom):
        return _compile_custom(formula, target, opts)
    kernel, is_given = None, bool(opts)
    if opts is None:
        with unlogged(), leaving_out(frozenset()):
            opts, kernel = recipe(formula, target)
        if without:  # the recipe tried its opts with every rule on, and so had those rules rewrite its kernel
            opts, kernel = opts_that_apply(formula, opts), None
    if kernel is None or current_log():  # a log shows each of a recipe's opts being applied
        kernel = reduce(apply_opt, opts, formula)
        check_bindings(kernel, target)
    elif target.gpu:  # the CPU's recipes bind only what a CPU has
        check_bindings(kernel, target)
    levels = dict(lower(kernel, target, formula.variables))
    if target.gpu:
        check_memory(levels["hoisting"], target.gpu)
        if is_given:
            check_arguments(levels["hoisting"], target.gpu)
    source = _render(levels["hoisting"], target)
    return CompiledKernel(target, formula, opts, kernel, levels["tails"], source, levels["hoisting"])


_remembered_kernel = lru_cache(maxsize=1024)(_compile)


def opts_that_apply(kernel: Kernel, opts: Iterable[Opt]) -> tuple[Opt, ...]:
    """The opts in order, less any that is illegal when its turn comes."""
    kept = []
    with unlogged():
        for opt in opts:
            with suppress(IllegalOpt):
                kernel = apply_opt(kernel, opt)
                kept.append(opt)
    return tuple(kept)


def _compile_custom(custom: Custom, target: Target, opts: tuple[Opt, ...] | None) -> CompiledKernel:
    from nbgrad.compile.custom.parameters import with_opts

    variant = with_opts(custom, opts) if opts else custom
    if custom.payload is not None:
        source = Source(custom.text, (), 0)
        return CompiledCustom(target, custom, (), custom, custom.procedure, source, custom.procedure)
    levels = dict(lower_custom(variant, target))
    if target.gpu:
        check_room(levels["hoisting"], target.gpu, target.name)
    source = _render(levels["hoisting"], target)
    return CompiledCustom(target, custom, opts or (), variant, levels["loops"], source, levels["hoisting"])


def lower(kernel: Kernel, target: Target, variables: tuple[Node, ...]) -> Iterator[tuple[str, Procedure]]:
    """Lower a formula, with its opts applied, to the loops that a renderer spells.

    It yields each pass's name and result, so that a report can find the first pass that changed a value.
    """
    begin_pass("loops")
    if has_warps := any(map(kernel.has_warps, kernel.stages)):
        from nbgrad.compile.lower.warp_tiles import approximations, hold_in_fragments  # only attention needs these

        before, kernel = kernel, hold_in_fragments(kernel)
        record_step("hold_in_fragments", "A warp's scratch stays in its threads' registers.", before, kernel)
    if any(stage.tile for stage in kernel.stages):
        before, kernel = kernel, spread_over_warps(kernel)
        record_step("spread_over_warps", "Each of a warp's threads holds a fragment of a matrix tile.", before, kernel)
    if any(stage.terms_summed > LONGEST for stage in kernel.stages):
        before, kernel = kernel, nest_long_sums(kernel)
        purpose = "A long float sum adds up blocks, to keep its rounding error small."
        record_step("nest_long_sums", purpose, before, kernel)
    ready = share_scratch(kernel) if target.gpu else kernel  # a block's scratch goes in shared memory
    loops = _Lowering(build_loops(ready, target, variables))
    record_step("build_loops", "Each axis becomes a loop, and each reduction an accumulator.", kernel, loops.procedure)
    yield "loops", loops.procedure

    if any(stage.buffers > 1 for stage in kernel.stages):
        yield loops.run("pipelines", run_copies_ahead, "Copies fill buffers for later iterations.", kernel=ready)
    if target.gpu:  # before loops are peeled, so that each copy of one has its barriers
        yield loops.run("barriers", place_barriers, _BARRIERS)
    yield loops.run("safety", protect_loads)  # before peeling, which removes the tests that prove loads safe
    # Attention through shared memory has tails on both sides of each product. Peeling them would quadruple its code.
    is_tangled = target.has_threads and not has_warps and bool(kernel.transient or kernel.attention_maximum)
    purpose = "Loops end early, and whole tiles skip the tests that the last one needs."
    yield loops.run("tails", resolve_tails, purpose, peels=0 if is_tangled else MOST_PEELED)
    if target.gpu:
        yield from _lower_threads(loops, target, WARP if any(x.needs_whole_warps for x in kernel.stages) else 1)
    if has_warps and target.gpu and target.gpu.has("ex2.approx"):
        yield loops.rewrite("approximations", approximations)
    yield from _lower_loops(loops, target)


def lower_custom(custom: Custom, target: Target) -> Iterator[tuple[str, Procedure]]:
    """`lower`, for loops that are written by hand."""
    begin_pass("loops")
    loops = _Lowering(cut_into_phases(custom))
    record_step("trace", "The function ran once, and what it did to its buffers became loops.", custom, loops.procedure)
    yield "loops", loops.procedure

    if target.gpu:
        purpose = "Each thread holds a fragment of every register tile."
        yield loops.run("tiles", tiles_on_threads, purpose, target=target)
        yield loops.run("grid", bind_to_grid, "Parallel loops are bound to blocks and threads.", target=target)
        yield loops.run("barriers", place_barriers, _BARRIERS)
        yield from _lower_threads(loops, target, kept=shared_by_hand(custom.body))
    else:
        purpose = "A product of tiles is summed a subgraph at a time, in registers."
        yield loops.run("tiles", tiles_on_cores, purpose, target=target)
        yield from _emulate_warps(loops, target)  # first, since it makes barriers
        yield loops.run("threads", run_threads_in_turn, "A block's threads take turns, from one barrier to the next.")
        yield loops.run("cores", share_among_cores, "The outermost parallel loops are cut into tasks.", target=target)
    # Last, since the others make vector loops of their own.
    purpose = "Each vector loop is cut to the machine's width, and goes innermost."
    yield loops.run("vector loops", fit_vectors, purpose, target=target)
    if atomics_in(loops.procedure.phases):  # after the vector loops, in which an atomic keeps the lanes in turn
        from nbgrad.compile.lower.atomics import elide_atomics

        yield loops.run("atomics", elide_atomics, "What only one thread can reach needs no atomics.", target=target)
    yield from _lower_loops(loops, target)


def _lower_threads(
    loops: _Lowering, target: Target, unit: int = 1, kept: Collection[Array] = ()
) -> Iterator[tuple[str, Procedure]]:
    """The passes that every kernel takes on a GPU, from a block's loops to one thread's program."""
    purpose = "Loops over blocks and threads become arithmetic on their numbers."
    yield loops.run("threads", number_threads, purpose, gpu=target.gpu, unit=unit)
    purpose = "Shared tiles are padded, so that their columns lie in different banks."
    yield loops.run("banks", spread_over_banks, purpose, gpu=target.gpu, kept=kept)
    yield from _emulate_warps(loops, target)


def _emulate_warps(loops: _Lowering, target: Target) -> Iterator[tuple[str, Procedure]]:
    if loops.procedure.contents & WARP_BITS and not (target.gpu and target.gpu.has("shfl")):
        from nbgrad.compile.lower.warp_emulation import emulate_warps

        yield loops.run("warps", emulate_warps, "Shuffles and votes pass through shared memory.", target=target)


def _lower_loops(loops: _Lowering, target: Target) -> Iterator[tuple[str, Procedure]]:
    """The passes that every kernel takes."""
    gpu, modes = target.gpu, loops.procedure.modes
    # Before functions are expanded, since their polynomials place their own roundings.
    yield loops.rewrite("fma formation", fma_formation + accumulation if gpu else fma_formation)

    # Arithmetic that the machine has no instruction for, while each expression exists once and is scalar.
    numerics = numeric_passes(target)
    yield loops.rewrite("widen narrow floats", numerics.widening)  # first, so that the rest see no narrow float
    yield loops.rewrite("expand arithmetic", numerics.arithmetic)
    yield loops.rewrite("guard instructions", numerics.guards)  # once floor division has become truncating division
    yield loops.rewrite("expand functions", numerics.functions)  # after the guards: its shifts and casts are safe
    yield loops.rewrite("convert narrow floats", numerics.conversions)

    yield loops.run("addresses", flatten, "Each index becomes one offset into its array.")
    if Mode.VECTOR in modes:
        yield loops.run("vectors", vectorize, "Each vector loop becomes one statement on all of its lanes.")
    # A gather is a read with an IOTA in its address, or with a vector of indices that come from data.
    has_iota, has_cast = loops.procedure.has(Op.IOTA), loops.procedure.has(Op.CAST, Family.INDEX)
    if Mode.UNROLLED in modes:
        yield loops.run("unrolling", unroll, "Each unrolled loop is written out.")
    if loops.procedure.has(Op.DOT):  # before the shuffles, which would take each term's read for a gather
        yield loops.rewrite("dot products", dot_products)
    # After unrolling, which is what puts a tile's columns side by side.
    if (gpu.lanes if gpu else target.dialect == "llvm") and has_iota:
        yield loops.run("transposes", transpose_tiles)
        yield loops.rewrite("shuffles", shuffles)
    if gpu and loops.procedure.has(Op.MMA):  # after unrolling, so that one load can serve several instructions
        yield loops.run("matrix loads", select_matrix_loads, "A warp loads its fragments together.", gpu=gpu)
    if target.dialect != "llvm":
        purpose = "What the target cannot do as a vector is done a lane at a time."
        yield loops.run("lanes", separate_lanes, purpose, target=target)
    if gpu and copies_asynchronously(loops.procedure):  # once it is known which accesses are whole, aligned vectors
        purpose = "Plain copies go straight to shared memory, and any others through registers."
        yield loops.run("asynchronous copies", select_async_copies, purpose, gpu=gpu)
    if gpu:
        yield loops.rewrite("divisions", plain_divisions)
    elif Mode.CORES in modes:
        yield loops.run("tasks", number_tasks, "The loops over cores become one range of tasks.")

    # Indices have been exact integers until now.
    yield loops.rewrite("integers", divisions)
    if Mode.VECTOR in modes and (has_iota or has_cast):
        yield loops.rewrite("integer widths", widths)
        yield loops.run("offset widths", narrow_offsets)
    yield loops.run("hoisting", hoist, "Each value is computed once, in the outermost loop where it can be.")


# The rest is bookkeeping: running and logging a pass, and making the calls of a schedule.


def _render(procedure: Procedure, target: Target) -> Source:
    begin_pass("source")
    source = RENDERERS[target.dialect](procedure, target)
    record_step("render", "Each statement is spelled in the target's language.", procedure, source.text)
    return source


class _Lowering:
    """A procedure on its way down. Each method runs one pass, and gives its name with the procedure after it."""

    def __init__(self, procedure: Procedure) -> None:
        self.procedure = procedure

    def run(self, name: str, change: Callable[..., Body], purpose: str = "", **given: object) -> tuple[str, Procedure]:
        """Apply `change` to the body of each phase. With a `purpose`, the whole pass is logged as one step."""
        begin_pass(name)
        before, self.procedure = self.procedure, self.procedure.with_bodies(partial(change, **given))
        if purpose:
            record_step(change.__name__, purpose, before, self.procedure)
        return name, self.procedure

    def rewrite(self, name: str, rules: Rules) -> tuple[str, Procedure]:
        """A pass that is a set of rules. It is skipped if the procedure has nothing that one of them is for."""
        if not rules.may_fire(self.procedure.contents):
            return name, self.procedure
        return self.run(name, lambda body: map_expressions(body, Rewriter(rules)))


def _chosen(word: str, nodes: list[Node], options: Options) -> list[Node]:
    """The values that a search made this choice for, each in the layout that it is computed in."""
    return [beneath(nodes[position], tuple(VIEWS)) for position, choice in options.choices if choice == word]


def _has_layouts(graph: Graph, target: Target, options: Options) -> bool:
    """Whether there are layouts to choose. They suit vectors or tensor cores, and recipes that fuse and optimise."""
    if not (options.fuse and options.optimise):
        return False
    if graph.sharding:
        return target.dialect == "llvm" and has_replicated_filters(graph)
    names = set(map(composite_name, graph.nodes))
    if target.dialect != "llvm":
        has_matrices = target.gpu is not None and bool(target.gpu.matrices)
        return has_matrices and any(x.startswith("conv") or (x == "matmul" and has_bytes(graph.nodes)) for x in names)
    may_pack = graph.weights or has_bytes(graph.nodes) or any(node.op is Op.REGION for node in graph.nodes)
    return any(name.startswith("conv") or (name == "matmul" and may_pack) for name in names)


def _parallel_algorithms(target: Target, options: Options) -> Rules:
    """They suit thousands of threads, and recipes that fuse and optimise."""
    if not (target.has_threads and options.fuse and options.optimise):
        return NO_RULES
    from nbgrad.compile.parallel import parallel_algorithms  # a CPU never needs them

    return parallel_algorithms


def _has_room(call: Call) -> bool:
    """Whether the driver takes a kernel's arguments. Fusion can do nothing about a hand-written kernel's."""
    gpu, formula = call.target.gpu, call.formula
    if gpu is None or isinstance(formula, Custom):
        return True
    most = len(call.arguments) + len(formula.variables) + _MOST_SCRATCH * len(formula.stages) + 1
    return most <= gpu.arguments or arguments_to_spare(call.kernel.loops, gpu) >= 0


def _one_for_each_launch(groups: list[FusionGroup]) -> list[FusionGroup]:
    """Each output of a custom kernel has a group, and the first stands for them all."""
    launches: dict[Node | FusionGroup, FusionGroup] = {}
    for group in groups:
        node = group.roots[-1].node
        launches.setdefault(results_of(node)[0] if node.op is Op.CUSTOM else group, group)
    return list(launches.values())


def _call_formula(
    call: Callable[..., Call],
    group: FusionGroup,
    subgraph: Subgraph,
    positions: Callable[[], frozenset[int]],
    without: frozenset[str],
) -> Call:
    reasons = tuple(root.reason for root in group.results if root.reason)
    if current_log():
        begin_kernel(subgraph.name, positions())
        begin_pass("fusion")
        computed = Graph.of(*(node for results in subgraph.stages for _, node in results))
        why = " ".join(reason.template.format(it="The result", reader="its reader") for reason in reasons)
        record_step("fuse", why or "A check with no kernel to join.", f"{len(group.members)} operations", computed)
        begin_pass("formulas")
    formula = write_formulas(subgraph) if current_log() else _remembered_formulas(subgraph, without)
    outputs, faults = (tuple(root.node for root in roots) for roots in (group.results, group.checks))
    return call(formula, outputs=outputs, faults=faults, reasons=reasons, attribute=positions)


def _call_custom(call: Callable[..., Call], root: Root, origins: dict[Node, frozenset[int]]) -> Call:
    custom, outputs = root.node.argument(Result).kernel, results_of(root.node)
    positions = frozenset().union(*(origins.get(node, ()) for node in outputs))
    begin_kernel(custom.name, positions)
    inputs, reasons = tuple(map(stored_form, root.node.inputs)), (root.reason,) if root.reason else ()
    return call(custom, inputs=inputs, outputs=outputs, reasons=reasons, attribute=lambda: positions)


@lru_cache(maxsize=1024)
def _remembered_formulas(subgraph: Subgraph, without: frozenset[str]) -> Kernel:
    return write_formulas(subgraph)
