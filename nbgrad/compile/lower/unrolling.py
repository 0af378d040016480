"""Writes out each unrolled loop, once for each of its iterations."""

from __future__ import annotations

from nbgrad.compile.ir.kernel import Mode
from nbgrad.compile.ir.loops import Body, For, Statement, map_expressions, with_inner
from nbgrad.compile.ir.node import constant
from nbgrad.compile.ir.rewrite import Substitution
from nbgrad.compile.rules.algebra import simplify


def unroll(body: Body) -> Body:
    result: list[Statement] = []
    for statement in body:
        statement = with_inner(statement, unroll)
        if isinstance(statement, For) and statement.mode is Mode.UNROLLED:
            for position in range(statement.axis.limit):
                result += map_expressions(statement.body, Substitution({statement.axis: constant(position)}, simplify))
        else:
            result.append(statement)
    return tuple(result)
