"""What a device must do: allocate, build kernels, and run and time a list of commands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from nbgrad.compile.ir.dtype import DType, Number
from nbgrad.compile.memory import Place
from nbgrad.compile.schedule import CompiledKernel
from nbgrad.compile.target import Target
from nbgrad.devices.buffer import Buffer


class Unavailable(RuntimeError):
    """This machine does not have a device. The message says what is missing, and how to get it."""


class Dispatch(NamedTuple):
    """Run a kernel on its inputs, outputs and workspace, with these of the launch's scalars."""

    kernel: CompiledKernel
    places: tuple[Place, ...]
    scalars: tuple[int, ...]


class Copy(NamedTuple):
    source: Place
    destination: Place
    nbytes: int


class Script(NamedTuple):
    """A schedule with its memory planned."""

    commands: tuple[Dispatch | Copy, ...]
    buffers: int  # how many a launch gives
    scalars: tuple[DType, ...]
    first_overwrite: int | None  # the command that first writes over an input
    literals: tuple[Number, ...] = ()  # the values of the last of `scalars`, which a launch does not give


class Fault(NamedTuple):
    """A command left this in the status word, and the launch stopped there."""

    command: int
    status: int


class Job(Protocol):
    """One run of a routine."""

    @property
    def committed(self) -> bool:
        """Whether the results are certain to be written, even if `run` was interrupted."""

    def run(self) -> Fault | None: ...

    def run_timed(self) -> Fault | list[float]:
        """Run, and give each command's seconds."""


class Routine(Protocol):
    """A script that a device has made ready to run, any number of times."""

    def job(self, buffers: Sequence[Buffer], scalars: Sequence[Number]) -> Job: ...


class Device(Protocol):
    name: str
    is_timed: bool  # False where nothing real runs, so that a time would mean nothing

    @property
    def target(self) -> Target: ...

    def describe(self) -> str:
        """One line on the hardware."""

    def allocate(self, nbytes: int) -> Buffer:
        """Memory with no particular contents. Raises MemoryError, with the size, if there is not enough."""

    def build(self, kernel: CompiledKernel) -> bool:
        """Make a kernel ready to run, and say whether a cache had it."""

    def load(self, script: Script, threads: int) -> Routine: ...

    def synchronize(self) -> None:
        """Wait until everything that was launched has finished."""
