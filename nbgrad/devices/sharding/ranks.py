"""The link between MPI's ranks: mpi4py's collectives, in the forms that do not block, so that a wait can end."""

from __future__ import annotations

import math
import os
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import numpy as np
from mpi4py import MPI

from nbgrad.devices.cpu.host import usable_cores
from nbgrad.devices.sharding.link import HostArray, Shapes, Span, fold, pieces
from nbgrad.devices.sharding.rendezvous import RankError, Rendezvous

_CLOCK_ROUNDS = 6
#: Before version 4, MPI's counts and displacements are C ints. So no one call moves more than this.
MOST_BYTES = 1 << 30


def _bytes(array: HostArray) -> HostArray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _in_pieces(flat: HostArray) -> list[HostArray]:
    step = max(MOST_BYTES // flat.itemsize, 1)
    return [flat[start : start + step] for start in range(0, len(flat), step)]


def _room_for(shapes: Shapes, like: HostArray) -> tuple[list[HostArray], tuple[HostArray, list[int]]]:
    """Arrays that lie end to end, and their memory and sizes as MPI takes them."""
    counts = [math.prod(shape) * like.itemsize for shape in shapes]
    memory = np.empty(sum(counts), np.uint8)
    starts = accumulate(counts, initial=0)
    arrays = [np.ndarray(shape, like.dtype, memory, at) for shape, at in zip(shapes, starts, strict=False)]
    return arrays, (memory, counts)


class RankLink(Rendezvous):
    def __init__(self, communicator: MPI.Intracomm) -> None:
        super().__init__(communicator)
        host, cores = MPI.Get_processor_name(), os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        with self.rendezvous("start", (host, cores)) as said:
            neighbours = sum(other == host and not cores.isdisjoint(theirs) for other, theirs in said)
        #: This rank's share of the cores that it may run on.
        self.cores = max(usable_cores() // neighbours, 1)

    def _finish(self, request: MPI.Request) -> None:
        self.wait(request.Test)

    @contextmanager
    def gather(self, device: int, sent: HostArray, shapes: Shapes) -> Iterator[Sequence[HostArray]]:
        (received, room), own = _room_for(shapes, sent), _bytes(sent)
        if room[0].nbytes <= MOST_BYTES:
            self._finish(self.communicator.Iallgatherv(own, room))
        else:
            received[self.rank][...] = np.reshape(sent, shapes[self.rank])
            for rank, array in enumerate(received):
                for piece in _in_pieces(_bytes(array)):
                    self._finish(self.communicator.Ibcast(piece, rank))
        yield received

    @contextmanager
    def swap(self, device: int, sent: Sequence[HostArray], shapes: Shapes) -> Iterator[Sequence[HostArray]]:
        received, _ = _room_for(shapes, sent[0])
        outgoing, incoming = list(map(_bytes, sent)), list(map(_bytes, received))
        step, start, is_more = max(MOST_BYTES // len(sent), 1), 0, True
        while is_more:
            going, coming = ([array[start : start + step] for array in side] for side in (outgoing, incoming))
            landed, room = _room_for([piece.shape for piece in coming], coming[0])
            own = np.concatenate(going), list(map(len, going))
            self._finish(self.communicator.Ialltoallv(own, room))
            for piece, values in zip(coming, landed, strict=True):
                piece[...] = values
            start += step
            # Parts are uneven, so only the ranks together know whether any has more to send.
            wish, verdict = np.array([any(len(array) > start for array in outgoing)]), np.empty(1, bool)
            self._finish(self.communicator.Iallreduce(wish, verdict, MPI.LOR))
            is_more = verdict[0]
        yield received

    def all_reduce(self, device: int, source: HostArray, result: HostArray, combine: np.ufunc) -> None:
        if combine is np.add and source.dtype in (np.float32, np.float64):
            for own, total in zip(_in_pieces(source), _in_pieces(result), strict=True):
                self._finish(self.communicator.Iallreduce(own, total, MPI.SUM))
            return
        # MPI has no narrow floats, and its maximum may drop a NaN. So each rank combines one piece, and shares it.
        cuts = pieces(len(source), self.communicator.size)
        own = np.empty_like(source[cuts[device]])
        with self.swap(device, [source[cut] for cut in cuts], [own.shape] * len(cuts)) as received:
            fold(received, own, combine)
        with self.gather(device, own, [source[cut].shape for cut in cuts]) as received:
            np.concatenate(received, out=result)

    # Each of these begins with a rendezvous of its own.

    def broadcast(self, values: HostArray) -> HostArray:
        """Rank 0's array."""
        shared = np.array(values, order="C")
        with self.rendezvous(f"replicate a tensor of {values.nbytes} bytes"):
            for piece in _in_pieces(_bytes(shared)):
                self._finish(self.communicator.Ibcast(piece))
        return shared

    def require_equal(self, values: HostArray, shape: tuple[int, ...], axis: int) -> None:
        """Refuse to split tensors that differ, since most of each rank's would be lost."""
        with self.rendezvous("split a tensor", (shape, zlib.crc32(values.reshape(-1).view(np.uint8).data))) as said:
            others = [rank for rank, theirs in enumerate(said) if theirs != said[0]]
        if others:
            raise RankError(
                f"rank 0 and rank {others[0]} are splitting different tensors, of the shapes {said[0][0]} and "
                f"{said[others[0]][0]}, and each would keep only a part of its own. If each rank has its own share of "
                f"the data, say so: shard(world, {axis}, part=True)"
            )

    def require_one_shape(self, shape: tuple[int, ...], dtype: str) -> None:
        with self.rendezvous("join each rank's part of a tensor", f"{dtype}{list(shape)}") as said:
            kinds = list(dict.fromkeys(said))
        if len(kinds) > 1:
            raise RankError(f"every rank's part must have the same shape and dtype, not {kinds[0]} and {kinds[1]}")

    def collect(self, own: HostArray, shapes: Shapes) -> Sequence[HostArray]:
        """Every rank's array."""
        purpose = f"read {sum(map(math.prod, shapes)) * own.itemsize} bytes of a split tensor"
        with self.rendezvous(purpose), self.gather(self.rank, own, shapes) as received:
            return received

    def any(self, is_so: bool) -> bool:
        """The logical or of every rank's `is_so`, which lets them all take the same branch."""
        with self.rendezvous("make a decision", is_so) as said:
            return any(said)

    def all_spans(self, own: Sequence[Span]) -> list[Span]:
        """Every rank's spans, by this rank's clock."""
        ahead = self._lead_over_first_rank()
        with self.rendezvous("share timings", [span._replace(start=span.start - ahead) for span in own]) as said:
            return [span._replace(start=span.start + ahead) for spans in said for span in spans]

    def _lead_over_first_rank(self) -> float:
        """How far this clock is ahead of rank 0's.

        Rank 0 reads its clock for each rendezvous after this rank has entered the one before, and before this rank
        leaves the present one. That bounds the difference from both sides, and this is the middle of the tightest
        bounds.
        """
        least, most, before = -math.inf, math.inf, -math.inf
        for _ in range(_CLOCK_ROUNDS):
            with self.rendezvous("compare clocks", now := time.perf_counter()) as said:
                least, most, before = max(least, before - said[0]), min(most, time.perf_counter() - said[0]), now
        return (least + most) / 2 if self.rank else 0.0
