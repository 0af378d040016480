"""Reads the settings that `%%compare` sets side by side, such as `CPU`, `CPU:noopt` and `CPU:nofuse:threads=1`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from IPython.core.error import UsageError

from nbgrad.compile.target import TARGETS, Target
from nbgrad.devices.device import Unavailable
from nbgrad.devices.registry import open_device, usable_name
from nbgrad.report.run import Run, Setup
from nbgrad.runtime import settings

_MOST_SETTINGS = 12
_WORDS = f"noopt, nofuse, beam=N, threads=N, {', '.join(TARGETS)}"


class Setting(NamedTuple):
    name: str
    device: str
    target: Target | None
    options: dict[str, Any]  # the fields of `Options` that it changes
    threads: int | None

    def setup(self, run: Run) -> Setup:
        device, options = open_device(self.device), replace(run.setup.options, **self.options)
        if "fuse" in self.options or "optimise" in self.options:
            options = replace(options, opts=())  # given opts are for kernels that it does not have
        target = self.target or (device.target if run.setup.is_runnable else run.setup.target)
        return Setup(device, target, options, self.threads or run.setup.threads)


def read_settings(words: Sequence[str], device: str | None = None) -> list[Setting]:
    """The settings in some words. One alone is set against the default device, and none means against no opts.

    >>> [setting.name for setting in read_settings(["cpu:NoFuse,"])]
    ['CPU', 'CPU:nofuse']
    """
    default = device or settings.current().device
    found = [_setting(word) for word in filter(None, (word.strip(", ") for word in words))]
    found = found or [_setting(f"{default}:noopt")]
    found = found if len(found) > 1 else [_setting(default), *found]
    if len({setting.name for setting in found}) < len(found) or len(found) > _MOST_SETTINGS:
        raise UsageError(f"give 2 to {_MOST_SETTINGS} different settings, as in `%%compare {default} {default}:noopt`.")
    return found


def _setting(text: str) -> Setting:
    device, *words = text.lower().split(":")
    if words and words[0].isdigit():
        device += f":{words.pop(0)}"
    try:
        setting = Setting(":".join([usable_name(device), *words]), usable_name(device), None, {}, None)
    except (ValueError, Unavailable) as problem:
        raise UsageError(f"cannot read the setting {text!r}: {problem}") from None
    for word in words:
        amount = re.fullmatch(r"(beam|threads)=([1-9][0-9]?)", word)
        if word in TARGETS:
            setting = setting._replace(target=TARGETS[word])
        elif word in ("noopt", "nofuse"):
            setting.options.update({"optimise" if word == "noopt" else "fuse": False})
        elif amount and amount[1] == "beam":
            setting.options.update(beam=int(amount[2]))
        elif amount:
            setting = setting._replace(threads=int(amount[2]))
        else:
            raise UsageError(f"cannot read {word!r} in {text!r}. After the device may come {_WORDS}.")
    return setting
