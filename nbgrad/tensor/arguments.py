"""Reading the arguments that many methods share: axes, shapes, and PyTorch's other names for them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])
Axes = int | Sequence[int] | None


def aliases(**names: str) -> Callable[[Function], Function]:
    """Let a function take other names for its arguments: with `@aliases(min="min_")`, `min=` means `min_=`."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def renaming(*args: Any, **kwargs: Any) -> Any:
            if kwargs:
                for alias in names.keys() & kwargs.keys():
                    if names[alias] in kwargs:
                        raise TypeError(f"{function.__name__}() got both {alias} and {names[alias]}")
                    kwargs[names[alias]] = kwargs.pop(alias)
            return function(*args, **kwargs)

        return cast(Function, renaming)

    return decorate


def to_axis(axis: int, ndim: int) -> int:
    """An axis counted from the front. A 0-d tensor takes 0 and -1, as in PyTorch, and both give 0."""
    axis, count = operator.index(axis), ndim or 1
    if not -count <= axis < count:
        raise IndexError(f"axis {axis} is out of range: it must be from {-count} to {count - 1}")
    return axis % count


def to_axes(axes: Axes, ndim: int) -> tuple[int, ...]:
    """Distinct axes in ascending order. None means all, and a 0-d tensor has none."""
    if axes is None:
        return tuple(range(ndim))
    found = sorted(to_axis(axis, ndim) for axis in (axes if isinstance(axes, Sequence) else (axes,)))
    if len(set(found)) != len(found):
        raise RuntimeError(f"an axis appears twice in {axes}")
    return tuple(found) if ndim else ()


def spread(*args: Any) -> tuple[Any, ...]:
    """The items of `f(2, 3)` or `f((2, 3))`."""
    return tuple(args[0]) if len(args) == 1 and isinstance(args[0], Sequence) else args
