"""QSRT's experts as two grouped matmuls, with Hadamard transforms before, between and after them.

(Token, expert) pairs are grouped as in experts.py. Each expert has its own input scales, so each
pair has its own transformed inputs. They are kept in groups of 128, scaled to a largest magnitude
of 127. The `a8` path also rounds them to integers. Float16 holds those integers and the codebook's
values exactly, so both paths share one matmul.
"""

from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels import qsrt
from tailrace.kernels.gpu.elementwise import activation
from tailrace.kernels.gpu.experts import MANY_TOKENS, find_tile, group, most_tiles
from tailrace.kernels.gpu.launcher import Launcher, padded, tiles
from tailrace.kernels.gpu.linear import Tile, product
from tailrace.kernels.gpu.qsrt_decoding import GAIN, columns, decode
from tailrace.kernels.interface import CodedCall, ExpertShape
from tailrace.kernels.qsrt import PAIR, PAIR_ATOMS, PAIR_BITS, RECORD, QsrtWeights

_TILE, _RECORD = tl.constexpr(qsrt.TILE), tl.constexpr(RECORD)
_PAIR_ATOMS, _PAIR_BITS = tl.constexpr(PAIR_ATOMS), tl.constexpr(PAIR_BITS)
_GROUPS = tl.constexpr(8)  # That one program transforms.
_SHORT = Tile(16, 64, RECORD, warps=4, stages=3)
_TALL = Tile(64, 64, RECORD, warps=4, stages=2)
_FLOAT32 = Tile(16, 64, RECORD, warps=4, stages=1)


@dataclass(frozen=True, slots=True)
class QsrtExperts:
    """One layer's QSRT experts on the GPU, in the package's own layout.

    Each expert's pairs of records are reordered, which doesn't change what it computes: those that
    are uneven in the down projection come first. Its matmul then has one loop for each width.
    """

    shape: ExpertShape
    weights: QsrtWeights

    @classmethod
    def pack(cls, shape: ExpertShape, weights: QsrtWeights, device: torch.device) -> Self:
        count, hidden, pairs = shape.count, shape.hidden, shape.intermediate // PAIR
        weights.check(count, hidden, shape.intermediate)
        uneven = weights.uneven.bool()
        order = uneven[..., 1].argsort(dim=1, descending=True, stable=True)
        at = torch.arange(count, device=order.device)[:, None], order
        by_pair = torch.unflatten(weights.channel_scales, 2, (pairs, PAIR)).transpose(1, 2)
        channel_scales = by_pair[at].transpose(1, 2).flatten(2)
        scales = (
            x.to(device, torch.float16, copy=True) for x in (channel_scales, weights.hidden_scales)
        )
        parts = uneven[at].to(device), weights.codes[at].to(device, torch.uint8), *scales
        return cls(shape, QsrtWeights(*(part.contiguous() for part in parts)))


def _sizes(tokens: int, shape: ExpertShape) -> tuple[int, ...]:
    pairs = tokens * shape.active
    inputs = pairs * max(2 * shape.hidden, shape.intermediate)
    products = pairs * max(2 * shape.intermediate, shape.hidden)
    return shape.count + 1, pairs, pairs, inputs, inputs // RECORD, products


@dataclass(frozen=True, slots=True)
class QsrtScratch:
    """The scratch of `mix`. Buffers are flat, and the second matmul reuses those of the first."""

    starts: Tensor
    order: Tensor
    chosen: Tensor  # [pairs]: each pair's expert, or the expert count if the pair is skipped
    inputs: Tensor  # [pairs, 2, hidden], then [pairs, intermediate]; float16 for a bf16 model too
    units: Tensor  # The scale of each group of `inputs`.
    products: Tensor  # [pairs, 2, intermediate], then [pairs, hidden]

    @classmethod
    def allocate(cls, tokens: int, shapes: Collection[ExpertShape], like: Tensor) -> Self:
        sizes = zip(*(_sizes(tokens, shape) for shape in shapes), strict=True)
        inputs = torch.float32 if like.dtype == torch.float32 else torch.float16
        dtypes = [torch.int32] * 3 + [inputs] + [torch.float32] * 2
        return cls(*(like.new_zeros(max(n), dtype=t) for n, t in zip(sizes, dtypes, strict=True)))

    def holds(self, tokens: int, shape: ExpertShape) -> bool:
        buffers = (getattr(self, field.name) for field in fields(self))
        return all(n <= len(x) for n, x in zip(_sizes(tokens, shape), buffers, strict=True))


@triton.jit
def _hadamard(x: tl.tensor) -> tl.tensor:
    """Transforms each row of [rows, 128]."""
    signs = 1.0 - 2.0 * tl.arange(0, 2)[None, :, None]
    for step in tl.static_range(7):
        own = tl.reshape(x, (x.numel // (2 << step), 2, 1 << step))
        # A sum of bits less its own gives each value its partner exactly, by one warp shuffle.
        bits = own.to(tl.int32, bitcast=True)
        partner = (tl.sum(bits, 1, keep_dims=True) - bits).to(tl.float32, bitcast=True)
        x = tl.reshape(partner + signs * own, x.shape)
    return x * _RECORD**-0.5


@triton.jit
def _load_groups(x: tl.tensor, groups: tl.tensor, has_group: tl.tensor) -> tl.tensor:
    """The groups of 128 that `groups` [rows, 1] names, in float32."""
    at = x + groups.to(tl.int64) * _RECORD + tl.arange(0, _RECORD)[None, :]
    return tl.load(at, has_group, 0.0).to(tl.float32)


@triton.jit
def _store_groups(
    out: tl.tensor,
    units: tl.tensor,
    groups: tl.tensor,
    x: tl.tensor,
    has_group: tl.tensor,
    A8: tl.constexpr,
) -> None:
    unit = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True) / 127, 1e-18)
    x /= unit
    if A8:
        x = tl.floor(x + 0.5)
    tl.store(units + groups, unit * GAIN, has_group)
    at = out + groups.to(tl.int64) * _RECORD + columns(tl.arange(0, _RECORD))[None, :]
    tl.store(at, x, has_group)


@triton.jit(do_not_specialize=["pairs"])
def qsrt_input_kernel(
    out: tl.tensor,
    units: tl.tensor,
    chosen: tl.tensor,
    x: tl.tensor,
    hidden_scales: tl.tensor,
    choices: tl.tensor,
    in_prompt: tl.tensor,
    pairs: tl.tensor,
    A8: tl.constexpr,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Makes each pair's inputs to gate and to up. BLOCKS is the groups in the hidden size."""
    groups = tl.program_id(0) * _GROUPS + tl.arange(0, _GROUPS)[:, None]
    pair, within = groups // (2 * BLOCKS), groups % (2 * BLOCKS)
    taken = pair < pairs
    if in_prompt is not None:
        taken &= tl.load(in_prompt + pair // ACTIVE, taken, 0) == (0 if A8 else 1)
    expert = tl.load(choices + pair, taken, EXPERTS + 1)  # EXPERTS is another rank's.
    taken &= expert < EXPERTS
    tl.store(chosen + pair, expert, (pair < pairs) & (within == 0))
    values = _load_groups(x, pair // ACTIVE * BLOCKS + within % BLOCKS, taken)
    values *= _load_groups(hidden_scales, expert * 3 * BLOCKS + within, taken)
    _store_groups(out, units, groups, _hadamard(values), taken, A8)


@triton.jit
def _accumulate(
    total: tl.tensor,
    x: tl.tensor,
    units: tl.tensor,
    groups: tl.tensor,
    has_row: tl.tensor,
    values: tl.tensor,
) -> tl.tensor:
    """Adds the product of `values` [outputs, 128] with one group of each row."""
    at = x + groups[:, None].to(tl.int64) * _RECORD + tl.arange(0, _RECORD)[None, :]
    inputs = tl.load(at, has_row[:, None], 0.0)
    sums = product(values.to(inputs.dtype), tl.trans(inputs), tl.zeros_like(total))
    return total + sums * tl.load(units + groups, has_row, 0.0)[None, :]


@triton.jit
def qsrt_product_kernel(
    out: tl.tensor,
    x: tl.tensor,
    units: tl.tensor,
    codes: tl.tensor,
    uneven: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    DOWN: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCKS: tl.constexpr,
    RECORDS: tl.constexpr,
    TILE_E: tl.constexpr,
    TILE_R: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Multiplies by the values of the down projection, or else by those of gate and of up."""
    WIDTH: tl.constexpr = (BLOCKS if DOWN else 2 * RECORDS) * _RECORD
    expert, tile = find_tile(starts, tl.program_id(0) // (WIDTH // TILE_N), EXPERTS, TILE_E, TILE_M)
    if expert >= EXPERTS:
        return
    m = tl.load(starts + expert) + tile * TILE_M + tl.arange(0, TILE_M)
    has_row = m < tl.load(starts + expert + 1)
    pair = tl.load(order + m, has_row, 0)
    first = tl.program_id(0) % (WIDTH // TILE_N) * TILE_N

    # In words: a tile of 1-bit symbols, an atom's record of them, its matrix, and the atom.
    TILE: tl.constexpr = _TILE * _TILE // 32
    STRIP: tl.constexpr = BLOCKS * _RECORD // _TILE * TILE
    MATRIX: tl.constexpr = _PAIR_BITS * STRIP
    ATOM: tl.constexpr = 3 * MATRIX
    codes = codes.to(tl.pointer_type(tl.uint32)) + expert * (RECORDS // 2 * _PAIR_ATOMS * ATOM)
    uneven += expert * RECORDS
    total = tl.zeros((TILE_N, TILE_M), tl.float32)
    if DOWN:
        i = tl.arange(0, TILE_R)
        mixed = 2 * tl.sum(tl.load(uneven + 2 * i + 1, i < RECORDS // 2, 0).to(tl.int32))
        for BITS in tl.static_range(2, 5):
            # The first `mixed` records have 2 and 4 bits in turn, and the others have 3.
            start, end = (mixed, RECORDS) if BITS == 3 else (BITS // 4, mixed)
            for record in tl.range(start, end, 1 if BITS == 3 else 2, num_stages=STAGES):
                at = first // _TILE * BITS * TILE + record % 2 * (_PAIR_BITS - BITS) * STRIP
                at += record // 2 * _PAIR_ATOMS * ATOM + 2 * MATRIX
                values = decode(codes + at, BITS * TILE, ATOM, TILE_N, BITS)
                total = _accumulate(total, x, units, pair * RECORDS + record, has_row, values)
    else:
        matrix, record = first // (RECORDS * _RECORD), first // _RECORD % RECORDS
        bits = 3 + tl.load(uneven + record // 2 * 2).to(tl.int32) * (record % 2 * 2 - 1)
        codes += (record // 2 * _PAIR_ATOMS + first % _RECORD // _TILE) * ATOM + matrix * MATRIX
        codes += record % 2 * (_PAIR_BITS.value - bits) * STRIP
        groups = (2 * pair + matrix) * BLOCKS
        for BITS in tl.static_range(2, 5):
            if bits == BITS:
                for block in tl.range(BLOCKS, num_stages=STAGES):
                    at = block * (_RECORD // _TILE * BITS * TILE)
                    values = decode(codes + at, ATOM, BITS * TILE, TILE_N, BITS)
                    total = _accumulate(total, x, units, groups + block, has_row, values)
    n = first + tl.arange(0, TILE_N)[:, None]
    tl.store(out + pair[None, :].to(tl.int64) * WIDTH + n, total, has_row[None, :])


@triton.jit(do_not_specialize=["pairs"])
def qsrt_activate_kernel(
    out: tl.tensor,
    units: tl.tensor,
    chosen: tl.tensor,
    products: tl.tensor,
    channel_scales: tl.tensor,
    pairs: tl.tensor,
    A8: tl.constexpr,
    KIND: tl.constexpr,
    EXPERTS: tl.constexpr,
    RECORDS: tl.constexpr,
) -> None:
    """Finishes gate and up, and makes each pair's inputs to down."""
    groups = tl.program_id(0) * _GROUPS + tl.arange(0, _GROUPS)[:, None]
    pair, record = groups // RECORDS, groups % RECORDS
    expert = tl.load(chosen + pair, pair < pairs, EXPERTS)
    taken, own, scales = expert < EXPERTS, groups + pair * RECORDS, expert * 3 * RECORDS + record
    gate = _hadamard(_load_groups(products, own, taken))
    gate *= _load_groups(channel_scales, scales, taken)
    up = _hadamard(_load_groups(products, own + RECORDS, taken))
    up *= _load_groups(channel_scales, scales + RECORDS, taken)
    values = activation(gate, KIND) * up * _load_groups(channel_scales, scales + 2 * RECORDS, taken)
    _store_groups(out, units, groups, _hadamard(values), taken, A8)


@triton.jit
def qsrt_output_kernel(
    out: tl.tensor,
    products: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    hidden_scales: tl.tensor,
    ADD: tl.constexpr,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    BLOCKS: tl.constexpr,
    TILE_A: tl.constexpr,
) -> None:
    """Finishes down, and sums a token's experts."""
    token, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if tl.load(chosen + token * ACTIVE) > EXPERTS:
        return
    place = tl.arange(0, TILE_A)[:, None]
    pair, has_pair = token * ACTIVE + place, place < ACTIVE
    expert = tl.load(chosen + pair, has_pair, 0)
    has_pair &= expert < EXPERTS
    values = _hadamard(_load_groups(products, pair * BLOCKS + block, has_pair))
    values *= _load_groups(hidden_scales, (expert * 3 + 2) * BLOCKS + block, has_pair)
    total = tl.sum(values * tl.load(weights + pair, has_pair, 0.0), 0)
    out += (token * BLOCKS + block) * _RECORD + tl.arange(0, _RECORD)
    if ADD:
        total += tl.load(out).to(tl.float32)
    tl.store(out, total)


def _choose_tile(x: Tensor, shape: ExpertShape, deterministic: bool) -> Tile:
    if x.dtype == torch.float32:
        return _FLOAT32
    # Warm-up doesn't run the largest steps, so the tile shape must stop changing well below them.
    short = len(x) < MANY_TOKENS and tiles(len(x) * shape.active, shape.count) <= _SHORT.rows
    return _SHORT if short and not deterministic else _TALL


def mix(
    launch: Launcher,
    out: Tensor,
    x: Tensor,
    experts: QsrtExperts,
    call: CodedCall,
    scratch: QsrtScratch,
    deterministic: bool,
) -> None:
    shape, own, tile = experts.shape, experts.weights, _choose_tile(x, experts.shape, deterministic)
    pairs, blocks, records = (
        len(x) * shape.active,
        shape.hidden // RECORD,
        shape.intermediate // RECORD,
    )
    inputs, chosen, products = (scratch.inputs, scratch.units), scratch.chosen, scratch.products
    by_token = {"EXPERTS": shape.count, "ACTIVE": shape.active, "BLOCKS": blocks}

    def multiply(outputs: int, down: bool) -> None:
        launch(
            qsrt_product_kernel,
            (most_tiles(pairs, shape, tile.rows) * (outputs // tile.outputs),),
            *(products, *inputs, own.codes, own.uneven, scratch.starts, scratch.order),
            DOWN=down,
            EXPERTS=shape.count,
            BLOCKS=blocks,
            RECORDS=records,
            TILE_E=padded(shape.count),
            TILE_R=padded(records // 2),
            TILE_M=tile.rows,
            TILE_N=tile.outputs,
            STAGES=tile.stages,
            num_warps=tile.warps,
        )

    launch(
        qsrt_input_kernel,
        (tiles(pairs * 2 * blocks, _GROUPS.value),),
        *(*inputs, chosen, x, own.hidden_scales, call.choices, call.in_prompt, pairs),
        A8=call.a8,
        **by_token,
    )
    group(launch, scratch.starts, scratch.order, chosen, pairs, shape.count)
    multiply(2 * shape.intermediate, down=False)
    launch(
        qsrt_activate_kernel,
        (tiles(pairs * records, _GROUPS.value),),
        *(*inputs, chosen, products, own.channel_scales, pairs),
        A8=call.a8,
        KIND=shape.activation,
        EXPERTS=shape.count,
        RECORDS=records,
    )
    multiply(shape.hidden, down=True)
    launch(
        qsrt_output_kernel,
        (len(x), blocks),
        *(out, products, chosen, call.weights, own.hidden_scales),
        ADD=call.add,
        TILE_A=triton.next_power_of_2(shape.active),
        **by_token,
    )
