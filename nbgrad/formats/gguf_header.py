"""A GGUF file's header: its metadata, and where its tensors lie.

The gguf package supplies the tables of types. Its own reader believes a header's counts, so that a damaged file can
exhaust memory, and here each is first held against the file's size.
"""

from __future__ import annotations

import math
import struct
from typing import Any, BinaryIO, NamedTuple

from nbgrad.formats.extras import needing

with needing("models", "reading GGUF"):
    from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

#: The largest vocabularies need about a million.
_MOST_ENTRIES = 2_000_000
_MOST_AXES = 8
#: The `struct` format of each type of number, by its GGUFValueType.
_FORMATS = dict(zip([0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12], "BbHhIif?Qqd", strict=True))


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]  # outermost axis first
    kind: GGMLQuantizationType
    offset: int

    @property
    def nbytes(self) -> int:
        values, nbytes = GGML_QUANT_SIZES[self.kind]
        if math.prod(self.shape[-1:]) % values:
            raise ValueError(f"the rows of {self.name} are no multiple of its block size, {values}")
        return int(math.prod(self.shape) // values * nbytes)


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size, self.entries = file, file.seek(0, 2), file.seek(0)

    def take(self, count: int) -> bytes:
        if count > self.size or len(data := self.file.read(count)) < count:
            raise ValueError(f"it needs {count} bytes or more, and has {self.size} in all")
        return data

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", data)

    def count(self, what: str) -> int:
        (count,) = self.numbers("Q")
        self.entries += count
        if self.entries > _MOST_ENTRIES:
            raise ValueError(f"it claims {count} {what}, and a header may have {_MOST_ENTRIES} entries in all")
        return int(count)

    def text(self) -> str:
        return self.take(*self.numbers("Q")).decode()

    def value(self) -> Any:
        (kind,), count = self.numbers("I"), None
        if kind == GGUFValueType.ARRAY:
            (kind,), count = self.numbers("I"), self.count("items in an array")
        if kind not in _FORMATS and kind != GGUFValueType.STRING:
            raise ValueError(f"it has an array of arrays, or a value of the unknown type {kind}")
        length = 1 if count is None else count
        items = list(self.numbers(_FORMATS[kind], length)) if kind in _FORMATS else [self.text() for _ in range(length)]
        return items[0] if count is None else items

    def entry(self) -> TensorInfo:
        name, (axes,) = self.text(), self.numbers("I")
        if axes > _MOST_AXES:
            raise ValueError(f"{name} claims {axes} axes")
        shape, kind = self.numbers("Q", axes)[::-1], GGMLQuantizationType(*self.numbers("I"))
        return TensorInfo(name, shape, kind, *self.numbers("Q"))


def read_header(file: BinaryIO) -> tuple[dict[str, Any], list[TensorInfo]]:
    """Raises ValueError, with the reason, unless the header is sound and all of its tensors lie inside the file."""
    reader = _Reader(file)
    if reader.take(4) != b"GGUF":
        raise ValueError("its magic number is wrong")
    if (version := reader.numbers("I")[0]) not in (2, 3):
        raise ValueError(f"it is of version {version}" if version & 0xFFFF else "it is big-endian")
    tensors, keys = reader.count("tensors"), reader.count("keys")
    metadata = {reader.text(): reader.value() for _ in range(keys)}
    entries = [reader.entry() for _ in range(tensors)]
    if len(metadata) < keys or len({entry.name for entry in entries}) < tensors:
        raise ValueError("it has a name twice")
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise ValueError(f"its alignment is {alignment!r}")
    start = file.tell() + -file.tell() % alignment
    entries = [entry._replace(offset=start + entry.offset) for entry in entries]
    if (end := max((entry.offset + entry.nbytes for entry in entries), default=0)) > reader.size:
        raise ValueError(f"it needs {end} bytes, and has {reader.size}")
    if (claimed := sum(entry.nbytes for entry in entries)) > reader.size:
        raise ValueError(f"its tensors claim {claimed} bytes, of {reader.size}")
    return metadata, entries
