"""The magics, which are thin: read the `flags`, run the `cell`, and hand its report to a view.

`commands` registers the magics, and `presenting` says what each one does with its report, by way of `showing`.
`inputs` realises the random tensors that a cell is given, and `session` keeps what outlasts a cell: its latest report
and its widgets. `warming` makes the first cell quick.
"""

from __future__ import annotations

from typing import Any

from nbgrad.magics.commands import Workbench
from nbgrad.magics.warming import warm_up
from nbgrad.views.widgets import foreground


def load_ipython_extension(ipython: Any) -> None:
    """Register the magics. Loading them again replaces them, and keeps what earlier cells left."""
    earlier = ipython.magics_manager.registry.get(Workbench.__name__)
    ipython.register_magics(Workbench(ipython, getattr(earlier, "session", None)))
    foreground.follow(ipython)
    warm_up()
