"""Reads tensors from a checkpoint's safetensors files, or generates random ones."""

import hashlib
import math
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from tailrace.engine.errors import StartupError
from tailrace.engine.loading.formats import WeightFiles
from tailrace.engine.loading.weight_file import Stored, WeightFile
from tailrace.engine.models.sources import Part, Tensors
from tailrace.engine.models.spec import Names

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_SCALES = "_scale_inv"  # The suffix that names an FP8 matrix's scales.
_GAINS = ".weight", "scale", "scalar", ".D"  # These end the names of vectors that multiply.
# A fingerprint covers every byte of a model up to this size. Of a larger one it takes samples.
_FINGERPRINT_BYTES, _SAMPLE_BYTES = 64 << 20, 4096


class RandomTensors(Tensors):
    """Random weights for benchmarks. Each depends only on its name, its part and the device."""

    def __init__(self, names: Names, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self._embedding = f"{names.prefixes[0]}{names.embedding}.weight"
        self._random = torch.Generator(device)

    def __contains__(self, name: str) -> bool:
        """Reports every optional tensor as absent."""
        return name == self._embedding

    def read(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        starts = [index.start for index in part if isinstance(index, slice)]
        self._random.manual_seed(zlib.crc32(f"{name} {starts}".encode()))
        gain = len(shape) == 1 and name.endswith(_GAINS)
        # A convolution has only a few inputs for each output.
        deviation = shape[2] ** -0.5 if len(shape) == 3 and shape[1] == 1 else 0.02
        size = torch.empty(shape, device="meta")[part].shape
        tensor = torch.empty(size, dtype=self.dtype, device=self._random.device)
        return tensor.normal_(float(gain), deviation, generator=self._random)


class TensorFiles(WeightFiles):
    """Reads and validates tensors from a checkpoint's safetensors files."""

    def __init__(
        self, paths: list[Path], index: dict[str, Path] | None, fp8_block: tuple[int, int] | None
    ) -> None:
        """If there is an index, it alone says which tensors exist and where.

        With `fp8_block`, FP8 matrices are widened to the precision of the other tensors.
        """
        self.paths, self._fp8_block, self.quantized = paths, fp8_block, None
        self.on_read: Callable[[int], None] = lambda _: None  # Called with each read's bytes.
        self._folder = paths[0].parent
        self._files = [WeightFile(path) for path in paths]
        self._stored: dict[str, Stored] = {}
        elements: Counter[str] = Counter()
        for file in self._files:
            for name, stored in file.tensors.items():
                if index is None or index.get(name) == file.path:
                    self._stored[name] = stored
                    if not name.endswith(_SCALES):
                        elements[stored.kind] += math.prod(stored.shape)
        for name, path in (index or {}).items():
            if name not in self._stored:
                raise StartupError(f"the index puts {name} in {path}, which does not hold it")
        if fp8_block:
            del elements["F8_E4M3"]
        commonest = max(elements, key=elements.__getitem__, default="no")
        if commonest not in _DTYPES:
            raise StartupError(f"{paths[0]} holds {commonest} tensors, not BF16, F16 or F32")
        self.dtype = _DTYPES[commonest]

    @property
    def stored_bytes(self) -> int:
        return sum(file.size for file in self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def read(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        """Of the first dimension, only the slice that `part` gives is read from the file."""
        if not (stored := self._stored.get(name)):
            raise StartupError(f"the checkpoint in {self._folder} has no tensor {name}")
        if stored.shape != shape:
            raise StartupError(
                f"{name} has shape {list(stored.shape)}, but config.json implies {list(shape)}"
            )
        coded = stored.dtype == torch.float8_e4m3fn and len(shape) == 2
        if self._fp8_block and coded:
            tensor = self._widen(name, stored, part, *self._fp8_block)
        elif stored.kind in _DTYPES:
            tensor = _read_part(stored, part)
        else:
            raise StartupError(
                f"{name} is {stored.dtype or stored.kind}; bfloat16, float16 and float32 are served"
            )
        self.on_read(tensor.numel() * (1 if coded else tensor.itemsize))
        # A kernel's maximum may skip a NaN, and int8 would round one to an ordinary weight.
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise StartupError(f"{name} in {stored.file.path} holds NaN or infinite values")
        return tensor

    def fingerprint(self) -> str:
        """A hash that tells a model from its fine-tunes, however either is split into files.

        Training changes a tensor throughout, so evenly spaced samples of each tensor are enough.
        """
        digest, tensors = hashlib.sha256(), sorted(self._stored.items())
        small = sum(stored.size for _, stored in tensors) <= _FINGERPRINT_BYTES
        count = min(max(_FINGERPRINT_BYTES // _SAMPLE_BYTES // len(tensors), 1), 8)
        for name, stored in tensors:
            digest.update(f"{name} {stored.kind} {stored.shape}".encode())
            size = stored.size if small else min(stored.size, _SAMPLE_BYTES)
            middles = ((stored.size - size) * (2 * i + 1) // (2 * count) for i in range(count))
            for offset in dict.fromkeys(middles):
                digest.update(stored.file.read(stored.start + offset, size))
        return digest.hexdigest()[:16]

    def _widen(self, name: str, stored: Stored, part: Part, rows: int, columns: int) -> Tensor:
        """Dequantizes `part` of a block-scaled FP8 matrix. Blocks at the edges may be partial."""
        height, width = stored.shape
        scales = self.read(name + _SCALES, -(-height // rows), -(-width // columns)).float()
        down, across = (*part, slice(None), slice(None))[:2]
        bands, stripes = torch.arange(height)[down] // rows, torch.arange(width)[across] // columns
        codes = _read_part(stored, part)
        wide = torch.empty(codes.shape, dtype=self.dtype)
        for first in range(0, len(codes), rows):
            some = slice(first, first + rows)
            wide[some] = codes[some].float() * scales[bands[some]][:, stripes]
        return wide


def _read_part(stored: Stored, part: Part) -> Tensor:
    first, end = 0, stored.shape[0]
    if part and isinstance(part[0], slice):
        first, end, _ = part[0].indices(end)
        part = (slice(None), *part[1:])
    rows = stored.rows(first, end)
    # torch can't index FP8 by a tensor.
    return rows.view(torch.uint8)[part].view(rows.dtype) if rows.itemsize == 1 else rows[part]
