"""What a source of weights provides. Checkpoints and packages are both read through these types."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol, Self

import torch
from torch import Tensor

from tailrace.kernels.interface import ExpertShape
from tailrace.kernels.trellis import CodedWeights

Part = tuple[slice | Tensor, ...]
"""Indexes a tensor's first dimensions. At most one element is a tensor of indices."""


class Tensors(Protocol):
    """A source of named weights, such as a checkpoint's files or a package."""

    dtype: torch.dtype

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        """Reads `part` of a tensor. `shape` is the expected shape of the whole tensor."""


@dataclass(frozen=True, slots=True)
class Linear:
    """A linear layer's weight and bias before packing. Indexing it selects outputs."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None

    def __getitem__(self, outputs: Tensor | slice) -> Self:
        return type(self)(self.weight[outputs], None if self.bias is None else self.bias[outputs])


@dataclass(frozen=True, slots=True)
class MlpSource:
    """A layer's experts, or one MLP, before any of it has been read."""

    name: str
    shape: ExpertShape
    gated: bool
    biased: bool
    # Yields each expert's up (with any gate) and down projections.
    read: Callable[[], Iterator[tuple[Linear, Linear]]]
    # The experts and channels that this rank holds and `read` yields. `shape` is unsharded.
    experts: range
    channels: range

    @property
    def own_shape(self) -> ExpertShape:
        """The shape of this rank's shard.

        A rank with only some of the experts receives each (token, expert) pair as a token of its
        own, so one expert is active.
        """
        active = self.shape.active if len(self.experts) == self.shape.count else 1
        count, width = len(self.experts), len(self.channels)
        return replace(self.shape, count=count, active=active, intermediate=width)


Coder = Callable[[MlpSource], CodedWeights]
