"""Mamba-2: a short convolution, a selective scan and a gated norm."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tailrace.engine.models.activations import Activations, Buffers, named
from tailrace.engine.models.layers.kind import Kind, Parameters, small_sizes
from tailrace.engine.models.layers.recurrence import load_convolution, recur, working_buffers
from tailrace.engine.models.packing import Packer, chosen_rows
from tailrace.engine.models.shard import Shard, scaled
from tailrace.engine.models.state import Held, PerRow, State
from tailrace.engine.models.sublayer import AfterAccept, Sublayer
from tailrace.kernels.interface import Batch, Kernels, Norm, Size
from tailrace.kernels.recurrent import Convolution, StateSpace


@dataclass(frozen=True, slots=True, kw_only=True)
class Mamba2(Kind):
    """Ranks divide its groups. With fewer groups than ranks, each rank runs the whole layer.

    The norm spans a group, so splitting one would take a second collective.
    """

    hidden: int
    heads: int
    head_dim: int
    groups: int
    state_dim: int
    taps: int
    step_limits: tuple[float, float] = (0.0, float("inf"))
    bias: bool = False
    conv_bias: bool = True
    module: str = "mixer"

    @property
    def sizes(self) -> dict[Size, int]:
        return {"convolution taps": self.taps, "recurrent key or state size": self.state_dim}

    def faults(self) -> Iterator[str]:
        yield from small_sizes(self)
        if self.heads % self.groups:
            yield f"{self.groups} groups can't share evenly its {self.heads} Mamba heads"

    def _own(self, shard: Shard) -> tuple[range, range]:
        return (shard if shard.tensor <= self.groups else Shard()).heads(self.heads, self.groups)

    def _widths(self, shard: Shard) -> tuple[int, int, int]:
        """This rank's heads, their total width, and its convolution's channels."""
        heads, groups = map(len, self._own(shard))
        return heads, heads * self.head_dim, heads * self.head_dim + 2 * groups * self.state_dim

    def state(self, shard: Shard) -> Sequence[State]:
        _, width, channels = self._widths(shard)
        rows = PerRow((self.taps - 1) * channels), PerRow(self.state_dim * width)
        return [*rows, Held(self.buffers(shard))]

    def buffers(self, shard: Shard) -> Buffers:
        heads, width, channels = self._widths(shard)
        buffers = named(projected=width + channels, convolved=channels, recalled=width)
        return buffers + named(torch.float32, steps=heads)

    def parameters(self, shard: Shard) -> Parameters:
        heads, width, channels = self._widths(shard)
        return Parameters(other=self.hidden * (2 * width + channels + heads))

    def load(self, at: Packer) -> Sublayer:
        at, (own, groups) = at.within(self.module), self._own(at.shard)
        width, shared = self.heads * self.head_dim, self.groups * self.state_dim
        sizes = [width, width, shared, shared]  # Of the output gates, x, B and C.
        rows = [*[scaled(own, self.head_dim)] * 2, *[scaled(groups, self.state_dim)] * 2]
        whole = at.linear("in_proj", sum(sizes) + self.heads, self.hidden, self.bias)
        shape, channels = (sum(sizes[1:]), self.taps), chosen_rows(sizes[1:], rows[1:])
        rates, biases, skips = (
            at.vector(name, self.heads)[scaled(own)].clone() for name in ("A_log", "dt_bias", "D")
        )
        dims = len(groups), len(own), self.state_dim, self.head_dim
        gains = at.vector("norm.weight", width)[rows[0]].clone()
        norm = at.unweighted_norm(width // self.groups)
        loaded = _Mamba2(
            self.buffers(at.shard),
            at.pack(whole[: sum(sizes)][chosen_rows(sizes, rows)]),
            at.pack(whole[sum(sizes) :][scaled(own)], exact=True),
            load_convolution(at, "conv1d", shape, channels, self.conv_bias, silu=True),
            StateSpace(*dims, rates.exp(), biases, skips, self.step_limits),
            norm if len(groups) > 1 else replace(norm, weight=gains),
            gains[None] if len(groups) > 1 else None,
            at.pack(at.linear("out_proj", self.hidden, width, self.bias, columns=rows[0])),
        )
        return loaded if len(own) == self.heads else at.summed(loaded)


@dataclass(frozen=True, slots=True)
class _Mamba2:
    buffers: Buffers
    projection: object
    steps: object
    conv: Convolution
    space: StateSpace
    norm: Norm
    gains: Tensor | None  # [1, width]: the norm's weight, if it differs between groups
    out: object

    def run(
        self, k: Kernels[Any, Any], x: Activations, caches: Iterator[Any], batch: Batch
    ) -> Iterator[AfterAccept]:
        earlier, state = next(caches), next(caches)
        b = working_buffers(x, next(caches), self.buffers, batch)
        k.linear(b.projected, x.normed, self.projection)
        k.linear(b.steps, x.normed, self.steps)
        output_gates, xbc = b.projected.tensor_split([b.recalled.shape[1]], 1)

        def launch(write: bool, keep: bool) -> None:
            convolved, recalled = (b.convolved, b.recalled) if write else (None, None)
            k.convolve(convolved, xbc, earlier, self.conv, batch, keep)
            k.scan(recalled, b.convolved, b.steps, state, self.space, batch, keep)

        yield from recur(launch, batch)
        k.gate(b.recalled, b.recalled, output_gates, "silu")
        by_group = b.recalled.view(-1, len(self.norm.weight))
        k.norm(by_group, by_group, None, self.norm)
        if self.gains is not None:
            k.gate(b.recalled, b.recalled, self.gains, "identity")
        k.linear(x.delta, b.recalled, self.out)
