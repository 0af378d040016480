"""The decorator that makes a function one of the compiler's rules, for a `with` block or for the session."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from types import FunctionType
from typing import TYPE_CHECKING, Any

from nbgrad.compile.ir.node import Node
from nbgrad.compile.ir.op import Op
from nbgrad.compile.rewrite import equation_of
from nbgrad.compile.rules.user import REWRITABLE, UserRule
from nbgrad.devices import rulebook
from nbgrad.devices.blocks import Block
from nbgrad.tensor.containers import saved_name
from nbgrad.tensor.dtypes import DTypeLike
from nbgrad.tensor.guards import Guards, Watcher
from nbgrad.tensor.mode import mode
from nbgrad.tensor.realize import shared
from nbgrad.tensor.tensor import Tensor

if TYPE_CHECKING:
    from nbgrad.authoring.counterexamples import RuleCheck


def rule(*ops: Op, session: bool = False) -> Callable[[Callable[[Node], object]], Rule]:
    """Make a function a rewrite rule for nodes of these operations. Its docstring is its equation.

    It returns a node, or a number, that equals the node it was given, or None where it does not apply. It is in force
    inside `with the_rule:` or, with `session=True`, until it is disabled. Defining it again replaces it.

    >>> from nbgrad import capture
    >>> @rule(Op.MUL)
    ... def double_by_adding(node):
    ...     "x·2 → x + x"
    ...     x, factor = node.inputs
    ...     return x + x if factor.equals(2) else None
    >>> with double_by_adding, capture() as report:
    ...     y = (Tensor([1.0, 2.0]) * 2).realize()
    >>> report.kernels[0].formula.splitlines()[0]
    'out[i] = a[i] + a[i]'
    """
    if not ops or not all(isinstance(op, Op) for op in ops):
        raise TypeError("say which operations the rule is for, as in @rule(Op.MUL) or @rule(Op.ADD, Op.SUB).")
    if refused := [op.name for op in ops if op not in REWRITABLE]:
        raise ValueError(
            f"a rule cannot replace Op.{refused[0]}. Your rules rewrite the graph of tensors, and may replace: "
            f"{', '.join(op.name for op in Op if op in REWRITABLE)}."
        )

    def define(function: Callable[[Node], object]) -> Rule:
        made = Rule(function, tuple(dict.fromkeys(ops)), session)
        earlier = rulebook.session.get(made.key)
        if session or (isinstance(earlier, Rule) and not earlier._began_enabled):  # another cell enabled that one
            made.enable()
        else:
            made.disable()
        return made

    return define


def active_rules() -> list[Rule]:
    """Your rules that are in force, in the order that they are tried.

    >>> active_rules()
    []
    """
    return [entry for entry in rulebook.in_force() if isinstance(entry, Rule)]


class Rule(Block):
    """What `@rule` makes of a function. It can still be called on a node."""

    def __init__(self, function: Callable[[Node], object], ops: tuple[Op, ...], began_enabled: bool) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"@rule goes straight above a def, and not above a {type(function).__name__}.")
        try:
            inspect.signature(function).bind(None)
        except TypeError:
            raise TypeError(
                f"{function.__name__} must take one argument, the node. Its operands are node.inputs."
            ) from None
        super().__init__()
        functools.update_wrapper(self, function, updated=())
        self.name, self.ops, self.equation = function.__name__, ops, equation_of(function)
        self._function, self._began_enabled, self._source = function, began_enabled, ""
        with suppress(OSError):  # a function that was typed at a prompt has no source
            self._source = inspect.getsource(function)
        self._latest = _WatchedRule(function, ops, self._source)

    @property
    def key(self) -> Hashable:
        return self._function.__module__, self._function.__qualname__

    def version(self) -> UserRule:
        """The rule as the compiler gets it. It is a new one once anything that the function reads has changed."""
        if self._latest.is_stale():
            self._latest = _WatchedRule(self._function, self.ops, self._source)
        return self._latest

    def __call__(self, node: Node) -> object:
        return self._function(node)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return saved_name(self) or (Rule, (self._function, self.ops, self._began_enabled))

    def __repr__(self) -> str:
        where = "in force" if self in rulebook.in_force() else f"in force inside `with {self.name}:`"
        return f"<rule {self.name}: {self.equation or 'no equation'}, {where}>"

    def enable(self) -> None:
        """Put it in force, in every thread, until it is disabled."""
        rulebook.session[self.key] = self

    def disable(self) -> None:
        """Take it, or the definition that has replaced it, out of the session."""
        rulebook.session.pop(self.key, None)

    def _changes(self) -> tuple[threading.local, dict[str, Any]]:
        return rulebook.blocks, {"entries": (*rulebook.blocks.entries, self)}

    def _on_entry(self) -> Callable[[], None]:
        return functools.partial(self._warn_if_unused, shared.last_run, sys.exception())

    def _warn_if_unused(self, last_run: int, handled: BaseException | None) -> None:
        if last_run == shared.last_run and sys.exception() is handled and self not in rulebook.in_force():
            cure = "Tensors are lazy, and a rule applies when they are compiled: call .realize() inside the block."
            if mode.trace is not None:
                cure = "jit compiles a function as a whole, after it returns: put the block around the call."
            warnings.warn(f"nothing was computed inside `with {self.name}:`, so it had no effect. {cure}", stacklevel=2)

    def check(
        self,
        *examples: Callable[..., Tensor],
        dtypes: Sequence[DTypeLike] | None = None,
        shape: tuple[int, ...] = (3, 3),
        tolerance: float | None = None,
        special: bool = True,
        show: bool = True,
    ) -> RuleCheck:
        """Compare both sides of the rule on random and special values, and show any counterexample.

        It finds small expressions that the rule fires on. Or give `examples`: functions of tensors of this `shape`.
        A float may move by 8 units in the last place, or by `tolerance`·(1 + its size) if that is given.
        `special=False` leaves out NaN, the infinities, -0.0 and the ends of each dtype's range.

        >>> @rule(Op.SUB)
        ... def cancel(node):
        ...     "x - x → 0"
        ...     return 0 if node.inputs[0] is node.inputs[1] else None
        >>> cancel.check(show=False).counterexamples[0].values
        {'x': inf}
        >>> cancel.check(dtypes=["int32"], show=False).passed
        True
        """
        from nbgrad.authoring.counterexamples import check_rule

        verdict = check_rule(self.version(), examples, dtypes, shape, tolerance, special)
        return verdict.show() if show else verdict


class _WatchedRule(UserRule):
    """One version of a rule, with guards on all that its function has read so far."""

    def __init__(self, function: FunctionType, ops: Sequence[Op], source: str) -> None:
        super().__init__(function, ops, source)
        self._watcher = Watcher([function])
        self._guards: Guards | None = None

    def apply(self, node: Node) -> object:
        self._guards = None
        return self._watcher.run(self.function, node)

    def is_stale(self) -> bool:
        self._guards = self._guards or self._watcher.guards()
        return self._watcher.problem(self._guards) is not None
