"""Reads a checkpoint's modules and packs them into a kernel back end's layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tailrace.engine.errors import StartupError
from tailrace.engine.models.sources import Linear, Part, Tensors
from tailrace.kernels.interface import Kernels

ALL = slice(None)


def chosen_rows(outputs: Sequence[int], rows: Sequence[slice]) -> slice | Tensor:
    """Indexes the given `rows` of each of several matrices that are stored concatenated."""
    numbers = torch.split(torch.arange(sum(outputs)), list(outputs))
    chosen = torch.cat([own[part] for own, part in zip(numbers, rows, strict=True)])
    return ALL if len(chosen) == sum(outputs) else chosen


@dataclass(frozen=True, slots=True)
class Packer:
    """Reads and packs the tensors under one name prefix, `at`."""

    files: Tensors
    kernels: Kernels[Any, Any]
    int8: bool
    at: str
    transposed: bool = False

    def read(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        return self.files.read(self.at + name, *shape, part=part)

    def __contains__(self, name: str) -> bool:
        return self.at + name in self.files

    def require_absent(self, name: str) -> None:
        """Refuses a tensor that the config has no place for. Ignoring it would change the model."""
        if name in self:
            raise StartupError(f"the checkpoint has {self.at}{name}, but its config has none")

    def vector(self, name: str, width: int) -> Tensor:
        # A copy, since the tensor may be a view of a larger one, or be changed in place.
        return self.read(name, width).to(self.kernels.device, torch.float32, copy=True)

    def linear(
        self,
        name: str,
        outputs: int,
        inputs: int,
        bias: bool = False,
        rows: slice | Tensor = ALL,
        columns: slice = ALL,
    ) -> Linear:
        """Reads the given `rows` and `columns` of a linear layer.

        When ranks split the columns their outputs are summed, so only the first rank gets the bias.
        """
        if not bias:
            self.require_absent(f"{name}.bias")
        if self.transposed:
            weight = self.read(f"{name}.weight", inputs, outputs, part=(columns, rows)).T
        else:
            weight = self.read(f"{name}.weight", outputs, inputs, part=(rows, columns))
        added = self.read(f"{name}.bias", outputs, part=(rows,)) if bias else None
        return Linear(weight, None if columns.start else added)

    def joined(
        self,
        names: Sequence[str],
        outputs: Sequence[int],
        inputs: int,
        bias: bool,
        rows: Sequence[slice],
    ) -> Linear:
        """Concatenates the given `rows` of several matrices, stored separately or already fused."""
        if len(names) < len(outputs):
            return self.linear(names[0], sum(outputs), inputs, bias, chosen_rows(outputs, rows))
        each = zip(names, outputs, rows, strict=True)
        parts = [self.linear(name, size, inputs, bias, own) for name, size, own in each]
        biases = [part.bias for part in parts if part.bias is not None]
        return Linear(torch.cat([p.weight for p in parts]), torch.cat(biases) if bias else None)

    def pack(self, linear: Linear, exact: bool = False) -> object:
        """Packs a matrix for the kernels.

        `exact` rules out int8, for small matrices such as routers, which make discrete choices and
        would save nothing.
        """
        return self.kernels.pack(linear.weight, linear.bias, int8=self.int8 and not exact)
