"""The names, attributes and items through which a function can reach its tensors, such as `model.layers[0].weight`.

A replay is stale once one of them holds something else, even if the tensor that it held lives on in an optimiser. So it
is when a holder on the way changes its outline: a list of layers grows, an activation is swapped, a bias is given.
Numbers are left out, since a step count would then have every call traced.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, NoneType
from typing import Any, NamedTuple
from weakref import ref

from nbgrad.tensor.jit.names import contents_of, globals_read
from nbgrad.tensor.tensor import Tensor

#: A larger container is data, and is not searched. The search goes breadth first, and ends after the second number.
_LARGEST_CONTAINER, _MOST_PLACES = 10_000, 100_000
_PLAIN = frozenset({NoneType, bool, int, float, str})
_CONTAINERS: tuple[Any, ...] = (OrderedDict, dict, list, tuple, deque)
_MACHINERY = ("nbgrad.tensor", "nbgrad.devices", "nbgrad.compile")

#: Gives a thing's keys, and what it holds. No property, `__getattr__` or `__iter__` of the user's runs.
Reader = Callable[[Any], tuple[Iterable[Any], list[Any]]]


def _attributes(thing: Any) -> tuple[Iterable[Any], list[Any]]:
    """`_of_any` for a plain object. Most holders are, and every call reads them."""
    named = thing.__dict__
    return named, [*named.values(), type(thing)]


def _wrapped(thing: Any) -> tuple[Iterable[Any], list[Any]]:
    return (), [vars(thing).get("__wrapped__")]


def _of_function(function: FunctionType) -> tuple[Iterable[Any], list[Any]]:
    enclosed = map(contents_of, function.__closure__ or ())
    read = map(function.__globals__.get, globals_read(function.__code__))
    return (), [*enclosed, *read, function.__defaults__, function.__kwdefaults__]


def _of_class(kind: type) -> tuple[Iterable[Any], list[Any]]:
    return vars(kind), [*vars(kind).values(), *kind.__bases__]


def _of_any(container: Any, slots: list[Any], thing: Any) -> tuple[Iterable[Any], list[Any]]:
    named: Mapping[str, Any] = thing.__dict__ if type(thing).__dictoffset__ else {}
    keys, contents = [*named], [*named.values(), type(thing)]
    if container and container.__len__(thing) <= _LARGEST_CONTAINER:
        keys += container.keys(thing) if issubclass(container, dict) else ()
        contents += container.values(thing) if issubclass(container, dict) else container.__iter__(thing)
    for slot in slots:
        with suppress(AttributeError):  # it is not yet set
            contents.append(slot.__get__(thing))
    return keys, contents


@lru_cache(maxsize=1024)
def _reader_of_instances(kind: type) -> Reader | None:
    if issubclass(kind, Tensor | ModuleType):
        return None
    if str(kind.__module__).startswith(_MACHINERY):
        return _wrapped if kind.__dictoffset__ else None  # as another jit has
    container = next((base for base in _CONTAINERS if issubclass(kind, base)), None)
    slotted = [base for base in kind.__mro__ if "__slots__" in vars(base) or base in (MethodType, partial)]
    slots = [x for base in slotted for x in vars(base).values() if type(x) is MemberDescriptorType]
    if container or slots:
        return partial(_of_any, container, slots)
    return _attributes if kind.__dictoffset__ else None


def _reader(thing: Any, modules: Collection[str]) -> Reader | None:
    """Only these modules' classes are searched. From a library's, the search would spread through all of its code."""
    if issubclass(type(thing), type):
        return _of_class if vars(thing).get("__module__") in modules else None
    if type(thing) is FunctionType:
        return _wrapped if str(thing.__module__).startswith(_MACHINERY) else _of_function
    kind: type = type(thing)
    return _reader_of_instances(kind)


class Holder(NamedTuple):
    """What a thing held. Things go by number, and keys by hash, so that nothing is kept alive."""

    read: Reader
    kind: type
    keys: list[int]
    kinds: list[type]
    held: list[tuple[int, int]]  # a position among the contents, and the number of the thing there


class Places:
    """Every way to a tensor from a function, and from those of its arguments that are no tensors."""

    def __init__(self, function: Callable[..., Any], arguments: Iterable[Any]) -> None:
        # A method is made anew for each call, but its parts last.
        parts = [function.__self__, function.__func__] if isinstance(function, MethodType) else [function]
        things = [x for x in (*parts, *arguments) if type(x).__weakrefoffset__ and not isinstance(x, Tensor)]
        things = list({id(x): x for x in things}.values())
        modules = ["__main__", *(x.__module__ if type(x) is FunctionType else type(x).__module__ for x in things)]
        numbers, roots, budget = {id(x): number for number, x in enumerate(things)}, len(things), _MOST_PLACES
        self._holders: dict[int, Holder] = {}
        for number, thing in enumerate(things):  # which grows meanwhile
            if budget > 0 and (read := _reader(thing, modules)):
                (keys, contents), held = read(thing), []
                for position, content in enumerate(contents):
                    if type(content) not in _PLAIN:
                        if numbers.setdefault(id(content), len(things)) == len(things):
                            things.append(content)
                        held.append((position, numbers[id(content)]))
                self._holders[number] = Holder(read, type(thing), [*map(hash, keys)], [*map(type, contents)], held)
                budget -= len(contents)
        #: The things that must stay the very same. Any other may give way to one with the same outline.
        self._fixed = {
            number: ref(x)
            for number, x in enumerate(things)
            if number < roots or issubclass(type(x), Tensor) or (callable(x) and type(x).__weakrefoffset__)
        }

    def narrow(self, used: Collection[int]) -> Ways:
        """The holders that lead to the tensors with these ids, and the functions and layers that they hold."""
        owners: dict[int, list[int]] = {}
        for owner, holder in self._holders.items():
            for _, number in holder.held:
                owners.setdefault(number, []).append(owner)
        waiting = [number for number, link in self._fixed.items() if id(link()) in used]
        wanted = set(waiting)
        while waiting:
            waiting += (found := set(owners.get(waiting.pop(), ())) - wanted)
            wanted |= found
        holders = {number: holder for number, holder in self._holders.items() if number in wanted}
        for holder in holders.values():
            wanted |= {n for at, n in holder.held if n in self._fixed and not issubclass(holder.kinds[at], Tensor)}
        return Ways(holders, {number: link for number, link in self._fixed.items() if number in wanted})


class Ways:
    """Holders, laid out for the check that every call makes. It reads them all into one row, after the fixed things."""

    def __init__(self, holders: Mapping[int, Holder], fixed: Mapping[int, ref[Any]]) -> None:
        self._links = list(fixed.values())
        homes = {number: position for position, number in enumerate(fixed)}  # where in the row each thing first is
        self._steps: list[tuple[int, type, Reader, int]] = []
        self._keys: list[int] = []
        self._kinds: list[type] = []
        self._repeats: list[tuple[int, int]] = []  # two positions that have the same thing
        for owner, holder in holders.items():
            start = len(fixed) + len(self._kinds)
            for at, number in holder.held:
                if (number in fixed or number in holders) and homes.setdefault(number, start + at) != start + at:
                    self._repeats.append((start + at, homes[number]))
            self._steps.append((homes[owner], holder.kind, holder.read, start + len(holder.kinds)))
            self._keys += holder.keys
            self._kinds += holder.kinds

    def __bool__(self) -> bool:
        return bool(self._steps)

    def are_unchanged(self) -> bool:
        row, keys = [link() for link in self._links], list[Any]()
        for position, kind, read, end in self._steps:
            if type(row[position]) is not kind:
                return False
            named, contents = read(row[position])
            keys += named
            row += contents
            if len(row) != end:
                return False
        for one, other in self._repeats:
            if row[one] is not row[other]:
                return False
        return [*map(type, row[len(self._links) :])] == self._kinds and [*map(hash, keys)] == self._keys
