"""The global and enclosing names that a function itself mentions. A replay is stale once one of them is rebound."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from types import CellType, CodeType, ModuleType
from typing import Any
from weakref import ref

#: What gives a name's present value, and what gives the value that it had.
Binding = tuple[Callable[[], Any], Callable[[], Any]]


def bindings(function: Callable[..., Any]) -> list[Binding]:
    """What the names mean now. An object is held weakly where it can be, so that no trace keeps a model alive."""
    function = inspect.unwrap(function)
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function):
        return []
    readers = [partial(function.__globals__.get, name) for name in globals_read(function.__code__)]
    readers += [partial(contents_of, cell) for cell in function.__closure__ or ()]
    return [(read, _holder(read())) for read in readers if not isinstance(read(), ModuleType)]


@lru_cache(maxsize=1024)
def globals_read(code: CodeType) -> frozenset[str]:
    own = frozenset(one.argval for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL")
    return own.union(*(globals_read(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def contents_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the name is not yet bound
        return None


def _holder(thing: Any) -> Callable[[], Any]:
    return ref(thing) if type(thing).__weakrefoffset__ else lambda: thing
