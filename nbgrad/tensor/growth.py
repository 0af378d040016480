"""Notices a loop that compiles its products for ever more sizes, as generating text from a growing prompt does."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Iterable
from functools import lru_cache

from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.size import Size
from nbgrad.tensor.value import Value

#: More programs than a network needs for its batch sizes, training and evaluation.
_MANY = 12

_has_warned = False


def warn_of_growing_sizes(values: Iterable[Value]) -> None:
    """Call it with the values of each graph that is about to be compiled. It warns once in a process."""
    global _has_warned
    if _has_warned:
        return
    # One line may make many layers of a network, so what is counted is the set of its sizes in each graph.
    found: dict[Hashable, tuple[Value, set[Size]]] = {}
    for value in [x for x in values if x.op is Op.COMPOSITE and x.arg.name in ("matmul", "conv")]:
        shape = value.shape
        for axis, size in enumerate(shape):
            found.setdefault((value.origin[:2], shape[:axis], shape[axis + 1 :]), (value, set()))[1].add(size)
    for product, (value, sizes) in found.items():
        (seen := _sizes_seen(product)).add(frozenset(sizes))
        if len(seen) >= _MANY:
            _has_warned, origin = True, value.located
            advice = (
                f"the product on {origin.place} has had {_MANY} sizes along one axis, and each is compiled anew. "
                "Pad to a few sizes, or slice to a Variable's value, for which one program serves every size."
            )
            warnings.warn_explicit(advice, UserWarning, origin.filename, origin.line or 0)
            return


@lru_cache(maxsize=4096)
def _sizes_seen(product: Hashable) -> set[frozenset[Size]]:
    return set()
