"""The one description of a quantized matrix, which format readers yield and back ends pack.

    weight[row, j] = codebook[codes[row, j]] * scale[row, j] - offset[row, j]

The scale and the offset are each the product of one or two `Factor`s, all in float32. That is how
the formats' own libraries compute them, so nothing is rounded on the way to a kernel.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

SMALLEST_GROUP = 16
"""Every group of columns that shares a factor is a multiple of this, unless it is a whole row."""
LARGEST_GROUP = 256
"""Back ends repeat the factors of larger groups, so that every group divides this."""


@dataclass(frozen=True, slots=True)
class Codebook:
    """What each code stands for: by default, the integer `code - zero`, which must fit in int8."""

    bits: int  # 2, 3, 4, 5, 6 or 8
    zero: int = 0
    table: tuple[int, ...] | None = None  # A 4-bit code stands for table[code] * unit.
    unit: float = 1.0  # A power of two.
    fp8: bool = False  # A code is a float8_e4m3fn.

    @property
    def depth(self) -> int:
        """How far below 0 its lowest integer is."""
        return -min(self.table) if self.table else self.zero

    @property
    def largest(self) -> int:
        """The largest magnitude among its integers. FP8 has none."""
        highest = max(self.table) if self.table else (1 << self.bits) - 1 - self.zero
        return 0 if self.fp8 else max(self.depth, highest)

    @property
    def values(self) -> Tensor:
        """[2**bits] float32"""
        codes = torch.arange(1 << self.bits)
        if self.fp8:
            return codes.byte().view(torch.float8_e4m3fn).float()
        return (torch.tensor(self.table) if self.table else codes - self.zero).float() * self.unit


INT8 = Codebook(8, zero=128)
FP8 = Codebook(8, fp8=True)
FP4 = Codebook(4, table=(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12), unit=0.5)
"""The e2m1 floats of MXFP4 and NVFP4."""


@dataclass(frozen=True, slots=True)
class Factor:
    """One number for each `group` neighbouring columns of each row."""

    values: Tensor  # [rows, groups]: int8, uint8, float16, bfloat16 or float32
    group: int
    encoding: Literal["e4m3", "e8m0"] | None = None  # The uint8 values are floats of this kind.
    divides: bool = False  # The first factor is divided by this one, not multiplied.

    @property
    def packed_group(self) -> int:
        """The group size that back ends store it with."""
        return math.gcd(0 if self.values.shape[1] == 1 else self.group, LARGEST_GROUP)

    @property
    def layout(self) -> object:
        return self.values.dtype, self.group, self.encoding, self.divides

    def floats(self) -> Tensor:
        if self.encoding == "e8m0":
            return self.values.view(torch.float8_e8m0fnu).float()
        return (self.values.view(torch.float8_e4m3fn) if self.encoding else self.values).float()

    def regrouped(self, group: int, start: int, stop: int) -> Self:
        """Covers columns `start` to `stop` in new groups, each of which lies within an old one."""
        old = torch.arange(start, stop, group, device=self.values.device) // self.group
        return replace(self, values=self.values[:, old], group=group)

    def columns(self, start: int, stop: int) -> Self:
        if start // self.group == (stop - 1) // self.group:
            return self.regrouped(stop - start, start, stop)
        return self.regrouped(math.gcd(self.group, start), start, stop)


@dataclass(frozen=True, slots=True)
class Quantized:
    """An [outputs, inputs] matrix of codes. Indexing it selects rows.

    Of two factors, the one with the smaller groups comes first.
    """

    codes: Tensor  # [outputs, width] uint8, one code in each byte
    codebook: Codebook
    scales: tuple[Factor, ...]
    offsets: tuple[Factor, ...] = ()
    # [width] int64, if the columns are not in the order of the inputs, as with GPTQ's act-order.
    # Column j multiplies input order[j], or nothing if that is -1. No input is listed twice.
    order: Tensor | None = None
    inputs: int | None = None  # Only with `order`, where it may differ from the width.
    fp8_inputs: bool = False  # The codes are FP8, and a back end may round the inputs to FP8 too.

    def __post_init__(self) -> None:
        rows, width = self.codes.shape
        if self.codes.dtype != torch.uint8 or not self.scales:
            raise ValueError("a quantized matrix needs uint8 codes and a scale")
        for factors in (self.scales, self.offsets):
            groups = [factor.packed_group for factor in factors]
            if groups != sorted(groups)[:2] or any(group < SMALLEST_GROUP for group in groups):
                raise ValueError(f"groups of {[f.group for f in factors]} columns can't be packed")
            for factor in factors:
                if factor.values.shape != (rows, -(-width // factor.group)):
                    raise ValueError(f"{factor.values.shape} factors don't cover {rows} x {width}")
        order = self.order
        if order is not None and (order.shape != (width,) or order.max() >= self.shape[1]):
            raise ValueError(f"the order of {width} columns does not fit the inputs")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs or self.codes.shape[1]

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def layout(self) -> object:
        """Equal for matrices that differ only in their rows' number and values, and their order."""
        factors = ([factor.layout for factor in each] for each in (self.scales, self.offsets))
        columns = self.codes.shape[1], self.shape[1], self.order is None
        return self.codebook, self.fp8_inputs, *columns, *factors

    @property
    def packed_bits(self) -> float:
        """Bits for each code, with its share of the factors, once a back end has packed it."""
        factors = (*self.scales, *self.offsets)
        return self.codebook.bits + sum(8 * f.values.itemsize / f.packed_group for f in factors)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        scales, offsets = (
            tuple(replace(factor, values=factor.values[rows]) for factor in each)
            for each in (self.scales, self.offsets)
        )
        return replace(self, codes=self.codes[rows], scales=scales, offsets=offsets)

    def columns(self, chosen: slice | Tensor) -> Self:
        """Selects inputs, each at most once. An index of -1 gives an input with no weights.

        Only a range that starts at a multiple of SMALLEST_GROUP, in a matrix without an `order`,
        makes the matrix smaller. Otherwise every code is kept, and `order` says which are used.
        """
        inputs = self.shape[1]
        if isinstance(chosen, slice):
            start, stop, _ = chosen.indices(inputs)
            if stop - start == inputs:
                return self
            if self.order is None and start % SMALLEST_GROUP == 0:
                scales, offsets = (
                    _finest_first([factor.columns(start, stop) for factor in each], stop - start)
                    for each in (self.scales, self.offsets)
                )
                codes = self.codes[:, start:stop]
                return replace(self, codes=codes, scales=scales, offsets=offsets)
            chosen = torch.arange(start, stop)
        places = torch.full([inputs + 1], -1)
        places[chosen] = torch.arange(len(chosen))
        places[-1] = -1
        order = places[:-1] if self.order is None else places[self.order]
        return replace(self, order=order, inputs=len(chosen))

    def product(self, factors: tuple[Factor, ...], group: int) -> Tensor:
        """The float32 product of its scales or offsets, for each `group` of columns."""
        first, *rest = (f.regrouped(group, 0, self.codes.shape[1]).floats() for f in factors)
        if not rest:
            return first
        return first / rest[0] if factors[1].divides else first * rest[0]

    def decode(self) -> Tensor:
        """The float32 [outputs, inputs] matrix, computed in plain torch."""
        width = self.codes.shape[1]

        def each_column(factors: tuple[Factor, ...]) -> Tensor:
            by_group = self.product(factors, SMALLEST_GROUP)
            return by_group.repeat_interleave(SMALLEST_GROUP, 1)[:, :width]

        values = self.codebook.values.to(self.codes.device)
        weight = values[self.codes.int()].mul_(each_column(self.scales))
        if self.offsets:
            weight -= each_column(self.offsets)
        if self.order is None:
            return weight
        placed = weight.new_zeros(len(self), self.shape[1] + 1)
        placed[:, self.order] = weight
        return placed[:, :-1].contiguous()


def _finest_first(factors: list[Factor], width: int) -> tuple[Factor, ...]:
    """Cutting columns may leave the first factor with a single group, and the second with two."""
    if len(factors) == 2 and factors[0].packed_group > factors[1].packed_group:
        factors[0] = factors[0].regrouped(factors[1].packed_group, 0, width)
    return tuple(factors)
