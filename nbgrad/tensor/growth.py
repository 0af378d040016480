"""Notices a loop that compiles its products for ever more sizes, as generating text from a growing prompt does."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Iterable
from functools import lru_cache

from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.size import Size
from nbgrad.tensor.value import Value

#: More sizes along one axis, the others staying as they are, than any one network has.
_MANY = 12
_PRODUCTS = frozenset({"__matmul__", "matmul", "dot", "linear", "einsum", "conv2d"})

_has_warned = False


def warn_of_growing_sizes(values: Iterable[Value]) -> None:
    """Call it with the values of each graph that is about to be compiled. It warns once in a process."""
    global _has_warned
    for value in values:
        if value.op is not Op.REDUCE or value.method is None or value.method.co_name not in _PRODUCTS:
            continue
        for axis, size in enumerate(value.shape):
            sizes = _sizes_seen((value.code, value.offset, value.shape[:axis], value.shape[axis + 1 :]))
            sizes.add(size)
            if len(sizes) >= _MANY and not _has_warned:
                _has_warned, site = True, value.site
                advice = (
                    f"the product on {site.place} has had {_MANY} sizes along one axis, and each is compiled anew. "
                    "Pad to a few sizes, or slice to a Variable's value, for which one program serves every size."
                )
                warnings.warn_explicit(advice, UserWarning, site.filename, site.line or 0)


@lru_cache(maxsize=4096)
def _sizes_seen(product: Hashable) -> set[Size]:
    return set()
