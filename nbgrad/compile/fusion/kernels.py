"""Kernel fusion: groups stages into kernels, which saves launches and keeps values between stages in the cache.

A stage joins the kernel that reads it, as *scratch* space, unless there is a reason to *store* it in a buffer. That
reason is kept, as a sentence for reports. Then comes horizontal fusion, in which a pointwise result becomes one more
output of an earlier kernel that reads the same operands:

    stage: total[i] = sum(k, x[i, k])               one kernel:
    stage: y[i, j] = x[i, j] / total[i]      →          total[i] = sum(k, x[i, k])
    stage: z[i, j] = x[i, j] + 1                        y[i, j], z[i, j] = x[i, j] / total[i], x[i, j] + 1

Attention's scores are too large to store, so two rules are for them. A *transient* stage is in every kernel that reads
it, which is rematerialisation. And the softmax's maximum and total, which the gradient needs, stay in the kernel that
has the scores, and it stores them as *by-products*.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from nbgrad.compile.fusion import costs
from nbgrad.compile.fusion.stages import Reason, Root, StageUse, buffers_among, room_for_attention
from nbgrad.compile.ir.graph import TRANSIENT, Butterfly, narrow_form
from nbgrad.compile.ir.node import Node, walk
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.size import capacity

#: The most kernels that compute a transient stage: one for each of attention's three operands, and one for its mask.
_MOST_RECOMPUTED = 4
_LONG_VECTOR = 256


@dataclass(eq=False)
class FusionGroup:
    """What one kernel computes."""

    stored: list[Root]  # written together, by its last stage
    scratch: list[Root] = field(default_factory=list)  # each after those that it reads
    checks: list[Root] = field(default_factory=list)
    byproducts: list[Root] = field(default_factory=list)  # those of `scratch` that are stored too

    @property
    def results(self) -> list[Root]:
        """What it stores, in the order of the kernel's outputs."""
        return self.stored + self.byproducts

    @property
    def roots(self) -> list[Root]:
        return self.scratch + self.checks + self.stored

    @property
    def sources(self) -> list[Node]:
        """What it reads from outside."""
        inside = {root.node for root in self.roots}
        return list(dict.fromkeys(node for root in self.roots for node in root.sources if node not in inside))

    @property
    def members(self) -> set[Node]:
        """The operations that it carries out."""
        return {member for root in self.roots for member in root.members if member.inputs}

    def arguments_with(self, *others: Root) -> int:
        """How many arrays and scalars its kernel would have with some more roots."""
        roots = (*self.roots, *others)
        arguments = {node for root in roots for node in (root.node, *root.frontier)}
        if placed := {root.node for root in roots if root.is_of_scores and not root.reason}:
            return len(buffers_among(arguments - placed))
        return len(arguments)

    @property
    def operations(self) -> int:
        return sum(len(root.members) for root in self.roots)


def group_stages(
    roots: list[Root],
    fuse: bool,
    together: Sequence[Node],
    most_arguments: int,
    chosen: Sequence[Node] = (),
    cores: int = 0,
) -> list[FusionGroup]:
    """The kernels, in an order in which they can run.

    `together` are the nodes that `fuse()` was called on, and `chosen` those that a search fused with their readers.
    `cores` are a CPU's, and 0 for a GPU.
    """
    insisted = set(walk((x for node in together for x in node.inputs), stop=lambda node: node.op is Op.CONTIGUOUS))
    insisted.update(chosen)
    homes: dict[Root, list[FusionGroup]] = {}
    numbers: dict[FusionGroup, int] = {}  # from the last kernel to the first
    for root in reversed(roots):
        readers = sorted({group for use in root.uses for group in homes[use.root]}, key=numbers.__getitem__)
        most = room_for_attention(most_arguments) if root.is_of_scores else most_arguments
        if root.reason:
            readers = []
        elif _is_byproduct(root, readers, most):
            root.reason = Reason("{it} is stored: attention's gradient needs it.", root.node)
            readers = readers[-1:]
            readers[0].byproducts.insert(0, root)
        elif not (root.is_transient and _can_be_recomputed(root, readers, most)):
            root.reason = _reason_to_store(root, readers, root.node in insisted, most)
            readers = [] if root.reason else readers
        for group in readers:
            group.scratch.insert(0, root)
        if not readers:
            readers, root.is_transient = [FusionGroup([root])], False
            numbers[readers[0]] = len(numbers)
        homes[root] = readers
    groups = list(reversed(numbers))
    if cores:
        groups = _share_transients(groups, cores, most_arguments)
    return _attach_checks(_merge_siblings(groups, most_arguments) if fuse else groups, most_arguments)


def _can_be_recomputed(root: Root, readers: list[FusionGroup], most_arguments: int) -> bool:
    return len(readers) <= _MOST_RECOMPUTED and all(group.arguments_with(root) <= most_arguments for group in readers)


def _is_byproduct(root: Root, readers: list[FusionGroup], most_arguments: int) -> bool:
    """Whether it is a statistic that several kernels read, the first of which is attention's own."""
    if not root.is_statistic or len(readers) < 2:
        return False
    last = readers[-1].stored[0]
    return last.contracts and last.is_plain and readers[-1].arguments_with(root) < most_arguments


def _share_transients(groups: list[FusionGroup], cores: int, most_arguments: int) -> list[FusionGroup]:
    """Make one kernel of the products that read a transient stage, so that it is computed once.

    Two of attention's gradients sum over the queries, and one over the keys. So a task has to take a whole head, which
    suits a CPU that has enough heads for its cores.
    """
    families: dict[Root, list[FusionGroup]] = {}
    for group in groups:
        last, transient = group.stored[0], next((x for x in group.scratch if x.is_transient and x.contracts), None)
        if transient and last.contracts and last.is_plain and last.node.dtype is transient.node.dtype:
            families.setdefault(transient, []).append(group)
    for family in families.values():
        heads = min(capacity(group.stored[0].node.shape[:-2]) for group in family)
        is_balanced = 3 * heads >= 2 * cores * -(-heads // cores)  # apart, they take 8 products for these 5
        # The last stage keeps its sums in the cache. Summing over the queries, it keeps the packed keys there too.
        *others, host = sorted(family, key=lambda group: _turns_transient(group.stored[0]))
        results = [group.stored[0] for group in others]
        scratch = list(dict.fromkeys(root for group in family for root in group.scratch))
        joint = FusionGroup(host.stored, scratch + results, byproducts=results)
        is_plain = not any(group.byproducts for group in family)
        if others and is_balanced and is_plain and joint.arguments_with() <= most_arguments:
            groups = _replaced(groups, family, joint)
    return groups


def _turns_transient(root: Root) -> bool:
    return any(node.op is Op.PERMUTE and node.inputs[0].arg == TRANSIENT for node in root.members)


def _replaced(groups: list[FusionGroup], family: list[FusionGroup], joint: FusionGroup) -> list[FusionGroup]:
    """The kernels with one in place of several, unless one of those needs another's result."""
    start, stop = min(map(groups.index, family)), max(map(groups.index, family)) + 1
    before, after, made = list[FusionGroup](), list[FusionGroup](), set[Node]()
    for group in groups[start:stop]:
        waits = not made.isdisjoint(group.sources) or not group.stored[0].members  # a custom kernel lists no sources
        if waits and group in family:
            return groups
        if waits or group in family:
            made.update(root.node for root in group.results)
        if group not in family:
            (after if waits else before).append(group)
    return [*groups[:start], *before, joint, *after, *groups[stop:]]


def _reason_to_store(root: Root, readers: list[FusionGroup], is_insisted: bool, most_arguments: int) -> Reason | None:
    """Why a stage cannot be scratch space in the kernel that reads it."""
    node, first = root.node, next(iter(root.uses)).root
    if len(readers) > 1:
        return Reason(
            f"{{it}} is stored: {len(readers)} kernels read it, and each would have to compute it again.", node
        )
    if root.reduce is not None and not is_insisted:
        for use, reads in _uses_of(root):
            if use.is_in_reduction and reads >= 2 and (use.root.contracts or _is_read_whole(root, use.root, reads)):
                work = f"each costs a {costs.terms_of(root.reduce)}-term reduction to recompute"
                sentence = f"{{it}} is stored: {{reader}} reads each element {reads:.0f} times, and {work}."
                return Reason(sentence, node, use.root.reduce)
    (group,) = readers
    if root.interpolates and (group.scratch or first.reduce is not None):
        return Reason("{it} is stored: the stages of Winograd's algorithm fill a kernel.", node)
    if root.contracts and not is_insisted and sum(other.contracts for other in group.roots) >= 2:
        return Reason("{it} is stored: the kernel of {reader} already holds two matrix products.", node, first.node)
    # The stages of Winograd's algorithm, and the passes of an FFT, gain from being together.
    has_passes = any(type(other.node.arg) is Butterfly for other in (root, *group.roots))
    room = 2 if any(other.interpolates for other in group.roots) else 8 if has_passes else 1
    if (
        len(group.roots) >= room * costs.MOST_STAGES
        or group.operations + len(root.members) > room * costs.MOST_OPERATIONS
    ):
        return Reason("{it} is stored: the kernel of {reader} is as large as a kernel may be.", node, first.node)
    if group.arguments_with(root) > most_arguments:
        return Reason("{it} is stored: the kernel of {reader} has as many arguments as it may.", node, first.node)
    return None


def _is_read_whole(vector: Root, reader: Root, reads: float) -> bool:
    """Whether each of many results needs all of a long vector, as in a product of a matrix and a vector.

    The reader must then wait for all of it, even in one kernel. Apart, each kernel serves every layer of a network.
    """
    results = capacity(reader.reduce.shape) if reader.reduce is not None else 0
    return reads >= results and min(results, capacity(vector.node.shape)) >= _LONG_VECTOR


def _uses_of(root: Root) -> Iterator[tuple[StageUse, float]]:
    """Each with its reads. Whoever reads a widened copy of a value counts as reading the value."""
    for use, reads in root.uses.items():
        yield from use.root.uses.items() if narrow_form(use.root.node) is root.node else [(use, reads)]


def _merge_siblings(groups: list[FusionGroup], most_arguments: int) -> list[FusionGroup]:
    """Let a pointwise result be one more write of an earlier kernel that has its operands at hand."""
    merged: list[FusionGroup] = []
    made_by: dict[Node, int] = {}
    read_by: dict[Node, int] = {}
    for group in groups:
        root = group.stored[0]
        earlier = [made_by[node] for node in root.sources if node in made_by]
        earlier += [read_by[node] for node, direct in root.sources.items() if direct and node in read_by]
        number = max(earlier, default=None)
        if number is not None and not group.scratch and _can_share_loops(root, merged[number], most_arguments):
            merged[number].stored.append(root)
        else:
            number = len(merged)
            merged.append(group)
        made_by.update({result.node: number for result in (root, *group.byproducts)})
        read_by.update({node: number for node, direct in root.sources.items() if direct and root.reduce is None})
    return merged


def _can_share_loops(root: Root, group: FusionGroup, most_arguments: int) -> bool:
    host = group.stored[0]
    return (
        root.reduce is None
        and all(stage.is_plain and not stage.is_check for stage in (root, host))
        and root.node.shape == host.node.shape
        and root.is_steady == host.is_steady
        and not host.pads_a_reduction
        and all(root.sources.get(other.node, True) for other in group.stored)
        and not any(other.node in root.sources for other in group.byproducts)
        and len(group.stored) < costs.MOST_STAGES
        and group.operations + len(root.members) <= costs.MOST_OPERATIONS
        and group.arguments_with(root) <= most_arguments
    )


def _attach_checks(groups: list[FusionGroup], most_arguments: int) -> list[FusionGroup]:
    """Make each check the opening stage of the next kernel that gathers or scatters, so that it costs no launch."""
    result: list[FusionGroup] = []
    waiting: list[FusionGroup] = []
    for group in groups:
        if group.stored[0].is_check:
            waiting.append(group)
            continue
        members = (member for root in group.roots if not root.is_steady for member in root.members)
        if waiting and any(member.op in (Op.GATHER, Op.SCATTER) for member in members):
            for check in waiting:
                if len(group.checks) < costs.MOST_STAGES and group.arguments_with(*check.roots) <= most_arguments:
                    group.scratch[:0] = check.scratch
                    group.checks += check.stored
                else:
                    result.append(_alone(check))
            waiting = []
        result.append(group)
    return result + [_alone(check) for check in waiting]


def _alone(check: FusionGroup) -> FusionGroup:
    return FusionGroup([], check.scratch, check.stored)
