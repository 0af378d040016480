"""ONNX's backend interface, which its test suite and some tools drive: arrays in, arrays out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from nbgrad.devices.device import Unavailable
from nbgrad.devices.registry import usable_name
from nbgrad.formats.onnx.comparison import to_arrays
from nbgrad.formats.onnx.files import ModelSource
from nbgrad.formats.onnx.operators import NEWEST_OPSET
from nbgrad.formats.onnx.runner import OnnxRunner


class Prepared(base.BackendRep):  # type: ignore[misc]
    def __init__(self, runner: OnnxRunner) -> None:
        self.runner = runner

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name. `inputs` is a dict, a list in the model's order, or one array."""
        if not isinstance(inputs, Mapping):
            given = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            if len(given) != len(self.runner.inputs):
                raise ValueError(f"the model takes {self.runner.inputs}, but is given {len(given)} inputs")
            inputs = dict(zip(self.runner.inputs, given, strict=True))
        results = self.runner(inputs)
        return base.namedtupledict("Outputs", list(results))(*to_arrays(list(results.values())))  # type: ignore[no-any-return]


class Backend(base.Backend):  # type: ignore[misc]
    """`onnx.backend.base.Backend`, on any of nbgrad's devices.

    >>> Backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [np.array([1, 2])])["y"]
    array([-1, -2])
    """

    @classmethod
    def prepare(cls, model: ModelSource, device: str = "CPU", **kwargs: Any) -> Prepared:
        return Prepared(OnnxRunner(model, device))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Sequence[Any], device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """One node's outputs, in the opset that `opset_version` gives, or else the newest."""
        names = list(filter(None, node.input))
        ends = [dict.fromkeys(names), filter(None, node.output)]
        graph = onnx.helper.make_graph(
            [node], "node", *[list(map(onnx.helper.make_empty_tensor_value_info, end)) for end in ends]
        )
        newest = 1 if node.domain else min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
        opset = onnx.helper.make_opsetid(node.domain, kwargs.get("opset_version", newest))
        model = onnx.helper.make_model(graph, opset_imports=[opset])
        return cls.prepare(model, device).run(dict(zip(names, inputs, strict=True)))

    @classmethod
    def is_compatible(cls, model: ModelSource, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device)
        except NotImplementedError:
            return False
        return True

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            usable_name(device)
        except (Unavailable, ValueError):
            return False
        return True
