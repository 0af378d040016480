"""Says which of the user's operations a kernel carries out."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping

from nbgrad.compile.fusion.kernels import Group
from nbgrad.compile.ir.node import Node

_FEW = 8


class Attribution:
    """Equal operations are one node, so a node may stand for thousands: the broadcast of a weight in a loop, say.

    Each kernel that recomputes such a node is credited with only the last of them before its own operations.
    """

    def __init__(self, origins: Mapping[Node, frozenset[int]]) -> None:
        self._origins = origins
        self._repeated = {node: sorted(positions) for node, positions in origins.items() if len(positions) > _FEW}

    def positions_of(self, group: Group) -> frozenset[int]:
        roots = {root.node for root in group.roots}
        members = group.members - roots
        own = [member for member in members if member not in self._repeated]
        found = set[int]().union(*(self._origins.get(node, ()) for node in (*roots, *own)))
        last = max(found, default=0)
        for member in members:
            if positions := self._repeated.get(member):
                found.add(positions[max(bisect_right(positions, last) - 1, 0)])
        return frozenset(found)
