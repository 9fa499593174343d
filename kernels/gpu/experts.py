"""The mixture-of-experts MLP, as two grouped matmuls.

A pair is a token and one of its chosen experts, numbered token * active + place. `group` sorts the
pairs by expert, and each program of a matmul takes a tile of one expert's pairs. Every pair has its
own row of results, and `combine_kernel` sums a token's rows in order. So with a fixed tile shape,
results are bit for bit independent of the batch.
"""

from collections.abc import Collection, Iterable
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.gpu import fp8, quantized
from tailrace.kernels.gpu.decoding import multiply_blocks
from tailrace.kernels.gpu.device import Device
from tailrace.kernels.gpu.elementwise import activation, clamped_swiglu
from tailrace.kernels.gpu.fp8 import multiply_rounded
from tailrace.kernels.gpu.invariance import Trials
from tailrace.kernels.gpu.launcher import Launcher, padded, tiles
from tailrace.kernels.gpu.linear import FIXED_ROWS, WARMED_ROWS, Tile, choose_tile, multiply_tile
from tailrace.kernels.gpu.matrix import Matrix
from tailrace.kernels.gpu.packed import Packed
from tailrace.kernels.interface import ExpertShape
from tailrace.kernels.quantized import Quantized

_TILE = 1024
MANY_TOKENS = 256
_MEDIUM_ROWS = 64


@dataclass(frozen=True, slots=True)
class Experts:
    """One layer's experts: `expand` is the gate and up projections, and `reduce` is down."""

    shape: ExpertShape
    expand: Matrix | Packed  # A part for each expert: its gate if it has one, then its up.
    reduce: Matrix | Packed

    @classmethod
    def pack(
        cls,
        shape: ExpertShape,
        weights: Iterable[tuple[Tensor | Quantized, Tensor | Quantized]],
        biases: tuple[Tensor, Tensor] | None,
        like: Tensor,
        int8: bool,
    ) -> Self:
        def empty(weight: Tensor | Quantized) -> Matrix | Packed:
            if isinstance(weight, Quantized):
                return Packed.empty(shape.count, weight, like.device)
            return Matrix.empty(shape.count, len(weight), weight.shape[1], like, int8)

        matrices: list[Matrix | Packed] = []
        for expert, pair in zip(range(shape.count), weights, strict=True):
            matrices = matrices or list(map(empty, pair))
            for matrix, weight in zip(matrices, pair, strict=True):
                if isinstance(matrix, Matrix) and isinstance(weight, Tensor):
                    matrix.fill(expert * len(weight), weight)
                elif isinstance(matrix, Packed) and isinstance(weight, Quantized):
                    matrix.fill(expert, weight)
                else:
                    raise ValueError(f"expert {expert} is not in the same format as expert 0")
        expand, reduce = matrices
        if biases:
            expand = replace(expand, bias=biases[0].flatten().to(like, copy=True))
            reduce = replace(reduce, bias=biases[1].flatten().to(like, copy=True))
        return cls(shape, expand, reduce)

    def scratch_needed(self, device: Device) -> set[int]:
        """For each quantized projection, a token's elements of `PackedScratch.gathered`."""
        active = self.shape.active
        return {
            max(active * matrix.gathered, rows * fp8.scratch_needed(device, matrix))
            for matrix, rows in ((self.expand, 1), (self.reduce, active))
            if isinstance(matrix, Packed)
        }


def _sizes(tokens: int, shape: ExpertShape) -> tuple[int, ...]:
    pairs = tokens * shape.active
    return shape.count + 1, pairs, pairs * shape.intermediate, pairs * shape.hidden


@dataclass(frozen=True, slots=True)
class ExpertScratch:
    """The scratch of `mix`. Buffers are flat, since experts of several shapes may share them."""

    starts: Tensor  # [experts + 1]: where each expert's pairs are in `order`
    order: Tensor  # [pairs]
    activated: Tensor  # [pairs * intermediate]
    reduced: Tensor  # [pairs * hidden]

    @classmethod
    def allocate(cls, tokens: int, shapes: Collection[ExpertShape], like: Tensor) -> Self:
        sizes = zip(*(_sizes(tokens, shape) for shape in shapes), strict=True)
        dtypes = torch.int32, torch.int32, like.dtype, like.dtype
        return cls(*(like.new_zeros(max(n), dtype=t) for n, t in zip(sizes, dtypes, strict=True)))

    def holds(self, tokens: int, shape: ExpertShape) -> bool:
        buffers = self.starts, self.order, self.activated, self.reduced
        return all(n <= len(x) for n, x in zip(_sizes(tokens, shape), buffers, strict=True))

    def results(self, pairs: int, shape: ExpertShape) -> tuple[Tensor, Tensor]:
        """`activated` and `reduced`, with a row for each pair."""
        activated = self.activated[: pairs * shape.intermediate].view(pairs, -1)
        return activated, self.reduced[: pairs * shape.hidden].view(pairs, -1)


@triton.jit(do_not_specialize=["pairs"])
def group_kernel(
    starts: tl.tensor, order: tl.tensor, choices: tl.tensor, pairs: tl.tensor, TILE: tl.constexpr
) -> None:
    """One program for each expert. starts[0] is always zero."""
    expert, i = tl.program_id(0), tl.arange(0, TILE)
    earlier = tl.zeros((TILE,), tl.int32)
    for first in range(0, pairs, TILE):
        earlier += (tl.load(choices + first + i, first + i < pairs, expert) < expert).to(tl.int32)
    end = tl.sum(earlier)
    for first in range(0, pairs, TILE):
        own = (tl.load(choices + first + i, first + i < pairs, -1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(own, 0) - 1, first + i, own > 0)
        end += tl.sum(own)
    tl.store(starts + expert + 1, end)


def group(
    launch: Launcher, starts: Tensor, order: Tensor, choices: Tensor, pairs: int, experts: int
) -> None:
    """Sorts pairs by expert into `order`. A pair whose choice is `experts` or more is left out."""
    launch(group_kernel, (experts,), starts, order, choices, pairs, TILE=_TILE)


def most_tiles(pairs: int, shape: ExpertShape, rows: int) -> int:
    """The most tiles that any routing needs: each expert in use may have one partly full tile."""
    return (pairs + min(pairs, shape.count) * (rows - 1)) // rows


@triton.jit
def find_tile(
    starts: tl.tensor,
    tile: tl.tensor,
    EXPERTS: tl.constexpr,
    TILE_E: tl.constexpr,
    TILE_M: tl.constexpr,
) -> tl.tensor:
    """Returns a tile's expert, and its index among that expert's tiles.

    For a spare tile, the expert is EXPERTS or more.
    """
    e = tl.arange(0, TILE_E)
    sizes = tl.load(starts + e + 1, e < EXPERTS, 0) - tl.load(starts + e, e < EXPERTS, 0)
    counts = tl.cdiv(sizes, TILE_M)
    passed = tl.cumsum(counts, 0) <= tile
    return tl.sum(passed.to(tl.int64)), tile - tl.sum(tl.where(passed, counts, 0))


@triton.jit(do_not_specialize=["rows"])
def expert_kernel(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    rows: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    LAYOUT: tl.constexpr,
    SHARING: tl.constexpr,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    SHIFT: tl.constexpr,
    TILE_E: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """SHARING pairs read one row of `x`. If GATED, half of WIDTH gates the other half.

    With a LAYOUT, `weight` is the words of a `Packed` matrix. Any `scales` are then those of `x`,
    which holds `rows` rows of FP8 codes.
    """
    tile = tl.program_id(0) // tl.cdiv(WIDTH, TILE_N)
    column = tl.program_id(0) % tl.cdiv(WIDTH, TILE_N)
    expert, tile = find_tile(starts, tile, EXPERTS, TILE_E, TILE_M)
    if expert >= EXPERTS:
        return
    m = tl.load(starts + expert) + tile * TILE_M + tl.arange(0, TILE_M)[:, None]
    has_row = m < tl.load(starts + expert + 1)
    pair = tl.load(order + m, has_row, 0).to(tl.int64)

    n = column * TILE_N + tl.arange(0, TILE_N)[None, :]
    # Gate and up columns alternate, so that one thread ends up with both.
    own, has_output = n % 2 * (WIDTH // 2) + n // 2 if GATED else n, n < WIDTH
    inputs, output = x + pair // SHARING * INPUTS, expert * WIDTH + own
    if LAYOUT is None:
        OUTPUTS: tl.constexpr = EXPERTS * WIDTH
        total = multiply_tile(
            inputs, has_row, weight, scales, None, output, has_output, OUTPUTS, INPUTS, TILE_K
        )
    elif scales is not None:
        words, row = weight + expert * LAYOUT.size, pair // SHARING
        # A zero that the compiler can't see. It would unroll a short loop, and then spill.
        first, end = tl.minimum(rows, 0), LAYOUT.blocks
        total = multiply_rounded(
            x, scales, rows, row, has_row, words, own, has_output, first, end, LAYOUT, STAGES
        )
    else:
        words = weight + expert * LAYOUT.size
        total = multiply_blocks(
            inputs, has_row, words, own, has_output, 0, LAYOUT.blocks, INPUTS, LAYOUT
        )
    if bias is not None:
        total += tl.load(bias + output, has_output, 0.0).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(total, (TILE_M, TILE_N // 2, 2)))
        if LIMIT is None:
            activated = activation(gate, KIND) * up
        else:
            activated = clamped_swiglu(gate, up, LIMIT, ALPHA, SHIFT)
        i = column * (TILE_N // 2) + tl.arange(0, TILE_N // 2)[None, :]
        tl.store(out + pair * (WIDTH // 2) + i, activated, has_row & (i < WIDTH // 2))
    else:
        tl.store(out + pair * WIDTH + n, activation(total, KIND), has_row & has_output)


@triton.jit
def combine_kernel(
    out: tl.tensor,
    reduced: tl.tensor,
    weights: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVE: tl.constexpr,
    ADD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE,), tl.float32)
    if ADD:
        total = tl.load(out + token * WIDTH + i, i < WIDTH, 0.0).to(tl.float32)
    for place in tl.static_range(ACTIVE):
        pair = token * ACTIVE + place
        weight = tl.load(weights + pair)  # Zero for a pair that was left out, and has no result.
        result = tl.load(reduced + pair * WIDTH + i, (i < WIDTH) & (weight != 0), 0.0)
        total += weight * result.to(tl.float32)
    tl.store(out + token * WIDTH + i, total, i < WIDTH)


def dense_rows(tokens: int, shape: ExpertShape) -> int:
    """The rows of a dense product whose tile suits the mean number of tokens for each expert.

    A dense product keeps its medium tile for longer, to have enough programs. Experts have plenty.
    A step that is larger than any in the warm-up must use a tile that was compiled there.
    """
    mean = tiles(min(tokens, WARMED_ROWS) * shape.active, shape.count)
    return mean if mean <= _MEDIUM_ROWS else WARMED_ROWS


@dataclass(frozen=True, slots=True)
class _Projection:
    """One of a step's two grouped matmuls."""

    launch: Launcher
    shape: ExpertShape
    expands: bool
    rounded: bool  # Whether its inputs are rounded to FP8.
    choices: Tensor
    listed: tuple[Tensor, Tensor]  # `starts` and `order`
    scratch: quantized.PackedScratch | None

    @property
    def sharing(self) -> int:
        return self.shape.active if self.expands else 1

    def tile(self, rows: int, x: Tensor, matrix: Matrix | Packed) -> Tile:
        if isinstance(matrix, Matrix):
            return choose_tile(rows, x, matrix)
        return quantized.choose_tile(rows, x, self.rounded)

    def tuned_tile(self, rows: int, x: Tensor, matrix: Matrix | Packed) -> Tile:
        sizes = f"{matrix.parts} experts of {matrix.outputs // matrix.parts}x{matrix.inputs}"
        if isinstance(matrix, Matrix):
            types = f"{x.dtype} on {matrix.weight.dtype}"
        else:
            types = quantized.describe(matrix, x, self.rounded)
        return self.launch.tuned.choose(f"{sizes}, {types}", self.tile(rows, x, matrix))

    def invariant_tile(
        self, rows: int, out: Tensor, x: Tensor, matrix: Matrix | Packed, trials: Trials
    ) -> Tile:
        fixed, tile = self.tile(FIXED_ROWS, x, matrix), self.tile(rows, x, matrix)
        ways = partial(self._try, fixed), partial(self._try, tile)
        tried = tiles(tile.rows, self.sharing)
        if self.scratch and self.rounded and isinstance(matrix, Packed):
            tried = self.scratch.most_rows(fp8.scratch_needed(self.launch.device, matrix), tried)
        name = tile, self.shape, self.expands
        same = tile == fixed or trials.agree(name, ways, (out, x, matrix), tried, self.sharing)
        return tile if same else fixed

    def _try(self, tile: Tile, out: Tensor, x: Tensor, matrix: Matrix | Packed) -> None:
        """Sends every pair to the first expert."""
        starts = torch.full_like(self.listed[0], len(out))
        starts[0] = 0
        order = torch.arange(len(out), dtype=starts.dtype, device=starts.device)
        replace(self, listed=(starts, order)).multiply(tile, out, x, matrix)

    def multiply(self, tile: Tile, out: Tensor, x: Tensor, matrix: Matrix | Packed) -> None:
        """`out` has a row for each pair."""
        launch, shape, expands, sharing = self.launch, self.shape, self.expands, self.sharing
        limit, alpha, shift = astuple(shape.clamp) if expands and shape.clamp else (None,) * 3
        width, inputs = matrix.outputs // shape.count, matrix.inputs
        if isinstance(matrix, Matrix):
            weight, scales, layout = matrix.weight, matrix.scales, None
        else:
            weight, scales, layout = matrix.words, None, matrix.layout
            if matrix.order is not None:
                x = quantized.gather(launch, x, matrix, self.scratch, self.choices, sharing)
                inputs, sharing = x.shape[1], 1
            elif self.rounded:
                assert self.scratch
                x, scales = fp8.round_inputs(launch, x, self.scratch.gathered)
        launch(
            expert_kernel,
            (most_tiles(len(out), shape, tile.rows) * tiles(width, tile.outputs),),
            *(out, x, weight, scales, matrix.bias, *self.listed, len(x)),
            EXPERTS=shape.count,
            WIDTH=width,
            INPUTS=inputs,
            LAYOUT=layout,
            SHARING=sharing,
            KIND=shape.activation if expands else "identity",
            GATED=expands and shape.gated,
            LIMIT=limit,
            ALPHA=alpha,
            SHIFT=shift,
            TILE_E=padded(shape.count),
            TILE_M=tile.rows,
            TILE_N=tile.outputs,
            TILE_K=tile.depth,
            STAGES=tile.stages,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


def mix(
    launch: Launcher,
    out: Tensor,
    x: Tensor,
    experts: Experts,
    choices: Tensor,
    weights: Tensor,
    add: bool,
    scratch: ExpertScratch,
    packed_scratch: quantized.PackedScratch | None,
    trials: Trials | None,
) -> None:
    """With `trials`, a token's bits are those of the fixed tiles."""
    shape, pairs, listed = experts.shape, choices.numel(), (scratch.starts, scratch.order)
    group(launch, *listed, choices, pairs, shape.count)

    rows, (activated, reduced) = dense_rows(len(x), shape), scratch.results(pairs, shape)
    for to, source, matrix, expands in (
        (activated, x, experts.expand, True),
        (reduced, activated, experts.reduce, False),
    ):
        rounded = fp8.rounds(launch.device, matrix, x, rows, deterministic=bool(trials))
        own = _Projection(launch, shape, expands, rounded, choices, listed, packed_scratch)
        if trials:
            tile = own.invariant_tile(rows, to, source, matrix, trials)
        else:
            tile = own.tuned_tile(rows, source, matrix)
        own.multiply(tile, to, source, matrix)
    launch(
        combine_kernel,
        (len(x), tiles(shape.hidden, _TILE)),
        *(out, scratch.reduced, weights),
        WIDTH=shape.hidden,
        ACTIVE=shape.active,
        ADD=add,
        TILE=_TILE,
    )
