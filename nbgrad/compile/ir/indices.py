"""Index arithmetic. Indices are exact integers with known bounds, so these rules are plain number theory.

They matter because a reshape leaves a division and a remainder behind, and only what is linear can be vectorised.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, wraps

from nbgrad.compile.ir.dtype import INDEX
from nbgrad.compile.ir.linear import LinearForm, factors, is_nonnegative, linear_form, margin, product_term
from nbgrad.compile.ir.log import unlogged
from nbgrad.compile.ir.node import FALSE, TRUE, ZERO, Node, constant
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.rewrite import Rewriter, Rule, Rules, leaving_out, rules_left_out

indices = Rules()
_MOST_REMEMBERED = 1 << 14


@lru_cache(maxsize=4096)
def canonical_index(index: Node) -> Node:
    """An index after all of these rules, whatever is switched off."""
    with unlogged(), leaving_out(frozenset()):
        if len(_shared_rewriter().done) > _MOST_REMEMBERED:
            _shared_rewriter.cache_clear()
        return _shared_rewriter()(index)


@cache
def _shared_rewriter() -> Rewriter:
    """Most indices are made of parts that others have had, and one rewriter remembers those."""
    return Rewriter(indices)


def simplify_index(index: Node) -> Node:
    """An index after these rules, with no steps recorded."""
    return Rewriter(indices, quiet=True)(index) if rules_left_out() else canonical_index(index)


def on_indices(*ops: Op) -> Callable[[Rule], Rule]:
    """Make a rule that sees only operations whose operands are indices."""

    def add(rule: Rule) -> Rule:
        @wraps(rule)
        def guarded(node: Node) -> Node | None:
            return rule(node) if node.inputs[-1].dtype is INDEX else None

        return indices.rule(*ops)(guarded)

    return add


def by_constant(*ops: Op) -> Callable[[Callable[[LinearForm, int], Node | None]], Rule]:
    """Make a rule about dividing an index, given as a linear form, by a positive constant."""

    def add(rule: Callable[[LinearForm, int], Node | None]) -> Rule:
        @wraps(rule)
        def guarded(node: Node) -> Node | None:
            dividend, divisor = node.inputs
            if node.dtype is INDEX and divisor.is_constant and divisor.value > 0:
                return rule(linear_form(dividend), divisor.value)
            return None

        return indices.rule(*ops)(guarded)

    return add


@indices.rule(Op.RANGE, Op.FLOOR_DIV, Op.MOD, Op.MIN, Op.MAX)
def only_possible_value(node: Node) -> Node | None:
    """x → c, when c ≤ x ≤ c"""
    return constant(node.bounds.low) if node.dtype is INDEX and node.bounds.low == node.bounds.high else None


@on_indices(Op.ADD, Op.SUB, Op.MUL, Op.NEG)
def collect_terms(node: Node) -> Node | None:
    """a·x + b·x + c + d → (a + b)·x + (c + d)"""
    return linear_form(node).node


@on_indices(Op.ADD, Op.SUB)
def join_quotient_and_remainder(node: Node) -> Node | None:
    """(x // n)·n + x % n → x"""
    form = linear_form(node)
    for term, coefficient in form.terms.items():
        if term.op is Op.MOD and term.inputs[1].bounds.low > 0:
            dividend, divisor = term.inputs
            multiple = linear_form(simplify_index(dividend // divisor)).times(linear_form(divisor))
            joined = form.plus(linear_form(dividend).plus(multiple, -1).plus(linear_form(term), -1), coefficient)
            if _divisions(joined) < _divisions(form) - 1:
                return joined.node
    return None


def _divisions(form: LinearForm) -> int:
    parts = [part for term in form.terms for part in factors(term) if part.op in (Op.FLOOR_DIV, Op.MOD)]
    return sum(1 + _divisions(linear_form(part.inputs[0])) for part in parts)


@by_constant(Op.FLOOR_DIV)
def drop_small_remainder(dividend: LinearForm, divisor: int) -> Node | None:
    """(a·n + b) // n → a, when 0 ≤ b < n"""
    quotient, remainder = dividend.divide(divisor)
    low, high = remainder.bounds
    return quotient.shifted(low // divisor).node if low // divisor == high // divisor else None


@by_constant(Op.MOD)
def keep_small_remainder(dividend: LinearForm, divisor: int) -> Node | None:
    """(a·n + b) % n → b, when 0 ≤ b < n"""
    _, remainder = dividend.divide(divisor)
    low, high = remainder.bounds
    return remainder.shifted(-(low // divisor) * divisor).node if low // divisor == high // divisor else None


@by_constant(Op.FLOOR_DIV)
def divide_multiples(dividend: LinearForm, divisor: int) -> Node | None:
    """(a·n + b) // n → a + b // n"""
    quotient, remainder = dividend.divide(divisor)
    is_simpler = quotient.terms or (quotient.offset and not remainder.offset)
    return quotient.node + remainder.node // divisor if is_simpler else None


@by_constant(Op.MOD)
def drop_multiples(dividend: LinearForm, divisor: int) -> Node | None:
    """(a·n + b) % n → b % n"""
    quotient, remainder = dividend.divide(divisor)
    return remainder.node % divisor if quotient.terms else None


def _common_factor(dividend: LinearForm, divisor: int) -> tuple[int, LinearForm, LinearForm] | None:
    """A factor g of the divisor, with the a and b for which dividend = a·g + b and 0 ≤ b < g."""
    for factor in sorted({math.gcd(coefficient, divisor) for coefficient in dividend.terms.values()}, reverse=True):
        quotient, remainder = dividend.divide(factor)
        if 1 < factor < divisor and remainder.bounds.within(0, factor):
            return factor, quotient, remainder
    return None


@by_constant(Op.FLOOR_DIV)
def cancel_in_quotient(dividend: LinearForm, divisor: int) -> Node | None:
    """(a·g + b) // (n·g) → a // n, when 0 ≤ b < g"""
    found = _common_factor(dividend, divisor)
    return None if found is None else found[1].node // (divisor // found[0])


@by_constant(Op.MOD)
def cancel_in_remainder(dividend: LinearForm, divisor: int) -> Node | None:
    """(a·g + b) % (n·g) → (a % n)·g + b, when 0 ≤ b < g"""
    found = _common_factor(dividend, divisor)
    return None if found is None else found[1].node % (divisor // found[0]) * found[0] + found[2].node


@by_constant(Op.FLOOR_DIV)
def merge_divisions(dividend: LinearForm, divisor: int) -> Node | None:
    """(x // m + c) // n → (x + c·m) // (m·n)"""
    inner = LinearForm(dividend.terms).node
    if inner.op is not Op.FLOOR_DIV or not inner.inputs[1].is_constant or inner.inputs[1].value <= 0:
        return None
    first: int = inner.inputs[1].value
    return (inner.inputs[0] + dividend.offset * first) // (first * divisor)


@by_constant(Op.FLOOR_DIV)
def divide_before_remainder(dividend: LinearForm, divisor: int) -> Node | None:
    """(x % (m·n)) // n → (x // n) % m"""
    inner = dividend.node
    modulus: int = inner.inputs[1].value if inner.op is Op.MOD and inner.inputs[1].is_constant else 0
    return inner.inputs[0] // divisor % (modulus // divisor) if modulus > 0 and modulus % divisor == 0 else None


@by_constant(Op.MOD)
def merge_remainders(dividend: LinearForm, divisor: int) -> Node | None:
    """(x % (m·n) + y) % n → (x + y) % n"""
    for term, coefficient in dividend.terms.items():
        modulus = term.inputs[1].value if term.op is Op.MOD and term.inputs[1].is_constant else 0
        if modulus > 0 and modulus * coefficient % divisor == 0:
            return dividend.plus(linear_form(term.inputs[0] - term), coefficient).node % divisor
    return None


@on_indices(Op.FLOOR_DIV, Op.MOD)
def divide_by_variable(node: Node) -> Node | None:
    """(a·n + b) // n → a and (a·n + b) % n → b, when 0 ≤ b < n and n is not constant"""
    remainder, divisor = (linear_form(operand) for operand in node.inputs)
    if not divisor.terms or divisor.bounds.low <= 0:
        return None
    leading, scale = max(divisor.terms.items(), key=lambda pair: _degree(pair[0]))
    quotient = LinearForm({})
    while (step := _leading_quotient(remainder, leading, scale)) is not None and len(quotient.terms) < 16:
        quotient, remainder = quotient.plus(step), remainder.plus(step.times(divisor), -1)
    if is_nonnegative(remainder) and is_nonnegative(divisor.plus(remainder, -1).shifted(-1)):
        return quotient.node if node.op is Op.FLOOR_DIV else remainder.node
    return None


def _degree(term: Node) -> tuple[int, list[int]]:
    """An order on terms that multiplying keeps, so that long division ends."""
    return len(factors(term)), sorted(factor.rank for factor in factors(term))


def _leading_quotient(dividend: LinearForm, leading: Node, scale: int) -> LinearForm | None:
    """One step of long division by a polynomial whose highest term is scale·leading."""
    for term, coefficient in dividend.terms.items():
        if coefficient % scale == 0 and (rest := _factors_without(term, leading)) is not None:
            return linear_form(product_term(rest) if rest else constant(1)).scaled(coefficient // scale)
    return None


def _factors_without(term: Node, part: Node) -> list[Node] | None:
    rest = factors(term)
    for factor in factors(part):
        if factor not in rest:
            return None
        rest.remove(factor)
    return rest


@on_indices(Op.MIN, Op.MAX)
def decide_extreme(node: Node) -> Node | None:
    """min(a, b) → a and max(a, b) → b, when a ≤ b"""
    return known_choice(node)


def known_choice(extreme: Node, facts: Sequence[LinearForm] = ()) -> Node | None:
    """The operand that a MIN or a MAX of indices is sure to choose, given that each of `facts` is ≥ 0."""
    for small, large in (extreme.inputs, extreme.inputs[::-1]):
        if is_nonnegative(linear_form(large).plus(linear_form(small), -1), facts):
            return small if extreme.op is Op.MIN else large
    return None


@on_indices(Op.LT, Op.LE)
def decide_comparison(node: Node) -> Node | None:
    """a < b → true or false, when the bounds settle it"""
    slack = margin(node)
    return TRUE if is_nonnegative(slack) else FALSE if is_nonnegative(slack.scaled(-1).shifted(-1)) else None


@on_indices(Op.EQ, Op.NE)
def decide_equality(node: Node) -> Node | None:
    """a = b → true or false, when the bounds settle it"""
    low, high = linear_form(node.inputs[0]).plus(linear_form(node.inputs[1]), -1).bounds
    if low == high == 0 or low > 0 or high < 0:
        return TRUE if (low == 0) == (node.op is Op.EQ) else FALSE
    return None


@on_indices(Op.LT, Op.LE)
def compare_without_dividing(node: Node) -> Node | None:
    """x // n < c → x < c·n"""
    slack = margin(node)
    if len(slack.terms) != 1:
        return None
    ((term, sign),) = slack.terms.items()
    if term.op is not Op.FLOOR_DIV or abs(sign) != 1 or term.inputs[1].bounds.low <= 0:
        return None
    dividend, divisor = term.inputs
    return dividend < divisor * (slack.offset + 1) if sign < 0 else divisor * -slack.offset <= dividend


@on_indices(Op.LT, Op.LE)
def compare_multiples(node: Node) -> Node | None:
    """a·n + b < c·n → a < c, when 0 ≤ b < n"""
    slack = margin(node)
    for factor in sorted({abs(coefficient) for coefficient in slack.terms.values()} - {1}, reverse=True):
        quotient, remainder = slack.divide(factor)
        low, high = remainder.bounds
        if low // factor == high // factor:
            return quotient.shifted(low // factor).node >= 0
    return None


@on_indices(Op.LT, Op.LE)
def normalise_comparison(node: Node) -> Node | None:
    """a + c < b → a < b - c: what is added stands on one side and what is subtracted on the other"""
    slack = margin(node)
    left = LinearForm({term: -value for term, value in slack.terms.items() if value < 0})
    right = LinearForm({term: value for term, value in slack.terms.items() if value > 0})
    if left.terms:
        return left.node < right.shifted(slack.offset + 1).node
    return constant(-slack.offset) <= right.node


@indices.rule(Op.CAST)
def drop_index_round_trip(node: Node) -> Node | None:
    """index(int(i)) → i, when i fits the integer type"""
    return as_index(node.inputs[0]) if node.dtype is INDEX else None


@indices.rule(Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.FLOOR_DIV, Op.MOD, Op.MIN, Op.MAX, Op.LT, Op.LE, Op.EQ, Op.NE)
def compute_on_indices(node: Node) -> Node | None:
    """int(i) + int(j) → int(i + j), and the like, when nothing wraps"""
    if node.inputs[0].dtype is INDEX or all(operand.is_constant for operand in node.inputs):
        return None
    operands = [index for operand in node.inputs if (index := as_index(operand)) is not None]
    if len(operands) < len(node.inputs) or (node.op in (Op.FLOOR_DIV, Op.MOD) and operands[1].bounds.low <= 0):
        return None
    result = operands[0].apply(node.op, *operands[1:])
    return result if result.dtype is not INDEX else _if_it_fits(result, node)


def _if_it_fits(index: Node, original: Node) -> Node | None:
    narrowed = index.cast(original.dtype)
    return None if as_index(narrowed) is None else narrowed


def as_index(integer: Node) -> Node | None:
    """The index that an integer node equals, if it is a constant or a cast of one, and small enough to stay exact."""
    if not integer.dtype.is_integer:
        return None
    index = constant(integer.value) if integer.is_constant else integer.inputs[0] if integer.op is Op.CAST else None
    if index is None or index.dtype is not INDEX:
        return None
    fits = index.bounds.within(max(integer.dtype.lowest, -(2**40)), min(integer.dtype.highest + 1, 2**40))
    return index if fits else None


def clamp(index: Node, size: Node) -> Node:
    """The nearest position to `index` along an axis of this size."""
    return index.apply(Op.MIN, size - 1).apply(Op.MAX, ZERO)
