"""The first pass: algebra on a whole graph, keeping track of what became of each of its nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nbgrad.compile.fusion.costs import VIEWS
from nbgrad.compile.ir.custom import results_of
from nbgrad.compile.ir.graph import Graph
from nbgrad.compile.ir.log import begin_stage, current_trace
from nbgrad.compile.ir.node import Node, walk
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.rewrite import Rewriter
from nbgrad.compile.rules.checks import fault_of
from nbgrad.compile.rules.composites import with_attention
from nbgrad.compile.rules.tensors import long_concatenations, tensors
from nbgrad.compile.rules.user import as_rules
from nbgrad.compile.target import Options


class Simplified(NamedTuple):
    nodes: list[Node]  # what the node at each of the graph's positions became
    outputs: list[Node]
    faults: list[Node]  # each check's test, as a result of its own
    together: list[Node]  # what `fuse()` was called on
    origins: dict[Node, frozenset[int]]  # the positions that each node stands for


def simplify_graph(graph: Graph, options: Options, most_parts: int) -> Simplified:
    if trace := current_trace():
        trace.origins.update(_origins(graph.nodes, [False] * len(graph.nodes)))
    begin_stage("algebra")
    graph = with_attention(graph)
    # Checks are set aside first, since algebra may find that nothing needs the value that one of them guards.
    checks = [fault_of(node) for node in walk(graph.results) if node.op is Op.CHECK]
    built_in = tensors + long_concatenations(most_parts)
    simplify = Rewriter(as_rules(options.rules) + built_in if options.rules else built_in)
    outputs, faults = [simplify(node) for node in graph.results], list(dict.fromkeys(map(simplify, checks)))
    for node in [node for node in simplify.done if node.op is Op.CUSTOM]:
        for result in results_of(node):  # a launch stores these too, needed or not
            simplify(result)
    nodes = [simplify.done.get(node, node) for node in graph.nodes]
    origins = _origins(nodes, [node.op is Op.COMPOSITE and node in simplify.done for node in graph.nodes])
    for position, node in enumerate(graph.nodes):
        if node.op is Op.CHECK and (fault := simplify.done.get(fault_of(node))) is not None:
            origins[fault] = frozenset({position})
    together = [simplify.done[node] for node in graph.nodes if node.op is Op.FUSE and node in simplify.done]
    return Simplified(nodes, outputs, faults, together, origins)


def _origins(nodes: Sequence[Node], are_expansions: Sequence[bool]) -> dict[Node, frozenset[int]]:
    """The positions of each node. A composite's position also goes to the arithmetic inside its expansion."""
    found: dict[Node, list[int]] = {}
    earlier: set[Node] = set()
    for position, (node, is_expansion) in enumerate(zip(nodes, are_expansions, strict=True)):
        inside = walk([node], stop=earlier.__contains__)[:-1] if is_expansion else []
        for part in [x for x in inside if x.inputs and x.op not in VIEWS and x not in earlier] + [node]:
            found.setdefault(part, []).append(position)
        earlier.add(node)
    return {node: frozenset(positions) for node, positions in found.items()}
