"""Term rewriting: named rules are applied from the leaves of an expression up, until none applies.

A *rule* is a function that takes a node and returns an equal one, or None. With x·1 → x and x - 0 → x:

    (a * 1 - 0) + b    →    (a - 0) + b    →    a + b

Nodes are hash-consed, so a subexpression is rewritten once however many expressions share it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import TypeVar

from nbgrad.compile.ir.dtype import INDEX, Family
from nbgrad.compile.ir.linear import LinearForm, factors, linear_form
from nbgrad.compile.ir.log import current_log
from nbgrad.compile.ir.node import Axis, Node, in_order
from nbgrad.compile.ir.op import Op

Rule = Callable[[Node], Node | None]
SomeRule = TypeVar("SomeRule", bound=Rule)

#: How many rewrites may stand on one another's results before the rules are taken to be growing without end.
DEEPEST_REWRITE = 5000


class RewriteLoop(Exception):
    """Some rules keep undoing, or feeding, one another."""


@dataclass
class Rules:
    """A set of rules. Each returns a node that equals the one it was given, or None where it does not apply.

    With `once`, a rule's result is final: that is for rules that wrap an operation and leave it inside. `families` are
    the dtypes that the rules are for, as a node's or as its first operand's.
    """

    once: bool = False
    families: Collection[Family] = tuple(Family)
    by_op: dict[Op, list[Rule]] = field(default_factory=dict)
    #: The bits of `Node.contents` that some rule is for.
    triggers: int = 0

    def rule(self, *ops: Op) -> Callable[[SomeRule], SomeRule]:
        """Decorate a function to make it a rule for nodes of these operations."""

        def add(function: SomeRule) -> SomeRule:
            for op in ops:
                self.by_op.setdefault(op, []).append(function)
                self.triggers |= sum(op.bits[family] for family in self.families)
            return function

        return add

    def may_fire(self, contents: int) -> bool:
        return bool(contents & self.triggers)

    def __add__(self, other: Rules) -> Rules:
        by_op = {op: self.by_op.get(op, []) + other.by_op.get(op, []) for op in {*self.by_op, *other.by_op}}
        return Rules(self.once, by_op=by_op, triggers=self.triggers | other.triggers)

    def without(self, names: frozenset[str]) -> Rules:
        kept = {op: [rule for rule in rules if rule.__name__ not in names] for op, rules in self.by_op.items()}
        return replace(self, by_op=kept)

    @property
    def equations(self) -> dict[str, str]:
        """Each rule's equation, by its name."""
        return {rule.__name__: equation_of(rule) for rules in self.by_op.values() for rule in rules}


def equation_of(rule: Callable[..., object]) -> str:
    return (rule.__doc__ or "").strip().partition("\n")[0]


NO_RULES = Rules()

_left_out: ContextVar[frozenset[str]] = ContextVar("left out", default=frozenset())
rules_left_out = _left_out.get


@contextmanager
def leaving_out(names: frozenset[str]) -> Iterator[None]:
    """Switch off exactly these rules inside the block, as `Options.without` asks."""
    token = _left_out.set(names)
    try:
        yield
    finally:
        _left_out.reset(token)


class Rewriter:
    """Rewrites expressions with one set of rules, remembering its results from call to call.

    `replacements` are made first, all at once, and are not themselves rewritten. More may then be added to `done`.
    """

    def __init__(self, rules: Rules, replacements: Mapping[Node, Node] | None = None, quiet: bool = False) -> None:
        self.log = log = current_log()
        self.rules = rules.without(names) if (names := rules_left_out()) else rules
        self.done: dict[Node, Node] = dict(replacements or {})
        self.quiet = quiet
        #: An expression with none of these operations is left as it is.
        self._wanted = rules.triggers if replacements is None else -1
        if log:
            for old, new in self.done.items():
                log.carry(old, new)

    def __call__(self, root: Node) -> Node:
        """A depth-first walk, with a stack of its own since an expression may be of any depth."""
        done, wanted = self.done, self._wanted
        if root in done or not root.contents & wanted:
            return done.setdefault(root, root)
        waiting: dict[Node, Rule] = {}  # nodes whose replacement is still being rewritten, and the rule that gave it
        stack: list[tuple[Node, Iterator[Node], list[Node]]] = []
        node, operands, results = root, iter(root.inputs), []
        while True:
            for operand in operands:
                if operand in done:
                    results.append(done[operand])
                elif not operand.contents & wanted:
                    results.append(done.setdefault(operand, operand))
                elif operand in waiting or len(waiting) > DEEPEST_REWRITE:
                    raise _loop_error(waiting, operand)
                else:
                    stack.append((node, operands, results))
                    node, operands, results = operand, iter(operand.inputs), []
                    break
            else:
                if node in waiting:
                    del waiting[node]
                    (result,) = results
                else:
                    rule, result = self._step(node, tuple(results))
                    if rule and not self.rules.once:  # its result is rewritten in turn, as if it were its one operand
                        waiting[node], operands, results = rule, iter((result,)), []
                        continue
                done[node] = result
                if not stack:
                    return result
                node, operands, results = stack.pop()
                results.append(result)

    def _step(self, node: Node, inputs: tuple[Node, ...]) -> tuple[Rule | None, Node]:
        """The first rule that applies to a node once it has these inputs, and the result."""
        rebuilt = node.with_inputs(inputs)
        if self.log and rebuilt is not node:
            self.log.carry(node, rebuilt)
        for rule in self.rules.by_op.get(node.op, ()):
            if (result := rule(rebuilt)) is not None and result is not rebuilt:
                if self.log:
                    self._record(rule, rebuilt, result)
                return rule, result
        return None, rebuilt

    def _record(self, rule: Rule, old: Node, new: Node) -> None:
        assert self.log
        self.log.carry(old, new)
        for operand in old.inputs:  # one that the rule took apart, as fma does a product
            if operand.inputs and operand not in new.inputs and set(operand.inputs) <= set(new.inputs):
                self.log.carry(operand, new)
        if not self.quiet:
            self.log.record(rule.__name__, equation_of(rule), old, new, rule)


def load_rewriter(rule: Rule) -> Rewriter:
    """Applies one function to every LOAD, once, and logs no steps."""
    rules = Rules(once=True)
    rules.rule(Op.LOAD)(rule)
    return Rewriter(rules, quiet=True)


def _loop_error(waiting: dict[Node, Rule], last: Node) -> RewriteLoop:
    nodes = list(waiting)
    cycle = nodes[nodes.index(last) :] if last in waiting else nodes[-100:]
    names = ", ".join(dict.fromkeys(waiting[node].__name__ for node in cycle))
    return RewriteLoop(
        "a rule must return None for what it has made, and for what another rule would turn back, but "
        f"these rules rewrite one another's results without end: {names}"
    )


_LINEAR = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.NEG})


class Substitution:
    """Replaces axes by expressions that do not mention them, and simplifies what changes with some rules. With j → 3:

        a[j * 4 + i] * b[i]      →      a[i + 12] * b[i]

    It never enters an expression that does not depend on those axes, such as `b[i]`, which keeps unrolling cheap.
    """

    def __init__(self, values: Mapping[Axis, Node], then: Rules) -> None:
        self.axes = frozenset(values)
        self.simplifier = Rewriter(then, quiet=True)
        self.done = {axis.node: self.simplifier(value) for axis, value in values.items()}
        #: A sum of indices is worked out whole, as a linear form, which is far quicker than an addition at a time.
        self._linear = frozenset() if "collect_terms" in rules_left_out() else _LINEAR

    def __call__(self, root: Node) -> Node:
        done, axes, simplifier = self.done, self.axes, self.simplifier
        if root in done:
            return done[root]
        for node in in_order([root], self._operands):
            if node in done:
                continue
            if axes.isdisjoint(node.axes):
                result = node
            elif node.dtype is INDEX and node.op in self._linear:
                result = self._sum(linear_form(node))
            else:
                result = node.with_inputs(tuple(map(done.__getitem__, node.inputs)))
                if simplifier.log:
                    simplifier.log.carry(node, result)
                if node.op in simplifier.rules.by_op:
                    result = simplifier(result)
            done[node] = simplifier.done[result] = result
        return done[root]

    def _operands(self, node: Node) -> Sequence[Node]:
        """What has to be done before a node can be."""
        if node in self.done or self.axes.isdisjoint(node.axes):
            return ()
        if node.dtype is INDEX and node.op in self._linear:
            return [x for term in linear_form(node).terms if not self.axes.isdisjoint(term.axes) for x in factors(term)]
        return node.inputs

    def _sum(self, form: LinearForm) -> Node:
        changing = [term for term in form.terms if not self.axes.isdisjoint(term.axes)]
        total = LinearForm({term: times for term, times in form.terms.items() if term not in changing}, form.offset)
        for term in changing:
            value = reduce(LinearForm.times, [linear_form(self.done[factor]) for factor in factors(term)])
            total = total.plus(value, form.terms[term])
        may_join = any(term.op is Op.MOD for term in total.terms)  # see `join_quotient_and_remainder`
        return self.simplifier(total.node) if may_join else total.node
