"""The names, attributes and items through which a function can reach its tensors, such as `model.layers[0].weight`.

A replay is stale once one of them holds something else, even if the tensor that it held lives on in an optimiser.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from functools import partial
from operator import getitem
from types import FunctionType, MethodType, ModuleType, NoneType
from typing import Any, NamedTuple
from weakref import ref

from nbgrad.tensor.jit.names import contents_of, globals_read
from nbgrad.tensor.tensor import Tensor

#: A larger container is data, and is not searched. The search goes breadth first, and ends after the second number.
_LARGEST_CONTAINER, _MOST_PLACES = 10_000, 100_000
_PLAIN = frozenset({NoneType, bool, int, float, str})
_PARTS = {MethodType: ("__self__", "__func__"), partial: ("func", "args", "keywords")}
_MACHINERY = ("nbgrad.tensor", "nbgrad.devices", "nbgrad.compile")

Read = Callable[[Any, Any], Any]


class Place(NamedTuple):
    """`read(owner, key)` gives `content`. Objects go by number, so that nothing is kept alive. 0 owns the roots."""

    owner: int
    read: Read
    key: Any
    content: int


def _root(_: None, link: ref[Any]) -> Any:
    return link()


def _attribute(thing: Any, name: str) -> Any:
    return thing.__dict__[name]


def _global(function: FunctionType, name: str) -> Any:
    return function.__globals__.get(name)


def _enclosed(function: FunctionType, number: int) -> Any:
    return contents_of((function.__closure__ or ())[number])


def _inside(thing: Any) -> list[tuple[Read, Any]]:
    """How to read each thing that this one holds, and its key. No property or `__getattr__` of the user's runs."""
    kind = type(thing)
    if issubclass(kind, list | tuple | dict) and len(thing) > _LARGEST_CONTAINER:
        return []
    if issubclass(kind, dict):
        return [(dict.get, key) for key in list(thing) if type(key) in _PLAIN]
    if issubclass(kind, list | tuple):
        return [(getitem, number) for number in range(len(thing))]
    if kind in _PARTS:
        return [(getattr, name) for name in _PARTS[kind]]
    if not kind.__dictoffset__ or issubclass(kind, Tensor | type | ModuleType):
        return []
    if str((thing if kind is FunctionType else kind).__module__).startswith(_MACHINERY):
        return [(_attribute, "__wrapped__")] * ("__wrapped__" in vars(thing))  # as another jit has
    if kind is FunctionType:
        enclosed = [(_enclosed, number) for number in range(len(thing.__closure__ or ()))]
        return [*enclosed, *((_global, name) for name in globals_read(thing.__code__))]
    return [(_attribute, name) for name in list(vars(thing))]


class Places:
    """Every way to a tensor from a function, and from those of its arguments that are no tensors."""

    def __init__(self, function: Callable[..., Any] | None = None, arguments: Iterable[Any] = ()) -> None:
        # A method is made anew for each call, but its parts last.
        parts = [function.__self__, function.__func__] if isinstance(function, MethodType) else [function]
        roots = [ref(x) for x in (*parts, *arguments) if type(x).__weakrefoffset__ and not isinstance(x, Tensor)]
        self._places: list[Place] = []
        things: list[Any] = [None]
        numbers: dict[int, int] = {}
        budget = _MOST_PLACES
        for owner, thing in enumerate(things):  # which grows meanwhile
            ways = _inside(thing) if owner else [(_root, root) for root in roots]
            for read, key in ways:
                if type(content := read(thing, key)) not in _PLAIN:
                    if numbers.setdefault(id(content), len(things)) == len(things):
                        things.append(content)
                    self._places.append(Place(owner, read, key, numbers[id(content)]))
            if (budget := budget - len(ways)) <= 0:
                break
        self._tensors = {number: ref(x) for number, x in enumerate(things) if issubclass(type(x), Tensor)}

    def __bool__(self) -> bool:
        return bool(self._places)

    def narrow(self, used: Collection[int]) -> None:
        """Forget the ways that lead to none of the tensors with these ids."""
        self._tensors = {number: link for number, link in self._tensors.items() if id(link()) in used}
        owners: dict[int, list[int]] = {}
        for place in self._places:
            owners.setdefault(place.content, []).append(place.owner)
        wanted, waiting = set(self._tensors), list(self._tensors)
        while waiting:
            waiting += (found := set(owners.get(waiting.pop(), ())) - wanted)
            wanted |= found
        self._places = [place for place in self._places if place.content in wanted]

    def are_unchanged(self) -> bool:
        things: dict[int, Any] = {number: link() for number, link in self._tensors.items()}
        things[0] = None
        try:
            for owner, read, key, content in self._places:
                if things.setdefault(content, found := read(things[owner], key)) is not found:
                    return False
        except (AttributeError, LookupError, TypeError):  # what is there now is another kind of thing
            return False
        return True
