"""The process that raw source runs in, so that a crash or an endless loop costs only that process.

It is spawned, since drivers do not survive a fork, and by `subprocess`, since multiprocessing would run a user's script
again. It serves call after call, and is replaced after any failure, which may have left its memory corrupt.
"""

from __future__ import annotations

import atexit
import ctypes
import math
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from nbgrad.compile.render.nvrtc import NoNvrtc
from nbgrad.compile.target import Target
from nbgrad.devices.device import Unavailable
from nbgrad.devices.raw import drivers
from nbgrad.devices.raw.diagnostics import CompileError
from nbgrad.devices.raw.guarded import Bytes, Outcome, run_guarded
from nbgrad.devices.raw.launch import Code, KernelFailure, RawLaunch

Result = TypeVar("Result")

#: The limit on all that is not the user's code running: starting, compiling and copying.
_PREPARING_SECONDS = 120.0
_MOST_PRINTED = 64 << 10
_START = "import sys; sys.path[:] = sys.argv[2:]; from nbgrad.devices.raw.child import serve; serve(int(sys.argv[1]))"
_STRAY = "It read or wrote far outside its arrays. Check how each index is computed, and where each loop ends."
_CAUSES = {
    signal.SIGSEGV: f"a segmentation fault. {_STRAY}",
    signal.SIGBUS: f"a bus error. {_STRAY}",
    signal.SIGFPE: "an arithmetic trap. It divided an integer by 0, or the lowest integer by -1.",
    signal.SIGILL: "an illegal instruction. It reached a trap, or code that the compiler had proved unreachable.",
    signal.SIGTRAP: "a trap. It reached code that the compiler had proved unreachable.",
    signal.SIGKILL: "SIGKILL, which is what the system sends when memory runs out.",
}
_UNHARMED = "It ran in a process of its own, so nothing here is harmed."


def build(code: Code, functions: tuple[str, ...], is_isolated: bool) -> None:
    """Raise CompileError unless it compiles. A compiler, too, can crash on what a user writes."""
    if is_isolated:
        _child.call("the source", None, _build, code, functions)
    else:
        drivers.build(code, functions)


def compile_for_absent(code: Code, target: Target) -> Any:
    return _child.call("the source", None, drivers.compile_for_absent, code, target)


def run(raw: RawLaunch, contents: Sequence[Bytes | None], threads: int, repeat_seconds: float = 0.0) -> Outcome:
    """`run_guarded`, in the child unless the launch has no time limit."""
    if raw.seconds is None:
        return run_guarded(raw, contents, threads, repeat_seconds)
    return _child.call(raw.name, raw.seconds, _run, raw, contents, threads, repeat_seconds)


class _Child:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.lock = threading.Lock()
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self.connection, theirs = Pipe()
        self.printed, self.complaints = (tempfile.TemporaryFile("a+b") for _ in range(2))  # noqa: SIM115
        with theirs:
            # In a session of its own, it does not get the Ctrl-C that is meant for us.
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=self.printed,
                stderr=self.complaints,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def stop(self) -> None:
        if (process := self.process) is not None:
            self.process = None
            process.kill()
            process.wait()
            for file in (self.connection, self.printed, self.complaints):
                file.close()

    def call(self, name: str, seconds: float | None, function: Callable[..., Result], *arguments: Any) -> Result:
        with self.lock:
            if self.process is None or self.process.poll() is not None:
                self.stop()
                self.start()
            try:
                try:
                    return self.exchange(name, seconds, (function, arguments))  # type: ignore[no-any-return]
                finally:
                    sys.stdout.write(_drain(self.printed))
            except (CompileError, Unavailable, NoNvrtc):  # none of the user's code ran
                raise
            except BaseException:
                self.stop()
                raise

    def exchange(self, name: str, seconds: float | None, request: object) -> Any:
        is_running = False
        _drain(self.complaints)
        try:
            self.connection.send(request)
            while self.connection.poll(seconds if is_running else _PREPARING_SECONDS):
                if not isinstance(answer := self.connection.recv(), bool):
                    break
                is_running = answer
            else:
                raise _too_long(name, seconds if is_running else None)
        except (EOFError, ConnectionError):
            raise self.crash(name, is_running) from None
        result, problem = answer
        if problem is not None:
            raise problem
        return result

    def crash(self, name: str, is_running: bool) -> KernelFailure:
        assert self.process
        status = self.process.wait()
        said = "\n".join(_drain(self.complaints).strip().splitlines()[-12:])
        ending = f"signal {-status} ({signal.strsignal(-status)})." if status < 0 else f"exit status {status}."
        if is_running:
            return KernelFailure(f"{name} crashed with {_CAUSES.get(-status, ending)} {_UNHARMED}\n{said}".strip())  # type: ignore[call-overload]
        return KernelFailure(f"the compiler or the driver crashed on {name}, with {ending} {_UNHARMED}\n{said}".strip())


def _too_long(name: str, seconds: float | None) -> KernelFailure:
    if seconds is None:
        return KernelFailure(f"the compiler or the driver was stopped after {_PREPARING_SECONDS:g} s on {name}.")
    return KernelFailure(
        f"{name} was stopped after {seconds:g} s. Look for a loop whose condition never changes, or a barrier that "
        f"only some threads reach. If it is merely slow, allow more with --timeout (timeout= in Python). "
        f"{_UNHARMED}"
    )


def _drain(file: Any) -> str:
    """What the child has written since last time."""
    file.seek(0)
    text = file.read(_MOST_PRINTED).decode(errors="replace") + "\n(and more)\n" * len(file.read(1))
    file.truncate(0)
    return str(text)


_child = _Child()
atexit.register(_child.stop)
os.register_at_fork(after_in_child=_child.forget)


# What follows runs in the child.

_parent: Connection[Any, Any]


def serve(descriptor: int) -> None:
    global _parent
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _parent = Connection(descriptor)
    while True:
        signal.alarm(0)
        try:
            function, arguments = _parent.recv()
        except EOFError:
            return
        _set_deadline(_PREPARING_SECONDS)
        try:
            answer: tuple[Any, Exception | None] = function(*arguments), None
        except Exception as problem:
            answer = None, problem
        ctypes.CDLL(None).fflush(None)  # a kernel's printf
        _parent.send(answer)


def _set_deadline(seconds: float) -> None:
    """End this process a little after `seconds` from now, unless this is called again first.

    If the parent is killed, nothing else would stop an endless loop. SIGALRM does, since it has no handler here.
    """
    signal.alarm(math.ceil(seconds) + 5)


def _build(code: Code, functions: tuple[str, ...]) -> None:
    drivers.build(code, functions)


def _run(raw: RawLaunch, contents: Sequence[Bytes | None], threads: int, repeat_seconds: float) -> Outcome:
    def announce(is_running: bool) -> None:
        _set_deadline(raw.seconds or 0 if is_running else _PREPARING_SECONDS)
        _parent.send(is_running)

    return run_guarded(raw, contents, threads, repeat_seconds, announce)
