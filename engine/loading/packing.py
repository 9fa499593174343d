"""Reads a checkpoint's modules, and hands them to a back end."""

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
    """Among matrices that are stored end to end."""
    numbers = torch.split(torch.arange(sum(outputs)), list(outputs))
    chosen = torch.cat([own[part] for own, part in zip(numbers, rows, strict=True)])
    return ALL if len(chosen) == sum(outputs) else chosen


@dataclass(frozen=True, slots=True)
class Packer:
    """Names are relative to `at`."""

    files: Tensors
    kernels: Kernels[Any, Any]
    int8: bool
    at: str
    transposed: bool = False

    def read(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        return self.files.read(self.at + name, *shape, part=part)

    def rule_out(self, name: str) -> None:
        """To skip a tensor that the config has no place for would serve another model."""
        if self.at + name in self.files:
            raise StartupError(f"the checkpoint has {self.at}{name}, but its config has none")

    def vector(self, name: str, width: int) -> Tensor:
        # A copy, since the tensor may be a view that keeps its whole file mapped.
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
        """Ranks' products with their `columns` add up, so only the first has the bias."""
        if not bias:
            self.rule_out(f"{name}.bias")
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
        """Some `rows` of each of several matrices, which have a name each or one for all."""
        if len(names) < len(outputs):
            return self.linear(names[0], sum(outputs), inputs, bias, chosen_rows(outputs, rows))
        each = zip(names, outputs, rows, strict=True)
        parts = [self.linear(name, size, inputs, bias, own) for name, size, own in each]
        biases = [part.bias for part in parts if part.bias is not None]
        return Linear(torch.cat([p.weight for p in parts]), torch.cat(biases) if bias else None)

    def pack(self, linear: Linear, exact: bool = False) -> object:
        """`exact` is for small matrices that make choices, where int8 would save nothing."""
        return self.kernels.pack(linear.weight, linear.bias, int8=self.int8 and not exact)
