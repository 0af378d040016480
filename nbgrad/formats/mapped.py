"""Tensors that stay in their file, on the DISK device, and which other files a file may name."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path

from nbgrad.compile.ir.dtype import DType
from nbgrad.devices.disk import FileBuffer, OpenFile
from nbgrad.tensor import Tensor, dtypes
from nbgrad.tensor.tensor import handle
from nbgrad.tensor.value import stored

FileName = str | os.PathLike[str]

#: Safetensors' names for dtypes. GGUF has the same names for the types that it does not quantise.
STORED_DTYPES = {
    "BOOL": dtypes.bool,
    "I8": dtypes.int8,
    "I16": dtypes.int16,
    "I32": dtypes.int32,
    "I64": dtypes.int64,
    "U8": dtypes.uint8,
    "U16": dtypes.uint16,
    "U32": dtypes.uint32,
    "U64": dtypes.uint64,
    "F8_E4M3": dtypes.fp8e4m3,
    "F8_E5M2": dtypes.fp8e5m2,
    "F16": dtypes.float16,
    "BF16": dtypes.bfloat16,
    "F32": dtypes.float32,
    "F64": dtypes.float64,
}


def may_name(source: Path, path: Path) -> bool:
    """Whether a path leads into the folder of the file that names it. If that file is a link, as in Hugging Face's
    cache, the path may also be a link into the same folder as that one, or into the store that the cache shares."""
    target = path.resolve()
    if target.is_relative_to(source.parent.resolve()) or target.parent == source.resolve().parent:
        return True
    # A snapshot's links lead to CACHE/models--…/blobs/, and those there may lead on to CACHE/blobs/xx/.
    blobs = (source.parent / source.readlink()).parent.resolve() if source.is_symlink() else None
    if blobs is None or blobs.name != "blobs":
        return False
    return target.parent == blobs or target.parent.parent == (blobs.parent.parent / "blobs").resolve()


def tensor_in(file: OpenFile, start: int, dtype: DType, shape: Sequence[int]) -> Tensor:
    """The tensor whose elements lie in a file, row-major, from the byte at `start` on."""
    return handle(stored(FileBuffer(file, start, math.prod(shape) * dtype.itemsize), dtype, tuple(shape), "DISK"))
