"""The name of several devices at once."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nbgrad.devices.sharding.ranks import RankLink


class DeviceNames(tuple[str, ...]):
    """A sharded tensor's `device`. Inside nbgrad it passes for a str: it is compared, opened and put in messages."""

    #: Set if the devices belong to MPI's ranks.
    link: RankLink | None = None

    def __str__(self) -> str:
        return f"({', '.join(self if len(self) <= 4 else [*self[:2], '…', self[-1]])})"

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


#: The groups that `mpi.world` made, whose names mean nothing one by one.
worlds: dict[tuple[str, ...], DeviceNames] = {}
