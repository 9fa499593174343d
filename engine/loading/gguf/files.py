"""A GGUF file, or all parts of a split one: its metadata, and its tensors."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.errors import StartupError, one_line
from tailrace.engine.loading.checked_file import CheckedFile, fingerprint
from tailrace.engine.loading.formats import QuantizedAs
from tailrace.engine.loading.gguf import blocks
from tailrace.engine.loading.gguf.names import parts_of
from tailrace.kernels.quantized import Quantized

MAGIC = b"GGUF"
_PROBED_BYTES = 1 << 16
_NOT_MODELS = {
    "adapter": "a LoRA adapter; merge it into its base model with llama-export-lora",
    "imatrix": "an importance matrix; give the model's own GGUF file",
    "mmproj": "a multimodal projector (mmproj); give the language model's GGUF file",
}


@dataclass(frozen=True, slots=True)
class GgufTensor:
    """One tensor of a GGUF file."""

    name: str
    type_name: str
    shape: tuple[int, ...]  # In torch's order, such as [experts, outputs, inputs].
    file: "_File" = field(repr=False)
    start: int  # From the start of the file.

    @property
    def row_bytes(self) -> int:
        weights, size = blocks.block_size(self.type_name)
        return self.shape[-1] // weights * size

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape[:-1]) * self.row_bytes

    def rows(self, first: int, end: int) -> Tensor | Quantized:
        """Reads a range of the rows of the tensor flattened to [prod(shape[:-1]), shape[-1]]."""
        if not 0 <= first <= end <= math.prod(self.shape[:-1]):
            raise IndexError(f"{self.name} has shape {list(self.shape)}, and no rows {first}:{end}")
        raw = np.empty((end - first) * self.row_bytes, np.uint8)
        self.file.read_into(raw, self.start + first * self.row_bytes)
        self.file.on_read(raw.size)
        matrix = blocks.unpack(self.type_name, raw, self.shape[-1])
        if not blocks.is_finite(matrix):
            raise StartupError(f"{self.name} in {self.file.path} holds NaN or infinite values")
        return matrix


class GgufFiles:
    """Opens a file, or a split file given any of its parts, and checks all but the weights."""

    def __init__(self, path: Path) -> None:
        self.paths = [path.with_name(name) for name in parts_of(path.name)]
        # A part that was merged or renamed says so in its header, whatever its name is.
        given = _File(path)
        if given.count == 1:
            self.paths = [path]
        elif given.count != len(self.paths):
            raise StartupError(
                f"{path} is part {given.number} of {given.count}, but is not named like "
                f"NAME-{given.number:05}-of-{given.count:05}.gguf, so the others can't be found"
            )
        for number, part in enumerate(self.paths, 1):
            if not part.exists():
                raise StartupError(f"{part} is missing; it is part {number} of {len(self.paths)}")
        self._files = [given if part == path else _File(part) for part in self.paths]
        self.metadata = self._files[0].metadata
        self.tensors = self._join_parts()
        architecture = self.metadata.get("general.architecture")
        if not isinstance(architecture, str):
            raise StartupError(f"{self.paths[0]} has no general.architecture, so it is not a model")
        if not self.tensors:
            raise StartupError(f"{self.paths[0]} holds no tensors; it may be only a vocabulary")
        self.architecture = architecture
        self.dtype, self.quantized = self._precision()

    @property
    def on_read(self) -> Callable[[int], None]:
        """Called with the bytes of each read of a tensor's rows."""
        return self._files[0].on_read

    @on_read.setter
    def on_read(self, callback: Callable[[int], None]) -> None:
        for file in self._files:
            file.on_read = callback

    @property
    def stored_bytes(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    def fingerprint(self) -> str:
        return fingerprint(self.tensors)

    def _join_parts(self) -> dict[str, GgufTensor]:
        tensors: dict[str, GgufTensor] = {}
        first, count = self._files[0], len(self._files)
        for number, file in enumerate(self._files, 1):
            if (file.number, file.count) != (number, count):
                raise StartupError(
                    f"{file.path} should be part {number} of {count}, but its header says "
                    f"{file.number} of {file.count}"
                )
            if count > 1 and file.total != first.total:
                raise StartupError(f"{file.path} and {first.path} are parts of different models")
            for tensor in file.tensors:
                if (other := tensors.setdefault(tensor.name, tensor)) is not tensor:
                    also = "twice" if other.file is file else f"and so does {other.file.path}"
                    raise StartupError(f"{file.path} has the tensor {tensor.name} {also}")
        if count > 1 and first.total not in (None, len(tensors)):
            raise StartupError(
                f"{first.path} says that its parts have {first.total} tensors, but they have "
                f"{len(tensors)}; they may be parts of different models"
            )
        return tensors

    def _precision(self) -> tuple[torch.dtype, QuantizedAs | None]:
        from tailrace.engine.loading.gguf.header import file_type_name

        matrices = [tensor for tensor in self.tensors.values() if len(tensor.shape) > 1]
        weights: Counter[str] = Counter()
        for tensor in matrices or self.tensors.values():
            weights[tensor.type_name] += math.prod(tensor.shape)
        ranked = [name for name, _ in weights.most_common()]
        if not (quantized := [name for name in ranked if name not in blocks.FLOATS]):
            return blocks.FLOATS[ranked[0]], None
        name = file_type_name(self.metadata.get("general.file_type"))
        bits = sum(count * _packed_bits(kind) for kind, count in weights.items())
        name = name if name and name not in blocks.FLOATS else quantized[0]
        plain = sum(weights[kind] for kind in blocks.FLOATS) / weights.total()
        each = bits / 8 / weights.total()
        return torch.bfloat16, QuantizedAs(name, each, plain, plain * torch.bfloat16.itemsize)


def _packed_bits(type_name: str) -> float:
    weights, size = blocks.block_size(type_name)
    sample = blocks.unpack(type_name, np.zeros(2 * size, np.uint8), 2 * weights)
    return sample.packed_bits if isinstance(sample, Quantized) else torch.bfloat16.itemsize * 8


class _File(CheckedFile):
    """One file or part, with its header read and checked."""

    def __init__(self, path: Path) -> None:
        from tailrace.engine.loading.gguf.header import Header

        super().__init__(path)
        self.on_read: Callable[[int], None] = lambda _: None
        try:
            _check_start(path, bytes(self.read(0, min(self.size, 64))))
            header = Header(path, self.size, self.read)
            self.metadata = header.metadata
            self._refuse_side_files()
            self.number = self._split_key("split.no", 0) + 1
            self.count = self._split_key("split.count", 1) or 1
            self.total = self._split_key("split.tensors.count", 0) or None
            entries = sorted(header.entries, key=lambda entry: entry.start)
            self.tensors = [
                GgufTensor(e.name, e.type_name, e.shape, self, e.start) for e in entries
            ]
            self._check_tensors()
        except OSError as error:  # The gguf package opens the file too.
            raise self._unreadable(error) from None
        except ValueError as error:
            raise StartupError(f"{path} is not a whole GGUF file: {one_line(error)}") from None

    def _split_key(self, key: str, default: int) -> int:
        if type(value := self.metadata.get(key, default)) is not int or value < 0:
            raise ValueError(f"its {key} is not a count")
        return value

    def _refuse_side_files(self) -> None:
        kind = self.metadata.get("general.type")
        kind = "mmproj" if self.metadata.get("general.architecture") == "clip" else kind
        if isinstance(kind, str) and kind in _NOT_MODELS:
            raise StartupError(f"{self.path} is not a model, but {_NOT_MODELS[kind]}")

    def _check_tensors(self) -> None:
        for tensor in self.tensors:
            if tensor.type_name not in blocks.TYPES:
                raise StartupError(
                    f"{tensor.name} in {self.path} has the GGUF type {tensor.type_name}, which is "
                    f"not served; choose a file that has only {', '.join(blocks.TYPES)} tensors, "
                    "such as a Q4_K_M or Q8_0 one"
                )
        end, previous = 0, ""
        for tensor in self.tensors:
            if 0 in tensor.shape or tensor.shape[-1] % blocks.block_size(tensor.type_name)[0]:
                raise ValueError(
                    f"{tensor.name} has shape {list(tensor.shape)}, whose rows are not whole "
                    f"{tensor.type_name} blocks"
                )
            if tensor.start < end:
                raise ValueError(f"its header makes {tensor.name} overlap {previous}")
            end, previous = tensor.start + tensor.size, tensor.name
        if end > self.size:
            raise ValueError(
                f"it has {self.size:,} bytes, but {previous} should end at {end:,}; "
                "its download may have been cut short"
            )
        # Some download tools give a file its full size first, and no trained norm is all zeros.
        for tensor in self.tensors:
            if tensor.name.endswith(".attn_norm.weight") and not any(
                self.read(tensor.start, min(tensor.size, _PROBED_BYTES))
            ):
                raise ValueError(f"{tensor.name} is all zeros; its download may be unfinished")


def _check_start(path: Path, start: bytes) -> None:
    """Names what a file is, if it is not GGUF of a version and byte order that are served."""
    if not start.startswith(MAGIC):
        if start.startswith(b"version https://git-lfs"):
            what = "a Git LFS pointer; run `git lfs pull`, or download the file itself"
        elif start.lstrip().startswith(b"<"):
            what = "a web page; download the file itself, from a /resolve/ address on the hub"
        elif start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
            what = "in the older GGML format; download a GGUF file of the model"
        else:
            what = f"begins with {start[:8]!r}" if start else "is empty"
            raise StartupError(f"{path} is not a GGUF file: it {what}")
        raise StartupError(f"{path} is not a GGUF file: it is {what}")
    version = int.from_bytes(start[4:8], "little")
    if len(start) >= 8 and version not in (2, 3):
        if int.from_bytes(start[4:8], "big") in (1, 2, 3):
            raise StartupError(
                f"{path} is a big-endian GGUF file; convert it with `gguf-convert-endian`"
            )
        raise StartupError(f"{path} has GGUF version {version}; versions 2 and 3 are served")
