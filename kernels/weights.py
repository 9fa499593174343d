"""A weight matrix before it is packed, in any format, and the ways to cut and join such matrices.

Nothing here rounds a weight.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.quantized import INT8, SMALLEST_GROUP, Factor, Quantized


@dataclass(frozen=True, slots=True)
class Mixed:
    """Rows in several formats, such as 4-bit queries and keys above 6-bit values.

    A back end packs each part by itself, and runs one product for each.
    """

    parts: tuple[Tensor | Quantized, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.parts[0].shape[1]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __getitem__(self, rows: slice | Tensor) -> "Weight":
        chosen = torch.arange(len(self))[rows]
        firsts = torch.tensor([0, *accumulate(map(len, self.parts))])
        owners = torch.bucketize(chosen, firsts[1:], right=True)
        owners, counts = torch.unique_consecutive(owners, return_counts=True)
        runs = zip(owners.tolist(), torch.split(chosen, counts.tolist()), strict=True)
        return concatenate([self.parts[owner][run - firsts[owner]] for owner, run in runs])

    def with_rows(self) -> Iterator[tuple[Tensor | Quantized, slice]]:
        """Yields each part, and the rows that it holds."""
        for part, end in zip(self.parts, accumulate(map(len, self.parts)), strict=True):
            yield part, slice(end - len(part), end)


Weight = Tensor | Quantized | Mixed
"""An [outputs, inputs] matrix. All three have a `shape` and a length, and are indexed by row."""


def decode(weight: Weight) -> Tensor:
    """A quantized matrix becomes float32. A plain one is returned as it is."""
    if isinstance(weight, Mixed):
        return torch.cat([decode(part).float() for part in weight.parts])
    return weight if isinstance(weight, Tensor) else weight.decode()


def take_columns(weight: Weight, chosen: slice | Tensor) -> Weight:
    """Selects inputs, each at most once. An index of -1 gives a column of zeros."""
    if isinstance(weight, Mixed):
        return concatenate([take_columns(part, chosen) for part in weight.parts])
    if isinstance(weight, Quantized):
        return weight.columns(chosen)
    return (weight if isinstance(chosen, slice) else functional.pad(weight, (0, 1)))[:, chosen]


def concatenate(weights: Sequence[Weight]) -> Weight:
    """Joins the rows of matrices that have the same inputs."""
    runs: list[list[Tensor | Quantized]] = []
    for weight in weights:
        for part in weight.parts if isinstance(weight, Mixed) else [weight]:
            if runs and _alike(runs[-1][0], part):
                runs[-1].append(part)
            else:
                runs.append([part])
    parts = tuple(map(_join, runs))
    return parts[0] if len(parts) == 1 else Mixed(parts)


def uniform(weight: Weight) -> Tensor | Quantized:
    """The same weights in one format, for an expert's gate and up projections.

    Different integer formats are widened to 8 bits, and any other mixture to float32.
    """
    if not isinstance(weight, Mixed):
        return weight
    integers = [p for p in weight.parts if isinstance(p, Quantized) and not p.codebook.fp8]
    if len(integers) == len(weight.parts):
        weight = concatenate([_widened(part) for part in integers])
    return decode(weight) if isinstance(weight, Mixed) else weight


def identical(a: Weight, b: Weight) -> bool:
    """Whether two matrices have the same format and values."""
    if isinstance(a, Quantized) and isinstance(b, Quantized):
        return _alike(a, b) and all(map(torch.equal, _tensors(a), _tensors(b)))
    return isinstance(a, Tensor) and isinstance(b, Tensor) and torch.equal(a, b)


def _tensors(weight: Quantized) -> list[Tensor]:
    return [weight.codes, *(factor.values for factor in (*weight.scales, *weight.offsets))]


def _alike(a: Tensor | Quantized, b: Tensor | Quantized) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor)
    return a.layout == b.layout and (a.order is None or b.order is None or a.order.equal(b.order))


def _join(parts: list[Tensor | Quantized]) -> Tensor | Quantized:
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat([part for part in parts if isinstance(part, Tensor)])
    each = (_tensors(part) for part in parts if isinstance(part, Quantized))
    joined = (torch.cat(tensors) for tensors in zip(*each, strict=True))
    codes = next(joined)
    scales, offsets = (
        tuple(replace(factor, values=next(joined)) for factor in factors)
        for factors in (first.scales, first.offsets)
    )
    return replace(first, codes=codes, scales=scales, offsets=offsets)


def _widened(weight: Quantized) -> Quantized:
    book, group = weight.codebook, SMALLEST_GROUP
    codes = (book.values / book.unit + INT8.zero).byte()[weight.codes.int()]
    scales = weight.product(weight.scales, group) * book.unit
    offsets = weight.product(weight.offsets, group) if weight.offsets else scales * 0
    factors = (Factor(scales, group),), (Factor(offsets, group),)
    return Quantized(codes, INT8, *factors, weight.order, weight.inputs)
