"""Classifies the kernels of a training step as forward pass, backward pass or parameter update."""

from __future__ import annotations

from enum import Enum

from nbgrad.compile.ir.node import Node, walk
from nbgrad.compile.ir.op import VIEWS
from nbgrad.report.run import Run
from nbgrad.report.views.document import Tone


class TrainingPhase(Enum):
    FORWARD = Tone.BLUE
    BACKWARD = Tone.ORANGE  # it computes part of a gradient
    UPDATE = Tone.PURPLE  # it computes no gradient, but reads one

    @property
    def title(self) -> str:
        return self.name.lower()


def phases_of(run: Run) -> list[TrainingPhase]:
    """The phase of each of a schedule's kernels.

    Differentiating records some forward values again, so an operation is a gradient's only if nothing else made it.
    """
    gradients = {at for at, origin in enumerate(run.origins.recorded) if origin.method in ("backward", "gradient")}
    if not gradients:
        return [TrainingPhase.FORWARD] * len(run.schedule.calls)
    derived: set[Node] = set()  # the gradients, and all that is computed from them
    phases = []
    for step, call in enumerate(run.schedule.calls):
        for exchange in run.schedule.exchanges:
            if exchange.before == step:
                pairs = zip(exchange.outputs, exchange.inputs, strict=True)
                derived.update(received for received, sent in pairs if sent in derived)
        has_gradient = False
        for node in walk(call.outputs, stop=call.inputs.__contains__):
            if node in call.inputs or not node.inputs:
                continue
            positions = run.schedule.origins.get(node)
            is_gradient = bool(positions and positions <= gradients and node.op not in VIEWS)
            has_gradient |= is_gradient
            if is_gradient or not derived.isdisjoint(node.inputs):
                derived.add(node)
        # A forward kernel may also store a factor of a gradient, such as the mask of a ReLU.
        if not call.outputs or not derived.issuperset(call.outputs):
            phases.append(TrainingPhase.FORWARD)
        else:
            phases.append(TrainingPhase.BACKWARD if has_gradient else TrainingPhase.UPDATE)
    return phases
