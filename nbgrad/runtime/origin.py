"""Where in the user's program a tensor operation came from."""

from __future__ import annotations

import linecache
import sys
from types import CodeType
from typing import NamedTuple


class Origin(NamedTuple):
    """A place in Python code is kept as a code object and an offset, since finding its line takes time.

    An importer gives a file's name and a line's number instead: a node of an ONNX model is a line of its listing.
    """

    source: CodeType | str | None = None
    offset: int = 0  # the frame's `f_lasti`, or the line's number
    method: str = ""  # the tensor method that was called
    layer: str = ""  # the class of the `nn` layer that called it, or the name of the ONNX node
    forward: Origin | None = None  # in a gradient, the operation that is being differentiated
    serial: int = 0  # which recorded value it made, so that a report can find the user's name for it

    @property
    def filename(self) -> str:
        return self.source.co_filename if isinstance(self.source, CodeType) else self.source or ""

    @property
    def line(self) -> int | None:
        if not isinstance(self.source, CodeType):
            return self.offset or None
        return next((line for start, stop, line in self.source.co_lines() if start <= self.offset < stop), None)

    @property
    def place(self) -> str:
        """The line and its file, for an error. A cell's file is made up, so it goes by the name that IPython shows."""
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        cell_of = getattr(shell and shell.compile, "format_code_name", None)  # from IPython 8 on
        cell = cell_of(self.filename) if cell_of else None
        return f"line {self.line} of {cell[1] if cell else self.filename}"

    @property
    def text(self) -> str:
        """The line itself, where its source is still to be had."""
        return linecache.getline(self.filename, self.line or 0).strip()
