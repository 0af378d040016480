"""Linear forms: an index as c₀ + c₁·t₁ + c₂·t₂ + …, where each term t is anything that is not a sum.

The form is canonical, so indices that are equal as polynomials become the same node.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce

from nbgrad.compile.ir.dtype import INDEX
from nbgrad.compile.ir.node import Axis, Bounds, Node, conjuncts, constant
from nbgrad.compile.ir.op import Op


@dataclass(slots=True)  # a frozen one is slower to make
class LinearForm:
    """`offset` plus the sum of each term times its coefficient, which is never 0."""

    terms: dict[Node, int]
    offset: int = 0

    def plus(self, other: LinearForm, times: int = 1) -> LinearForm:
        """self + times·other"""
        terms = dict(self.terms) if other.terms else self.terms
        for term, coefficient in other.terms.items():
            if total := terms.get(term, 0) + coefficient * times:
                terms[term] = total
            else:
                terms.pop(term, None)
        return LinearForm(terms, self.offset + other.offset * times)

    def shifted(self, amount: int) -> LinearForm:
        return LinearForm(self.terms, self.offset + amount)

    def scaled(self, factor: int) -> LinearForm:
        terms = {term: coefficient * factor for term, coefficient in self.terms.items()} if factor else {}
        return LinearForm(terms, self.offset * factor)

    def without(self, term: Node) -> LinearForm:
        return LinearForm({other: value for other, value in self.terms.items() if other is not term}, self.offset)

    def times(self, other: LinearForm) -> LinearForm:
        """The product, multiplied out."""
        if not other.terms:
            return self.scaled(other.offset)
        product = self.scaled(other.offset).plus(LinearForm(other.terms), self.offset)
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                product = product.plus(LinearForm({product_term(factors(left) + factors(right)): a * b}))
        return product

    def divide(self, divisor: int) -> tuple[LinearForm, LinearForm]:
        """A quotient and a remainder: the quotient takes the terms that `divisor` divides."""
        whole = {term: value // divisor for term, value in self.terms.items() if value % divisor == 0}
        rest = {term: value for term, value in self.terms.items() if value % divisor}
        return LinearForm(whole, self.offset // divisor), LinearForm(rest, self.offset % divisor)

    def stride(self, axis: Axis) -> int | None:
        """How much the value grows for each step along `axis`, or None if that is not one constant."""
        position = axis.node
        if any(axis in term.axes and term is not position for term in self.terms):
            return None
        return self.terms.get(position, 0)

    @property
    def bounds(self) -> Bounds:
        low = high = self.offset
        for term, coefficient in self.terms.items():
            least, most = term.bounds if coefficient > 0 else term.bounds[::-1]
            low, high = low + coefficient * least, high + coefficient * most
        return Bounds(low, high)

    @property
    def node(self) -> Node:
        return _sum(tuple(self.terms.items()), self.offset) if self.terms else constant(self.offset)


def _order(pair: tuple[Node, int]) -> tuple[int, bool, int, int]:
    """Scalars come before vectors, what is added before what is subtracted, and then the largest stride first."""
    term, coefficient = pair
    return len(term.shape), coefficient < 0, -abs(coefficient), term.rank


@lru_cache(maxsize=8192)
def _sum(terms: tuple[tuple[Node, int], ...], offset: int) -> Node:
    """The offset comes last, unless the first term is subtracted. So an unrolled loop's addresses share the rest."""
    ordered = sorted(terms, key=_order) if len(terms) > 1 else list(terms)
    if ordered[0][1] < 0:
        total = constant(offset)
    elif offset:
        return _sum(terms, 0).apply(Op.ADD if offset > 0 else Op.SUB, abs(offset))
    else:
        total = _multiple(*ordered.pop(0))
    for term, coefficient in ordered:
        total = total.apply(Op.ADD if coefficient > 0 else Op.SUB, _multiple(term, abs(coefficient)))
    return total


@lru_cache(maxsize=4096)
def _multiple(term: Node, coefficient: int) -> Node:
    return term if coefficient == 1 else term * coefficient


def factors(term: Node) -> list[Node]:
    """What a term is the product of."""
    return [*factors(term.inputs[0]), term.inputs[1]] if term.op is Op.MUL else [term]


def product_term(parts: Sequence[Node]) -> Node:
    """The one term that is the product of these."""
    return reduce(Node.__mul__, sorted(parts, key=lambda part: part.rank))


def linear_form(index: Node) -> LinearForm:
    """An index node as a linear form."""
    if index.form is not None:
        return index.form
    op = index.op
    if not index.inputs:
        if not index.is_constant:
            return LinearForm({index: 1})
        form = LinearForm({}, index.value)
    elif op is Op.ADD or op is Op.SUB:
        form = linear_form(index.inputs[0]).plus(linear_form(index.inputs[1]), 1 if op is Op.ADD else -1)
    elif op is Op.NEG:
        form = linear_form(index.inputs[0]).scaled(-1)
    elif op is Op.MUL:
        form = linear_form(index.inputs[0]).times(linear_form(index.inputs[1]))
    else:
        return LinearForm({index: 1})
    if index not in form.terms:  # a node that held itself would outlive its last user
        index.form = form
    return form


def is_nonnegative(form: LinearForm, facts: Sequence[LinearForm] = (), depth: int = 3) -> bool:
    """Whether form ≥ 0 can be proved from the bounds, given that each of `facts` is ≥ 0.

    Subtracting a multiple of a fact can only lower the value, so it is enough to prove what is left.
    """
    bounds = form.bounds
    if bounds.low >= 0:
        return True
    if depth == 0 or bounds.high < 0:
        return False
    for term, coefficient in form.terms.items():
        for fact in (*facts, *_facts_about(term)):
            known = fact.terms.get(term, 0)
            if known * coefficient > 0:
                # Over the integers, n·f + (n - 1) ≥ 0 says no less than f ≥ 0.
                rest = form.scaled(abs(known)).shifted(abs(known) - 1).plus(fact, -abs(coefficient))
                if is_nonnegative(rest, facts, depth - 1):
                    return True
    return False


def _facts_about(term: Node) -> list[LinearForm]:
    """What is ≥ 0 by the meaning of a term, beyond its constant bounds."""
    itself = LinearForm({term: 1})
    if term.op is Op.RANGE and not isinstance(extent := term.argument(Axis).extent, int):
        return [linear_form(extent.node).plus(itself, -1).shifted(-1)]
    if term.op is Op.MIN:
        return [linear_form(operand).plus(itself, -1) for operand in term.inputs]
    if term.op is Op.MAX:
        return [itself.plus(linear_form(operand), -1) for operand in term.inputs]
    if term.op is Op.FLOOR_DIV and term.inputs[1].is_constant and (divisor := term.inputs[1].value) > 0:
        remainder = linear_form(term.inputs[0]).plus(itself, -divisor)
        return [remainder, remainder.scaled(-1).shifted(divisor - 1)]
    if term.op is Op.MOD and not term.inputs[1].is_constant and term.inputs[1].bounds.low > 0:
        return [linear_form(term.inputs[1]).plus(itself, -1).shifted(-1)]
    return []


def margin(comparison: Node) -> LinearForm:
    """For an index comparison a < b or a ≤ b, the form that is ≥ 0 exactly when it holds."""
    left, right = comparison.inputs
    return linear_form(right).plus(linear_form(left), -1).shifted(-(comparison.op is Op.LT))


def is_index_comparison(node: Node) -> bool:
    return node.op in (Op.LT, Op.LE) and node.inputs[0].dtype is INDEX


def facts_in(condition: Node) -> list[LinearForm]:
    """Forms that are ≥ 0 wherever a condition holds."""
    return [margin(part) for part in conjuncts(condition) if is_index_comparison(part)]
