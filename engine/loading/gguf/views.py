"""Presents a GGUF file's tensors in transformers' layout. Nothing is read until it is asked for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from tailrace.engine.errors import StartupError
from tailrace.engine.loading.gguf.blocks import FLOATS
from tailrace.engine.loading.gguf.files import GgufTensor
from tailrace.engine.models.sources import Cut
from tailrace.kernels.weights import Mixed, Weight, concatenate, decode, take_columns, uniform


def _as_stack(tensor: GgufTensor) -> tuple[int, int, int]:
    """[matrices, rows, columns]. llama.cpp's quantizer drops leading dimensions of 1."""
    *outer, rows, columns = (1, *tensor.shape)
    return math.prod(outer), rows, columns


def _values(tensor: GgufTensor) -> Tensor:
    return decode(tensor.rows(0, math.prod(tensor.shape[:-1])))


@dataclass(frozen=True, slots=True)
class View:
    """Stored tensors, joined along their rows. Row i of the view is their row `order[i]`."""

    tensors: tuple[GgufTensor, ...]
    order: Tensor | None = None

    def _height(self, tensor: GgufTensor) -> int:
        return _as_stack(tensor)[1]

    def __len__(self) -> int:
        return sum(map(self._height, self.tensors)) if self.order is None else len(self.order)

    def require(self, fits: bool, implied: Sequence[int]) -> None:
        if not fits:
            path = self.tensors[0].file.path
            held = " and ".join(f"{t.name} of shape {list(t.shape)}" for t in self.tensors)
            raise StartupError(f"{path} has {held}, but its metadata implies {list(implied)}")

    def _selected(self, rows: Tensor) -> Self:
        return replace(self, order=rows if self.order is None else self.order[rows])

    def reordered(self, order: Tensor) -> Self:
        self.require(len(self) == len(order), [len(order)])
        return self._selected(order)

    def split(self, heights: list[int]) -> list[Self]:
        self.require(len(self) == sum(heights), [sum(heights)])
        return [self._selected(rows) for rows in torch.split(torch.arange(len(self)), heights)]


@dataclass(frozen=True, slots=True)
class Vector(View):
    """A small tensor that is always read whole. Its rows are its single numbers."""

    undo: Callable[[Tensor], Tensor] | None = None  # What the converter did to the values.

    def _height(self, tensor: GgufTensor) -> int:
        return math.prod(tensor.shape)

    def read(self, shape: Sequence[int]) -> Tensor:
        self.require(len(self) == math.prod(shape), shape)
        values = torch.cat([_values(tensor).flatten() for tensor in self.tensors])
        if self.order is not None:
            values = values[self.order]
        if self.undo and (values := self.undo(values.float())).isnan().any():
            stored = self.tensors[0]
            raise StartupError(f"{stored.name} in {stored.file.path} holds impossible values")
        return values.view(*shape)


@dataclass(frozen=True, slots=True)
class Matrix(View):
    """A matrix, or one for each expert."""

    columns: Tensor | None = None  # As `order`, for the columns.
    transposed: bool = False  # transformers stores it [inputs, outputs].

    def read(self, cut: Cut) -> Weight:
        expert, count = cut.expert or (0, 1)
        fits = all(_as_stack(tensor)[::2] == (count, cut.inputs) for tensor in self.tensors)
        implied = [count, cut.outputs, cut.inputs][0 if cut.expert else 1 :]
        self.require(fits and len(self) == cut.outputs, implied)
        if self.order is None and isinstance(cut.rows, slice) and cut.rows == slice(None):
            spans = ((tensor, self._height(tensor)) for tensor in self.tensors)
            weight = concatenate([t.rows(expert * n, (expert + 1) * n) for t, n in spans])
        else:
            order = torch.arange(len(self)) if self.order is None else self.order
            weight = self._gather(order[cut.rows], expert, bool(cut.expert))
        columns = cut.columns if self.columns is None else self.columns[cut.columns]
        return take_columns(weight, columns)

    def _gather(self, chosen: Tensor, expert: int, one_format: bool) -> Weight:
        """Reads, of each tensor, only the span from the first chosen row to the last."""
        spans: list[Weight] = []
        places = torch.empty_like(chosen)
        for tensor in self.tensors:
            height = self._height(tensor)
            if (own := (chosen >= 0) & (chosen < height)).any():
                first, last = map(int, chosen[own].aminmax())
                places[own] = chosen[own] - first + sum(map(len, spans))
                spans.append(tensor.rows(expert * height + first, expert * height + last + 1))
            chosen = chosen - height
        # An expert ends up in one format anyway, and its rows may alternate between the tensors.
        joined = uniform(concatenate(spans)) if one_format else concatenate(spans)
        return joined if places.equal(torch.arange(len(joined))) else joined[places]


@dataclass(frozen=True, slots=True)
class SplitLatent(Matrix):
    """Latent attention's `kv_b_proj`, stored by head as transposed keys and as values.

    The keys are quantized along the other dimension, so the matrix is decoded. It is then given as
    a `Mixed`, since a bare tensor would count as unquantized, and `--weights` would round it again.
    """

    def read(self, cut: Cut) -> Weight:
        (heads, rank, key_dim), of_values = map(_as_stack, self.tensors)
        fits = of_values[::2] == (heads, rank) and rank == cut.inputs
        implied = cut.outputs, cut.inputs
        self.require(fits and heads * (key_dim + of_values[1]) == cut.outputs, implied)
        keys, values = (_values(tensor).reshape(_as_stack(tensor)) for tensor in self.tensors)
        joined = torch.cat([keys.mT, values], 1).flatten(0, 1)[cut.rows, cut.columns]
        return joined if all(t.type_name in FLOATS for t in self.tensors) else Mixed((joined,))
