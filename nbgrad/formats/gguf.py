"""GGUF files, which llama.cpp uses: metadata and quantised tensors."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from nbgrad.devices.disk import OpenFile
from nbgrad.formats.blocks import DECODERS, Blocks
from nbgrad.formats.mapped import STORED_DTYPES, FileName, tensor_in
from nbgrad.tensor import Tensor, dtypes
from nbgrad.tensor.primitives import move
from nbgrad.tensor.tensor import device_name

if TYPE_CHECKING:
    from nbgrad.formats.gguf_header import TensorInfo

__all__ = ["gguf_load"]


@overload
def gguf_load(fn: FileName, decode: Literal[True] = True) -> tuple[dict[str, Any], dict[str, Tensor]]: ...
@overload
def gguf_load(fn: FileName, decode: Literal[False]) -> tuple[dict[str, Any], dict[str, Tensor | Blocks]]: ...
def gguf_load(fn: FileName, decode: bool = True) -> tuple[dict[str, Any], dict[str, Any]]:
    """A file's metadata and its tensors, which are read from it to the default device when they are first needed.

    A quantised tensor is a lazy float32 formula of its bytes. With `decode=False` it is the `Blocks` themselves, from
    which `nn.QuantizedLinear` makes a layer. One part of a split file gives all the parts' tensors.
    """
    path = Path(fn).expanduser()
    metadata, tensors = _read(path)
    if metadata.get("split.count", 1) not in (0, 1):
        metadata, tensors = _read_parts(path, metadata["split.count"])
    return metadata, {name: x.decoded() if decode and isinstance(x, Blocks) else x for name, x in tensors.items()}


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor | Blocks]]:
    from nbgrad.formats.gguf_header import read_header  # only now, since the gguf package is an extra

    with path.open("rb") as opened:
        try:
            metadata, entries = read_header(opened)
        except ValueError as error:
            raise ValueError(f"{path} is cut short, damaged or not a GGUF file: {error}") from None
        file = OpenFile(opened)
    if unknown := {entry.kind.name for entry in entries} - {*STORED_DTYPES, *DECODERS}:
        raise ValueError(f"{path} has tensors of the types {', '.join(sorted(unknown))}, which nbgrad cannot decode")
    return metadata, {entry.name: _contents(file, entry) for entry in entries}


def _read_parts(path: Path, count: object) -> tuple[dict[str, Any], dict[str, Tensor | Blocks]]:
    """The first part's metadata and every part's tensors, from any one of the files that llama.cpp split."""
    named = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", path.name, re.IGNORECASE)
    if named is None or int(named[2]) != count:
        raise ValueError(
            f"{path} is one of {count} parts, and the others cannot be found: "
            f"name them NAME-00001-of-{count:0>5}.gguf, and so on"
        )
    first: dict[str, Any] = {}
    tensors: dict[str, Tensor | Blocks] = {}
    for number in range(int(named[2])):
        part = path.with_name(f"{named[1]}-{number + 1:05}-of-{named[2]}{named[3]}")
        if not part.exists():
            raise FileNotFoundError(f"{path} is one of {count} parts, and {part.name} is not beside it")
        metadata, own = _read(part)
        if (metadata.get("split.no"), metadata.get("split.count")) != (number, count) or tensors.keys() & own.keys():
            raise ValueError(f"{part} is not part {number + 1} of the {count} that {path.name} is among")
        first, tensors = first or metadata, tensors | own
    if (expected := first.get("split.tensors.count", len(tensors))) != len(tensors):
        raise ValueError(f"the parts of {path} should have {expected} tensors, and have {len(tensors)}")
    return first, tensors


def _contents(file: OpenFile, entry: TensorInfo) -> Tensor | Blocks:
    from gguf import GGML_QUANT_SIZES

    kind, shape, device = entry.kind.name, entry.shape, device_name(None)
    if kind in STORED_DTYPES:
        return move(tensor_in(file, entry.offset, STORED_DTYPES[kind], shape), device)
    (*rows, columns), (values, nbytes) = shape, GGML_QUANT_SIZES[entry.kind]
    data = tensor_in(file, entry.offset, dtypes.uint8, (*rows, columns // values, nbytes))
    return Blocks(kind, move(data, device), columns)
