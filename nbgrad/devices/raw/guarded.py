"""Runs raw source on copies of its tensors, and then checks that it wrote only to its outputs.

Each copy lies between two *margins*, like a sanitiser's red zones. The margins, and outputs that have no contents yet,
are filled with NaN, so a read out of bounds or a missing write shows in the result.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbgrad.compile.ir.size import aligned
from nbgrad.devices.raw import drivers
from nbgrad.devices.raw.launch import Argument, KernelFailure, RawLaunch, Use
from nbgrad.devices.registry import open_device

Bytes = NDArray[np.uint8]

_MARGIN = 16 << 10
#: Repeated, each is NaN as any float of 16 bits or more. They differ, so a stray copy of a stray read shows.
_FILLERS = {Use.INPUT: 0x7FF9, Use.OUTPUT: 0x7FFA}
_MOST_REPEATS = 50


class Outcome(NamedTuple):
    outputs: list[Bytes]
    seconds: list[float]  # of the launch, and then of each repeat


def filler(use: Use, nbytes: int) -> Bytes:
    return np.full(-(-nbytes // 2), _FILLERS[use], "<u2").view(np.uint8)[:nbytes]


def run_guarded(
    raw: RawLaunch,
    contents: Sequence[Bytes | None],
    threads: int,
    repeat_seconds: float = 0.0,
    announce: Callable[[bool], None] = lambda is_running: None,
) -> Outcome:
    """Launch once and check the writes, then repeat the launch for `repeat_seconds`, to time it.

    `contents` has the bytes of each of `raw.tensors`, or None for an output that starts empty. `announce` is told when
    the user's code starts to run, and when it has finished.
    """
    device = open_device(raw.code.device)
    drivers.build(raw.code, tuple(entry.function for entry in raw.entries))
    images = [filler(tensor.use, aligned(tensor.nbytes, 8) + 2 * _MARGIN) for tensor in raw.tensors]
    locations = [drivers.Location(device.allocate(len(image)), _MARGIN) for image in images]
    for image, given, location in zip(images, contents, locations, strict=True):
        if given is not None:
            image[_MARGIN : _MARGIN + len(given)] = given
        location.buffer.write(image)

    def once() -> float:
        announce(True)
        seconds = drivers.launch(raw, locations, threads)
        announce(False)
        return seconds

    seconds, outputs = [once()], []
    for tensor, before, location in zip(raw.tensors, images, locations, strict=True):
        after = location.buffer.read(np.dtype(np.uint8), before.shape)
        _refuse_stray_writes(raw, tensor, before != after)
        outputs += [after[_MARGIN : _MARGIN + tensor.nbytes]] * (tensor.use is Use.OUTPUT)
    deadline = time.perf_counter() + repeat_seconds
    while time.perf_counter() < deadline and len(seconds) <= _MOST_REPEATS:
        seconds.append(once())
    return Outcome(outputs, seconds)


def _refuse_stray_writes(raw: RawLaunch, array: Argument, changed: NDArray[np.bool_]) -> None:
    if array.use is Use.OUTPUT:
        changed[_MARGIN : _MARGIN + array.nbytes] = False
    if not changed.any():
        return
    elements = np.unique((np.flatnonzero(changed) - _MARGIN) // array.itemsize)
    outside = elements[(elements < 0) | (elements >= array.elements)]
    first, *others = (outside if len(outside) else elements).tolist()
    wrote = f"{raw.name} wrote to {array.name}[{first}]" + (f" and {len(others):,} more" if others else "")
    if not len(outside):
        raise KernelFailure(
            f"{wrote}, but {array.name} is an input. Write only to outputs, or name them all with --out (outputs= in "
            "Python)."
        )
    cure = "Check the bounds of its loops."
    if raw.code.language != "llvm" and first >= 0:
        cure = "A grid may have more threads than there are elements: test the index before you write."
    raise KernelFailure(f"{wrote}, but {array.name} has {array.elements:,} elements. {cure}")
