"""A tensor on several devices."""

# mypy: disable-error-code="misc"
from __future__ import annotations

from collections.abc import Sequence

from nbgrad.compile.ir.node import in_order
from nbgrad.compile.ir.op import Op
from nbgrad.devices.registry import usable_group
from nbgrad.tensor import primitives
from nbgrad.tensor.arguments import to_axis
from nbgrad.tensor.ops.conversion import replace_with_gradient
from nbgrad.tensor.placement import split_of_value
from nbgrad.tensor.tensor import Tensor, family, value_in
from nbgrad.tensor.value import Value


def _is_only_random(value: Value) -> bool:
    """Whether it is made of random numbers and no data, as a new weight is. Any rank's part is then as good."""
    ops: set[object] = set()
    for lazy in in_order([value], lambda lazy: lazy.inputs):
        if lazy.op is Op.INPUT and lazy.cut is not None:  # what computed it is remembered for one run back
            run, position = lazy.cut
            ops.update(run.rows[at].op for at in in_order([position], lambda at, rows=run.rows: rows[at].inputs))
        else:
            ops.add(lazy.op)
    return Op.THREEFRY in ops and Op.INPUT not in ops


@family
class Sharding:
    def shard(self: Tensor, devices: Sequence[str], axis: int | None = None, *, part: bool = False) -> Tensor:
        """The tensor on several devices: split along an axis or, with None, whole on each. `to` gathers it again.

        It keeps its shape, and is used like any other. Gradients flow back through it. Among MPI's ranks, each must
        split the same tensor, unless `part` says that each has its own part, and that the result is those end to end.

        >>> x = Tensor([[1, 2], [3, 4], [5, 6]]).shard(("CPU:0", "CPU:1"), axis=0)
        >>> x.device, x.shard_axis, x.sum(0).tolist()
        (('CPU', 'CPU:1'), 0, [9, 12])
        """
        names = usable_group(devices)
        if axis is not None:
            if not self.ndim:
                raise IndexError(f"a 0-d tensor has no axis {axis} to split: axis=None replicates it")
            axis = to_axis(axis, self.ndim)
            if not isinstance(value_in(self).shape[axis], int):
                raise RuntimeError(f"cannot split axis {axis} of the shape {self.shape}: its size is a Variable")
        ranks = names.link  # type: ignore[attr-defined]
        if not part:
            return primitives.shard(self, names, axis, ranks is not None and _is_only_random(value_in(self)))
        if ranks is None or axis is None:
            raise ValueError("part=True joins the tensors of MPI's ranks along an axis: give world() and that axis")
        ranks.require_one_shape(self.shape, self.dtype.name)
        before, after = ranks.rank * self.shape[axis], (len(names) - 1 - ranks.rank) * self.shape[axis]
        whole = primitives.pad(self, [(before, after) if other == axis else (0, 0) for other in range(self.ndim)])
        return primitives.shard(whole, names, axis, may_differ=True)

    def shard_(self: Tensor, devices: Sequence[str], axis: int | None = None) -> Tensor:
        """Shard this tensor, and its gradient, in place. Whatever is later written to it is split in the same way.

        >>> weight = Tensor.ones(4, 2)
        >>> weight.shard_(("CPU:0", "CPU:1"), axis=0).assign(0).realize().shard_axis
        0
        """
        gradient = None if self.grad is None else self.grad.shard(devices, axis)
        replace_with_gradient(self, self.shard(devices, axis), gradient)
        return self

    def shard_like(self: Tensor, y: Tensor) -> Tensor:
        """The tensor on another's device or devices, split along the same axis.

        >>> x = Tensor.ones(4, 2).shard(("CPU:0", "CPU:1"), axis=0)
        >>> Tensor([0, 1, 1, 0]).shard_like(x).shard_axis
        0
        """
        if not isinstance(y, Tensor):
            raise TypeError(f"shard_like takes a tensor, not {type(y).__name__}: shard takes devices")
        return self.to(y.device) if isinstance(y.device, str) else self.shard(y.device, y.shard_axis)

    @property
    def shard_axis(self: Tensor) -> int | None:
        """The axis that is split among the devices, or None if each has the whole tensor. Nothing is computed.

        >>> x = Tensor.ones(4, 2).shard(("CPU:0", "CPU:1"), axis=0)
        >>> x.T.shard_axis, x.sum(0).shard_axis
        (1, None)
        """
        value = value_in(self)
        split = None if isinstance(value.device, str) else split_of_value(value)
        return split.axis if split else None
