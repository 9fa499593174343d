"""One safetensors file, read with plain reads.

The format's own library has a mode that maps nothing, `pread`. But it reads a whole tensor for any
slice of it, which is too slow for stacked experts.
"""

import json
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tailrace.engine.errors import StartupError, one_line
from tailrace.engine.loading.checked_file import CheckedFile
from tailrace.engine.models.temporaries import temporary

_MAX_HEADER = 100_000_000  # The format's own limit, in bytes.
_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}


@dataclass(frozen=True, slots=True)
class Stored:
    """A tensor's entry in its file's header."""

    file: CheckedFile
    name: str
    kind: str  # The format's name for its type.
    shape: tuple[int, ...]
    start: int  # From the start of the file.
    size: int  # In bytes.

    @property
    def dtype(self) -> torch.dtype | None:
        return _DTYPES.get(self.kind)

    @property
    def type_name(self) -> str:
        return str(self.dtype or repr(self.kind[:40]))

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def elements(self, first: int, end: int) -> Tensor:
        """Reads a range of the flattened tensor."""
        assert self.dtype
        tensor = temporary(self.dtype, end - first)
        self.file.read_into(tensor.view(torch.uint8).numpy(), self.start + first * tensor.itemsize)
        return tensor

    def rows(self, first: int, end: int) -> Tensor:
        """Reads a range of its first dimension."""
        each = math.prod(self.shape[1:])
        return self.elements(first * each, end * each).view(end - first, *self.shape[1:])

    def is_zero(self) -> bool:
        """Whether all of its bytes are."""
        return self.file.read(self.start, self.size).count(0) == self.size


class WeightFile:
    """A safetensors file's header: its `tensors`, and any `metadata`."""

    def __init__(self, file: CheckedFile) -> None:
        self.path, self.size = file.path, file.size
        try:
            self.tensors, self.metadata = self._read_header(file)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            cause = one_line(error)
            raise StartupError(f"{self.path} is not a whole safetensors file: {cause}") from None

    def _read_header(self, file: CheckedFile) -> tuple[dict[str, Stored], Any]:
        length = int.from_bytes(file.read(0, min(8, self.size)), "little")
        if length > min(self.size - 8, _MAX_HEADER):
            raise ValueError(f"its {self.size:,} bytes don't begin with a header")
        header, end = json.loads(file.read(8, length)), 0
        metadata = header.pop("__metadata__", None)
        tensors = {}
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            shape, (start, stop) = tuple(entry["shape"]), entry["data_offsets"]
            stored = Stored(
                file, name, str(entry["dtype"]), shape, 8 + length + start, stop - start
            )
            whole = all(type(number) is int and number >= 0 for number in (*shape, stored.size))
            if not whole or start != end:
                raise ValueError(f"its header misplaces {name}")
            if stored.dtype and stored.size != stored.count * stored.dtype.itemsize:
                raise ValueError(f"its header gives {name} the wrong size")
            tensors[name], end = stored, stop
        if (expected := 8 + length + end) != self.size:
            raise ValueError(f"it has {self.size:,} bytes, but its header describes {expected:,}")
        return tensors, metadata
