"""A model as lines of text, one a node, which reports show as they do lines of Python."""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Sequence

from onnx import NodeProto

from nbgrad.runtime.origin import Origin


def title(node: NodeProto) -> str:
    """What a node is called in a message."""
    return _printable(f"{node.op_type} {node.name or next(filter(None, node.output), '')!r}")


def _line(node: NodeProto) -> str:
    # The operator and the name come first, since a report cuts a long line short.
    name = f" {node.name}" if node.name else ""
    inputs, outputs = (", ".join(str(name) or "_" for name in names) for names in (node.input, node.output))
    return _printable(f"{node.op_type}{name}: ({inputs}) -> {outputs}")


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


class NodeListing:
    def __init__(self, name: str, nodes: Sequence[NodeProto]) -> None:
        self.text = "".join(f"{_line(node)}\n" for node in nodes)
        # The folder keeps two models of one name apart. The suffix tells a report that the lines are nodes.
        folder = hashlib.sha256(self.text.encode()).hexdigest()[:8]
        self._filename = f"<{folder}>/{_printable(name).removesuffix('.onnx')}.onnx"
        linecache.cache[self._filename] = len(self.text), None, self.text.splitlines(keepends=True), self._filename

    def origin(self, number: int, node: NodeProto) -> Origin:
        return Origin(self._filename, number, layer=_printable(node.name))
