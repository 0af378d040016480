"""Decides which inputs are *donated* to a launch, which may then overwrite them: those that nothing else can reach.

Python's reference counts tell us that, so there is no registry of live tensors. This is the only place that reads them.
A count that is too high costs a copy, and so can never change a result.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterable, Sequence


def _others(things: Sequence[object], known: Iterable[int]) -> Iterable[int]:
    return map(operator.sub, map(sys.getrefcount, things), known)


def _self_test() -> Callable[[int], bool]:
    """Find what counts as held on this interpreter. If counting does not work as expected, everything does."""
    things = [object(), object()]
    extra = things[1]
    alone, shared = _others(things, (0, 0))
    return alone.__lt__ if shared == alone + 1 and extra is not None else lambda count: True


_is_held = _self_test()


def held_elsewhere(things: Sequence[object], known: Iterable[int]) -> bytes:
    """For each of some things, whether it has more references than that of the list and the `known` number."""
    return bytes(map(_is_held, map(operator.sub, map(sys.getrefcount, things), known)))
