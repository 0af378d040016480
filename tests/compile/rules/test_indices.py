import random

import numpy as np
import pytest

from nbgrad.compile.interpret.elementwise import evaluate
from nbgrad.compile.ir.dtype import INDEX, INT8, INT32, UINT8
from nbgrad.compile.ir.linear import is_nonnegative, linear_form
from nbgrad.compile.ir.node import Axis, Node, Scalar, constant, walk
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.rewrite import Rewriter
from nbgrad.compile.ir.size import Symbolic
from nbgrad.compile.lower.integers import divisions
from nbgrad.compile.lower.peeling import assuming
from nbgrad.compile.rules.algebra import simplify
from tests.compile.running import seeds


class Space:
    """Three axes and a variable, at every combination of values that they can take."""

    def __init__(self, chance):
        self.chance, low = chance, chance.choice([-2, 0, 1, 1, 3])
        variable = Node(Op.VARIABLE, INDEX, (), Scalar("n", low, low + 4))
        extents = [chance.choice([1, 2, 3, 4, 6, 8, 12]) for _ in range(2)]
        axes = [Axis("i", extents[0]), Axis("j", extents[1]), Axis("k", Symbolic(variable) if low >= 0 else 5)]
        grid = np.indices((*(axis.limit for axis in axes), 5)).reshape(4, -1) + np.array([[0], [0], [0], [low]])
        self.leaves = [*(axis.node for axis in axes), variable]
        self.points = dict(zip(self.leaves, grid[:, (grid[2] < grid[3]) | (low < 0)], strict=True))

    def values(self, node):
        return np.broadcast_to(evaluate(node, self.points, {}), self.points[self.leaves[0]].shape)

    def index(self, depth):
        pick = self.chance.choice
        if depth == 0:
            return pick([*self.leaves, *self.leaves, constant(self.chance.randint(-6, 12))])
        a, b, n = self.index(depth - 1), self.index(self.chance.randrange(depth)), pick([2, 3, 4, 4, 6, 8, 12, 24])
        size = pick([n, n, n, self.leaves[3], self.leaves[3] * 2, self.leaves[3] + 1, b, -n])
        small = pick([INT8, UINT8, INT32])
        forms = [a + b, a - b, -a, a * size + b, a * n + b, a * -n + b, a // size, a // n, a % size, a % n]
        forms += [a // size * size + a % size, a // n % 3 * n + a % n, a.apply(pick([Op.MIN, Op.MAX]), b)]
        narrow = (a * n).cast(small).apply(pick([Op.ADD, Op.SUB, Op.MUL, Op.FLOOR_DIV, Op.MOD, Op.MAX]), b.cast(small))
        return pick([*forms, narrow.cast(INDEX), self.test(a, b).where(a, b)])

    def test(self, a, b):
        return a.apply(self.chance.choice([Op.LT, Op.LT, Op.LE, Op.LE, Op.EQ, Op.NE]), b)


def expressions(seed):
    chance = random.Random(seed)
    for _ in range(60):
        space = Space(chance)
        yield space, space.index(chance.randint(1, 4))


@pytest.mark.parametrize("seed", seeds(8))
def test_rules_keep_the_value_over_the_whole_of_the_bounds(seed):
    for space, index in expressions(seed):
        for node in (index, space.test(index, space.index(1)), ~space.test(index, space.index(0))):
            simple = Rewriter(simplify)(node)
            for result in (simple, Rewriter(divisions)(simple)):
                assert (space.values(result) == space.values(node)).all(), f"{node} became {result}"
            assert Rewriter(simplify)(simple) is simple


@pytest.mark.parametrize("seed", seeds(10))
def test_bounds_hold_every_value(seed):
    for space, index in expressions(seed):
        for node in walk([index, Rewriter(simplify)(index)]):
            if node.dtype is INDEX:
                values = space.values(node)
                for low, high in (node.bounds, linear_form(node).bounds):
                    assert low <= values.min() and values.max() <= high, node


@pytest.mark.parametrize("seed", seeds(10))
def test_what_is_proved_from_facts_is_true_where_they_hold(seed):
    for space, index in expressions(seed):
        fact = Rewriter(simplify)(space.chance.choice([index + space.index(0), space.index(2)]))
        holds, facts = space.values(fact) >= 0, [linear_form(fact)]
        if is_nonnegative(linear_form(index), facts):
            assert (space.values(index)[holds] >= 0).all(), f"{index} given {fact}"
        for node in (index, index >= 0):
            assert (space.values(assuming(facts)(node)) == space.values(node))[holds].all(), f"{node} given {fact}"
