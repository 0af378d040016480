"""Which of the user's rules are in force: the session's in every thread, and a `with` block's in its own.

`settings.current` copies them into the `Options`, which every cache of compiled code has in its key.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Any, Protocol

from nbgrad.compile.rules.user import UserRule
from nbgrad.runtime.overrides import Override


class Entry(Protocol):
    @property
    def key(self) -> Hashable:
        """What a later definition must share to replace it."""

    def version(self) -> UserRule:
        """The same object for as long as the rule would do the same."""


class _Blocks(threading.local):
    entries: tuple[Entry, ...] = ()
    are_set_aside = False


session: dict[Hashable, Entry] = {}
blocks = _Blocks()


def in_force() -> list[Entry]:
    """In the order that they are tried: the innermost block's first, and the session's last, oldest first."""
    if blocks.are_set_aside:
        return []
    inner = dict.fromkeys(reversed(blocks.entries))
    hidden = {entry.key for entry in inner}
    return [*inner, *(entry for key, entry in session.copy().items() if key not in hidden)]


class set_aside(Override):
    """This thread has none of them inside the block."""

    def _changes(self) -> tuple[_Blocks, dict[str, Any]]:
        return blocks, {"are_set_aside": True}
