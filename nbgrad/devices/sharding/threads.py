"""The link between devices of one process, each on a thread of its own. They read one another's arrays in place."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import numpy as np

from nbgrad.devices.sharding.link import HostArray, Shapes, pieces

Shared = TypeVar("Shared")


class ThreadLink:
    """It serves one launch. Once `barrier` is aborted, whoever waits for the others raises BrokenBarrierError."""

    def __init__(self, devices: int) -> None:
        self.barrier = threading.Barrier(devices)
        self._shared: list[Any] = [None] * devices

    @contextmanager
    def _sharing(self, device: int, own: Shared) -> Iterator[list[Shared]]:
        self._shared[device] = own
        self.barrier.wait()
        yield self._shared.copy()
        self.barrier.wait()  # nothing may be overwritten while another device still reads it

    def gather(self, device: int, sent: HostArray, shapes: Shapes) -> AbstractContextManager[Sequence[HostArray]]:
        return self._sharing(device, sent)

    @contextmanager
    def swap(self, device: int, sent: Sequence[HostArray], shapes: Shapes) -> Iterator[Sequence[HostArray]]:
        with self._sharing(device, sent) as shared:
            yield [theirs[device] for theirs in shared]

    def all_reduce(self, device: int, source: HostArray, result: HostArray, combine: np.ufunc) -> None:
        """A ring. Each piece goes round once to be summed and once more to be copied, and all pieces move at once."""
        count = len(self._shared)
        if count == 1:
            result[...] = source
        cuts = pieces(len(source), count)
        with self._sharing(device, (source, result)) as shared:
            left_source, left_result = shared[device - 1]
            for step in range(count - 1):
                piece = cuts[device - step - 1]
                combine((left_result if step else left_source)[piece], source[piece], out=result[piece])
                self.barrier.wait()
            for step in range(count - 1):
                if step:
                    self.barrier.wait()
                piece = cuts[device - step]
                result[piece] = left_result[piece]
