"""The layout of a quantized matrix in GPU memory. decoding.py reads it.

Columns are taken in blocks of 128. Codes are split into one or two planes of 1, 2, 4 or 8 bits, and
each plane and each factor is a section of 32-bit words, [lines, outputs, words]. A line is usually
one block, so a program reads one contiguous run of each section at a time.

A tensor core spreads each 16 columns of a row over four threads, in pairs. So a word holds the
pairs that have the same place in consecutive runs of 16, with a pair's codes 16 bits apart. A
thread then needs no other thread's words, and one shift and one mask make two 16-bit floats.
"""

from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.gpu.launcher import tiles
from tailrace.kernels.quantized import FP4, Factor, Quantized

BLOCK = 128
RUNS = PLACES = 8  # A block's runs of 16 columns, and a run's pairs.
_SLICE = 1 << 24  # Codes that are packed at a time, which bounds the temporaries.
_PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}
# A 1-bit plane has a word for every two places. The matrix starts with their two shifts.
_HEADER = (0, 8, 0, 0)

Kind = Literal["integer", "table", "fp4", "fp8"]


@dataclass(frozen=True, slots=True)
class Section:
    """One plane of the codes, or one factor."""

    bits: int  # Of each value.
    group: int = 1  # The columns that share a value.
    kind: str = "code"  # Or a factor's encoding, or else the name of its type.
    divides: bool = False
    start: int = 0  # In words.
    shift: int = 0  # In bits. Factors that don't fill a word may share one.

    @property
    def blocks(self) -> int:
        """The blocks that a line covers."""
        return tiles(self.group, BLOCK)

    @property
    def values(self) -> int:
        """Of one output, in one line."""
        return tiles(BLOCK, self.group)

    @property
    def words(self) -> int:
        return tiles(self.values * self.bits, 32)


@dataclass(frozen=True, slots=True)
class Layout:
    """All that a kernel is specialized on. It takes this as one constant."""

    outputs: int
    blocks: int
    size: int  # In words.
    kind: Kind
    zero: int
    table: int  # Byte i is the table's entry i, plus 128.
    unit: float
    low: Section
    high: Section | None
    scale: Section
    second_scale: Section | None
    offset: Section | None
    second_offset: Section | None

    @classmethod
    def of(cls, weight: Quantized) -> Self:
        book, blocks, end = weight.codebook, tiles(weight.codes.shape[1], BLOCK), len(_HEADER)
        free: dict[int, tuple[int, int]] = {}  # A start and a shift, by the blocks in a line.

        def place(section: Section) -> Section:
            nonlocal end
            bits, (start, shift) = section.values * section.bits, free.get(section.blocks, (0, 32))
            if shift + bits > 32:
                start, shift = end, 0
                size = tiles(blocks, section.blocks) * len(weight) * section.words
                end += tiles(size, 4) * 4  # Each section starts at a multiple of 16 bytes.
            if bits < 32:
                free[section.blocks] = start, shift + bits
            return replace(section, start=start, shift=shift)

        def describe(factor: Factor) -> Section:
            kind = factor.encoding or str(factor.values.dtype).removeprefix("torch.")
            group = blocks * BLOCK if factor.values.shape[1] == 1 else factor.packed_group
            return Section(8 * factor.values.itemsize, group, kind, factor.divides)

        def second(sections: list[Section]) -> Section | None:
            return sections[1] if len(sections) > 1 else None

        planes = [place(Section(bits)) for bits in _PLANES[book.bits]]
        scales, offsets = ([place(describe(f)) for f in x] for x in (weight.scales, weight.offsets))
        kind: Kind = (
            "fp8" if book.fp8 else "fp4" if book == FP4 else "table" if book.table else "integer"
        )
        table = int.from_bytes(bytes(entry + 128 for entry in book.table or ()), "little")
        return cls(
            outputs=len(weight),
            blocks=blocks,
            size=end,
            kind=kind,
            zero=book.zero,
            table=table,
            unit=1.0 if kind == "fp4" else book.unit,
            low=planes[0],
            high=second(planes),
            scale=scales[0],
            second_scale=second(scales),
            offset=offsets[0] if offsets else None,
            second_offset=second(offsets),
        )

    @property
    def planes(self) -> list[Section]:
        return [section for section in (self.low, self.high) if section]

    @property
    def factors(self) -> list[Section]:
        sections = self.scale, self.second_scale, self.offset, self.second_offset
        return [section for section in sections if section]


def _shifts(bits: int, device: torch.device) -> Tensor:
    """Where a word keeps its codes, as [runs, places, the pair's two codes]."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=device).view(2, 1, -1)
    return shifts.permute(2, 1, 0)


def _to_words(codes: Tensor, bits: int) -> Tensor:
    """[rows, blocks, BLOCK] codes become [rows, blocks, words]."""
    if bits == 1:  # The second half of each run is stored as eight more runs of four places.
        codes = torch.unflatten(codes, 2, (RUNS, 2, -1)).transpose(2, 3).flatten(2)
    codes = torch.unflatten(codes, 2, (tiles(bits, 2), 16 // bits, -1, 2)).int()
    words = (codes << _shifts(bits, codes.device)).sum((3, 5), dtype=torch.int32)
    return words.transpose(2, 3).flatten(2)


def _to_codes(words: Tensor, bits: int) -> Tensor:
    """The inverse of `_to_words`."""
    words = torch.unflatten(words, 2, (-1, tiles(bits, 2))).transpose(2, 3)[:, :, :, None, :, None]
    codes = (words >> _shifts(bits, words.device) & (1 << bits) - 1).byte().flatten(2)
    return (
        torch.unflatten(codes, 2, (2, RUNS, -1)).transpose(2, 3).flatten(2) if bits == 1 else codes
    )


@dataclass(frozen=True, slots=True)
class Packed:
    """A quantized matrix and its bias on the GPU. Its `parts` are experts' or heads' matrices."""

    layout: Layout
    inputs: int
    words: Tensor  # [parts, layout.size] int32
    order: Tensor | None  # [parts, blocks * BLOCK] int32, as in `Quantized`
    form: Quantized  # Its format, with no rows.
    bias: Tensor | None = None  # [outputs]

    @classmethod
    def empty(cls, parts: int, like: Quantized, device: torch.device) -> Self:
        layout, order = Layout.of(like), None
        words = torch.zeros(parts, layout.size, dtype=torch.int32, device=device)
        words[:, : len(_HEADER)] = torch.tensor(_HEADER).to(words)
        if like.order is not None:
            order = words.new_full((parts, layout.blocks * BLOCK), -1)
        form = replace(like, order=None, inputs=None)[torch.arange(0)]
        return cls(layout, like.shape[1], words, order, form)

    @property
    def parts(self) -> int:
        return len(self.words)

    @property
    def outputs(self) -> int:
        return self.parts * self.layout.outputs

    @property
    def gathered(self) -> int:
        """The scratch that a product needs for each row of inputs, to reorder it."""
        return 0 if self.order is None else self.order.shape[1]

    def fill(self, part: int, weight: Quantized) -> None:
        layout, device, width = self.layout, self.words.device, weight.codes.shape[1]
        if Layout.of(weight) != layout or (weight.order is None) != (self.order is None):
            raise ValueError(f"expert {part} is not in the same format as expert 0")
        if self.order is not None and weight.order is not None:
            self.order[part, :width] = weight.order.to(self.order)
        step = max(1, _SLICE // width)
        for rows in (slice(first, first + step) for first in range(0, len(weight), step)):
            codes = functional.pad(weight.codes[rows].to(device), (0, -width % BLOCK))
            for plane, below in zip(layout.planes, (0, layout.low.bits), strict=False):
                own = (codes >> below & (1 << plane.bits) - 1).reshape(len(codes), -1, BLOCK)
                self._section(plane)[part, rows] = _to_words(own, plane.bits)
            factors = (*weight.scales, *weight.offsets)
            for section, factor in zip(layout.factors, factors, strict=True):
                to = self._bytes(section)[part, rows]
                # The last group is repeated, so that the padding's weights are finite.
                groups = torch.arange(to.shape[1] * section.values, device=device)
                groups = (groups * section.group).clamp_max(width - 1) // factor.group
                values = factor.values[rows].to(device)[:, groups]
                to[:] = values.flatten().view(torch.uint8).view(to.shape)

    def rows(self, ids: Tensor) -> Tensor:
        """The weights of outputs `ids`, as float32 [len(ids), inputs], computed in plain torch."""
        layout, form, width = self.layout, self.form, self.form.codes.shape[1]
        at = ids // layout.outputs, ids % layout.outputs

        def factor(section: Section, like: Factor) -> Factor:
            values = self._bytes(section)[at].flatten().view(like.values.dtype)
            values = values.view(len(ids), -1)[:, : tiles(width, section.group)]
            return replace(like, values=values, group=section.group)

        codes = _to_codes(self._section(layout.low)[at], layout.low.bits)
        if layout.high:
            codes |= _to_codes(self._section(layout.high)[at], layout.high.bits) << layout.low.bits
        factors = tuple(map(factor, layout.factors, (*form.scales, *form.offsets)))
        scales, offsets = factors[: len(form.scales)], factors[len(form.scales) :]
        weights = Quantized(codes.flatten(1)[:, :width], form.codebook, scales, offsets).decode()
        if self.order is None:
            return weights
        places = self.order[at[0], :width].long() + 1  # Unused columns go to column 0.
        return weights.new_zeros(len(ids), self.inputs + 1).scatter_(1, places, weights)[:, 1:]

    def repeating_first_block(self) -> Self:
        """A copy in which each row's first block of columns takes the place of all its others."""
        copy = replace(self, words=self.words.clone())
        for section in (*self.layout.planes, *self.layout.factors):
            copy._section(section)[:] = self._section(section)[:, :, :1]
        return copy

    def _section(self, section: Section) -> Tensor:
        """A view, as [parts, outputs, lines, words]."""
        shape = tiles(self.layout.blocks, section.blocks), self.layout.outputs, section.words
        words = self.words[:, section.start :][:, : shape[0] * shape[1] * shape[2]]
        return torch.unflatten(words, 1, shape).transpose(1, 2)

    def _bytes(self, section: Section) -> Tensor:
        """Like `_section`, with only the section's own bytes of its words."""
        words = self._section(section).view(torch.uint8)
        return words[..., section.shift // 8 :][..., : section.values * section.bits // 8]
