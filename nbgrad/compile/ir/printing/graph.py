"""A graph as one assignment an operation: `t3 = sum(t2, axis=2)`."""

from __future__ import annotations

from nbgrad.compile.ir.graph import Graph
from nbgrad.compile.ir.node import Node, walk
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.printing.expression import Spelled, spell


def show_type(node: Node) -> str:
    return f"{node.dtype.name}[{', '.join(map(str, node.shape))}]"


def show_graph(graph: Graph) -> str:
    lines: list[str] = []
    spelled: dict[Node, Spelled] = {}
    for node in walk(graph.results):
        spelled[node] = spell(node, [spelled[operand] for operand in node.inputs])
        if node.op not in (Op.CONSTANT, Op.VARIABLE):
            name = f"t{len(lines)}"
            lines.append(f"{name} = {spelled[node][0]}  # {show_type(node)}")
            spelled[node] = name, 9
    return "\n".join([*lines, "return " + ", ".join(spelled[node][0] for node in graph.results)])
