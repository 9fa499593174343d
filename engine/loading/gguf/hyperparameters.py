"""Checked access to what a GGUF file says about its model's shape."""

import math
from typing import Any

import numpy as np

from tailrace.engine.errors import StartupError
from tailrace.engine.loading.gguf.files import GgufFiles
from tailrace.kernels.weights import decode

# Far above any model's, and low enough that nothing sized by them takes long to build.
MOST_LAYERS, MOST_HEADS, LARGEST_HEAD, LARGEST_SIZE, LONGEST = 1024, 1024, 4096, 1 << 20, 1 << 26


class Hyperparameters:
    """Reads the metadata under the architecture's prefix. A key with no default is required."""

    def __init__(self, files: GgufFiles) -> None:
        self.files, self.architecture = files, files.architecture
        self._blocks = self.size("block_count", most=MOST_LAYERS)
        predicting = self.size("nextn_predict_layers", 0, least=0, most=self._blocks - 1)
        self.layers = range(self._blocks - predicting)

    def refusal(self, problem: str) -> StartupError:
        return StartupError(f"{self.files.paths[0]} {problem}")

    def __contains__(self, key: str) -> bool:
        return f"{self.architecture}.{key}" in self.files.metadata

    def get(self, key: str, default: object = None) -> Any:
        value = self.files.metadata.get(f"{self.architecture}.{key}", default)
        if value is None:
            raise self.refusal(f"has no {self.architecture}.{key} in its metadata")
        return value

    def invalid(self, key: str, expected: str) -> StartupError:
        value = self.get(key, "absent")
        shown = repr(value[:40] if isinstance(value, list | str) else value)[:80]
        return self.refusal(f"has {self.architecture}.{key} = {shown}, but it must be {expected}")

    def only(self, key: str, supported: object) -> None:
        """Refuses any other value of an option. A file that lacks it is fine."""
        if self.get(key, supported) != supported:
            raise self.invalid(key, f"{supported!r} for the model to be served")

    def size(
        self, key: str, default: int | None = None, least: int = 1, most: int = LARGEST_SIZE
    ) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.invalid(key, f"a whole number from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """The shortest decimal that the file's float32 stands for, such as 1e-05."""
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < 1e38:
            raise self.invalid(key, "a finite number that is not negative")
        return float(str(np.float32(value)) if key in self else value)

    def positive(self, key: str, default: float | None = None) -> float:
        if not (value := self.number(key, default)):
            raise self.invalid(key, "above 0")
        return value

    def flag(self, key: str, default: bool) -> bool:
        if (value := self.get(key, default)) not in (False, True):
            raise self.invalid(key, "true or false")
        return bool(value)

    def by_layer(
        self, key: str, default: int | list[int] | None = None, most: int = LARGEST_SIZE
    ) -> list[int]:
        """Reads a list with an entry for each layer, or one number that stands for them all."""
        value, count = self.get(key, default), len(self.layers)
        values = value if isinstance(value, list) else [value] * count
        fits = len(values) in (count, self._blocks)
        if not fits or not all(isinstance(each, int) and 0 <= each <= most for each in values):
            raise self.invalid(key, f"a whole number up to {most}, or one for each layer")
        return [int(each) for each in values[:count]]

    def shared(
        self,
        key: str,
        default: int | None = None,
        most: int = LARGEST_SIZE,
        among: list[bool] | None = None,
    ) -> int:
        """Reads a size that the layers `among` agree on. Those that have no use for it say 0."""
        values = self.by_layer(key, default, most)
        sizes = {size for i, size in enumerate(values) if size and (among is None or among[i])}
        if len(sizes) != 1:
            raise self.invalid(key, "above 0, and the same in all layers of a kind")
        return sizes.pop()

    def holding(self, *tensors: str) -> list[bool]:
        """Whether each layer has one of these tensors."""
        held = self.files.tensors
        return [any(f"blk.{i}.{name}" in held for name in tensors) for i in self.layers]

    def has(self, *tensors: str) -> bool:
        return any(self.holding(*tensors))

    def inputs(self, *modules: str, last: bool = False) -> int:
        """The width of the first (or last) layer's matrix with one of these names, or else 0.

        Converters have disagreed on the keys for the MLPs' widths, so the tensors decide those.
        """
        names = (f"blk.{i}.{module}.weight" for i in self.layers for module in modules)
        widths = [self.files.tensors[n].shape[-1] for n in names if n in self.files.tensors]
        return widths[-1 if last else 0] if widths else 0

    def factors(self, tensor: str, count: int) -> list[float] | None:
        """Reads a rope's divisors, one for each of its `count` frequencies."""
        if not (stored := self.files.tensors.get(tensor)):
            return None
        if stored.shape != (count,):
            raise self.refusal(f"has {tensor} of shape {list(stored.shape)}, not [{count}]")
        values: list[float] = decode(stored.rows(0, 1)).flatten().tolist()
        if not all(0 < value < math.inf for value in values):
            raise self.refusal(f"has {tensor} with values that are not above 0")
        return values
