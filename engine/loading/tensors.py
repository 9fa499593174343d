"""Reads tensors from a checkpoint's safetensors files, or generates random ones."""

import math
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tailrace.engine.errors import StartupError, one_line
from tailrace.engine.models.sources import Part
from tailrace.engine.models.spec import Names

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_SCALES = "_scale_inv"  # The suffix that names an FP8 matrix's scales.
_BYTES_PER_ENTRY = 1 << 14  # Reading this much takes about as long as parsing a header's entry.


class RandomTensors:
    """Random weights for benchmarks. Each depends only on its name, its part and the device."""

    def __init__(self, names: Names, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self._embedding = f"{names.prefix}{names.embedding}.weight"
        self._random = torch.Generator(device)

    def __contains__(self, name: str) -> bool:
        """Reports every optional tensor as absent."""
        return name == self._embedding

    def read(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        starts = [index.start for index in part if isinstance(index, slice)]
        self._random.manual_seed(zlib.crc32(f"{name} {starts}".encode()))
        gain = len(shape) == 1 and name.endswith(".weight")
        size = torch.empty(shape, device="meta")[part].shape
        tensor = torch.empty(size, dtype=self.dtype, device=self._random.device)
        return tensor.normal_(float(gain), 0.02, generator=self._random)


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is not a whole safetensors file: {one_line(error)}") from None


@dataclass(slots=True)
class _Opened:
    """An open safetensors file, which is closed once `bytes_left` more bytes have been read.

    While a file is open, the pages that were read stay resident beside their packed copy. But
    reopening it parses its header again, which may list tens of thousands of expert matrices.
    """

    path: Path
    file: Any
    bytes_left: int


class TensorFiles:
    """Reads and validates tensors from a checkpoint's safetensors files."""

    def __init__(
        self, paths: list[Path], index: dict[str, Path] | None, fp8_block: tuple[int, int] | None
    ) -> None:
        """If there is an index, it alone says which tensors exist and where.

        With `fp8_block`, FP8 matrices are widened to the precision of the other tensors.
        """
        self.paths, self._fp8_block = paths, fp8_block
        self.on_read: Callable[[int], None] = lambda _: None  # Hears the stored bytes of each read.
        self._folder = paths[0].parent
        self._opened: _Opened | None = None
        self._paths: dict[str, Path] = {}
        elements: Counter[str] = Counter()
        for path in paths:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118 (it is not a dict)
                    if index is None or index.get(name) == path:
                        self._paths[name] = path
                        header = file.get_slice(name)
                        if not name.endswith(_SCALES):
                            elements[header.get_dtype()] += math.prod(header.get_shape())
        for name, path in (index or {}).items():
            if name not in self._paths:
                raise StartupError(f"the index puts {name} in {path}, which does not hold it")
        if fp8_block:
            del elements["F8_E4M3"]
        commonest = max(elements, key=elements.__getitem__, default="no")
        if commonest not in _DTYPES:
            raise StartupError(f"{paths[0]} holds {commonest} tensors, not BF16, F16 or F32")
        self.dtype = _DTYPES[commonest]

    @property
    def stored_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def read(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        """The file is mapped, so only the pages of `part` are read."""
        if name not in self._paths:
            raise StartupError(f"the checkpoint in {self._folder} has no tensor {name}")
        tensor = self._fetch(name)
        if tensor.shape != shape:
            raise StartupError(
                f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}"
            )
        stored_width = tensor.itemsize
        if self._fp8_block and tensor.dtype == torch.float8_e4m3fn and len(shape) == 2:
            tensor = self._widen(name, tensor, part, *self._fp8_block)
        else:
            tensor = tensor[part]
        self.on_read(tensor.numel() * stored_width)
        if tensor.dtype not in _DTYPES.values():
            raise StartupError(
                f"{name} is {tensor.dtype}; bfloat16, float16 and float32 are served"
            )
        # A kernel's maximum may skip a NaN, and int8 would round one to an ordinary weight.
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise StartupError(f"{name} in {self._paths[name]} holds NaN or infinite values")
        return tensor

    def _fetch(self, name: str) -> Tensor:
        path, opened = self._paths[name], self._opened
        if opened is None or opened.path != path:
            file = _open(path)
            opened = _Opened(path, file, len(file.keys()) * _BYTES_PER_ENTRY)
        tensor: Tensor = opened.file.get_tensor(name)
        opened.bytes_left -= tensor.nbytes
        self._opened = opened if opened.bytes_left > 0 else None
        return tensor

    def _widen(self, name: str, codes: Tensor, part: Part, rows: int, columns: int) -> Tensor:
        """Dequantizes `part` of a block-scaled FP8 matrix. Blocks at the edges may be partial."""
        height, width = codes.shape
        scales = self.read(name + _SCALES, -(-height // rows), -(-width // columns)).float()
        down, across = (*part, slice(None), slice(None))[:2]
        bands, stripes = torch.arange(height)[down] // rows, torch.arange(width)[across] // columns
        codes = codes.view(torch.uint8)[part].view(codes.dtype)
        wide = torch.empty(codes.shape, dtype=self.dtype)
        for first in range(0, len(codes), rows):
            some = slice(first, first + rows)
            wide[some] = codes[some].float() * scales[bands[some]][:, stripes]
        return wide
