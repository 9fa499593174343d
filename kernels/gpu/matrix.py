"""Weight matrices on the GPU, dense or int8, and the lookup of their rows."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.gpu import rowwise
from tailrace.kernels.gpu.launcher import Launcher, tiles

GROUP = 128
"""Inputs that share an int8 scale."""
_SLICE = 1 << 24  # Weights that are quantized at a time, which bounds the temporaries.


@dataclass(frozen=True, slots=True)
class Matrix:
    """With int8, weight = codes * scales * damping, and activations keep their precision."""

    outputs: int
    inputs: int
    weight: Tensor  # [outputs, inputs], or int8 codes [groups, outputs, GROUP]
    bias: Tensor | None  # [outputs]
    scales: Tensor | None = None  # [groups, outputs] float32
    damping: Tensor | None = None  # [inputs]: powers of two, so that applying them rounds nothing

    def rows(self, ids: Tensor) -> Tensor:
        """[len(ids), inputs] in float32, in plain torch."""
        if self.scales is None:
            return self.weight[ids].float()
        groups = self.weight[:, ids] * self.scales[:, ids, None]
        rows = groups.transpose(0, 1).flatten(1)[:, : self.inputs]
        return rows if self.damping is None else rows * self.damping


def quantize(weight: Tensor, bias: Tensor | None, damping: Tensor | None, like: Tensor) -> Matrix:
    """`like` gives the device, and the type of activations."""
    outputs, inputs = weight.shape
    groups = tiles(inputs, GROUP)
    codes = like.new_empty((groups, outputs, GROUP), dtype=torch.int8)
    scales = like.new_empty((groups, outputs), dtype=torch.float32)
    if damping is not None:
        damping = damping.log2().round().exp2().to(like)
    step = max(1, _SLICE // inputs)
    for first in range(0, outputs, step):
        part = weight[first : first + step].to(like.device).float()
        part = functional.pad(part if damping is None else part / damping, (0, -inputs % GROUP))
        part = part.reshape(len(part), groups, GROUP).transpose(0, 1)
        scale = (part.abs().amax(2) / 127).clamp_min(1e-30)
        scales[:, first : first + step] = scale
        codes[:, first : first + step] = (part / scale[..., None]).round()
    return Matrix(outputs, inputs, codes, bias, scales, damping)


@triton.jit(do_not_specialize=["ids"])
def embed_int8_kernel(
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    damping: tl.tensor,
    ids: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    token, group = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    at = group * OUTPUTS + tl.load(ids + token)
    i = group * GROUP + tl.arange(0, GROUP)
    x = tl.load(codes + at * GROUP + tl.arange(0, GROUP)).to(tl.float32) * tl.load(scales + at)
    if damping is not None:
        x *= tl.load(damping + i, i < INPUTS, 0.0).to(tl.float32)
    tl.store(out + token * INPUTS + i, x, i < INPUTS)


def embed(launch: Launcher, out: Tensor, table: Matrix, ids: Tensor) -> None:
    if table.scales is None:
        rowwise.select(launch, out, table.weight, ids)
        return
    launch(
        embed_int8_kernel,
        (len(ids), len(table.scales)),
        *(out, table.weight, table.scales, table.damping, ids),
        OUTPUTS=table.outputs,
        INPUTS=table.inputs,
        GROUP=GROUP,
    )
