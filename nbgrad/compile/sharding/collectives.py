"""Peephole optimisation of collectives: merges one with what reads it, where nothing else does, so fewer bytes move.

    split(all_reduce(x))    →    reduce_scatter(x)

Before, every device receives the whole sum and keeps a part. After, it receives only that part.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from nbgrad.compile.ir.combiner import SUM
from nbgrad.compile.ir.node import Node, walk
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.rewrite import Rewriter, Rules
from nbgrad.compile.ir.sharding import Collective, Split

_merging = Rules(once=True)


def _with_target(node: Node) -> Node:
    (source,) = node.inputs
    collective = source.argument(Collective)._replace(target=node.argument(Split))
    return Node(Op.COLLECTIVE, node.dtype, source.inputs, collective, node.shape)


@_merging.rule(Op.SPLIT)
def reduce_scatter(node: Node) -> Node | None:
    """split(all_reduce(x)) → reduce_scatter(x)"""
    return _with_target(node) if node.inputs[0].argument(Collective).combiner else None


@_merging.rule(Op.SPLIT)
def all_to_all(node: Node) -> Node:
    """split(all_gather(x)) → all_to_all(x)"""
    return _with_target(node)


@_merging.rule(Op.ADD)
def add_before_reducing(node: Node) -> Node | None:
    """all_reduce(x) + all_reduce(y) → all_reduce(x + y)"""
    left, right = node.inputs
    if left.arg != right.arg or left.argument(Collective).combiner is not SUM:
        return None
    return left.with_inputs((left.inputs[0] + right.inputs[0],))


def merge_collectives(roots: Sequence[Node]) -> dict[Node, Node]:
    """What each node under `roots` becomes."""
    order = walk(roots)
    readers = Counter([*roots, *(operand for node in order for operand in node.inputs)])
    done: dict[Node, Node] = {}
    for node in order:
        new = done[node] = node.with_inputs(tuple(done[operand] for operand in node.inputs))
        if node.op in _merging.by_op and all(readers[x] == 1 and done[x].op is Op.COLLECTIVE for x in node.inputs):
            done[node] = Rewriter(_merging, {operand: operand for operand in new.inputs})(new)
    return done
