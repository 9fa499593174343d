"""Weight matrices on the GPU, dense or int8, and the lookup of their rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.gpu.launcher import Launcher, tiles
from tailrace.kernels.gpu.packed import Packed

GROUP = 128
"""The number of inputs that share an int8 scale."""
_SLICE = 1 << 24  # Weights that are quantized at a time, which bounds the temporaries.


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight matrix and its bias on the GPU, dense or int8.

    With int8, weight = codes * scales * damping, and activations keep their precision.

    The matrices of several heads or experts are stacked along the outputs, as equal `parts`.
    """

    outputs: int
    inputs: int
    weight: Tensor  # [outputs, inputs], or int8 codes [groups, outputs, GROUP]
    bias: Tensor | None  # [outputs]
    scales: Tensor | None = None  # [groups, outputs] float32
    damping: Tensor | None = None  # [inputs]: powers of two, so that applying them rounds nothing
    parts: int = 1

    @classmethod
    def empty(cls, parts: int, outputs: int, inputs: int, like: Tensor, int8: bool) -> Self:
        """`outputs` is per part. `like` gives the device and the activations' type."""
        outputs, groups = parts * outputs, tiles(inputs, GROUP)
        if not int8:
            return cls(outputs, inputs, like.new_empty((outputs, inputs)), None, parts=parts)
        codes = like.new_empty((groups, outputs, GROUP), dtype=torch.int8)
        scales = like.new_empty((groups, outputs), dtype=torch.float32)
        return cls(outputs, inputs, codes, None, scales, parts=parts)

    def fill(self, first: int, weight: Tensor) -> None:
        """Writes `weight` to the outputs from `first` on, quantizing it if the matrix is int8."""
        if self.scales is None:
            self.weight[first : first + len(weight)] = weight
            return
        for piece in torch.split(weight, max(1, _SLICE // self.inputs)):
            x = piece.to(self.weight.device).float()
            x = x if self.damping is None else x / self.damping
            x = functional.pad(x, (0, -self.inputs % GROUP))
            x = x.reshape(len(piece), -1, GROUP).transpose(0, 1)
            scale = (x.abs().amax(2) / 127).clamp_min(1e-30)
            self.scales[:, first : first + len(piece)] = scale
            self.weight[:, first : first + len(piece)] = (x / scale[..., None]).round()
            first += len(piece)

    def rows(self, ids: Tensor) -> Tensor:
        """The weights of outputs `ids`, as float32 [len(ids), inputs], computed in plain torch."""
        if self.scales is None:
            return self.weight[ids].float()
        groups = self.weight[:, ids] * self.scales[:, ids, None]
        rows = groups.transpose(0, 1).flatten(1)[:, : self.inputs]
        return rows if self.damping is None else rows * self.damping


@dataclass(frozen=True, slots=True)
class Joined:
    """A `Mixed` matrix on the GPU."""

    pieces: tuple[Matrix | Packed, ...]

    @property
    def outputs(self) -> int:
        return sum(piece.outputs for piece in self.pieces)


AnyMatrix = Matrix | Packed | Joined


def pieces(matrix: AnyMatrix) -> Iterator[tuple[Matrix | Packed, slice]]:
    """Yields each run of outputs that has one format, and its place among the outputs."""
    first = 0
    for piece in matrix.pieces if isinstance(matrix, Joined) else [matrix]:
        yield piece, slice(first, first + piece.outputs)
        first += piece.outputs


def quantize(weight: Tensor, bias: Tensor | None, damping: Tensor | None, like: Tensor) -> Matrix:
    if damping is not None:
        damping = damping.log2().round().exp2().to(like)
    matrix = Matrix.empty(1, len(weight), weight.shape[1], like, int8=True)
    matrix = replace(matrix, bias=bias, damping=damping)
    matrix.fill(0, weight)
    return matrix


@triton.jit(do_not_specialize=["ids"])
def embed_kernel(
    out: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    damping: tl.tensor,
    ids: tl.tensor,
    FIRST: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    token, group = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    n = tl.load(ids + token).to(tl.int64) - FIRST
    if (n < 0) | (n >= OUTPUTS):
        return
    i = group * GROUP + tl.arange(0, GROUP)
    if scales is None:
        x = tl.load(weight + n * INPUTS + i, i < INPUTS, 0.0)
    else:
        at = group * OUTPUTS + n
        x = tl.load(weight + at * GROUP + tl.arange(0, GROUP)).to(tl.float32) * tl.load(scales + at)
    if damping is not None:
        x *= tl.load(damping + i, i < INPUTS, 0.0).to(tl.float32)
    tl.store(out + token * INPUTS + i, x, i < INPUTS)


def embed(launch: Launcher, out: Tensor, table: Matrix, ids: Tensor, first: int) -> None:
    """The table holds the ids from `first` on. The other tokens' rows are left as they are."""
    launch(
        embed_kernel,
        (len(ids), tiles(table.inputs, GROUP)),
        *(out, table.weight, table.scales, table.damping, ids),
        FIRST=first,
        OUTPUTS=table.outputs,
        INPUTS=table.inputs,
        GROUP=GROUP,
    )
