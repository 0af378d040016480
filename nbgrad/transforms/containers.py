"""The walker of objects. `members` says what any object holds, which is how a model's tensors and names are found.

`flatten` takes nested lists, tuples, dicts and dataclasses apart for `jit` and `vmap`, as JAX does its pytrees.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from nbgrad.compile.ir.dtype import DType

_DEEPEST = 100


class Nest(NamedTuple):
    """A container without its leaves. Where a child is a leaf, it is None."""

    kind: type
    keys: tuple[Any, ...]  # a dict's keys or a dataclass's attributes
    children: tuple[Nest | None, ...]


def members(thing: Any) -> Iterable[tuple[Any, Any]]:
    """A container's items, by key or position, or else an object's attributes. None of the latter's code is run."""
    kind = type(thing)
    if issubclass(kind, Mapping):
        return thing.items()  # type: ignore[no-any-return]
    if issubclass(kind, (list, tuple, deque)):
        return zip(thing._fields, thing, strict=True) if hasattr(kind, "_fields") else enumerate(thing)
    # A jitted method holds tensors too, but they are its own workings.
    is_ours = str(kind.__module__).startswith(("nbgrad.tensor.", "nbgrad.transforms."))
    if is_ours or issubclass(kind, (type, ModuleType)):
        return ()
    found: dict[str, Any] = {}
    with suppress(AttributeError):
        found |= object.__getattribute__(thing, "__dict__")
    for base, name in slots_of(kind):
        with suppress(AttributeError):  # it is not yet set
            found[name] = vars(base)[name].__get__(thing)
    return found.items()


def slots_of(kind: type) -> list[tuple[type, str]]:
    """Each of the `__slots__` of a class and its bases, with the class that declares it."""
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [(base, name) for base in bases for name, slot in vars(base).items() if type(slot) is MemberDescriptorType]


def opened(thing: Any) -> tuple[tuple[Any, ...], Sequence[Any]] | None:
    """A container's keys and items, or None for a leaf."""
    if isinstance(thing, (list, tuple)):
        return (), thing
    if isinstance(thing, dict):
        return tuple(thing), list(thing.values())
    if hasattr(type(thing), "__dataclass_fields__") and type(thing) is not DType:  # each dtype exists once
        attributes = dict(members(thing))
        return tuple(attributes), list(attributes.values())
    return None


def flatten(thing: Any, leaves: list[Any], depth: int = 0, subclasses: list[Any] | None = None) -> Nest | None:
    """Append the leaves of `thing` to `leaves`, and return what held them.

    A container of a user's class has methods, and maybe attributes, beside its leaves. `subclasses` gets that container
    or, for a dataclass, whose attributes are all among the leaves, its class.
    """
    if (contents := opened(thing)) is None:
        leaves.append(thing)
        return None
    if depth > _DEEPEST:
        raise ValueError(f"this {type(thing).__name__} holds itself, or is nested more than {_DEEPEST} deep")
    if subclasses is not None and type(thing) not in (list, tuple, dict):
        subclasses.append(thing if isinstance(thing, list | tuple | dict) else type(thing))
    children = [flatten(item, leaves, depth + 1, subclasses) for item in contents[1]]
    return Nest(type(thing), contents[0], tuple(children))


def unflatten(nest: Nest | None, leaves: Iterator[Any]) -> Any:
    """New containers around the next of `leaves`."""
    if nest is None:
        return next(leaves)
    kind: Any = nest.kind
    items = [next(leaves) if child is None else unflatten(child, leaves) for child in nest.children]
    if issubclass(kind, tuple):
        return tuple.__new__(kind, items)
    return _filled(kind.__new__(kind), nest.keys, items)  # a constructor might want other arguments


def found_by_name(wrapper: Any) -> Any:
    """What a decorated function's name leads to in its module."""
    found: Any = sys.modules.get(wrapper.__module__)
    for name in getattr(wrapper, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found


def saved_name(wrapper: Any) -> str | None:
    """The name to pickle a wrapper by, if it has taken its function's: that function then cannot be pickled."""
    return wrapper.__qualname__ if found_by_name(wrapper) is wrapper else None


def _filled(container: Any, keys: tuple[Any, ...], items: list[Any]) -> Any:
    if isinstance(container, list):
        container[:] = items
    elif isinstance(container, dict):
        container.update(dict(zip(keys, items, strict=True)))
    else:
        for name, item in zip(keys, items, strict=True):
            object.__setattr__(container, name, item)
    return container
