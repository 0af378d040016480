"""Kernel deduplication: kernels that differ only in some numbers become one, which takes those as arguments.

An unrolled loop has the same formula at each step, but for where a slice starts or the value of a constant:

    out[j] = tanh(sum(k, a[k] * b[k, j]) + c[0, j])
    out[j] = tanh(sum(k, a[k] * b[k, j]) + c[1, j])      →      out[j] = tanh(sum(k, a[k] * b[k, j]) + c[p0, j])
    …

Each call then passes its own number, a *literal*, and the loop compiles once however long it is. The same goes for
kernels that differ in which of the graph's variables they read, as each draw of random numbers does.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from functools import cache
from itertools import count
from typing import Any

from nbgrad.compile.fusion.formulas import Subgraph
from nbgrad.compile.ir.dtype import INDEX, Number
from nbgrad.compile.ir.graph import Strided
from nbgrad.compile.ir.linear import linear_form
from nbgrad.compile.ir.log import carry_origins
from nbgrad.compile.ir.node import Node, Scalar, walk
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.size import Size, Symbolic

#: Up to this many kernels are compiled each with its own numbers, which algebra may be able to use.
MOST_VARIANTS = 4

#: For each of a shared kernel's own variables, a number or one of the graph's variables.
Literals = dict[Node, Number | Node]
#: What one number is in each subgraph of a *family*: those that are the same but for their numbers.
Column = tuple[Any, ...]


def share_kernels(subgraphs: Sequence[Subgraph], taken: Collection[str]) -> dict[Subgraph, tuple[Subgraph, Literals]]:
    """For each subgraph that is one of many alike: the subgraph that serves them all, and its own literals.

    `taken` are the names of the graph's variables, which the new variables must avoid.
    """
    families: dict[Hashable, list[tuple[Subgraph, list[Any]]]] = {}
    for subgraph in dict.fromkeys(subgraphs):
        outline, numbers = _outline(subgraph)
        families.setdefault(outline, []).append((subgraph, numbers))
    shared = {}
    for family in families.values():
        if len(family) > MOST_VARIANTS:
            columns = list(zip(*[numbers for _, numbers in family], strict=True))
            general, variables = _generalised(family[0][0], columns, taken)
            for number, (subgraph, _) in enumerate(family):
                shared[subgraph] = general, {variable: values[number] for variable, values in variables.items()}
    return shared


def _nodes_of(subgraph: Subgraph) -> list[Node]:
    return walk(node for results in subgraph.stages for _, node in results)


def _numbers_in(node: Node) -> tuple[Hashable, list[Any]]:
    """A node's argument in two parts: what must be the same in a family, and the numbers that may differ."""
    if node.op in (Op.SLICE, Op.UPDATE):
        starts, steps = node.argument(Strided)
        pairs = list(map(_base_and_offset, starts))
        return (steps, *[base for base, _ in pairs]), [offset for _, offset in pairs]
    if node.op not in (Op.CONSTANT, Op.VARIABLE):
        return node.arg, []
    if node.op is Op.VARIABLE:
        return (node, []) if node.dtype is INDEX else (None, [Node(Op.VARIABLE, node.dtype, (), node.arg)])
    # Rules rely on 0, 1 and the infinities, and a NaN equals nothing.
    is_ordinary = node.dtype is not INDEX and math.isfinite(node.value) and abs(node.value) not in (0, 1)
    return (None, [node.value]) if is_ordinary else (node, [])


def _base_and_offset(start: Size) -> tuple[Size, int | Node]:
    if isinstance(start, int):
        return 0, start
    if start.node.op is Op.VARIABLE and start.node.bounds.within(0, 2**30):
        return 0, start.node
    offset = linear_form(start.node).offset
    return start - offset, offset


def _outline(subgraph: Subgraph) -> tuple[Hashable, list[Any]]:
    """A subgraph without its numbers, and those numbers."""
    positions = {node: position for position, node in enumerate(_nodes_of(subgraph))}
    rows, numbers = [], []
    for node in positions:
        fixed, own = _numbers_in(node)
        numbers += own
        rows.append((node.op, node.dtype, node.shape, fixed, *map(positions.__getitem__, node.inputs)))
    stages = tuple(tuple((array, positions[node]) for array, node in results) for results in subgraph.stages)
    return (subgraph.name, subgraph.inputs, subgraph.updates, stages, tuple(rows)), numbers


def _generalised(
    subgraph: Subgraph, columns: list[Column], taken: Collection[str]
) -> tuple[Subgraph, dict[Node, Column]]:
    """A subgraph with a variable for each number that varies, and each variable's values."""
    names = (name for number in count() if (name := f"p{number}") not in taken)
    remaining = iter(columns)
    variables: dict[Node, Column] = {}

    @cache
    def offset_for(values: Column) -> Size:
        if len(set(values)) == 1:
            return values[0] if isinstance(values[0], int) else Symbolic(values[0])
        unit = 1 if Node in map(type, values) else math.gcd(*values)  # so that a load is still known to be aligned
        values = values if unit == 1 else tuple(value // unit for value in values)
        ends = [end for value in values for end in (value.bounds if isinstance(value, Node) else [value])]
        variables[variable := Node(Op.VARIABLE, INDEX, (), Scalar(next(names), min(ends), max(ends)))] = values
        return Symbolic(variable) * unit

    rebuilt: dict[Node, Node] = {}
    for node in _nodes_of(subgraph):
        own = [next(remaining) for _ in _numbers_in(node)[1]]
        inputs = tuple(map(rebuilt.__getitem__, node.inputs))
        if node.op in (Op.SLICE, Op.UPDATE):
            starts, steps = node.argument(Strided)
            starts = tuple(_base_and_offset(x)[0] + offset_for(values) for x, values in zip(starts, own, strict=True))
            rebuilt[node] = Node(node.op, node.dtype, inputs, Strided(starts, steps), node.shape)
        elif own and len(set(own[0])) > 1:
            variables[variable := Node(Op.VARIABLE, node.dtype, (), Scalar(next(names)))] = own[0]
            rebuilt[node] = Node(Op.EXPAND, node.dtype, (variable,), None, node.shape) if node.shape else variable
        else:
            rebuilt[node] = Node(node.op, node.dtype, inputs, node.arg, node.shape)
        carry_origins(node, rebuilt[node])
    stages = tuple(tuple((array, rebuilt[node]) for array, node in results) for results in subgraph.stages)
    return replace(subgraph, stages=stages), variables
