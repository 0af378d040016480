"""Changes to several tensors that happen wholly or not at all, whatever error or Ctrl-C comes between them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from nbgrad.tensor.mode import mode

Result = TypeVar("Result")


def atomically(work: Callable[[], Result]) -> Result:
    """Call `work`, and undo its writes and its changes to gradients if it raises.

    The old values are kept until it returns, and so cannot be overwritten in place: record here, and realise after.
    """
    outer, steps = mode.undo_steps, list[Callable[[], object]]()
    try:
        mode.undo_steps = steps
        result = work()
        if outer is not None:
            outer += steps
        return result
    except BaseException:
        mode.undo_steps = None
        while steps:
            steps.pop()()
        raise
    finally:
        mode.undo_steps = outer


def on_failure(undo: Callable[[], object]) -> None:
    """Say how to undo a change that is about to be made. It must do no harm if that change never was."""
    if mode.undo_steps is not None:
        mode.undo_steps.append(undo)
