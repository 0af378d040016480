"""A user's rewrite rule, which is in force inside a `with` block or for the whole session."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

from nbgrad.compile.ir.node import Node
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.rewrite import equation_of
from nbgrad.compile.rules.user import UserRule
from nbgrad.runtime import rules as rulebook
from nbgrad.runtime.overrides import Override
from nbgrad.tensor.mode import mode
from nbgrad.tensor.realize import shared
from nbgrad.transforms.containers import saved_name
from nbgrad.transforms.guards import Guards, Watcher


def active_rules() -> list[Rule]:
    """Your rules that are in force, in the order that they are tried.

    >>> active_rules()
    []
    """
    return [entry for entry in rulebook.in_force() if isinstance(entry, Rule)]


class Rule(Override):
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
        return saved_name(self) or (type(self), (self._function, self.ops, self._began_enabled))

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
