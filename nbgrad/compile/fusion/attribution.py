"""Provenance: which of the user's operations a kernel carries out, so that a report can point to their lines."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from nbgrad.compile.fusion.kernels import FusionGroup
from nbgrad.compile.ir.node import Node

_FEW = 8


@dataclass
class Attribution:
    """Equal operations are one node, so a node may stand for thousands: the broadcast of a weight in a loop, say.

    Each kernel that recomputes such a node is credited with only the last of them before its own operations.
    """

    origins: Mapping[Node, frozenset[int]]

    @cached_property
    def _repeated(self) -> dict[Node, list[int]]:
        return {node: sorted(positions) for node, positions in self.origins.items() if len(positions) > _FEW}

    def positions_of(self, group: FusionGroup) -> frozenset[int]:
        roots = {root.node for root in group.roots}
        members = group.members - roots
        own = [member for member in members if member not in self._repeated]
        found = set[int]().union(*(self.origins.get(node, ()) for node in (*roots, *own)))
        last = max(found, default=0)
        for member in members:
            if positions := self._repeated.get(member):
                found.add(positions[max(bisect_right(positions, last) - 1, 0)])
        return frozenset(found)
