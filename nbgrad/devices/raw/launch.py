"""One launch of raw source, as plain data that can be hashed, and sent to another process."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

#: For each language, the kind of device that runs it.
LANGUAGES = {"opencl": "CL", "cuda": "CUDA", "wgsl": "WEBGPU", "llvm": "CPU"}
DEFAULT_SECONDS, _LONGEST_SECONDS = 10.0, 86_400

Triple = tuple[int, int, int]


def language_named(name: str) -> str:
    if (language := str(name).strip().lower()) not in LANGUAGES:
        raise ValueError(f"there is no language {name!r}. The languages are: {', '.join(LANGUAGES)}.")
    return language


def time_limit(seconds: float) -> float:
    if not 0 < seconds <= _LONGEST_SECONDS:
        raise ValueError(f"a time limit is more than 0 and at most {_LONGEST_SECONDS:,} seconds, and not {seconds:g}.")
    return seconds


class KernelFailure(RuntimeError):
    """Raw source did not compile, or crashed, or ran too long, or wrote where it should not."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback, whose frames would all be nbgrad's."""
        return [f"{type(self).__name__}: {self}"]


class Use(Enum):
    INPUT = "input"
    OUTPUT = "output"
    SCRATCH = "scratch"
    STATUS = "status"  # a word that a generated kernel sets if an index is out of range
    VALUE = "value"


class Argument(NamedTuple):
    name: str
    use: Use
    elements: int = 0
    itemsize: int = 1
    slot: int = -1  # of an input or an output: its place among the inputs and then the outputs
    value: bytes = b""
    binding: int = 0  # these two are for WGSL
    is_read_only: bool = False

    @property
    def nbytes(self) -> int:
        return self.elements * self.itemsize


class Entry(NamedTuple):
    """A function, and its grid. On the CPU, a block is a task."""

    function: str
    blocks: Triple
    threads: Triple | None  # in a block. With None, OpenCL chooses, and `blocks` counts threads


class Code(NamedTuple):
    language: str
    device: str
    text: str  # whose line numbers are the cell's


@dataclass(frozen=True)
class RawLaunch:
    name: str
    code: Code
    entries: tuple[Entry, ...]  # run in order, on the same arguments
    arguments: tuple[Argument, ...]
    seconds: float | None  # the time limit, or None to run in this process
    scratch_bytes: int = 0  # for each of the CPU's threads

    @property
    def tensors(self) -> list[Argument]:
        """The inputs and then the outputs."""
        return sorted(
            (argument for argument in self.arguments if argument.slot >= 0), key=lambda argument: argument.slot
        )
