"""Trellis-coded experts as two grouped matmuls, which decode each block as they multiply by it.

(Token, expert) pairs are grouped as in experts.py. A program of the first matmul computes one whole
atom, so it can also activate, rotate and quantize the inputs of the second.
"""

from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels import trellis
from tailrace.kernels.gpu.elementwise import activation
from tailrace.kernels.gpu.experts import MANY_TOKENS, find_tile, group, most_tiles
from tailrace.kernels.gpu.launcher import Launcher, padded, tiles
from tailrace.kernels.gpu.linear import product
from tailrace.kernels.interface import CodedCall, ExpertShape
from tailrace.kernels.trellis import CodedWeights

_ATOM, _STREAMS = tl.constexpr(trellis.ATOM), tl.constexpr(trellis.STREAMS)
_SHORT, _TALL = 16, 64


@dataclass(frozen=True, slots=True)
class CodedExperts:
    """One layer's trellis-coded experts on the GPU."""

    shape: ExpertShape
    weights: CodedWeights  # In the package's own layout.
    tables: Tensor  # [2, 16] int8: coarse, then fine

    @classmethod
    def pack(cls, shape: ExpertShape, weights: CodedWeights, device: torch.device) -> Self:
        parts = {field.name: getattr(weights, field.name) for field in fields(weights)}
        moved = {
            name: part.contiguous().to(device, copy=True)
            for name, part in parts.items()
            if isinstance(part, Tensor)
        }
        tables = torch.tensor([weights.code.coarse, weights.code.fine], dtype=torch.int8)
        return cls(shape, replace(weights, **moved), tables.to(device))  # type: ignore[arg-type]


def _sizes(tokens: int, shape: ExpertShape) -> tuple[int, ...]:
    pairs, atom = tokens * shape.active, trellis.ATOM
    blocks, atoms = tiles(shape.hidden, atom), tiles(shape.intermediate, atom)
    inputs, activated = tokens * blocks, pairs * atoms
    listed = shape.count + 1, pairs, pairs
    return *listed, inputs * atom, activated * atom, inputs, activated, pairs * blocks * atom


@dataclass(frozen=True, slots=True)
class CodedScratch:
    """The scratch of `mix`. Buffers are flat, since experts of several shapes may share them."""

    starts: Tensor
    order: Tensor
    chosen: Tensor  # [pairs]: each pair's expert, or the expert count if the pair is skipped
    inputs: Tensor  # [tokens * padded], or as many bytes of int8
    activated: Tensor  # [pairs * intermediate], likewise
    input_units: Tensor  # The scale of each int8 group.
    activated_units: Tensor
    reduced: Tensor  # [pairs * padded]: unscaled, so it may overflow float16

    @classmethod
    def allocate(cls, tokens: int, shapes: Collection[ExpertShape], like: Tensor) -> Self:
        sizes = zip(*(_sizes(tokens, shape) for shape in shapes), strict=True)
        dtypes = [torch.int32] * 3 + [like.dtype] * 2 + [torch.float32] * 3
        return cls(*(like.new_zeros(max(n), dtype=t) for n, t in zip(sizes, dtypes, strict=True)))

    def holds(self, tokens: int, shape: ExpertShape) -> bool:
        buffers = (getattr(self, field.name) for field in fields(self))
        return all(n <= len(x) for n, x in zip(_sizes(tokens, shape), buffers, strict=True))


@triton.jit
def _sylvester() -> tl.tensor:
    """The Hadamard matrix of order 32. Those of lower orders are its top left corners."""
    both = tl.arange(0, _ATOM)[:, None] & tl.arange(0, _ATOM)[None, :]
    both ^= both >> 4
    both ^= both >> 2
    both ^= both >> 1
    return 1.0 - 2.0 * (both & 1).to(tl.float32)


@triton.jit
def _rotate(run: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """`run` is [32, 32], and zero beyond its first SIZE values."""
    signs, zeros = _sylvester(), tl.zeros_like(run)
    return product(signs, product(run, signs, zeros), zeros) * SIZE**-0.5


@triton.jit
def _store_groups(
    out: tl.tensor, units: tl.tensor, groups: tl.tensor, x: tl.tensor, has_group: tl.tensor
) -> None:
    """Stores each row of `x` as the group of 32 that `groups` [rows, 1] names.

    With `units`, the group is quantized to int8, and its scale is stored there.
    """
    if units is not None:
        unit = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True) / 127, 1e-30)
        # A maximum may skip a NaN, which must not become an ordinary number.
        tl.store(units + groups, unit + tl.sum(x * 0.0, 1, keep_dims=True), has_group)
        x = tl.floor(x / unit + 0.5)
    tl.store(out + groups * _ATOM + tl.arange(0, _ATOM)[None, :], x, has_group)


@triton.jit
def _decode(
    block: tl.tensor, block_number: tl.tensor, tables: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """Decodes one block into levels [inputs, outputs].

    The preceding block of its streams must lie just before it in memory.
    """
    at = block + tl.arange(0, _STREAMS)
    follows = tl.zeros((_STREAMS,), tl.int32) < block_number
    # Each stream's last two bytes from the preceding block, then its bytes from this one.
    stream = tl.load(at - 2 * _STREAMS, follows, 0).to(tl.int64)
    stream |= tl.load(at - _STREAMS, follows, 0).to(tl.int64) << 8
    for byte in tl.static_range(BITS):
        stream |= tl.load(at + byte * _STREAMS).to(tl.int64) << 16 + 8 * byte
    shifts = (tl.arange(0, 8)[None, :, None] + 1) * BITS + 4
    window = (tl.reshape(stream, (_ATOM, 1, 4)) >> shifts).to(tl.int32)
    if BITS == 4:  # trellis.TAPS, without the masks that the final `& 15` makes redundant.
        coarse, fine = (window >> 8) + 2 * (window >> 4) + window, window >> 4
    else:
        second, third = window >> 6 & 7, window >> 3 & 7
        coarse, fine = 2 * ((window >> 9) + 2 * third + window) + second, second + third
    levels = tl.load(tables + (coarse & 15)) + tl.load(tables + 16 + (fine & 15))
    return tl.trans(tl.reshape(levels, (_ATOM, _ATOM)))


@triton.jit
def _multiply(
    total: tl.tensor,
    x: tl.tensor,
    units: tl.tensor,
    groups: tl.tensor,
    has_row: tl.tensor,
    levels: tl.tensor,
) -> tl.tensor:
    a = tl.load(x + groups * _ATOM + tl.arange(0, _ATOM)[None, :], has_row, 0)
    if units is None:
        total = product(a, levels.to(a.dtype), total)
    else:
        exact = tl.dot(a, levels, out_dtype=tl.int32)
        total += exact.to(tl.float32) * tl.load(units + groups, has_row, 0.0)
    return total


@triton.jit
def coded_input_kernel(
    out: tl.tensor,
    units: tl.tensor,
    chosen: tl.tensor,
    x: tl.tensor,
    scales: tl.tensor,
    choices: tl.tensor,
    in_prompt: tl.tensor,
    HIDDEN: tl.constexpr,
    ROTATION: tl.constexpr,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
) -> None:
    token, run = tl.program_id(0).to(tl.int64), tl.program_id(1)
    within = tl.arange(0, _ATOM)[:, None]
    block, has_block = run * (ROTATION // _ATOM) + within, within < ROTATION // _ATOM
    i = block * _ATOM + tl.arange(0, _ATOM)[None, :]
    values = tl.load(x + token * HIDDEN + i, has_block & (i < HIDDEN), 0.0).to(tl.float32)
    values = _rotate(values * tl.load(scales + i, has_block, 0.0), ROTATION)
    _store_groups(out, units, token * tl.cdiv(HIDDEN, _ATOM) + block, values, has_block)
    if run == 0:
        for place in tl.static_range(ACTIVE):
            expert = 0 if choices is None else tl.load(choices + token * ACTIVE + place)
            if in_prompt is not None:
                taken = tl.load(in_prompt + token) == (1 if units is None else 0)
                expert = tl.where(taken, expert, EXPERTS + 1)  # EXPERTS is another rank's.
            tl.store(chosen + token * ACTIVE + place, expert)


@triton.jit
def coded_expand_kernel(
    out: tl.tensor,
    out_units: tl.tensor,
    x: tl.tensor,
    units: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    codes: tl.tensor,
    tables: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    ACTIVE: tl.constexpr,
    KIND: tl.constexpr,
    EXPERTS: tl.constexpr,
    ATOMS: tl.constexpr,
    MATRICES: tl.constexpr,
    BLOCKS: tl.constexpr,
    BITS: tl.constexpr,
    TILE_E: tl.constexpr,
    TILE_M: tl.constexpr,
) -> None:
    expert, tile = find_tile(starts, tl.program_id(0) // ATOMS, EXPERTS, TILE_E, TILE_M)
    if expert >= EXPERTS:
        return
    m = tl.load(starts + expert) + tile * TILE_M + tl.arange(0, TILE_M)[:, None]
    has_row = m < tl.load(starts + expert + 1)
    pair, atom = tl.load(order + m, has_row, 0).to(tl.int64), tl.program_id(0) % ATOMS
    first = (expert * ATOMS + atom) * MATRICES

    gate, up = tl.zeros((TILE_M, _ATOM), tl.float32), tl.zeros((TILE_M, _ATOM), tl.float32)
    for block in range(BLOCKS):
        at, groups = codes + (first * BLOCKS + block) * BITS * _STREAMS, pair // ACTIVE * BLOCKS
        gate = _multiply(gate, x, units, groups + block, has_row, _decode(at, block, tables, BITS))
        if MATRICES == 3:
            levels = _decode(at + BLOCKS * BITS * _STREAMS, block, tables, BITS)
            up = _multiply(up, x, units, groups + block, has_row, levels)

    channel = tl.arange(0, _ATOM)[None, :]
    scales += first * _ATOM + channel
    gate *= tl.load(scales)
    if biases is not None:
        biases += (expert * ATOMS + atom) * (MATRICES - 1) * _ATOM + channel
        gate += tl.load(biases)
    activated = activation(gate, KIND)
    if MATRICES == 3:
        up *= tl.load(scales + _ATOM)
        activated *= up if biases is None else up + tl.load(biases + _ATOM)
    activated *= tl.load(scales + (MATRICES - 1) * _ATOM) * _ATOM**-0.5
    rotated = product(activated, _sylvester(), tl.zeros_like(activated))
    _store_groups(out, out_units, pair * ATOMS + atom, rotated, has_row)


@triton.jit
def coded_reduce_kernel(
    out: tl.tensor,
    x: tl.tensor,
    units: tl.tensor,
    codes: tl.tensor,
    tables: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    EXPERTS: tl.constexpr,
    ATOMS: tl.constexpr,
    MATRICES: tl.constexpr,
    BLOCKS: tl.constexpr,
    BITS: tl.constexpr,
    TILE_E: tl.constexpr,
    TILE_M: tl.constexpr,
) -> None:
    expert, tile = find_tile(starts, tl.program_id(0) // BLOCKS, EXPERTS, TILE_E, TILE_M)
    if expert >= EXPERTS:
        return
    m = tl.load(starts + expert) + tile * TILE_M + tl.arange(0, TILE_M)[:, None]
    has_row = m < tl.load(starts + expert + 1)
    pair, block = tl.load(order + m, has_row, 0).to(tl.int64), tl.program_id(0) % BLOCKS
    total = tl.zeros((TILE_M, _ATOM), tl.float32)
    for atom in range(ATOMS):
        last = (expert * ATOMS + atom + 1) * MATRICES - 1
        levels = _decode(codes + (last * BLOCKS + block) * BITS * _STREAMS, block, tables, BITS)
        total = _multiply(total, x, units, pair * ATOMS + atom, has_row, levels)
    tl.store(out + (pair * BLOCKS + block) * _ATOM + tl.arange(0, _ATOM)[None, :], total, has_row)


@triton.jit
def coded_output_kernel(
    out: tl.tensor,
    reduced: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    ADD: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROTATION: tl.constexpr,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    if tl.load(chosen + token * ACTIVE) > EXPERTS:
        return
    within = tl.arange(0, _ATOM)[:, None] * _ATOM + tl.arange(0, _ATOM)[None, :]
    i, in_run = tl.program_id(1) * ROTATION + within, within < ROTATION
    total = tl.zeros((_ATOM, _ATOM), tl.float32)
    for place in tl.static_range(ACTIVE):
        pair = token * ACTIVE + place
        held = in_run & (tl.load(chosen + pair) < EXPERTS)
        result = tl.load(reduced + pair * tl.cdiv(HIDDEN, _ATOM) * _ATOM + i, held, 0.0)
        total += result if weights is None else result * tl.load(weights + pair)
    total = _rotate(total, ROTATION) * tl.load(scales + i, in_run, 0.0)
    if bias is not None:
        total += tl.load(bias + i, in_run, 0.0)
    if ADD:
        total += tl.load(out + token * HIDDEN + i, in_run & (i < HIDDEN), 0.0).to(tl.float32)
    tl.store(out + token * HIDDEN + i, total, in_run & (i < HIDDEN))


def mix(
    launch: Launcher,
    out: Tensor,
    x: Tensor,
    experts: CodedExperts,
    call: CodedCall,
    scratch: CodedScratch,
    deterministic: bool,
) -> None:
    shape, own, chosen = experts.shape, experts.weights, scratch.chosen
    _, atoms, matrices, blocks, bits, _ = own.codes.shape
    pairs, rotation = len(x) * shape.active, trellis.rotation_size(len(own.input_scales))
    inputs: tuple[Tensor, Tensor | None] = scratch.inputs, None
    activated: tuple[Tensor, Tensor | None] = scratch.activated, None
    if call.a8:
        inputs = scratch.inputs.view(torch.int8), scratch.input_units
        activated = scratch.activated.view(torch.int8), scratch.activated_units
    # Warm-up doesn't run the largest steps, so the tile shape must stop changing well below them.
    short = len(x) < MANY_TOKENS and tiles(pairs, shape.count) <= _SHORT
    rows = _SHORT if short and not deterministic else _TALL
    runs, row_tiles = (len(x), len(own.input_scales) // rotation), most_tiles(pairs, shape, rows)
    by_token = {"HIDDEN": shape.hidden, "ROTATION": rotation}
    by_token |= {"EXPERTS": shape.count, "ACTIVE": shape.active}
    by_tile = {"EXPERTS": shape.count, "ATOMS": atoms, "MATRICES": matrices, "BLOCKS": blocks}
    by_tile |= {"BITS": bits, "TILE_E": padded(shape.count), "TILE_M": rows}
    code = own.codes, experts.tables, scratch.starts, scratch.order

    launch(
        coded_input_kernel,
        runs,
        *(*inputs, chosen, x, own.input_scales, call.choices, call.in_prompt),
        **by_token,
    )
    group(launch, scratch.starts, scratch.order, chosen, pairs, shape.count)
    launch(
        coded_expand_kernel,
        (row_tiles * atoms,),
        *(*activated, *inputs, own.scales, own.biases, *code),
        ACTIVE=shape.active,
        KIND=shape.activation,
        **by_tile,
    )
    launch(
        coded_reduce_kernel, (row_tiles * blocks,), scratch.reduced, *activated, *code, **by_tile
    )
    launch(
        coded_output_kernel,
        runs,
        *(out, scratch.reduced, chosen, call.weights, own.output_scales, own.output_bias),
        ADD=call.add,
        **by_token,
    )
