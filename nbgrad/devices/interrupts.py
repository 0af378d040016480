"""Puts off Ctrl-C, for work that must not be left half done."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


@contextmanager
def interrupts_deferred() -> Iterator[Sequence[object]]:
    """Hold back Ctrl-C until the block has ended.

    This yields the list of the signals that are being held, so that a long wait in the block can notice one and give
    up.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield ()
        return
    received = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield received
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])
