"""Walks a graph from its inputs to its outputs, choosing each product's form and each tensor's layout."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from nbgrad.compile.ir.dtype import FLOAT32
from nbgrad.compile.ir.graph import Graph, beneath, composite_name, has_bytes, narrow_form, steady_nodes
from nbgrad.compile.ir.log import begin_pass, carry_origins, record_step
from nbgrad.compile.ir.node import Node, walk
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.regions import scopes_of
from nbgrad.compile.ir.rewrite import Rewriter
from nbgrad.compile.layouts.channels import Layouts
from nbgrad.compile.layouts.convolutions import CHANNELS, Convolutions
from nbgrad.compile.layouts.folding import folding_rules
from nbgrad.compile.layouts.implicit_gemm import as_implicit_gemm
from nbgrad.compile.layouts.movement import staged
from nbgrad.compile.layouts.packing import Allowance, with_packed_weight
from nbgrad.compile.layouts.quantized import as_integer_product
from nbgrad.compile.target import Options, Target


def plan_layouts(graph: Graph, target: Target, options: Options) -> Graph:
    """The same graph, with the same positions."""
    begin_pass("layouts")
    if graph.sharding:  # which has no prologue
        options = replace(options, prologue_bytes=0)
    # A narrow or quantised weight is not packed as floats, since a copy in float32 would undo its saving.
    wide = {node.arg for node in graph.nodes if node.op is Op.INPUT and node.dtype is FLOAT32}
    steady = steady_nodes(
        walk(graph.results), graph.weights & wide if options.prologue_bytes and not target.gpu else ()
    )
    if steady and any(composite_name(node).startswith("conv") for node in graph.nodes):
        graph = replace(graph, nodes=tuple(map(Rewriter(folding_rules(steady)), graph.nodes)))
    planner = _Planner(graph, target, options, Allowance(steady, options.prologue_bytes))
    done: dict[Node, Node] = {}
    for old in planner.order:
        done[old] = planner.rewrite(old, old.with_inputs(tuple(map(done.__getitem__, old.inputs))))
        carry_origins(old, done[old])
    for old in set(graph.results):  # each is transposed in a stage of its own, and not in a contraction's epilogue
        if channels := planner.layouts.get(done[old]):
            done[old] = planner.layouts.copy_of(done[old], channels, staged)
    return replace(graph, nodes=tuple(done.get(node, node) for node in graph.nodes))


def has_replicated_filters(graph: Graph) -> bool:
    """Whether a sharded graph convolves as data parallelism does. Packing a split filter would cut across its parts."""
    assert graph.sharding
    split: set[Node] = set()
    for node in walk(graph.results):
        is_split_input = node.op is Op.INPUT and graph.sharding.inputs[node.argument(int)] is not None
        if is_split_input or (node.op is Op.SHARD and node.arg is not None) or not split.isdisjoint(node.inputs):
            split.add(node)
    filters = [node.inputs[1] for node in graph.nodes if composite_name(node) in ("conv", "conv_transpose")]
    return bool(filters) and split.isdisjoint(filters)


class _Planner:
    def __init__(self, graph: Graph, target: Target, options: Options, allowance: Allowance) -> None:
        self.target, self.allowance, self.order, self.layouts = target, allowance, walk(graph.results), Layouts()
        self.convolutions = Convolutions(graph, target, options, self.layouts, allowance)
        self.has_bytes = has_bytes(self.order) and not graph.sharding
        fixed = steady_nodes(self.order, graph.weights) if self.has_bytes and options.prologue_bytes else set()
        of_bytes = Allowance(fixed, options.prologue_bytes)
        self.as_integers = partial(as_integer_product, target=target, allowance=of_bytes, winograd=options.winograd)
        self.scopes = scopes_of(self.order) if any(node.op is Op.REGION for node in self.order) else {}

    def rewrite(self, old: Node, node: Node) -> Node:
        """`node` is `old` with its operands rewritten."""
        name = composite_name(old)
        if name and self.has_bytes and (integer := self.as_integers(node)) is not None:
            equation = "(a - za)·sa @ (b - zb)·sb → (a @ b in integers, less what za and zb add)·(sa·sb)"
            record_step("integer_product", equation, node, integer)
            return self.layouts.note(integer, CHANNELS) if name == "conv" else integer
        if name != "matmul" and not name.startswith("conv"):
            return self.layouts.follow(node)
        if self.target.gpu:
            return node if name == "matmul" else as_implicit_gemm(node, self.layouts, self.target.gpu)
        if node.dtype is not FLOAT32 or any(0 in x.shape for x in (node, *node.inputs)):
            return node
        return self.matmul(old, node) if name == "matmul" else self.convolutions.rewrite(old, node)

    def matmul(self, old: Node, node: Node) -> Node:
        for which, operand in enumerate(old.inputs):
            is_kept = old not in self.allowance.steady and self.allowance.has_room(operand)
            if is_kept or self.is_invariant(operand, old):
                if (new := with_packed_weight(node, which, self.target)) is not node:
                    self.allowance.spend(operand)
                record_step("pack_weight", "A weight is stored in the order that the loops will read it.", node, new)
                return new
        return node

    def is_invariant(self, operand: Node, reader: Node) -> bool:
        """Whether a loop reads a wide operand from outside, so that it can be packed once, before the first trip."""
        if not self.scopes or self.scopes[operand] == self.scopes[reader]:
            return False
        return not self.has_bytes and narrow_form(beneath(operand, (Op.RESHAPE, Op.PERMUTE))) is None
