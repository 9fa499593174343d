"""The self-check of matrix products and of experts.

Rounding inputs to FP8 moves a result by about as much as the check's tolerance. So where a kernel
rounds them the reference does too, and what is left to compare is the kernel's own error.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tailrace.kernels.gpu import fp8
from tailrace.kernels.gpu.comparison import Comparison
from tailrace.kernels.gpu.experts import Experts, dense_rows
from tailrace.kernels.gpu.matrix import AnyMatrix, Matrix, pieces
from tailrace.kernels.gpu.packed import Packed
from tailrace.kernels.reference.backend import DenseExperts, ReferenceKernels

_SLICE = 1 << 24  # Weights that are converted to float32 at a time.


@dataclass(frozen=True, slots=True)
class _Part:
    matrix: Matrix | Packed
    index: int
    rounding: Callable[[Tensor], Tensor] | None  # Gives the inputs that the kernel multiplies.


class ReferenceOnDevice(ReferenceKernels):
    """Reference kernels that multiply by a `_Part` on the GPU, since copying weights is slow."""

    def linear(self, out: Tensor, x: Tensor, matrix: Any) -> None:
        whole, width = matrix.matrix, out.shape[1]
        x = matrix.rounding(x) if matrix.rounding else x
        outputs = matrix.index * width + torch.arange(width, device=x.device)
        step = _SLICE // whole.inputs
        for ids, to in zip(torch.split(outputs, step), torch.split(out, step, 1), strict=True):
            bias = None if whole.bias is None else whole.bias[ids]
            super().linear(to, x, self.pack(whole.rows(ids), bias, int8=False))


class ProductChecks(Comparison):
    """The part of `CheckedKernels` for ops with weight matrices."""

    _captured: bool

    def linear(self, out: Tensor, x: Tensor, matrix: AnyMatrix) -> None:
        self._multiply("linear", out, x, matrix)

    def linear_heads(self, out: Tensor, x: Tensor, matrices: Matrix | Packed) -> None:
        self._multiply("linear_heads", out, x, matrices)

    def mix(
        self, out: Tensor, x: Tensor, experts: Experts, choices: Tensor, weights: Tensor, add: bool
    ) -> None:
        tokens = self._tokens_to_compare(len(x))
        shape, inputs = experts.shape, x[tokens].to(torch.float32, copy=True)
        expected, rows = out[tokens].to(torch.float32, copy=True), dense_rows(len(x), shape)
        self._kernels.mix(out, x, experts, choices, weights, add)
        self._kernels.synchronize()
        activated = self._kernels.activated(choices.numel(), shape).view(*choices.shape, -1)[tokens]
        choices, weights = choices[tokens], weights[tokens]

        def following_the_kernel(expert: int, reference: Tensor) -> Tensor:
            """A last bit can change a code, so the kernel's are checked and then rounded."""
            self._compare("mix", own := activated[choices == expert], reference)
            return fp8.round_trip(own)

        expand, reduce = (self._parts(each, x, rows) for each in (experts.expand, experts.reduce))
        if reduce[0].rounding:
            reduce = [replace(p, rounding=partial(following_the_kernel, p.index)) for p in reduce]
        dense = DenseExperts(shape, list(zip(expand, reduce, strict=True)))
        self._reference.mix(expected, inputs, dense, choices, weights, add)
        self._compare_tokens("mix", out, tokens, expected)

    def _parts(self, matrix: Matrix | Packed, x: Tensor, rows: int) -> list[Any]:
        rounding = fp8.round_trip if self._kernels.rounds_inputs(matrix, x, rows) else None
        return [_Part(matrix, index, rounding) for index in range(matrix.parts)]

    def _multiply(self, op: str, out: Tensor, x: Tensor, matrix: AnyMatrix) -> None:
        tokens = self._tokens_to_compare(len(x))
        inputs = x[tokens].float()
        expected = torch.empty(len(inputs), out.shape[1])  # On the host, since logits are large.
        for piece, outputs in pieces(matrix):
            parts = self._parts(piece, x, len(x))
            self._reference.linear_heads(expected[:, outputs], inputs, parts)
        launch: Callable[[], None] = partial(getattr(self._kernels, op), out, x, matrix)
        # cuBLAS may round differently in a graph. That is enough to swap two experts that nearly
        # tie, after which this step's logits would be far from those of the replayed step.
        if self._captured:
            launch = self._kernels.capture(launch).replay
        launch()
        self._compare_tokens(op, out, tokens, expected)
