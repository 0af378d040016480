"""A tensor's memory on a group. It reads and writes as the whole tensor's bytes, wherever they are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbgrad.compile.ir.sharding import Split
from nbgrad.compile.ir.size import Shape, capacity
from nbgrad.devices.buffer import Buffer

if TYPE_CHECKING:
    from nbgrad.devices.sharding.group import DeviceGroup

BYTE = np.dtype(np.uint8)


class Cut(NamedTuple):
    """How a tensor is split among devices, with any symbolic sizes replaced by their values in this launch."""

    split: Split
    shape: tuple[int, ...]
    itemsize: int

    @property
    def rows(self) -> int:
        """The product of the sizes before the split axis.

        Seen as a matrix of bytes with this many rows, the tensor is split by columns.
        """
        return math.prod(self.shape[: self.split.axis])

    @property
    def runs(self) -> list[slice]:
        """The columns of that matrix that each device holds."""
        axis = self.split.axis
        inner = math.prod(self.shape[axis + 1 :]) * self.itemsize
        spans = (self.split.span(self.shape[axis], device) for device in range(self.split.devices))
        return [slice(span.start * inner, span.stop * inner) for span in spans]

    def split_as(self, shape: tuple[int, ...]) -> Split | None:
        """The same split, for a reshape of the tensor, if it has one."""
        return self.split if shape == self.shape else self.split.reshaped(self.shape, shape)


class Shards:
    """A buffer on each local device. With no `cut`, each holds the whole tensor."""

    __slots__ = ("__weakref__", "cut", "group", "nbytes", "parts")

    def __init__(self, group: DeviceGroup, parts: Sequence[Buffer], nbytes: int, cut: Cut | None = None) -> None:
        self.group, self.parts, self.nbytes, self.cut = group, parts, nbytes, cut

    @staticmethod
    def copy_of(
        source: Buffer, group: DeviceGroup, shape: Shape, itemsize: int, cut: Cut | None, may_differ: bool = True
    ) -> Shards:
        """Another buffer's tensor on a group. `shape` may be symbolic, and says how much memory to set aside."""
        nbytes = capacity(shape) * itemsize
        each = capacity(cut.split.part(shape)) * itemsize if cut else nbytes
        shards = Shards(group, [device.allocate(each) for device in group.local.values()], nbytes, cut)
        if group.has_values:
            values = source.read(BYTE, (math.prod(cut.shape) * itemsize if cut else nbytes,))
            if group.ranks and cut and not may_differ:
                group.ranks.require_equal(values, cut.shape, cut.split.axis)
            shards.write(values)
        return shards

    def lies_as(self, cut: Cut | None) -> bool:
        """Whether each byte is on the device where `cut` would have it."""
        if self.cut is None or cut is None:
            return self.cut is cut
        return self.cut.split_as(cut.shape) == cut.split

    def write(self, values: NDArray[Any]) -> None:
        """Among ranks, each takes its part from its own `values`, and a replicated tensor is rank 0's."""
        group, cut = self.group, self.cut
        if cut is None:
            values = group.ranks.broadcast(values) if group.ranks else values
            for part in self.parts:
                part.write(values)
        elif values.size:
            rows, runs = np.ascontiguousarray(values).view(BYTE).reshape(cut.rows, -1), cut.runs
            for index, part in zip(group.local, self.parts, strict=True):
                part.write(rows[:, runs[index]])

    def read(self, dtype: np.dtype[Any], shape: tuple[int, ...], offset: int = 0) -> NDArray[Any]:
        """Among ranks, reading a split tensor is a collective."""
        if self.cut is None:
            return self.parts[0].read(dtype, shape, offset)
        values = np.zeros(shape, dtype)
        wanted, runs = values.reshape(-1).view(BYTE), self.cut.runs
        if wanted.size and (width := runs[-1].stop) and self.cut.rows:
            first, start = divmod(offset, width)
            count = min(-(-(start + wanted.size) // width), self.cut.rows - first)
            if count == 1:  # a row may be the whole tensor, so take only what is wanted of it
                found = self._read_rows(first, 1, slice(start, start + wanted.size), runs)
            else:
                found = self._read_rows(first, count, slice(0, width), runs)[start : start + wanted.size]
            wanted[: found.size] = found
        return values

    def _read_rows(self, first: int, count: int, columns: slice, runs: Sequence[slice]) -> NDArray[np.uint8]:
        shapes = [(count, max(min(run.stop, columns.stop) - max(run.start, columns.start), 0)) for run in runs]
        blocks: Sequence[NDArray[Any]] = [
            part.read(BYTE, shapes[index], first * (run.stop - run.start) + max(columns.start - run.start, 0))
            if shapes[index][1]
            else np.empty(shapes[index], BYTE)
            for index, part in zip(self.group.local, self.parts, strict=True)
            for run in [runs[index]]
        ]
        if self.group.ranks:
            blocks = self.group.ranks.collect(blocks[0], shapes)
        return np.concatenate(blocks, axis=1).reshape(-1)
