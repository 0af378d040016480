"""Several devices that hold tensors together, and run each schedule at the same time."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from nbgrad.compile.target import Target
from nbgrad.devices.background import Task, start_worker
from nbgrad.devices.device import Device
from nbgrad.devices.sharding.names import DeviceNames
from nbgrad.devices.sharding.shards import Shards

if TYPE_CHECKING:
    from nbgrad.devices.sharding.ranks import RankLink


class DeviceGroup:
    """`local` holds the devices that this process drives, by their index: all of them or, among ranks, its own."""

    def __init__(self, name: DeviceNames, open_device: Callable[[str], Device]) -> None:
        self.name, self.size = name, len(name)
        self.ranks: RankLink | None = name.link
        own = {self.ranks.rank: name[self.ranks.rank].partition("@")[0]} if self.ranks else dict(enumerate(name))
        self.local: dict[int, Device] = {index: open_device(member) for index, member in own.items()}
        self.first = next(iter(self.local.values()))
        self.has_values = self.first.has_values
        if any(device.has_values != self.has_values for device in self.local.values()):
            raise ValueError(f"cannot shard over {name}: NULL holds no values to exchange with the others")
        #: A name for each device that tells it from the others, even if one was given twice.
        self.labels = [member if name.count(member) == 1 else f"{member} #{index}" for index, member in enumerate(name)]
        self._workers: list[SimpleQueue[Task[Any]]] = []
        self._process, self._lock = 0, threading.Lock()

    def __repr__(self) -> str:
        return f"<devices {self.name}>"

    @property
    def target(self) -> Target:
        return self.first.target

    def describe(self) -> str:
        return "; ".join(dict.fromkeys(device.describe() for device in self.local.values()))

    def allocate(self, nbytes: int) -> Shards:
        """Memory for a replicated tensor."""
        return Shards(self, [device.allocate(nbytes) for device in self.local.values()], nbytes)

    def synchronize(self) -> None:
        for device in self.local.values():
            device.synchronize()

    def threads_for_each(self, threads: int) -> int:
        """A CPU's threads are divided among the devices, or the ranks, that share its cores."""
        if self.ranks:
            return min(threads, self.ranks.cores)
        return max(threads // max(sum(not device.target.gpu for device in self.local.values()), 1), 1)

    def start(self, tasks: Sequence[Task[Any]]) -> None:
        """Give each device's thread a task, to run after whatever it was given before: all of them, or none."""
        with self._lock:
            if self._process != os.getpid():  # a forked child has none of the threads
                self._workers = [start_worker(f"nbgrad {label}") for label in self.labels]
                self._process = os.getpid()
            list(map(SimpleQueue.put, self._workers, tasks))  # a loop in C, which Ctrl-C cannot cut short
