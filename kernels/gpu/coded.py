"""Trellis-coded experts as two grouped matmuls, which decode each block as they multiply by it.

(Token, expert) pairs are grouped as in experts.py. A program of the first matmul computes whole
atoms, so it can also activate, rotate and quantize the inputs of the second.

With `a8`, activations are rounded to int8 values but stay floats. Scaling the int8 tensor cores'
sums for each group of 32 inputs would take more instructions than making floats of the levels.
"""

from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from typing import Self, cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels import trellis
from tailrace.kernels.gpu import coded_layout
from tailrace.kernels.gpu.coded_decoding import Codebook, input_order, multiply_steps
from tailrace.kernels.gpu.coded_layout import DeviceCodes
from tailrace.kernels.gpu.elementwise import activation
from tailrace.kernels.gpu.experts import MANY_TOKENS, find_tile, group, most_tiles
from tailrace.kernels.gpu.launcher import Launcher, padded, tiles
from tailrace.kernels.gpu.linear import product
from tailrace.kernels.interface import CodedCall, ExpertShape
from tailrace.kernels.trellis import CodedWeights

_ATOM, _OUTPUTS = tl.constexpr(trellis.ATOM), tl.constexpr(coded_layout.OUTPUTS)
_RUNS = tl.constexpr(coded_layout.RUNS)
_SHORT, _TALL = 16, 64
_PROGRAMS = 256  # About two for each multiprocessor of a large GPU.
_MOST_SPLITS, _FEWEST_STEPS = 8, 4


@dataclass(frozen=True, slots=True)
class CodedExperts:
    """One layer's trellis-coded experts on the GPU."""

    shape: ExpertShape
    weights: CodedWeights  # `codes` stands in for the package's, so the reference can read it.
    codes: DeviceCodes
    codebook: Codebook

    @classmethod
    def pack(cls, shape: ExpertShape, weights: CodedWeights, device: torch.device) -> Self:
        parts = {field.name: getattr(weights, field.name) for field in fields(weights)}
        codes = DeviceCodes.pack(parts.pop("codes"), device)
        moved = {
            name: part.contiguous().to(device, copy=True)
            for name, part in parts.items()
            if isinstance(part, Tensor)
        }
        own = replace(weights, codes=cast(Tensor, codes), **moved)  # type: ignore[arg-type]
        return cls(shape, own, codes, Codebook.of(weights.code))


def _most_short(shape: ExpertShape) -> int:
    """The most tokens that take the short tile.

    Warm-up doesn't run the largest steps, so the tile shape must stop changing well below them.
    """
    return min(MANY_TOKENS - 1, _SHORT * shape.count // shape.active)


def _splits(shape: ExpertShape) -> int:
    """The programs that share the inputs of a short tile of the down projection."""
    programs = shape.active * tiles(shape.hidden, coded_layout.OUTPUTS)
    steps = tiles(shape.intermediate, coded_layout.RUNS * trellis.ATOM)
    return max(1, min(_MOST_SPLITS, _PROGRAMS // programs, steps // _FEWEST_STEPS))


def _sizes(tokens: int, shape: ExpertShape) -> tuple[int, ...]:
    pairs, atom = tokens * shape.active, trellis.ATOM
    hidden, intermediate = tiles(shape.hidden, atom) * atom, tiles(shape.intermediate, atom) * atom
    sums = max(tokens, min(tokens, _most_short(shape)) * _splits(shape)) * shape.active
    return shape.count + 1, pairs, pairs, tokens * hidden, pairs * intermediate, sums * hidden


@dataclass(frozen=True, slots=True)
class CodedScratch:
    """The scratch of `mix`. Buffers are flat, since experts of several shapes may share them."""

    starts: Tensor
    order: Tensor
    chosen: Tensor  # [pairs]: each pair's expert, or the expert count or more if it is skipped
    inputs: Tensor  # [tokens * padded]
    activated: Tensor  # [pairs * intermediate]
    reduced: Tensor  # [pairs * splits * padded]: unscaled, so it may overflow float16

    @classmethod
    def allocate(cls, tokens: int, shapes: Collection[ExpertShape], like: Tensor) -> Self:
        sizes = zip(*(_sizes(tokens, shape) for shape in shapes), strict=True)
        dtypes = [torch.int32] * 3 + [like.dtype] * 2 + [torch.float32]
        return cls(*(like.new_zeros(max(n), dtype=t) for n, t in zip(sizes, dtypes, strict=True)))

    def holds(self, tokens: int, shape: ExpertShape) -> bool:
        buffers = (getattr(self, field.name) for field in fields(self))
        return all(n <= len(x) for n, x in zip(_sizes(tokens, shape), buffers, strict=True))


@triton.jit
def _sylvester(columns: tl.tensor) -> tl.tensor:
    """Columns of the Hadamard matrix of order 32, whose top left corners are the lower orders."""
    both = tl.arange(0, _ATOM)[:, None] & columns[None, :]
    both ^= both >> 4
    both ^= both >> 2
    both ^= both >> 1
    return 1.0 - 2.0 * (both & 1).to(tl.float32)


@triton.jit
def _rotate(run: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """`run` is [32, 32], and zero beyond its first SIZE values. `columns` orders the result's."""
    zeros = tl.zeros_like(run)
    by_block = product(run, _sylvester(columns), zeros)
    return product(_sylvester(tl.arange(0, _ATOM)), by_block, zeros) * SIZE**-0.5


@triton.jit
def _store_groups(
    out: tl.tensor, groups: tl.tensor, x: tl.tensor, has_group: tl.tensor, A8: tl.constexpr
) -> None:
    """Stores each row of `x` as the group of 32 that `groups` [rows, 1] names."""
    if A8:
        unit = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True) / 127, 1e-30)
        x = tl.floor(x / unit + 0.5) * unit
    tl.store(out + groups * _ATOM + tl.arange(0, _ATOM)[None, :], x, has_group)


@triton.jit
def coded_input_kernel(
    out: tl.tensor,
    chosen: tl.tensor,
    x: tl.tensor,
    scales: tl.tensor,
    choices: tl.tensor,
    in_prompt: tl.tensor,
    A8: tl.constexpr,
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
    values = _rotate(values * tl.load(scales + i, has_block, 0.0), input_order(), ROTATION)
    _store_groups(out, token * tl.cdiv(HIDDEN, _ATOM) + block, values, has_block, A8)
    if run == 0:
        for place in tl.static_range(ACTIVE):
            expert = 0 if choices is None else tl.load(choices + token * ACTIVE + place)
            if in_prompt is not None:
                taken = tl.load(in_prompt + token) == (0 if A8 else 1)
                expert = tl.where(taken, expert, EXPERTS + 1)  # EXPERTS is another rank's.
            tl.store(chosen + token * ACTIVE + place, expert)


@triton.jit
def _scaled(
    sums: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    atom: tl.tensor,
    MATRIX: tl.constexpr,
    MATRICES: tl.constexpr,
) -> tl.tensor:
    """The results of an atom's gate or up projection. `atom` counts those of earlier experts."""
    channel = tl.arange(0, _ATOM)[None, :]
    sums *= tl.load(scales + (atom * MATRICES + MATRIX) * _ATOM + channel)
    if biases is not None:
        sums += tl.load(biases + (atom * (MATRICES - 1) + MATRIX) * _ATOM + channel)
    return sums


@triton.jit
def coded_expand_kernel(
    out: tl.tensor,
    x: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    words: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    A8: tl.constexpr,
    ACTIVE: tl.constexpr,
    KIND: tl.constexpr,
    MATRICES: tl.constexpr,
    EXPERTS: tl.constexpr,
    ATOMS: tl.constexpr,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
    CODE: tl.constexpr,
    TILE_E: tl.constexpr,
    TILE_M: tl.constexpr,
) -> None:
    """A program takes one atom's gate and up, or two atoms that have no gate."""
    tile, column = tl.program_id(0) // (WIDTH // _OUTPUTS), tl.program_id(0) % (WIDTH // _OUTPUTS)
    expert, tile = find_tile(starts, tile, EXPERTS, TILE_E, TILE_M)
    if expert >= EXPERTS:
        return
    m = tl.load(starts + expert) + tile * TILE_M + tl.arange(0, TILE_M)[:, None]
    has_row = m < tl.load(starts + expert + 1)
    pair = tl.load(order + m, has_row, 0).to(tl.int64)
    STEPS: tl.constexpr = (BLOCKS + _RUNS - 1) // _RUNS
    INPUTS: tl.constexpr = BLOCKS * _ATOM
    words += expert * (STEPS * CODE.bits * WIDTH * 4)
    inputs, n = x + pair // ACTIVE * INPUTS, column * _OUTPUTS + tl.arange(0, _OUTPUTS)[:, None]
    total = multiply_steps(inputs, has_row, words, n, 0, STEPS, INPUTS, WIDTH, False, CODE)
    sums = tl.split(tl.permute(tl.reshape(total, (TILE_M, 2, _ATOM)), (0, 2, 1)))

    TAKEN: tl.constexpr = 1 if MATRICES == 3 else 2
    for half in tl.static_range(TAKEN):
        atom = column * TAKEN + half
        own = expert * ATOMS + tl.minimum(atom, ATOMS - 1)
        activated = activation(_scaled(sums[half], scales, biases, own, 0, MATRICES), KIND)
        if MATRICES == 3:
            activated *= _scaled(sums[1], scales, biases, own, 1, MATRICES)
        activated = _scaled(activated * _ATOM**-0.5, scales, None, own, MATRICES - 1, MATRICES)
        rotated = product(activated, _sylvester(input_order()), tl.zeros_like(activated))
        _store_groups(out, pair * ATOMS + atom, rotated, has_row & (atom < ATOMS), A8)


@triton.jit
def coded_reduce_kernel(
    out: tl.tensor,
    x: tl.tensor,
    words: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    SPLITS: tl.constexpr,
    EXPERTS: tl.constexpr,
    ATOMS: tl.constexpr,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
    CODE: tl.constexpr,
    TILE_E: tl.constexpr,
    TILE_M: tl.constexpr,
) -> None:
    tile, column = tl.program_id(0) // (WIDTH // _OUTPUTS), tl.program_id(0) % (WIDTH // _OUTPUTS)
    expert, tile = find_tile(starts, tile, EXPERTS, TILE_E, TILE_M)
    if expert >= EXPERTS:
        return
    m = tl.load(starts + expert) + tile * TILE_M + tl.arange(0, TILE_M)[:, None]
    has_row = m < tl.load(starts + expert + 1)
    pair, split = tl.load(order + m, has_row, 0).to(tl.int64), tl.program_id(1)
    STEPS: tl.constexpr = (ATOMS + _RUNS - 1) // _RUNS
    INPUTS: tl.constexpr = ATOMS * _ATOM
    words += expert * (STEPS * CODE.bits * WIDTH * 4)
    first, end = split * STEPS // SPLITS, (split + 1) * STEPS // SPLITS
    inputs, n = x + pair * INPUTS, column * _OUTPUTS + tl.arange(0, _OUTPUTS)
    total = multiply_steps(
        inputs, has_row, words, n[:, None], first, end, INPUTS, WIDTH, True, CODE
    )
    at = out + (pair * SPLITS + split) * (BLOCKS * _ATOM) + n[None, :]
    tl.store(at, total, has_row & (n < BLOCKS * _ATOM)[None, :])


@triton.jit
def coded_output_kernel(
    out: tl.tensor,
    reduced: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    ADD: tl.constexpr,
    SPLITS: tl.constexpr,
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
        for split in tl.static_range(SPLITS):
            sums = reduced + (pair * SPLITS + split) * tl.cdiv(HIDDEN, _ATOM) * _ATOM
            result = tl.load(sums + i, held, 0.0)
            total += result if weights is None else result * tl.load(weights + pair)
    total = _rotate(total, tl.arange(0, _ATOM), ROTATION) * tl.load(scales + i, in_run, 0.0)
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
    shape, own, codes, chosen = experts.shape, experts.weights, experts.codes, scratch.chosen
    _, atoms, matrices, blocks, _, _ = codes.shape
    pairs, rotation = len(x) * shape.active, trellis.rotation_size(len(own.input_scales))
    short = len(x) <= _most_short(shape) and not deterministic
    rows, splits = (_SHORT, _splits(shape)) if short else (_TALL, 1)
    runs, row_tiles = (len(x), len(own.input_scales) // rotation), most_tiles(pairs, shape, rows)
    by_token = {"HIDDEN": shape.hidden, "ROTATION": rotation}
    by_token |= {"EXPERTS": shape.count, "ACTIVE": shape.active}
    by_tile = {"EXPERTS": shape.count, "ATOMS": atoms, "BLOCKS": blocks, "CODE": experts.codebook}
    by_tile |= {"TILE_E": padded(shape.count), "TILE_M": rows}
    by_tile |= {"num_stages": 1 if x.itemsize == 4 else 4 if short else 3}
    listed = scratch.starts, scratch.order

    launch(
        coded_input_kernel,
        runs,
        *(scratch.inputs, chosen, x, own.input_scales, call.choices, call.in_prompt),
        A8=call.a8,
        **by_token,
    )
    group(launch, *listed, chosen, pairs, shape.count)
    launch(
        coded_expand_kernel,
        (row_tiles * codes.expand.shape[3] // coded_layout.OUTPUTS,),
        *(scratch.activated, scratch.inputs, own.scales, own.biases, codes.expand, *listed),
        A8=call.a8,
        ACTIVE=shape.active,
        KIND=shape.activation,
        MATRICES=matrices,
        WIDTH=codes.expand.shape[3],
        **by_tile,
    )
    launch(
        coded_reduce_kernel,
        (row_tiles * codes.reduce.shape[3] // coded_layout.OUTPUTS, splits),
        *(scratch.reduced, scratch.activated, codes.reduce, *listed),
        SPLITS=splits,
        WIDTH=codes.reduce.shape[3],
        **by_tile,
    )
    launch(
        coded_output_kernel,
        runs,
        *(out, scratch.reduced, chosen, call.weights, own.output_scales, own.output_bias),
        ADD=call.add,
        SPLITS=splits,
        **by_token,
    )
