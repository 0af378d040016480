"""`capture`, which makes a report of a block of code, and the search for the user's names that such a report uses."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from inspect import CO_OPTIMIZED
from itertools import islice
from types import FrameType, FunctionType, ModuleType

from nbgrad.report.origins import Scope
from nbgrad.report.record import Record
from nbgrad.report.report import Report
from nbgrad.runtime.observers import observing
from nbgrad.tensor.tensor import Tensor

#: How far the search goes: `model.blocks[3].attention.query.weight` is five steps deep.
_DEEPEST, _MOST_OBJECTS, _MOST_MEMBERS = 7, 20_000, 512
_NOT_THE_USERS = frozenset({"In", "Out", "exit", "quit", "get_ipython"})


def capture() -> AbstractContextManager[Report]:
    """Make a report of the kernels that this thread runs inside a `with` block. It changes nothing about them.

    >>> a, b = Tensor([[1.0, 2.0]] * 2), Tensor([[3.0, 4.0]] * 2)
    >>> with capture() as report:
    ...     y = (a @ b).relu().realize()
    >>> report.kernels[0].formula.splitlines()[0]
    'out[i, j] = max(sum(k, a[i, k] * b[k, j]), 0.0)'
    """
    return _capturing(sys._getframe(1))


@contextmanager
def _capturing(frame: FrameType) -> Iterator[Report]:
    record = Record(Scope(frame.f_code.co_filename))
    _note_frame(record.scope, frame)
    try:
        with observing(record.observe):
            yield Report(record)
    finally:
        _note_frame(record.scope, frame)


def _note_frame(scope: Scope, frame: FrameType) -> None:
    variables = frame.f_locals
    note_names(scope, {**frame.f_globals, **variables})
    # Before Python 3.13 a function's `f_locals` is a copy that stays with its frame. It would keep alive the tensors
    # that the function goes on to drop, and so keep their memory from being reused.
    if frame.f_code.co_flags & CO_OPTIMIZED and type(variables) is dict and sys.gettrace() is None:
        variables.clear()


def note_names(scope: Scope, namespace: Mapping[str, object]) -> None:
    """Add the names that tensors have in a namespace. A value keeps the first name that it is found under."""
    for name, tensor in named_tensors(namespace):
        if tensor._value is not None:
            scope.names.setdefault(tensor._value.serial, name)


def named_tensors(namespace: Mapping[str, object], with_attributes: bool = True) -> Iterator[tuple[str, Tensor]]:
    """The tensors in a namespace and inside its containers and objects, shortest paths first.

    >>> [name for name, _ in named_tensors({"layers": [{"w": Tensor(1)}], "x": Tensor(2), "_": Tensor(3)})]
    ['x', "layers[0]['w']"]
    """
    public = [name for name in namespace if not str(name).startswith("_") and name not in _NOT_THE_USERS]
    queue = deque((name, namespace[name], 0) for name in public)
    seen: set[int] = set()
    while queue:
        name, thing, depth = queue.popleft()
        if id(thing) in seen:
            continue
        seen.add(id(thing))
        if issubclass(type(thing), Tensor) and isinstance(thing, Tensor):
            yield name, thing
            if thing._grad is not None:
                yield f"{name}.grad", thing._grad
        elif depth < _DEEPEST and len(seen) + len(queue) < _MOST_OBJECTS:
            members = islice(_members(thing, with_attributes), _MOST_MEMBERS)
            queue.extend((name + step, member, depth + 1) for step, member in members)


def _members(thing: object, with_attributes: bool) -> Iterator[tuple[str, object]]:
    """What an object holds, found without running any of its code."""
    kind = type(thing)
    if issubclass(kind, dict):
        items = list(islice(dict.items(thing), _MOST_MEMBERS))  # type: ignore[arg-type,var-annotated]
        yield from ((f"[{key!r}]", member) for key, member in items if type(key) in (str, int))
    elif issubclass(kind, list | tuple):
        members = (list if issubclass(kind, list) else tuple).__iter__(thing)  # type: ignore[arg-type,var-annotated]
        yield from ((f"[{index}]", member) for index, member in enumerate(members))
    elif with_attributes and not issubclass(kind, ModuleType | FunctionType | type):
        try:
            attributes = object.__getattribute__(thing, "__dict__")
        except AttributeError:
            return
        yield from ((f".{key}", member) for key, member in list(attributes.items()) if not str(key).startswith("_"))
