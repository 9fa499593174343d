"""Parses a GGUF file's header with the `gguf` package, made fast and safe for any input.

The package's reader trusts every count, touches mapped pages, and takes seconds over a vocabulary.
Importing the package is slow too, so this module is imported only once a GGUF file is opened.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf.constants import GGMLQuantizationType, GGUFValueType, LlamaFileType
from gguf.gguf_reader import GGUFReader, ReaderField
from numpy.typing import DTypeLike, NDArray

# Each is several times what the largest published model needs.
_MAX_BYTES = 100_000_000
_MAX_KEYS = 16_384
_MAX_TENSORS = 65_536
_MAX_ITEMS = 4_000_000  # In all arrays together.
_MAX_NAME = 1024  # Bytes in a key or a tensor's name.
_MAX_DIMENSIONS = 4
_READ_AHEAD = 1 << 20
_LENGTH = struct.Struct("<Q")
_TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}
_FILE_TYPES = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}

_Parts = tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]


@dataclass(frozen=True, slots=True)
class Entry:
    """What the header says of a tensor. None of it has been checked against the file."""

    name: str
    type_name: str  # Such as "Q4_K", or "number 137" for one that the package does not know.
    shape: tuple[int, ...]  # In torch's order.
    start: int  # From the start of the file.


class Header(GGUFReader):
    """A little-endian file's `metadata` and tensor `entries`. A bad header raises ValueError."""

    def __init__(self, path: Path, size: int, read: Callable[[int, int], bytearray]) -> None:
        """`read` takes an offset and a number of bytes."""
        self._size, self._read, self._bytes, self._items = size, read, bytearray(), 0
        self.metadata: dict[str, Any] = {}
        self.entries: list[Entry] = []
        super().__init__(path)
        del self.data  # The package maps the file, but nothing here touches the map.

    def _need(self, end: int) -> None:
        """Reads on, so that `_bytes` has the file up to `end`."""
        if end > self._size:
            raise ValueError(f"it has {self._size:,} bytes, but its header runs on to {end:,}")
        if end > _MAX_BYTES:
            raise ValueError(f"its header runs past the limit of {_MAX_BYTES:,} bytes")
        if end > (have := len(self._bytes)):
            self._bytes += self._read(have, min(end + _READ_AHEAD, self._size) - have)

    def _get(
        self, offset: int, dtype: DTypeLike, count: int = 1, override_order: object = None
    ) -> NDArray[Any]:
        self._need(end := offset + np.dtype(dtype).itemsize * int(count))
        return np.frombuffer(self._bytes[offset:end], dtype)

    def _number(self, offset: int, dtype: DTypeLike = np.uint64) -> int:
        return int(self._get(offset, dtype)[0])

    def _get_str(self, offset: int) -> tuple[NDArray[np.uint64], NDArray[np.uint8]]:
        """Reads a key or a tensor's name."""
        _at_most(self._number(offset), _MAX_NAME, "bytes in a name")
        return super()._get_str(offset)

    def _build_fields(self, offs: int, count: int) -> int:
        return super()._build_fields(offs, _at_most(int(count), _MAX_KEYS, "metadata keys"))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> _Parts:
        """Gives a value as one part, which for an array holds all of its items."""
        types, start, count = [_value_type(raw_type)], orig_offs, 1
        if types[0] == GGUFValueType.ARRAY:
            types.append(_value_type(self._number(start, np.uint32)))
            start, count = start + 12, self._number(start + 4)
            self._items = _at_most(self._items + count, _MAX_ITEMS, "items in its arrays")
        if types[-1] == GGUFValueType.ARRAY:
            raise ValueError("its header has an array of arrays")
        if types[-1] == GGUFValueType.STRING:
            items, end = self._strings(start, count)
        else:
            items = self._get(start, self.gguf_scalar_to_np[types[-1]], count)
            end = start + items.nbytes
        return end - orig_offs, [items], [0], types

    def _strings(self, end: int, count: int) -> tuple[NDArray[Any], int]:
        strings, content, length_at, have = [], self._bytes, _LENGTH.unpack_from, len(self._bytes)
        for _ in range(count):
            if (start := end + 8) > have:
                self._need(start)
            if (end := start + length_at(content, end)[0]) > have:
                self._need(end)
                have = len(content)
            strings.append(content[start:end].decode("utf-8", "replace"))
        return np.array(strings, object), end

    def _push_field(self, field: ReaderField, skip_sum: bool = False) -> int:
        if field.name in self.fields:
            raise ValueError(f"its header has the key {field.name!r} twice")
        if skip_sum:  # The package's own fields, such as the version, are not metadata.
            items, array = field.parts[-1].tolist(), field.types[0] == GGUFValueType.ARRAY
            self.metadata[field.name] = items if array else items[0]
        return super()._push_field(field, skip_sum)

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        return super()._build_tensor_info(offs, _at_most(int(count), _MAX_TENSORS, "tensors"))

    def _get_tensor_info_field(self, orig_offs: int) -> ReaderField:
        dimensions = self._number(orig_offs + 8 + self._get_str(orig_offs)[1].size, np.uint32)
        _at_most(dimensions, _MAX_DIMENSIONS, "dimensions in a tensor")
        return super()._get_tensor_info_field(orig_offs)

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        for field in fields:
            sizes, (kind,), (offset,) = (part.tolist() for part in field.parts[3:])
            type_name, shape = _TYPE_NAMES.get(kind, f"number {kind}"), tuple(sizes[::-1]) or (1,)
            if offset % int(self.alignment):
                raise ValueError(f"{field.name} is not aligned to {self.alignment} bytes")
            self.entries.append(Entry(field.name, type_name, shape, int(start_offs) + offset))


def file_type_name(file_type: object) -> str | None:
    """What users call a `general.file_type`, such as "Q4_K_M"."""
    return (_FILE_TYPES.get(file_type) or None) if isinstance(file_type, int) else None


def _value_type(number: int) -> GGUFValueType:
    try:
        return GGUFValueType(int(number))
    except ValueError:
        raise ValueError(f"its header has a value of the unknown type {number}") from None


def _at_most(count: int, limit: int, what: str) -> int:
    if count > limit:
        raise ValueError(f"its header claims {count:,} {what}, and the limit is {limit:,}")
    return count
