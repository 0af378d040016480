"""Rules that a user wrote. They arrive in `Options`, join the algebra on whole tensors, and are not trusted: a result
that does not fit its place is refused here, where the rule can still be named."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from nbgrad.compile.ir.dtype import INDEX
from nbgrad.compile.ir.graph import is_valid
from nbgrad.compile.ir.node import Node, constant, walk
from nbgrad.compile.ir.op import ELEMENTWISE, MOVEMENT, Op
from nbgrad.compile.ir.printing.graph import show_type
from nbgrad.compile.ir.rewrite import Rules
from nbgrad.compile.rules.algebra import fold_constants

#: What such a rule may replace. A graph has no FMA, and its leaves and marks are what a launch relies on.
REWRITABLE = (ELEMENTWISE - {Op.FMA}) | MOVEMENT | {Op.REDUCE, Op.SCAN, Op.GATHER, Op.SCATTER, Op.UPDATE}


class BadRule(TypeError):
    """A user's rule returned something that cannot stand in its node's place."""


class UserRule:
    """One version of a user's function. It equals only itself, so a key that holds it is good for no other version."""

    def __init__(self, function: Callable[[Node], object], ops: Iterable[Op], source: str = "") -> None:
        self.function, self.ops, self.source = function, tuple(ops), source
        self.__name__: str = function.__name__
        self.__doc__ = function.__doc__

    def __call__(self, node: Node) -> Node | None:
        # Arithmetic on sizes, and on constants alone, is left to the compiler.
        if node.dtype is INDEX or all(operand.is_constant or operand.dtype is INDEX for operand in node.inputs):
            return None
        try:
            result = self.apply(node)
        except Exception as problem:
            problem.add_note(f"The rule {self.__name__} raised this when it was given {node!r}, a {show_type(node)}.")
            raise
        return None if result is None else self._fitted(result, node)

    def apply(self, node: Node) -> object:
        return self.function(node)

    def _fitted(self, result: object, node: Node) -> Node:
        refusal = f"the rule {self.__name__} cannot replace {node!r}"
        result = result.item() if isinstance(result, np.generic) else result
        if isinstance(result, bool) and node.dtype.kind != "bool":
            raise BadRule(f"{refusal} by {result}. Where a rule does not apply, it returns None.")
        if isinstance(result, int | float):
            return constant(result, node.dtype, node.shape)
        if not isinstance(result, Node):
            raise BadRule(
                f"{refusal} by a {type(result).__name__}. A rule returns a node, which it builds from node.inputs with "
                "operators and apply(), or a number, or None."
            )
        given, built = _given(node), dict[Node, Node]()
        for written in walk([result], stop=given.__contains__):
            part = written if written in given else written.with_inputs(tuple(map(built.__getitem__, written.inputs)))
            part = built[written] = part if is_valid(part) else _with_numbers_spread(part)
            if not is_valid(part):
                operands = " and ".join(map(show_type, part.inputs))
                raise BadRule(
                    f"{refusal}: it built {part!r}, a {show_type(part)}, from {operands or 'nothing'}. Nodes neither "
                    "broadcast nor promote: an operation takes operands of one shape, and of one dtype, which cast() "
                    "can change."
                )
            if part.op in ELEMENTWISE and (number := fold_constants(part)) is not None:
                built[written] = number
        result = built[result]
        if result.dtype is not node.dtype:
            raise BadRule(
                f"{refusal}, whose dtype is {node.dtype.name}, by {result!r}, whose dtype is {result.dtype.name}. "
                "End with .cast(node.dtype), or return None for this dtype."
            )
        if result.is_constant:
            return constant(result.value, node.dtype, node.shape)
        if result.shape == node.shape:
            return result
        if not result.shape and node.op in ELEMENTWISE:  # an operand that was one number for every element
            return Node(Op.EXPAND, node.dtype, (result,), None, node.shape)
        raise BadRule(
            f"{refusal}, whose shape is {node.shape}, by {result!r}, whose shape is {result.shape}. Its readers expect "
            "the same shape."
        )


def _with_numbers_spread(node: Node) -> Node:
    """An elementwise node in which a constant of any shape, or an expression that is 0-d, serves every element."""
    if node.op not in ELEMENTWISE:
        return node
    shape = next((operand.shape for operand in node.inputs if operand.shape and not operand.is_constant), ())
    inputs = [constant(operand.value, operand.dtype) if operand.is_constant else operand for operand in node.inputs]
    inputs = [Node(Op.EXPAND, x.dtype, (x,), None, shape) if shape and x.inputs and not x.shape else x for x in inputs]
    return Node(node.op, node.dtype, tuple(inputs), node.arg, shape)


def _given(node: Node) -> set[Node]:
    """The nodes just beneath this one, which are known to be valid. Checking a result stops there, and so is quick."""
    near = level = {node}
    for _ in range(8):
        level = {operand for reader in level for operand in reader.inputs} - near
        near = near | level
    return near


def as_rules(own: Iterable[Any]) -> Rules:
    rules = Rules()
    for rule in own:
        rules.rule(*rule.ops)(rule)
    return rules
