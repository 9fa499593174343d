"""Estimates the second moments of an MLP's inputs and channels, from samples of its inputs.

With a matrix's error E and its inputs' moments H, the outputs' squared error is tr(E H E^T). A
short text leaves most of H unknown, so each estimate is shrunk towards a simpler one.
"""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass

import torch
from torch import Tensor

from tailrace.engine.models.sources import Linear
from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.interface import ExpertShape
from tailrace.kernels.weights import decode

_SPAN = 4096  # Channels whose moments are held at a time. Those between spans are ignored.
_TILE = 256  # Rows of a product in one task. It is fixed, so that no sum depends on --threads.
# A simpler estimate counts as this many tokens: for each dimension if it stands in for a whole
# matrix, and in all if it stands in for a diagonal.
_PRIOR_PER_DIMENSION, _PRIOR_OF_DIAGONAL = 3, 24
_NEGLIGIBLE = 0.4  # An expert ignores tokens whose routing weight is below this share of its RMS.
_TINY = 1e-30


@dataclass(frozen=True, slots=True)
class Samples:
    """What one MLP, or one layer's experts, received over a calibration text."""

    inputs: Tensor  # [tokens, hidden]
    choices: Tensor  # [tokens, active]: each token's experts
    weights: Tensor  # [tokens, active]: their routing weights
    gains: Tensor  # [tokens, 1]: how much an error of a given size in the output matters


def _shrunk(moments: Tensor, prior: Tensor, tokens: float, prior_tokens: float) -> Tensor:
    return torch.lerp(prior, moments, tokens / (tokens + prior_tokens))


def _effective_tokens(x: Tensor) -> float:
    """The number of equally large rows that would give as steady an estimate as these."""
    energies = x.norm(dim=1).double().square()
    return float(energies.sum().square() / energies.square().sum().clamp_min(_TINY**2))


class Moments:
    """One MLP's moments, or those of a layer's experts. Each has a mean diagonal of about 1."""

    def __init__(
        self, samples: Samples, shape: ExpertShape, kernels: CpuKernels, pool: Executor
    ) -> None:
        self._samples, self._shape, self._kernels, self._pool = samples, shape, kernels, pool
        self.layer = self._estimate(samples.inputs * samples.weights.norm(dim=1, keepdim=True))

    def inputs(self, expert: int) -> Tensor:
        """[hidden, hidden], for an expert's gate and up projections."""
        if self._shape.count == 1:
            return self.layer
        tokens, weights = self._routed(expert)
        return self._estimate(self._samples.inputs[tokens] * weights, self.layer)

    def channels(self, expert: int, expand: Linear) -> Iterator[Tensor]:
        """Yields [span, span] for each span of the inputs of an expert's down projection."""
        (tokens, weights), width = self._routed(expert), self._shape.intermediate
        x, gains = self._samples.inputs[tokens], self._samples.gains[tokens] * weights
        for rows in torch.split(torch.arange(len(expand.weight)).view(-1, width), _SPAN, 1):
            activated = self._activated(x, expand[rows.flatten()], rows.shape[1])
            yield self._estimate(activated.mul_(gains))

    def _routed(self, expert: int) -> tuple[Tensor, Tensor]:
        """The indices of an expert's tokens, and their routing weights [tokens, 1]."""
        samples = self._samples
        tokens, places = torch.where(samples.choices == expert)
        weights = samples.weights[tokens, places].abs()
        kept = weights >= _NEGLIGIBLE * weights.square().mean().sqrt()
        return tokens[kept], weights[kept, None]

    def _activated(self, x: Tensor, expand: Linear, width: int) -> Tensor:
        weight, activated = decode(expand.weight).float().T, torch.empty(len(x), width)
        bias = torch.zeros(1) if expand.bias is None else expand.bias.float()
        for first in range(0, len(x), _SPAN):
            tiles = torch.split(x[first : first + _SPAN], _TILE)
            expanded = torch.cat(list(self._pool.map(lambda t: bias.addmm(t, weight), tiles)))
            self._kernels.activate(
                activated[first : first + _SPAN], expanded, self._shape.activation
            )
        return activated

    def _estimate(self, x: Tensor, prior: Tensor | None = None) -> Tensor:
        """The moments of the rows of `x`, shrunk towards `prior` or else their own diagonal."""
        width, tokens = x.shape[1], _effective_tokens(x)
        moments = torch.zeros(width, width)

        def fill(first: int) -> None:
            end = first + _TILE
            moments[first:end, :end] = x[:, first:end].T @ x[:, :end]
            moments[:first, first:end] = moments[first:end, :first].T

        list(self._pool.map(fill, reversed(range(0, width, _TILE))))
        moments /= moments.diagonal().mean().clamp_min(_TINY)
        if prior is None:
            diagonal = _shrunk(moments.diagonal(), torch.ones(width), tokens, _PRIOR_OF_DIAGONAL)
            prior = diagonal.diag()
        return _shrunk(moments, prior, tokens, _PRIOR_PER_DIMENSION * width)
