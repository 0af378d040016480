"""Guards as one straight-line function, which is several times faster than a loop over them.

For `lambda x: x * model.scale`, the part that concerns `model` is:

    v3 = c4['model']
    if not (v3 is c5()): raise Stale
    v6 = v3.__dict__
    if not (v6['scale'] is c8 or same(v6['scale'], c8)): raise Stale

Every object is found afresh, by the way that the function took. The constants are plain values and weak references, so
guards keep no model alive.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from nbgrad.transforms.guards.objects import contents_of_buffer, same


class Stale(Exception):
    """A guard has failed."""


class Guard(NamedTuple):
    """A statement that raises if something has changed, and the name by which the function reached that thing."""

    statement: str
    name: str


@lru_cache(maxsize=32)  # a function that is traced again for a new number has the same guards, with other constants
def _compiled(body: str) -> CodeType:
    return compile(f"def check(roots):\n {body}\n pass", "<guards>", "exec")


class Guards:
    def __init__(self, guards: Sequence[Guard], constants: dict[str, Any]) -> None:
        namespace = {**constants, "Stale": Stale, "same": same, "contents_of_buffer": contents_of_buffer}
        exec(_compiled("\n ".join(guard.statement for guard in guards)), namespace)
        self._check: Callable[[Sequence[Any]], None] = namespace.pop("check")
        self._names = [guard.name for guard in guards]

    def changed(self, roots: Sequence[Any]) -> str | None:
        """The name of the first thing that is not as it was, or None."""
        try:
            self._check(roots)
        except (Stale, LookupError, AttributeError, TypeError, ValueError) as failure:
            assert failure.__traceback__ and failure.__traceback__.tb_next
            return self._names[failure.__traceback__.tb_next.tb_lineno - 2]
        return None
