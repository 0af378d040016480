"""What a realised value was computed from.

Realising drops a value's inputs. `gradient` on an untracked tensor follows those inputs, so it must be able to tell
when a path that it needs may be gone, and say so instead of giving a part of the gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nbgrad.compile.ir.node import in_order
from nbgrad.tensor.structure import Row
from nbgrad.tensor.value import Mark, Value


class Realisation(NamedTuple):
    """One realisation. Its `watched` positions are its inputs and the values that outlived it."""

    time: int
    rows: Sequence[Row]
    watched: Sequence[int]
    stamps: list[int]  # two for each of them: its serial, and when it had been realised, or 0


#: A run, and a position in it.
Provenance = tuple[Realisation, int]


def note_realisation(
    time: int, rows: Sequence[Row], watched: Sequence[int], values: Sequence[Value], first: Realisation | None = None
) -> Realisation:
    """Record that a run reads what the run `first` did and then `values`, which stand at the `watched` positions."""
    stamps = [] if first is None else first.stamps.copy()
    for value in values:
        stamps.append(value.serial)
        stamps.append(value.cut[0].time if value.cut else 0)
        if not value.consumed:
            value.consumed = time
    return tuple.__new__(Realisation, (time, rows, watched, stamps))  # its constructor is slower


def may_depend(value: Value, target: Value) -> bool:
    """Whether a realised value may have had a gradient with respect to `target`. It is exact one run back."""
    if value.cut is None or not target.consumed or value.serial < target.serial:
        return False
    run, position = value.cut

    def operands(position: int) -> Sequence[int]:
        op, dtype, _, _, inputs = run.rows[position]
        return inputs if dtype.is_float and op is not Mark.DETACH else ()

    ancestors = set(in_order([position], operands))
    return any(
        serial == target.serial or (serial > target.serial and computed >= target.consumed)
        for watched, serial, computed in zip(run.watched, run.stamps[::2], run.stamps[1::2], strict=True)
        if watched in ancestors
    )
