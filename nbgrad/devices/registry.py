"""Finds devices by name. A kind's module, and so its driver, is loaded only when one of its devices is opened."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pkgutil import resolve_name
from typing import NamedTuple, cast

from nbgrad.devices.device import Device, Unavailable
from nbgrad.devices.gpu.probe import has_nvidia_driver
from nbgrad.devices.sharding.group import DeviceGroup
from nbgrad.devices.sharding.names import DeviceNames, worlds


class Kind(NamedTuple):
    opener: str  # the class
    is_numbered: bool = False  # there may be several, and the class takes a name and a number
    has_any_number: bool = False  # they are all the same hardware, and are there to shard over


KINDS = {
    "CPU": Kind("nbgrad.devices.cpu.device:CpuDevice", is_numbered=True, has_any_number=True),
    "CUDA": Kind("nbgrad.devices.gpu.cuda:CudaDevice", is_numbered=True),
    "CL": Kind("nbgrad.devices.gpu.opencl:ClDevice", is_numbered=True),
    "WEBGPU": Kind("nbgrad.devices.gpu.webgpu:WebGpuDevice", is_numbered=True),
    "PYTHON": Kind("nbgrad.devices.simulator.device:NumberedSimulator", is_numbered=True, has_any_number=True),
    "NULL": Kind("nbgrad.devices.null:NullDevice", is_numbered=True, has_any_number=True),
}
#: It holds the tensors of files, and has no processor of its own, so it is not among the devices to choose from.
DISK, _DISK_KIND = "DISK", Kind("nbgrad.devices.disk:DiskDevice")
_added: dict[str, Device] = {}  # by users
_groups: dict[DeviceNames, Device] = {}

_NAME = re.compile(r"([A-Z]+)\s*(?::\s*([0-9]{1,4}))?")


def canonical_name(name: str) -> str:
    """A device's name as tensors carry it. Raises ValueError if no machine could have such a device.

    >>> canonical_name(" cpu:0 ")
    'CPU'
    """
    parts = _NAME.fullmatch(name.strip().upper()) if isinstance(name, str) else None
    kind, number = (parts[1], int(parts[2] or 0)) if parts else ("", 0)
    if (kind, number) == (DISK, 0):
        return DISK
    if kind not in KINDS or (number and not KINDS[kind].is_numbered):
        raise ValueError(f"there is no device {name!r}. The devices are: {', '.join(KINDS)}.")
    return f"{kind}:{number}" if number else kind


def add_device(name: str, make: Callable[[str], Device]) -> Device:
    """Add the device that `make` gives for the canonical name, in place of any that was added under it before."""
    if not isinstance(name, str) or not re.fullmatch("[A-Z]+", kind := name.strip().upper()):
        raise ValueError(f"a device's name is made of the letters A to Z, and {name!r} is not.")
    if kind == DISK or (kind in KINDS and kind not in _added):
        raise ValueError(f"{kind} is one of nbgrad's own devices. Choose another name.")
    _added[kind], KINDS[kind] = make(kind), Kind("")
    for group in [group for group in _groups if kind in group]:
        del _groups[group]
    return _added[kind]


def open_device(name: str | DeviceNames) -> Device:
    """The device with this canonical name. Raises Unavailable if this machine does not have it."""
    if isinstance(name, DeviceNames):
        return _groups.get(name) or _groups.setdefault(name, cast(Device, DeviceGroup(name, open_device)))
    return _added.get(name) or _opened(name)


@cache
def _opened(name: str) -> Device:
    kind, _, number = name.partition(":")
    found = _DISK_KIND if kind == DISK else KINDS[kind]
    opener = resolve_name(found.opener)
    device: Device = opener(name, int(number or 0)) if found.is_numbered else opener()
    return device


def usable_name(name: str | Sequence[str]) -> str:
    """The canonical name of a device that this machine has, or of several."""
    return usable_group(name) if isinstance(name, tuple | list) else open_device(canonical_name(name)).name  # type: ignore[arg-type]


def usable_group(names: Sequence[str]) -> str:
    """The `DeviceNames` of several devices that this machine has, or of MPI's ranks."""
    if type(names) is DeviceNames:
        return open_device(names).name
    if not isinstance(names, tuple | list) or not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f'devices are given as a tuple of names, such as ("CPU:0", "CPU:1"), not {names!r}')
    return open_device(worlds.get(tuple(names)) or DeviceNames(map(usable_name, names))).name


def default_name() -> str:
    """CUDA where it works. Elsewhere this costs one failed search for a library."""
    with suppress(Unavailable):
        if has_nvidia_driver():
            return open_device("CUDA").name
    return "CPU"


#: Gives the name of the device that new tensors go to. The runtime, which holds the settings, puts its own here.
default_device: Callable[[], str] = default_name


def usable_names() -> list[str]:
    return [name for name, found in survey() if not isinstance(found, Unavailable)]


def survey() -> Iterator[tuple[str, Device | Unavailable]]:
    """Every device here and, for a kind that has none, what is missing."""
    for kind in KINDS:
        for number in range(1000 if KINDS[kind].is_numbered and not KINDS[kind].has_any_number else 1):
            name = f"{kind}:{number}" if number else kind
            try:
                yield name, open_device(name)
            except Unavailable as problem:
                if not number:
                    yield name, problem
                break
