"""What outlasts a cell: its latest reports and widgets, and the report of each tensor that a magic realised."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from nbgrad.report.record import Record
from nbgrad.tensor.tensor import Tensor, value_in
from nbgrad.tensor.value import Value

#: A deleted cell never runs again to clear up after itself, so only so many keep their inputs and widgets.
MOST_CELLS = 64


@dataclass
class _CellState:
    """One execution of a cell. Its `cleanups` are the callbacks that free its reports and close its widgets."""

    execution: object
    cleanups: list[Callable[[], None]] = field(default_factory=list)

    def end(self) -> None:
        for cleanup in self.cleanups:
            cleanup()


class Session:
    def __init__(self) -> None:
        self._cells: dict[Hashable, _CellState] = {}
        #: The report that computed a value, and the latest to show it again.
        self._records: WeakKeyDictionary[Value, tuple[Record, Record]] = WeakKeyDictionary()

    @contextmanager
    def running(self, shell: Any, source: str) -> Iterator[list[Callable[[], None]]]:
        """Give a list for the running cell's clean-up callbacks. On leaving, call those of its previous execution.

        JupyterLab and VS Code say which cell is running. Elsewhere, a cell is known by its source.
        """
        request = getattr(shell, "parent_header", None) or {}
        cell = request.get("metadata", {}).get("cellId")
        execution = request.get("header", {}).get("msg_id") if cell else object()
        earlier = self._cells.pop(cell or source, None)
        state = earlier if earlier is not None and earlier.execution == execution else _CellState(execution)
        self._cells[cell or source] = state
        try:
            yield state.cleanups
        except BaseException:
            if earlier is not None and not state.cleanups:  # nothing took its place, as after a mistyped flag
                self._cells[cell or source], earlier = earlier, None
            raise
        finally:  # only now, since this execution may have been showing the last one's report again
            if earlier is not None and earlier is not state:
                earlier.end()
            if len(self._cells) > MOST_CELLS:
                self._cells.pop(next(iter(self._cells))).end()

    def remember(self, tensors: Iterable[Tensor], record: Record) -> None:
        """Note the report that computed these tensors' present values."""
        for owner in filter(None, (value_in(tensor).owner for tensor in tensors)):
            self._records[owner] = self._records.get(owner, (record,))[0], record

    def recall(self, tensors: Iterable[Tensor]) -> Record | None:
        """The report of the first of these tensors to have one: its original, while that holds its inputs."""
        owners = filter(None, (value_in(tensor).owner for tensor in tensors))
        for first, latest in filter(None, map(self._records.get, owners)):
            return latest if any(run.inputs is None for run in first.runs) else first
        return None
