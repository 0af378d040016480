"""Work on another thread, which the main thread can wait for and be interrupted at any point.

An Event, a Future and a Queue take their locks in Python, where Ctrl-C can leave one held for ever. A SimpleQueue does
so in C.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

Result = TypeVar("Result")


class Task(Generic[Result]):
    """A call, and its result or its error once a thread has made it."""

    result: Result

    def __init__(self, work: Callable[[], Result]) -> None:
        self._work = work
        self._bell: SimpleQueue[None] = SimpleQueue()
        self.error: BaseException | None = None
        self.is_done = False

    def run(self) -> None:
        try:
            self.result = self._work()
        except BaseException as error:
            self.error = error
        del self._work  # and with it the launch's memory, before anyone hears that it is free
        self.is_done = True
        self._bell.put(None)

    def outcome(self) -> Result:
        """Wait for the result, or raise the error."""
        self.wait()
        if self.error is not None:
            raise self.error
        return self.result

    def wait(self) -> None:
        while not self.is_done:
            with suppress(Empty):
                self._bell.get(timeout=0.2)  # a signal that another thread took is noticed only on waking


def start_thread(name: str, target: Callable[..., object], *arguments: object) -> None:
    try:
        threading.Thread(target=target, args=arguments, name=name, daemon=True).start()
    except RuntimeError as error:
        raise RuntimeError(
            f"cannot start a thread ({error}): this process has as many as the system allows, or too little memory for "
            "another. Raise the limit (ulimit -u), or use fewer with THREADS=1."
        ) from None


def start_worker(name: str) -> SimpleQueue[Task[Result]]:
    """A thread that runs the tasks that are put in this queue, in order."""
    tasks: SimpleQueue[Task[Result]] = SimpleQueue()

    def serve() -> None:
        while True:
            tasks.get().run()

    start_thread(name, serve)
    return tasks
