"""W8A8: inputs are rounded to FP8, and multiplied by FP8 weights on the FP8 tensor cores.

Each token has a scale for each block of 128 inputs, so its codes depend on no other token. Each
block's sum is scaled and added in float32, since Hopper's FP8 tensor cores keep fewer bits.

The weights stay in their `Packed` layout, which permutes the columns of a block. The inputs' codes
are written in that same order, so both operands reach the tensor cores as they lie in memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.gpu import packed
from tailrace.kernels.gpu.decoding import BLOCK, load_factor
from tailrace.kernels.gpu.device import Device
from tailrace.kernels.gpu.launcher import Launcher, tiles
from tailrace.kernels.gpu.matrix import Matrix
from tailrace.kernels.gpu.packed import Packed
from tailrace.kernels.interface import CaptureError

_OLDEST_CAPABILITY = 89
# Up to here a product waits for its weights either way, so rounding would only cost a launch.
_FEW_ROWS = 64
_LARGEST = tl.constexpr(448.0)
_TINY = tl.constexpr(1e-30)
_ROUNDED = 16  # Rows that a program rounds.
_BLOCK_BYTES = packed.BLOCK + 4  # Codes and their scale.


def _suits(device: Device, matrix: Packed) -> bool:
    layout = matrix.layout
    one_scale = layout.factors == [layout.scale] and layout.scale.values == 1
    fits = matrix.form.fp8_inputs and one_scale and matrix.order is None
    return fits and device.capability >= _OLDEST_CAPABILITY


def rounds(
    device: Device, matrix: Matrix | Packed, x: Tensor, rows: int, deterministic: bool
) -> bool:
    """Whether a product of so many rows, of `x`'s type, rounds them to FP8."""
    wanted = (deterministic or rows > _FEW_ROWS) and x.itemsize == 2
    return wanted and isinstance(matrix, Packed) and _suits(device, matrix)


def scratch_needed(device: Device, matrix: Packed) -> int:
    """In 16-bit elements, for each row of one part's inputs."""
    return matrix.layout.blocks * _BLOCK_BYTES // 2 if _suits(device, matrix) else 0


def round_trip(x: Tensor) -> Tensor:
    """The float32 values that `round_inputs` makes of `x`, computed in plain torch."""
    blocks = functional.pad(x.float(), (0, -x.shape[-1] % packed.BLOCK))
    blocks = torch.unflatten(blocks, -1, (-1, packed.BLOCK))
    top = blocks.abs().amax(-1, keepdim=True).clamp_min(_TINY.value)
    # A number over a tensor is computed by a reciprocal, which would break ties in other ways.
    codes = (blocks * (torch.full_like(top, _LARGEST.value) / top)).to(torch.float8_e4m3fn)
    values: Tensor = codes.float() * (top / _LARGEST.value)
    return values.flatten(-2)[..., : x.shape[-1]]


@triton.jit(do_not_specialize=["rows"])
def round_inputs_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    m = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    block, k = tl.program_id(1), tl.arange(0, BLOCK)[None, :]
    i = block * BLOCK + k
    values = tl.load(x + m * INPUTS + i, (m < rows) & (i < INPUTS), 0.0).to(tl.float32)
    top = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), _TINY)
    rounded = (values * tl.div_rn(tl.full(top.shape, _LARGEST, tl.float32), top)).to(tl.float8e4nv)
    # From [pairs of runs, a pair's runs, places, a place's columns] to the order of packed bytes.
    rounded = tl.permute(tl.reshape(rounded, (TILE, 4, 2, 8, 2)), (0, 3, 1, 4, 2))
    tl.store(codes + m * tl.cdiv(INPUTS, BLOCK) * BLOCK + i, rounded.reshape(TILE, BLOCK), m < rows)
    tl.store(scales + block * rows + m, top * (1 / _LARGEST), m < rows)


def round_inputs(launch: Launcher, x: Tensor, scratch: Tensor) -> tuple[Tensor, Tensor]:
    """Returns codes [rows, blocks * BLOCK] and scales [blocks, rows], which lie in `scratch`."""
    (rows, inputs), memory = x.shape, scratch.view(torch.uint8)
    blocks = tiles(inputs, packed.BLOCK)
    start, end = rows * blocks * packed.BLOCK, rows * blocks * _BLOCK_BYTES
    if end > len(memory):
        raise CaptureError(f"no scratch was reserved to round {rows} rows of {inputs} inputs")
    codes = memory[:start].view(torch.float8_e4m3fn).view(rows, -1)
    scales = memory[start:end].view(torch.float32).view(blocks, rows)
    grid = tiles(rows, _ROUNDED), blocks
    launch(round_inputs_kernel, grid, codes, scales, x, rows, INPUTS=inputs, TILE=_ROUNDED)
    return codes, scales


@triton.jit
def multiply_rounded(
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    m: tl.tensor,
    has_row: tl.tensor,
    words: tl.tensor,
    n: tl.tensor,
    has_output: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    LAYOUT: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Like `multiply_blocks`, for rows `m` [rows, 1] of what `round_inputs` returned."""
    SCALE: tl.constexpr = LAYOUT.scale
    BY_BLOCK: tl.constexpr = SCALE.blocks < LAYOUT.blocks
    k, n, has_output = tl.arange(0, BLOCK)[None, :], tl.trans(n), tl.trans(has_output)
    weights = (words + LAYOUT.low.start).to(tl.pointer_type(tl.float8e4nv))
    codes += m * (LAYOUT.blocks * BLOCK)
    # Triton 3.6 has every thread repeat a load that has fewer values than the program has threads.
    scales, has_scale = tl.broadcast_to(scales + tl.trans(m), (2, m.shape[0])), tl.trans(has_row)
    total = tl.zeros((n.shape[0], m.shape[0]), tl.float32)
    # Unless the loop itself has a number of stages, only a product's operands are loaded ahead.
    for block in tl.range(first, end, num_stages=STAGES):
        own = tl.load(weights + (block * LAYOUT.outputs + n) * BLOCK + k, has_output, 0.0)
        x = tl.load(codes + block * BLOCK + k, has_row, 0.0)
        scale = tl.load(scales + block * rows, has_scale, 0.0)
        scale = tl.broadcast_to(scale[None, :, :], (n.shape[0] // 2, 2, m.shape[0]))
        scale = tl.reshape(scale, total.shape)
        if BY_BLOCK:
            scale *= load_factor(words, n, has_output, block, LAYOUT.outputs, SCALE)
        total = tl.fma(tl.dot(own, tl.trans(x)), scale, total)
    if not BY_BLOCK:
        total *= load_factor(words, n, has_output, 0, LAYOUT.outputs, SCALE)
    return tl.trans(total)
