"""`with` blocks that change a thread's state, and put it back wherever Ctrl-C lands.

Python may raise KeyboardInterrupt as any of its functions starts, before a `try` in it takes effect. So an `__exit__`
that is written in Python can be skipped altogether, which would leave gradients off, say, for the rest of a notebook.
These blocks end in C alone. A file's `__exit__` is written in C and calls its `close`, and `close` here is a chain of
iterators, also in C, that takes the last of the thread's undo steps and calls it.
"""

from __future__ import annotations

import io
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import repeat
from operator import attrgetter, call
from typing import TYPE_CHECKING, Any, Self


class _Closer(io.IOBase):
    closed = True  # or it would be closed once more when it is freed


class _Exit:
    """Gives `with` the closer's own `__exit__`. It is looked up before the block is entered, so it may be Python."""

    def __get__(self, block: Override | None, owner: type | None = None) -> Callable[..., Any]:
        if block is None:  # as ExitStack asks
            return lambda block, *exception: block._closer.__exit__(*exception)
        return block._closer.__exit__


class Override:
    """A subclass says what to change, with `_changes`. One block may be open many times, and in many threads."""

    def __init__(self) -> None:
        self._thread, self._closer = threading.local(), _Closer()
        steps = map(list.pop, map(attrgetter("undo_steps"), repeat(self._thread)))
        self._closer.close = map(call, steps).__next__  # type: ignore[method-assign]

    def _changes(self) -> tuple[threading.local, dict[str, Any]]:
        """An object, and the values that some of its attributes are to have inside the block."""
        raise NotImplementedError

    def _on_entry(self) -> Callable[[], object] | None:
        """What to call at the end of this entry, once the state has been put back."""
        return None

    def __enter__(self) -> Self:
        state, changes = self._changes()
        undo: Callable[[], object] = partial(vars(state).update, {name: getattr(state, name) for name in changes})
        if (afterwards := self._on_entry()) is not None:
            undo = partial(deque, map(call, (undo, afterwards)), 0)
        steps = vars(self._thread).setdefault("undo_steps", [])
        depth = len(steps)
        try:
            steps.append(undo)
            vars(state).update(changes)
        except BaseException:
            del steps[depth:]
            undo()
            raise
        return self

    if TYPE_CHECKING:

        def __exit__(self, *exception: object) -> None: ...
    else:
        __exit__ = _Exit()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_thread", "_closer")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Override.__init__(self)
        vars(self).update(state)
