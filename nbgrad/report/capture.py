"""`capture`, which makes a report of a block of code, and the search for the user's names that such a report uses."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from inspect import CO_OPTIMIZED
from itertools import islice
from types import FrameType

from nbgrad.report.origins import UserScope
from nbgrad.report.record import Record
from nbgrad.report.report import Report
from nbgrad.runtime.observers import observing
from nbgrad.tensor.tensor import Tensor
from nbgrad.transforms.containers import members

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
    record = Record(UserScope(frame.f_code.co_filename))
    _note_frame(record.scope, frame)
    try:
        with observing(record.observe):
            yield Report(record)
    finally:
        _note_frame(record.scope, frame)


def _note_frame(scope: UserScope, frame: FrameType) -> None:
    variables = frame.f_locals
    note_names(scope, {**frame.f_globals, **variables})
    # Before Python 3.13 a function's `f_locals` is a copy that stays with its frame. It would keep alive the tensors
    # that the function goes on to drop, and so keep their memory from being reused.
    if frame.f_code.co_flags & CO_OPTIMIZED and type(variables) is dict and sys.gettrace() is None:
        variables.clear()


def note_names(scope: UserScope, namespace: Mapping[str, object]) -> None:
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
            queue.extend((name + step, member, depth + 1) for step, member in _steps(thing, with_attributes))


def _steps(thing: object, with_attributes: bool) -> list[tuple[str, object]]:
    """Some of an object's members, each with the Python that leads to it."""
    kind = type(thing)
    if issubclass(kind, (dict, list, tuple, deque)):
        items = islice(members(thing), _MOST_MEMBERS)
        return [
            (f".{key}" if hasattr(kind, "_fields") else f"[{key!r}]", x) for key, x in items if type(key) in (str, int)
        ]
    if not with_attributes or issubclass(kind, Mapping):  # another kind of mapping may load its items from a file
        return []
    return [(f".{key}", x) for key, x in islice(members(thing), _MOST_MEMBERS) if not str(key).startswith("_")]
