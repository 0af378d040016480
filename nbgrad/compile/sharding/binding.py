"""From all devices' parts to one device's: the leading axis of devices goes, and its position becomes a variable.

Every device then runs the same graph, with its own value of `device`. With 4 elements on each:

    exp(x) + split(y)      # shape (devices, 4)      →      exp(x) + y[device * 4 : device * 4 + 4]      # shape (4,)
"""

from __future__ import annotations

from collections.abc import Sequence

from nbgrad.compile.ir.batching import without_leading_axis
from nbgrad.compile.ir.graph import Strided
from nbgrad.compile.ir.node import Node, walk
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.sharding import Split, device_index, has_device_axis


def bind_device_axis(roots: Sequence[Node], devices: int) -> dict[Node, Node]:
    """What each node under `roots` is on one device."""
    done: dict[Node, Node] = {}
    for node in walk(roots):
        inputs = [done[operand] for operand in node.inputs]
        op, arg, shape = node.op, node.arg, node.shape
        if has_device_axis(node):
            arg, shape = without_leading_axis(op, arg), shape[1:]
            if op is Op.IOTA:
                op, inputs = Op.CAST, [device_index(devices)]
            elif op is Op.SPLIT:
                split = node.argument(Split)
                starts = tuple(split.start if axis == split.axis else 0 for axis in range(len(shape)))
                op, arg = Op.SLICE, Strided(starts, (1,) * len(shape))
            elif op is Op.GATHER or op is Op.SCATTER:
                del inputs[1 if op is Op.GATHER else 2]
        is_nothing = op in (Op.EXPAND, Op.RESHAPE) and inputs[0].shape == shape
        done[node] = inputs[0] if is_nothing else Node(op, node.dtype, tuple(inputs), arg, shape)
    return done
