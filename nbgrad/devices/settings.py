"""The ambient choices: which device, how to compile, how much to say. The environment gives the defaults, and a
`Context` overrides them for a block in one thread."""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import ContextDecorator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from nbgrad.compile.rules.user import UserRule
from nbgrad.compile.target import Options
from nbgrad.devices import device, rulebook
from nbgrad.devices.blocks import Block
from nbgrad.devices.cpu.host import usable_cores
from nbgrad.devices.registry import canonical_name, default_name, open_device, usable_name


@dataclass(frozen=True, slots=True)
class Settings:
    device: str = "CPU"
    options: Options = field(default_factory=Options)
    threads: int = field(default_factory=usable_cores)
    debug: int = 0
    training: bool = False
    #: A device that does all the computing, wherever the tensors are. Their data is copied there and back.
    guest: str | None = None


_WORDS = {"true": 1, "yes": 1, "on": 1, "false": 0, "no": 0, "off": 0}


def _whole_number(name: str, given: Any, least: int, most: int) -> int:
    try:
        text = given.strip().lower() if isinstance(given, str) else None
        number = operator.index(given) if text is None else _WORDS[text] if text in _WORDS else int(text)
    except (TypeError, ValueError):
        number = least - 1
    if not least <= number <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most}, not {given!r}")
    return number


def _switch(name: str, given: Any) -> bool:
    return bool(_whole_number(name, given, 0, 1))


_SETTERS: dict[str, Callable[[Settings, Any], Settings]] = {
    "DEV": lambda old, given: replace(old, device=usable_name(str(given))),
    "NOOPT": lambda old, given: replace(old, options=replace(old.options, optimise=not _switch("NOOPT", given))),
    "FUSE": lambda old, given: replace(old, options=replace(old.options, fuse=_switch("FUSE", given))),
    "TF32": lambda old, given: replace(old, options=replace(old.options, tf32=_switch("TF32", given))),
    "BEAM": lambda old, given: replace(old, options=replace(old.options, beam=_whole_number("BEAM", given, 0, 64))),
    "DEBUG": lambda old, given: replace(old, debug=_whole_number("DEBUG", given, 0, 9)),
    "THREADS": lambda old, given: replace(old, threads=_whole_number("THREADS", given, 1, 1024)),
    "TRAINING": lambda old, given: replace(old, training=_switch("TRAINING", given)),
}


def _changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    for name, given in changes.items():
        if name.upper() not in _SETTERS:
            raise TypeError(f"there is no setting {name}. The settings are: {', '.join(_SETTERS)}.")
        settings = _SETTERS[name.upper()](settings, given)
    return settings


class _Overrides(threading.local):
    settings: Settings | None = None  # inside a `Context`


_overrides = _Overrides()
_defaults: Settings | None = None


def current() -> Settings:
    """The settings in force, with the user's rules, which come and go by blocks of their own."""
    chosen = _chosen()
    if rulebook.session or rulebook.blocks.entries:
        return _with_rules(chosen, tuple([entry.version() for entry in rulebook.in_force()]))
    return chosen


@lru_cache(maxsize=16)
def _with_rules(settings: Settings, rules: tuple[UserRule, ...]) -> Settings:
    return replace(settings, options=replace(settings.options, rules=rules))


def _chosen() -> Settings:
    """The environment is read on first use, so that a bad value cannot break the import."""
    global _defaults
    if (settings := _overrides.settings) is not None:
        return settings
    if _defaults is None:
        given = {name: os.environ[name] for name in _SETTERS if os.environ.get(name, "").strip()}
        try:
            _defaults = _changed(Settings("" if "DEV" in given else default_name()), given)
        except ValueError as error:
            raise ValueError(f"in the environment: {error}") from None
    return _defaults


def change(**changes: Any) -> None:
    """Change settings until the innermost `Context` ends or, outside any, for the whole process."""
    global _defaults
    settings = _changed(_chosen(), changes)
    if _overrides.settings is not None:
        _overrides.settings = settings
    else:
        _defaults = settings


class Context(Block, ContextDecorator):
    """Changes settings for a `with` block or a decorated function.

    `DEV` names the default device, `BEAM=2` searches for each kernel's opts,
    `NOOPT=1` leaves loops as their formulas have them, `FUSE=0` stores every
    operation, `THREADS` limits the CPU's workers, `DEBUG=2` prints a line a kernel and `DEBUG=4` its source, and
    `TRAINING=1` is `Tensor.train()`. `TF32=1` lets tensor cores round float32 operands.
    Environment variables of the same names give the defaults.

    >>> with Context(THREADS=1, NOOPT=1):
    ...     current().threads, current().options.optimise
    (1, False)
    """

    def __init__(self, **changes: Any) -> None:
        _changed(Settings(threads=1), changes)  # a bad setting is reported where it is written
        super().__init__()
        self._given = changes

    def _settings(self) -> Settings:
        return _changed(_chosen(), self._given)

    def _changes(self) -> tuple[_Overrides, dict[str, Any]]:
        return _overrides, {"settings": self._settings()}


class GuestContext(Context):
    """A context that also sets `Settings.guest`, for the magics' `-d`."""

    def __init__(self, guest: str | None, **changes: Any) -> None:
        super().__init__(**changes)
        self._guest = guest and usable_name(guest)

    def _settings(self) -> Settings:
        settings = super()._settings()
        return replace(settings, guest=self._guest or settings.guest)


class OptsContext(Context):
    """A context that also sets `Options.opts`, for the magics."""

    def __init__(self, opts: tuple[tuple[int, str], ...], **changes: Any) -> None:
        super().__init__(**changes)
        self._opts = opts

    def _settings(self) -> Settings:
        settings = super()._settings()
        return replace(settings, options=replace(settings.options, opts=self._opts))


class _Devices:
    """Devices by name, in any letter case.

    >>> Device.DEFAULT, Device["cpu"].name
    ('CPU', 'CPU')
    """

    @property
    def DEFAULT(self) -> str:
        """The name of the device that new tensors go to."""
        return current().device

    @DEFAULT.setter
    def DEFAULT(self, name: str) -> None:
        change(DEV=name)

    def __getitem__(self, name: str) -> device.Device:
        return open_device(canonical_name(name))


Device = _Devices()
