"""The result of a check, which shows itself as soon as it is made and can then be tested like a bool."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from nbgrad.report.views.document import Document


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


class Verdict(ABC):
    """True if the check passed. `str` gives its text, and `to_html` its HTML."""

    _shown_in: int | None = None  # the execution of a cell that has displayed it already

    @property
    @abstractmethod
    def passed(self) -> bool: ...

    @abstractmethod
    def _document(self) -> Document: ...

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        from nbgrad.report.views.text import as_text

        return as_text(self._document())

    def __repr__(self) -> str:
        return f"<{'passed' if self.passed else 'failed'}>"

    def to_html(self) -> str:
        from nbgrad.report.views.html import as_html

        return as_html(self._document())

    def show(self) -> Self:
        """Display it in a notebook, or print it."""
        if shell := _shell():
            shell.display_pub.publish({"text/html": self.to_html(), "text/plain": str(self)})
            self._shown_in = shell.execution_count
        else:
            print(self)
        return self

    def _ipython_display_(self) -> None:
        """As the value of the cell that made it, it is not shown a second time."""
        if self._shown_in != _shell().execution_count:
            self.show()
