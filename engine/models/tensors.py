"""A checkpoint's safetensors files, sharded or not."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tailrace.engine.errors import StartupError, one_line

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is not a whole safetensors file: {one_line(error)}") from None


class TensorFiles:
    def __init__(self, paths: list[Path], index: dict[str, Path] | None) -> None:
        """If there is an index, it alone says which tensors exist and where."""
        self._folder = paths[0].parent
        self._paths: dict[str, Path] = {}
        elements: Counter[str] = Counter()
        for path in paths:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118 (it is not a dict)
                    if index is None or index.get(name) == path:
                        self._paths[name] = path
                        header = file.get_slice(name)
                        elements[header.get_dtype()] += math.prod(header.get_shape())
        for name, path in (index or {}).items():
            if name not in self._paths:
                raise StartupError(f"the index puts {name} in {path}, which does not hold it")
        commonest = max(elements, key=elements.__getitem__, default="no")
        if commonest not in _DTYPES:
            raise StartupError(f"{paths[0]} holds {commonest} tensors, not BF16, F16 or F32")
        self.dtype = _DTYPES[commonest]

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self._paths:
            raise StartupError(f"the checkpoint in {self._folder} has no tensor {name}")
        # Opened for each tensor, so that a file's pages don't stay resident beside the packed copy.
        with _open(self._paths[name]) as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(
                f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}"
            )
        if tensor.dtype not in _DTYPES.values():
            raise StartupError(
                f"{name} is {tensor.dtype}; bfloat16, float16 and float32 are served"
            )
        return tensor
