"""Finds a trace's tensors for a later call, and decides whether the function would do the same with them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nbgrad.compile.ir.node import Node
from nbgrad.tensor.jit.signature import state_of
from nbgrad.tensor.jit.trace import Trace, ambience
from nbgrad.tensor.symbolic import evaluate
from nbgrad.tensor.tensor import Tensor
from nbgrad.tensor.views import leave_unseen_base


def _base(tensor: Tensor) -> Tensor:
    while tensor._parent is not None:
        tensor = tensor._parent
    return tensor


class Conditions:
    """What a replay needs, beyond the signature. It refers to tensors weakly: one that is gone was rebound."""

    def __init__(self, trace: Trace, variables: Sequence[Node]) -> None:
        sources = trace.sources
        self._ambience, self._names = trace.ambience, trace.names
        self._ways = trace.ways or None
        self._others = [
            (source.origin, None if source.derived else source.state, source.tensor._parent is None)
            for source in sources
            if source.origin is not None
        ]
        self._without_grad = [source.number for source in sources if source.grad_read and source.grad is None]
        self._same = [(source.number, source.first) for source in sources if source.first != source.number]
        self._written = [source.number for source in sources if source.written]
        # The trace knows nothing of the bases of these, which may be other tensors in each call.
        self._loose = [source.number for source in sources if source.origin is None or isinstance(source.origin, int)]
        self._layouts = [
            (number, sources[number].tensor._layout)
            for number in self._loose
            if sources[number].written or sources[number].laid_out
        ]
        changes = trace.differentiates or any(x.written or x.asked or x.grad_set for x in sources)
        self._distinct = len(trace.distinct) if changes else 0
        self._fixed = trace.fixed.intersection(variables)
        self._guards = list(trace.guards.items()) if variables else []

    def tensors(self, arguments: list[Tensor], variables: Mapping[Node, Node]) -> list[Tensor] | None:
        """A tensor for each of the trace's sources, or None if the trace does not serve this call."""
        if ambience() != self._ambience or (variables and not self._serves(variables)):
            return None
        for now, then in self._names:
            if now() is not then():
                return None
        if self._ways is not None and not self._ways.are_unchanged():
            return None
        tensors = arguments.copy()
        for origin, state, is_base in self._others:
            tensor = tensors[origin]._grad if isinstance(origin, int) else origin()
            if tensor is None or (tensor._parent is None) is not is_base or (state and state_of(tensor) != state):
                return None
            tensors.append(tensor)
        for number in self._without_grad:
            if tensors[number]._grad is not None:
                return None
        for number, first in self._same:
            if tensors[number] is not tensors[first]:
                return None
        if self._distinct and len(set(map(id, tensors))) != self._distinct:
            return None
        return None if (self._written or self._layouts) and self.writes_are_shared(tensors) else tensors

    def _serves(self, variables: Mapping[Node, Node]) -> bool:
        if any(variables[variable] is not variable for variable in self._fixed):
            return False
        values = {traced: evaluate(variable, {}) for traced, variable in variables.items()}
        return all(test(evaluate(node, values), 0) == outcome for (node, test), outcome in self._guards)

    def writes_are_shared(self, tensors: Sequence[Tensor]) -> bool:
        """Whether a write would reach a tensor in a way that the trace cannot know of."""
        for number in self._loose:
            tensor = tensors[number]
            if tensor._parent is not None:
                leave_unseen_base(tensor)
            if tensor._parent is not None:
                base = _base(tensor)
                if any(tensors[written] is base for written in self._written):
                    return True
        for number, layout in self._layouts:
            if tensors[number]._parent is not None or tensors[number]._layout != layout:
                return True
        return False
