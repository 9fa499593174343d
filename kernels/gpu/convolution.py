"""The short causal convolution of recurrent layers. A row's state is [taps - 1, channels].

All tokens are convolved in parallel. The first few of a run read the row's old state, so the new
state is written by a second launch.
"""

import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.gpu.elementwise import activation
from tailrace.kernels.gpu.launcher import Launcher, tiles
from tailrace.kernels.gpu.rowwise import PADDING_ROW
from tailrace.kernels.interface import Batch
from tailrace.kernels.recurrent import Convolution

MAX_TAPS = 16  # The loop over taps is unrolled.
_TILE_TOKENS, _TILE_CHANNELS = 8, 256
_TILE_STATE = 4096


@triton.jit
def _count_earlier(
    rows: tl.tensor, token: tl.tensor, row: tl.tensor, live: tl.tensor, TAPS: tl.constexpr
) -> tl.tensor:
    """How many tokens of the same run precede each token, up to TAPS - 1."""
    earlier = token * 0
    for back in tl.static_range(1, TAPS):
        live &= tl.load(rows + token - back, live & (token >= back), -1) == row
        earlier += live.to(earlier.dtype)
    return earlier


@triton.jit
def _read(
    own_input: tl.tensor,
    x_stride: tl.tensor,
    state: tl.tensor,
    back: tl.tensor,
    earlier: tl.tensor,
    position: tl.tensor,
    wanted: tl.tensor,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """The input `back` tokens ago: from this step, or else from the row's state."""
    in_step = back <= earlier
    recent = tl.load(own_input - back * x_stride, wanted & in_step, 0.0).to(tl.float32)
    in_state = (back > earlier) & (position > earlier)
    saved = tl.load(state + (TAPS - 1 + earlier - back) * CHANNELS, wanted & in_state, 0.0)
    return tl.where(in_step, recent, saved)


@triton.jit(do_not_specialize=["rows", "positions", "tokens"])
def convolve_kernel(
    out: tl.tensor,
    out_stride: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    state: tl.tensor,
    state_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    KIND: tl.constexpr,
    TILE_T: tl.constexpr,
    TILE_C: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * TILE_T + tl.arange(0, TILE_T)).to(tl.int64)[:, None]
    channel = (tl.program_id(1) * TILE_C + tl.arange(0, TILE_C))[None, :]
    row, has_channel = tl.load(rows + token, token < tokens, PADDING_ROW), channel < CHANNELS
    live = row != PADDING_ROW
    position = tl.load(positions + token, live, 0)
    earlier = _count_earlier(rows, token, row, live, TAPS)
    x += token * x_stride + channel
    state += row.to(tl.int64) * state_stride + channel

    total, wanted = tl.zeros((TILE_T, TILE_C), tl.float32), live & has_channel
    for tap in tl.static_range(TAPS):
        seen = _read(x, x_stride, state, TAPS - 1 - tap, earlier, position, wanted, TAPS, CHANNELS)
        total = tl.fma(seen, tl.load(weight + tap * CHANNELS + channel, has_channel, 0.0), total)
    if bias is not None:
        total += tl.load(bias + channel, has_channel, 0.0)
    y = tl.where(live, activation(total, KIND), 0.0)
    tl.store(out + token * out_stride + channel, y, (token < tokens) & has_channel)


@triton.jit(do_not_specialize=["rows", "positions", "tokens"])
def keep_inputs_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    state: tl.tensor,
    state_stride: tl.tensor,
    lengths: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE_TAPS: tl.constexpr,
    TILE_C: tl.constexpr,
) -> None:
    """A program works only if its token is the last that its run keeps."""
    token = tl.program_id(0).to(tl.int64)
    row, position = tl.load(rows + token), tl.load(positions + token)
    left = tl.load(lengths + row) - position
    goes_on = tl.load(rows + token + 1, token + 1 < tokens, -1) == row
    if (row == PADDING_ROW) | (left < 1) | goes_on & (left > 1):
        return
    earlier = _count_earlier(rows, token, row, row != PADDING_ROW, TAPS)
    tap = tl.arange(0, TILE_TAPS).to(tl.int64)[:, None]
    channel = (tl.program_id(1) * TILE_C + tl.arange(0, TILE_C))[None, :]
    x += token * x_stride + channel
    state += row.to(tl.int64) * state_stride + channel
    wanted = (tap < TAPS - 1) & (channel < CHANNELS)
    kept = _read(x, x_stride, state, TAPS - 2 - tap, earlier, position, wanted, TAPS, CHANNELS)
    tl.debug_barrier()  # The state shifts in place, so every thread must read it first.
    tl.store(state + tap * CHANNELS, kept, wanted)


def convolve(
    launch: Launcher,
    out: Tensor | None,
    x: Tensor,
    state: Tensor,
    conv: Convolution,
    batch: Batch,
    keep: bool,
) -> None:
    taps, channels = conv.weight.shape
    inputs = x, x.stride(0), state, state.stride(0)
    tokens = batch.rows, batch.positions, len(x)
    if out is not None:
        launch(
            convolve_kernel,
            (tiles(len(x), _TILE_TOKENS), tiles(channels, _TILE_CHANNELS)),
            *(out, out.stride(0), *inputs, conv.weight, conv.bias, *tokens),
            TAPS=taps,
            CHANNELS=channels,
            KIND="silu" if conv.silu else "identity",
            TILE_T=_TILE_TOKENS,
            TILE_C=_TILE_CHANNELS,
            enable_fp_fusion=False,  # A token must round alike at any place in a tile.
        )
    if keep and taps > 1:
        tile_taps = triton.next_power_of_2(taps - 1)
        launch(
            keep_inputs_kernel,
            (len(x), tiles(channels, _TILE_STATE // tile_taps)),
            *(*inputs, batch.state.lengths, *tokens),
            TAPS=taps,
            CHANNELS=channels,
            TILE_TAPS=tile_taps,
            TILE_C=_TILE_STATE // tile_taps,
        )
