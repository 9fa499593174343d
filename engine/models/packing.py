"""Reads a checkpoint's modules, and hands them to a back end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from tailrace.engine.errors import StartupError
from tailrace.engine.models.tensors import Tensors
from tailrace.kernels.interface import Kernels


@dataclass(frozen=True, slots=True)
class Linear:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None

    def __getitem__(self, outputs: Tensor | slice) -> Self:
        return type(self)(self.weight[outputs], None if self.bias is None else self.bias[outputs])


@dataclass(frozen=True, slots=True)
class Packer:
    """Names are relative to `at`."""

    files: Tensors
    kernels: Kernels[Any, Any]
    int8: bool
    at: str
    transposed: bool = False

    def read(self, name: str, *shape: int) -> Tensor:
        return self.files.read(self.at + name, *shape)

    def rule_out(self, name: str) -> None:
        """To skip a tensor that the config has no place for would serve another model."""
        if self.at + name in self.files:
            raise StartupError(f"the checkpoint has {self.at}{name}, but its config has none")

    def vector(self, name: str, width: int) -> Tensor:
        # A copy, since the tensor may be a view that keeps its whole file mapped.
        return self.read(name, width).to(self.kernels.device, torch.float32, copy=True)

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Linear:
        if not bias:
            self.rule_out(f"{name}.bias")
        if self.transposed:
            weight = self.read(f"{name}.weight", inputs, outputs).T
        else:
            weight = self.read(f"{name}.weight", outputs, inputs)
        return Linear(weight, self.read(f"{name}.bias", outputs) if bias else None)

    def joined(
        self, names: Sequence[str], outputs: Sequence[int], inputs: int, bias: bool = False
    ) -> Linear:
        parts = [self.linear(n, size, inputs, bias) for n, size in zip(names, outputs, strict=True)]
        biases = [part.bias for part in parts if part.bias is not None]
        return Linear(torch.cat([p.weight for p in parts]), torch.cat(biases) if bias else None)

    def pack(self, linear: Linear, exact: bool = False) -> object:
        """`exact` is for small matrices that make choices, where int8 would save nothing."""
        return self.kernels.pack(linear.weight, linear.bias, int8=self.int8 and not exact)
