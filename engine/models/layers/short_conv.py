"""LFM2's gated short convolution: out(C * convolve(B * x))."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tailrace.engine.models.activations import Activations, Buffers, named
from tailrace.engine.models.layers.kind import Kind, Parameters
from tailrace.engine.models.layers.recurrence import load_convolution, recur, working_buffers
from tailrace.engine.models.packing import Packer
from tailrace.engine.models.shard import Shard, scaled
from tailrace.engine.models.state import Held, PerRow, State
from tailrace.engine.models.sublayer import AfterAccept, Sublayer
from tailrace.kernels.interface import Batch, Kernels, Size
from tailrace.kernels.recurrent import Convolution


@dataclass(frozen=True, slots=True, kw_only=True)
class ShortConv(Kind):
    """Ranks divide its channels."""

    hidden: int
    taps: int
    bias: bool = False
    module: str = "conv"

    @property
    def sizes(self) -> dict[Size, int]:
        return {"convolution taps": self.taps}

    def _own(self, shard: Shard) -> range:
        return shard.channels(self.hidden, codable=False)

    def state(self, shard: Shard) -> Sequence[State]:
        return [PerRow((self.taps - 1) * len(self._own(shard))), Held(self.buffers(shard))]

    def buffers(self, shard: Shard) -> Buffers:
        return named(projected=3 * len(self._own(shard)), convolved=len(self._own(shard)))

    def parameters(self, shard: Shard) -> Parameters:
        return Parameters(other=4 * self.hidden * len(self._own(shard)))

    def load(self, at: Packer) -> Sublayer:
        own, hidden, at = scaled(self._own(at.shard)), self.hidden, at.within(self.module)
        loaded = _ShortConv(
            self.buffers(at.shard),
            at.pack(at.joined(["in_proj"], [hidden] * 3, hidden, self.bias, [own] * 3)),
            load_convolution(at, "conv", (hidden, self.taps), own, self.bias, silu=False),
            at.pack(at.linear("out_proj", hidden, hidden, self.bias, columns=own)),
        )
        return at.summed(loaded)


@dataclass(frozen=True, slots=True)
class _ShortConv:
    buffers: Buffers
    projection: object
    conv: Convolution
    out: object

    def run(
        self, k: Kernels[Any, Any], x: Activations, caches: Iterator[Any], batch: Batch
    ) -> Iterator[AfterAccept]:
        earlier, b = next(caches), working_buffers(x, next(caches), self.buffers, batch)
        k.linear(b.projected, x.normed, self.projection)
        before, after, inputs = b.projected.chunk(3, 1)
        k.gate(inputs, inputs, before, "identity")

        def launch(write: bool, keep: bool) -> None:
            k.convolve(b.convolved if write else None, inputs, earlier, self.conv, batch, keep)

        yield from recur(launch, batch)
        k.gate(b.convolved, b.convolved, after, "identity")
        k.linear(x.delta, b.convolved, self.out)
