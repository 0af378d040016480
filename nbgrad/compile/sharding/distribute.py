"""SPMD partitioning: the sharding passes in order. Each device runs the result on its own parts of the inputs.

Where a device needs what others hold, there is a *collective*: a step that they all take together. For an x of 8
elements that is split between two devices:

    t1 = x * x          →     t1 = x * x              # 4 elements
    t2 = sum(t1)              t2 = all_reduce(sum(t1))

The rest of the file keeps account, for reports, of where each value lives and why each collective is there.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nbgrad.compile.fusion.stages import Reason
from nbgrad.compile.ir.graph import Fallback, Graph, Reduction, stored_form
from nbgrad.compile.ir.log import begin_pass, current_log, record_step
from nbgrad.compile.ir.node import Node, walk
from nbgrad.compile.ir.op import ELEMENTWISE, GRAPH_ONLY, Op
from nbgrad.compile.ir.rewrite import NO_RULES, RewriteLoop, Rewriter, Rules
from nbgrad.compile.ir.sharding import Collective, Sharding, Split
from nbgrad.compile.rules.tensors import tensors
from nbgrad.compile.sharding.binding import bind_device_axis
from nbgrad.compile.sharding.collectives import merge_collectives
from nbgrad.compile.sharding.parts import split_of
from nbgrad.compile.sharding.rules import sharding_rules


class Distributed(NamedTuple):
    #: For each whole tensor that is still computed, the node that is one device's part of it, and how it is split.
    parts: Mapping[Node, tuple[Node, Split | None]]
    origins: dict[Node, frozenset[int]]
    reasons: Mapping[Node, Reason]  # for each collective

    def parts_of(self, nodes: Sequence[Node]) -> list[Node]:
        return list(dict.fromkeys(self.parts[node][0] for node in nodes if node in self.parts))

    def place(self, nodes: Sequence[Node]) -> tuple[dict[int, Node], dict[int, Split | None]]:
        """By position, one device's part of each of these that is computed, and how it is split."""
        parts, splits = {}, {}
        for position, node in enumerate(nodes):
            if node in self.parts:
                parts[position], splits[position] = self.parts[node]
            elif (source := stored_form(node)) in self.parts:  # a reshape that algebra had no use for
                part, split = self.parts[source]
                if (reshaped := split and split.reshaped(source.shape, node.shape)) or not split:
                    parts[position], splits[position] = part, reshaped
        return parts, splits


def distribute(
    roots: Sequence[Node], sharding: Sharding, origins: Mapping[Node, frozenset[int]], algorithms: Rules = NO_RULES
) -> Distributed:
    """One device's graph. `origins` gives the user's operations that each whole tensor stands for.

    `algorithms` are the target's own expansions of some operations, which are applied to each device's part.
    """
    begin_pass("sharding")
    carried = carry_device_axis(roots, sharding)
    parts = {node: carried[node].inputs[0] if split_of(carried[node]) else carried[node] for node in walk(roots)}
    causes = _causes(parts, carried)

    def apply(done: Mapping[Node, Node]) -> list[Node]:
        nonlocal parts, causes
        parts = {node: done[part] for node, part in parts.items() if part in done}
        causes = {done[made]: cause for made, cause in reversed(causes.items()) if made in done}
        causes = dict(reversed(causes.items()))
        return [parts[root] for root in roots]

    begin_pass("collectives")
    merged = apply(merge_collectives([parts[root] for root in roots]))
    begin_pass("binding")
    bound = apply(bind_device_axis(merged, sharding.devices))
    if current_log():
        why = "Each device takes one position along the axis of devices, which its kernels see as the variable device."
        record_step("bind_device_axis", why, Graph.of(*merged), Graph.of(*bound))
    apply(_rewritten(bound, algorithms + tensors + _for_winograd))
    causes = _causes(parts, {}) | causes
    for made in [made for made in causes if made.op is Op.COLLECTIVE and made.argument(Collective).combiner]:
        causes[made] = causes[made.inputs[0]]  # the sum, and not whatever wants its parts

    # The operations that carry out a check are none of the user's, and stand for the one that it guards.
    checks = {root.inputs[0]: origins.get(root, frozenset()) for root in roots if root.op is Op.FAULT}
    origins = {**checks, **origins}
    own = {made: origins.get(cause, frozenset()) for made, cause in causes.items()}
    for node, part in parts.items():
        own[part] |= origins.get(node, frozenset())
    if log := current_log():
        log.origins.update(own)
    reasons = {made: _reason(made, by, by in checks) for made, by in causes.items() if made.op is Op.COLLECTIVE}
    return Distributed({node: (part, split_of(carried[node])) for node, part in parts.items()}, own, reasons)


def carry_device_axis(roots: Sequence[Node], sharding: Sharding) -> dict[Node, Node]:
    """What each node becomes: a JOIN if it is split."""
    rules = sharding_rules(sharding)
    try:
        return _rewritten(roots, rules)
    except RewriteLoop:  # thousands of replicated operations in a row are sliced at their end
        return _rewritten(roots, rules.without(frozenset({"split_the_operands"})))


_for_winograd = Rules()


@_for_winograd.rule(*GRAPH_ONLY)
def always_compute_fallback(node: Node) -> Node | None:
    """move(fallback(x)) → move(sum(x)), since an exchange has parted it from the `where` that could skip it"""
    if not node.inputs or type((source := node.inputs[0]).arg) is not Fallback:
        return None
    total = Node(Op.REDUCE, source.dtype, source.inputs, Reduction(*source.argument(Fallback)), source.shape)
    return node.with_inputs((total, *node.inputs[1:]))


def _rewritten(roots: Sequence[Node], rules: Rules) -> dict[Node, Node]:
    """What each node under `roots` becomes."""
    rewriter = Rewriter(rules)
    for root in roots:
        rewriter(root)
    return rewriter.done


def _causes(parts: Mapping[Node, Node], carried: Mapping[Node, Node]) -> dict[Node, Node]:
    """For each node under some parts, the whole operation that it carries out, or that first needed it."""
    causes: dict[Node, Node] = {}
    for node, part in parts.items():
        for made in walk([part], stop=causes.__contains__):
            causes.setdefault(made, node)
    for split, made in carried.items():
        if split.op is Op.SPLIT and made.op is split.inputs[0].op and split.inputs[0] in causes:
            causes[made] = causes[split.inputs[0]]  # a part of a replicated operation
    return causes


def _reason(node: Node, cause: Node, is_check: bool) -> Reason:
    """Why a collective is there, given the whole operation that first needed it."""
    _, combiner, source, target = node.argument(Collective)
    if combiner and is_check:
        return Reason("{it} checks indices, and every device must stop if one finds a bad one.", node)
    if combiner:
        kept = f" Each keeps its part along axis {target.axis}, since that is all that it reads." if target else ""
        if cause.op in (Op.GATHER, Op.SLICE):
            return Reason("{it} takes elements along a split axis, so each device brings those it has." + kept, node)
        what = f"{{it}} is a {combiner.name} over a split axis, so each device has only some of its terms."
        return Reason(what + kept, node)
    assert source
    if cause.op is Op.SHARD:
        why = "{reader} asks for that"
    elif cause.op in ELEMENTWISE:
        why = "{reader} combines it with a tensor that is split in another way"
    elif cause.op is Op.RESHAPE:
        why = "{reader} reshapes it so that no device's part would lie along one axis"
    else:
        why = "{reader} reads across the parts"
    change = "gathered"
    if target:
        change = "cut at other places" if target.axis == source.axis else f"split along axis {target.axis}"
    return Reason(
        f"{{it}} is split along axis {source.axis}, and is {change}: {why}.", stored_form(node.inputs[0]), node
    )
