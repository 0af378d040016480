"""Runs one step of a loop many times, recording it only once."""

from __future__ import annotations

from collections.abc import Callable

from nbgrad.compile.ir.op import Op
from nbgrad.runtime import launch, settings
from nbgrad.tensor.compiled import find
from nbgrad.tensor.realize import realize, shared
from nbgrad.tensor.structure import describe
from nbgrad.tensor.tensor import Tensor, handle, value_in
from nbgrad.tensor.value import stored


def repeated(step: Callable[[Tensor, Tensor], Tensor], state: Tensor, count: int) -> Tensor:
    """`state = step(state, number)` for each number below `count`, computed now and with no gradient.

    The step keeps the state's shape and dtype. Whatever else it reads is computed again each time, unless it is stored.
    """
    with shared.lock:
        number, device = value_in(Tensor(0, state.device)), state.device
        realize([first := value_in(state)])
        description = describe([value_in(step(state, handle(number)))], [first, number])
        known, scalars, _ = find(description, device, settings.current())
        owners = [
            value.owner for value, row in zip(description.values, description.rows, strict=True) if row.op is Op.INPUT
        ]
        buffers, plan = [owner.buffer for owner in owners if owner and owner.buffer], known.executable.plan()
        for position in range(count):
            buffers[1] = value_in(Tensor(position, device)).buffer  # type: ignore[assignment]
            prepared = plan.prepare(buffers.copy(), scalars)
            launch.run(prepared, len, lambda: [value.located for value in description.values])
            buffers[0] = prepared.results[0]
        return handle(stored(buffers[0], first.dtype, first.shape, device))
