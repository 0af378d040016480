"""Panels that are one choice, and that change the saved output above them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from nbgrad.report.views.widgets.panel import Panel


class Picker(Panel):
    def __init__(self, label: str, options: Iterable[str], value: str, pick: Callable[[str], None]) -> None:
        super().__init__()
        self.picked = self.choice(label, list(options), lambda: pick(self.picked.value), value=value)
        self.frame.children = [self.row(self.picked), self.status]
