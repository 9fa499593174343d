"""What a source of weights provides. Checkpoints and packages are both read through these types."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.engine.errors import StartupError
from tailrace.engine.models.temporaries import temporary
from tailrace.kernels.interface import ExpertShape
from tailrace.kernels.qsrt import QsrtWeights
from tailrace.kernels.trellis import CodedWeights
from tailrace.kernels.weights import Weight, take_columns

ALL = slice(None)

Part = tuple[slice | Tensor, ...]
"""Indexes a tensor's first dimensions. At most one element is a tensor of indices."""


@dataclass(frozen=True, slots=True)
class Cut:
    """A matrix's expected size, and the part of it that is wanted."""

    outputs: int
    inputs: int
    rows: slice | Tensor = field(default_factory=lambda: ALL)
    columns: slice = field(default_factory=lambda: ALL)
    expert: tuple[int, int] | None = None  # Its index in a tensor of several, and their number.
    transposed: bool = False  # If it is not quantized, transformers stores it [inputs, outputs].


class Tensors(Protocol):
    """A source of named weights, such as a checkpoint's files or a package."""

    dtype: torch.dtype

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        """Reads `part` of a tensor. `shape` is the expected shape of the whole tensor.

        A quantized one is decoded.
        """

    def shape(self, name: str) -> tuple[int, ...] | None:
        """The shape that an unquantized tensor is stored in, if this source knows it."""
        return None

    def bound(self, name: str) -> float:
        """Reads a tensor of one number and no dimensions, which may be infinite."""
        raise StartupError(f"{name} is a bound, which only safetensors checkpoints may have")

    def indices(self, name: str, *shape: int, below: int) -> Tensor:
        """Reads a tensor of integers, each from 0 to `below` - 1."""
        raise StartupError(f"{name} holds integers, which only safetensors checkpoints may have")

    def matrix(self, name: str, cut: Cut) -> Weight:
        """Reads [rows, columns] of a matrix. A source that has quantized ones keeps them so."""
        step = -1 if cut.transposed else 1
        shape, part = (cut.outputs, cut.inputs)[::step], (cut.rows, cut.columns)[::step]
        if cut.expert:
            index, count = cut.expert
            plain = self.read(name, count, *shape, part=(slice(index, index + 1), *part))[0]
        else:
            plain = self.read(name, *shape, part=part)
        return plain.T if cut.transposed else plain


@dataclass(frozen=True, slots=True)
class Origin:
    """Which outputs and inputs of a checkpoint's module a matrix holds. It is indexed by output."""

    module: str
    shape: tuple[int, int]  # The module's outputs and inputs.
    rows: Tensor  # For each of the matrix's outputs, the module's, or -1.
    columns: Tensor  # The same for its inputs.

    def __getitem__(self, outputs: Tensor | slice) -> Self:
        return replace(self, rows=self.rows[outputs])

    def padded(self, before: int, after: int) -> Self:
        """For a matrix that has so many other outputs around these."""
        return replace(self, rows=functional.pad(self.rows, (before, after), value=-1))


@dataclass(frozen=True, slots=True)
class Linear:
    """A linear layer's weight and bias before packing. Indexing it selects outputs."""

    weight: Weight
    bias: Tensor | None = None
    origins: tuple[Origin, ...] = ()  # Only if the model takes adapters.

    def __getitem__(self, outputs: Tensor | slice) -> Self:
        bias = None if self.bias is None else self.bias[outputs]
        origins = tuple(each[outputs] for each in self.origins)
        return type(self)(_take_rows(self.weight, outputs), bias, origins)

    def columns(self, chosen: Tensor) -> Self:
        """Selects inputs, each at most once. An index of -1 gives a column of zeros."""
        origins = tuple(
            replace(each, columns=functional.pad(each.columns, (0, 1), value=-1)[chosen])
            for each in self.origins
        )
        return type(self)(take_columns(self.weight, chosen), self.bias, origins)


def _take_rows(weight: Weight, rows: Tensor | slice) -> Weight:
    """`weight[rows]`. A plain copy goes in a loading thread's own memory: malloc would keep it."""
    if isinstance(rows, slice) or not (isinstance(weight, Tensor) and weight.is_cpu):
        return weight[rows]
    taken = temporary(weight.dtype, len(rows), weight.shape[1])
    return torch.index_select(weight, 0, rows.where(rows >= 0, rows + len(weight)), out=taken)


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
    by_pair: bool = False  # Each (token, expert) pair is sent to this rank as a token of its own.

    @property
    def own_shape(self) -> ExpertShape:
        """The shape of this rank's shard."""
        active = 1 if self.by_pair else self.shape.active
        count, width = len(self.experts), len(self.channels)
        return replace(self.shape, count=count, active=active, intermediate=width)


Coder = Callable[[MlpSource], CodedWeights | QsrtWeights]
