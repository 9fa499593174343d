"""A gated delta net behind a short convolution, as in Qwen3-Next and Qwen3.5."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tailrace.engine.models.activations import Activations, Buffers, named
from tailrace.engine.models.layers.kind import Kind, Parameters, small_sizes
from tailrace.engine.models.layers.recurrence import load_convolution, recur, working_buffers
from tailrace.engine.models.packing import Packer, chosen_rows
from tailrace.engine.models.shard import Shard, scaled
from tailrace.engine.models.sources import Linear
from tailrace.engine.models.state import Held, PerRow, State
from tailrace.engine.models.sublayer import AfterAccept, Sublayer
from tailrace.kernels.interface import Batch, Kernels, Norm, Size
from tailrace.kernels.recurrent import Convolution, DeltaRule


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaNet(Kind):
    """Ranks divide its value heads, as they do an attention's query heads."""

    hidden: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    # The projections are stored as two matrices whose rows are grouped by key head.
    grouped: bool = False
    module: str = "linear_attn"

    @property
    def sizes(self) -> dict[Size, int]:
        return {"convolution taps": self.taps, "recurrent key or state size": self.key_dim}

    @property
    def exact(self) -> tuple[str, ...]:
        return "in_proj_ba", "in_proj_b", "in_proj_a"

    def faults(self) -> Iterator[str]:
        yield from small_sizes(self)
        if self.value_heads % self.key_heads:
            yield f"{self.key_heads} key heads don't divide its {self.value_heads} value heads"

    def _widths(self, shard: Shard) -> tuple[int, int, int]:
        """This rank's value heads, the width of its values, and its convolution's channels."""
        heads, key_heads = map(len, shard.heads(self.value_heads, self.key_heads))
        return heads, heads * self.value_dim, heads * self.value_dim + 2 * key_heads * self.key_dim

    def state(self, shard: Shard) -> Sequence[State]:
        _, values, channels = self._widths(shard)
        rows = PerRow((self.taps - 1) * channels), PerRow(self.key_dim * values)
        return [*rows, Held(self.buffers(shard))]

    def buffers(self, shard: Shard) -> Buffers:
        heads, values, channels = self._widths(shard)
        buffers = named(projected=channels + values, convolved=channels, recalled=values)
        return buffers + named(torch.float32, gates=2 * heads)

    def parameters(self, shard: Shard) -> Parameters:
        heads, values, channels = self._widths(shard)
        return Parameters(other=self.hidden * (channels + 2 * values + 2 * heads))

    def load(self, at: Packer) -> Sublayer:
        at, heads = at.within(self.module), self.value_heads
        own, own_keys = at.shard.heads(heads, self.key_heads)
        keys, values = self.key_heads * self.key_dim, heads * self.value_dim
        sizes = [keys, keys, values, values]  # Of the queries, keys, values and output gates.
        rows = [*[scaled(own_keys, self.key_dim)] * 2, *[scaled(own, self.value_dim)] * 2]
        projection, gates = self._read_projections(at, sizes)
        shape, channels = (sum(sizes[:3]), self.taps), chosen_rows(sizes[:3], rows[:3])
        rates, biases = (at.vector(name, heads)[scaled(own)] for name in ("A_log", "dt_bias"))
        dims = len(own_keys), len(own), self.key_dim, self.value_dim
        loaded = _DeltaNet(
            self.buffers(at.shard),
            at.pack(projection[chosen_rows(sizes, rows)]),
            at.pack(gates[chosen_rows([heads] * 2, [scaled(own)] * 2)], exact=True),
            load_convolution(at, "conv1d", shape, channels, bias=False, silu=True),
            DeltaRule(*dims, rates.exp(), biases.clone()),
            Norm(at.vector("norm.weight", self.value_dim), at.norms.eps),
            at.pack(at.linear("out_proj", self.hidden, values, columns=rows[2])),
        )
        return at.summed(loaded)

    def _read_projections(self, at: Packer, sizes: list[int]) -> tuple[Linear, Linear]:
        """The matrix for `sizes`, and that for every head's b and then a."""
        heads = [self.value_heads] * 2
        if not self.grouped:
            return (
                at.joined(["in_proj_qkv", "in_proj_z"], [sum(sizes[:3]), sizes[3]], self.hidden),
                at.joined(["in_proj_b", "in_proj_a"], heads, self.hidden),
            )

        def ungrouped(name: str, widths: list[int]) -> Linear:
            by_head = torch.arange(sum(widths)).view(self.key_heads, -1)
            parts = torch.split(by_head, [width // self.key_heads for width in widths], 1)
            return at.linear(name, sum(widths), self.hidden)[
                torch.cat([p.flatten() for p in parts])
            ]

        return ungrouped("in_proj_qkvz", sizes), ungrouped("in_proj_ba", heads)


@dataclass(frozen=True, slots=True)
class _DeltaNet:
    buffers: Buffers
    projection: object
    gates: object
    conv: Convolution
    rule: DeltaRule
    norm: Norm
    out: object

    def run(
        self, k: Kernels[Any, Any], x: Activations, caches: Iterator[Any], batch: Batch
    ) -> Iterator[AfterAccept]:
        earlier, state = next(caches), next(caches)
        b = working_buffers(x, next(caches), self.buffers, batch)
        k.linear(b.projected, x.normed, self.projection)
        k.linear(b.gates, x.normed, self.gates)
        qkv, output_gates = b.projected.tensor_split([b.convolved.shape[1]], 1)

        def launch(write: bool, keep: bool) -> None:
            convolved, recalled = (b.convolved, b.recalled) if write else (None, None)
            k.convolve(convolved, qkv, earlier, self.conv, batch, keep)
            k.delta_rule(recalled, b.convolved, b.gates, state, self.rule, batch, keep)

        yield from recur(launch, batch)
        by_head = b.recalled.view(-1, self.rule.value_dim)
        k.norm(by_head, by_head, None, self.norm)
        k.gate(b.recalled, b.recalled, output_gates, "silu")
        k.linear(x.delta, b.recalled, self.out)
