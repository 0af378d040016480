"""What the current thread is in the middle of: recording gradients or not, tracing for `jit`, mapping for `vmap`."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ContextDecorator
from typing import TYPE_CHECKING, Any

from nbgrad.devices.blocks import Block

if TYPE_CHECKING:
    from nbgrad.tensor.jit.trace import Trace
    from nbgrad.tensor.vmap import Mapping


class Mode(threading.local):
    tracking = True  # operations on tracked tensors get a history
    saving = True  # and those histories hold on to what a realisation stores
    mapping: Mapping | None = None
    trace: Trace | None = None
    undo_steps: list[Callable[[], object]] | None = None  # see `atomically`


mode = Mode()


class Tracking(Block, ContextDecorator):
    """Switches the recording of gradient history, for a block or a decorated function."""

    def __init__(self, tracking: bool, saving: bool = True) -> None:
        super().__init__()
        self._tracking, self._saving = tracking, saving

    def _changes(self) -> tuple[Mode, dict[str, Any]]:
        return mode, {"tracking": self._tracking, "saving": self._saving and mode.saving}
