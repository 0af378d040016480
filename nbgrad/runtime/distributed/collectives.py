"""All-reduce, all-gather, reduce-scatter and all-to-all, as one device takes part in them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from nbgrad.compile.interpret.graph import UFUNCS
from nbgrad.compile.ir.sharding import Collective, Split
from nbgrad.compile.sharding.exchanges import SMALL_BYTES
from nbgrad.devices.sharding.link import HostArray, Link, fold

Arrays = Sequence[HostArray]


def _parts(array: HostArray, split: Split, own: Split | None, device: int) -> list[HostArray]:
    """Cut an array into a view for each device, along the axis of `split`.

    The array is this device's part of a tensor that is split as `own` says, or the whole tensor if that is None.
    """
    first, before = own.chunk * device if own and own.axis == split.axis else 0, (slice(None),) * split.axis
    edges = [max(other * split.chunk - first, 0) for other in range(split.devices + 1)]
    return [array[(*before, slice(start, stop))] for start, stop in pairwise(edges)]


def take_part(link: Link, device: int, devices: int, collective: Collective, sources: Arrays, results: Arrays) -> None:
    """Fill `results` from every device's `sources`. Only an all-reduce has more than one of each."""
    _, combiner, had, wanted = collective
    source, result = sources[0], results[0]
    if had:  # the source is one part along that axis, and the result has them all
        places = _parts(result, had, wanted, device)
        shapes = [place.shape for place in places]
        sent = wanted and _parts(source, wanted, had, device)
        with link.swap(device, sent, shapes) if sent else link.gather(device, source, shapes) as received:
            for place, part in zip(places, received, strict=True):
                place[...] = part
        return
    assert combiner
    if wanted:
        with link.swap(device, _parts(source, wanted, None, device), [result.shape] * devices) as received:
            fold(received, result, UFUNCS[combiner])
    elif len(sources) == 1:
        _all_reduce(link, device, devices, source.reshape(-1), result.reshape(-1), UFUNCS[combiner])
    else:
        joined = np.concatenate([array.reshape(-1) for array in sources])
        total, start = np.empty_like(joined), 0
        _all_reduce(link, device, devices, joined, total, UFUNCS[combiner])
        for array in results:
            array.reshape(-1)[:] = total[start : start + array.size]
            start += array.size


def _all_reduce(link: Link, device: int, devices: int, source: HostArray, result: HostArray, combine: np.ufunc) -> None:
    if source.nbytes > SMALL_BYTES:
        return link.all_reduce(device, source, result, combine)
    # Direct: each device takes every other's array, which moves more than a ring does but waits only once.
    with link.gather(device, source, [source.shape] * devices) as received:
        fold(received, result, combine)
