"""A dense MLP, from plain matrices or from a package's trellis code."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tailrace.engine.models.activations import Activations, Buffers, named
from tailrace.engine.models.coded import CodedMlp
from tailrace.engine.models.layers.kind import Kind, Parameters
from tailrace.engine.models.packing import Packer
from tailrace.engine.models.shard import Shard, scaled
from tailrace.engine.models.sources import Linear, MlpSource
from tailrace.engine.models.sublayer import Sublayer
from tailrace.kernels.interface import SIGMOID_TERMS, Activation, Batch, Clamp, ExpertShape, Kernels


def uncodable(activation: Activation) -> str | None:
    """The coded kernels have only the activations that are built on a sigmoid."""
    return None if activation in SIGMOID_TERMS else f"MLPs with the activation {activation}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Mlp(Kind):
    """An up projection, perhaps with a gate, an activation, and a down projection."""

    hidden: int
    intermediate: int
    activation: Activation
    module: str = "mlp"
    aliases: tuple[str, ...] = ()  # Other names that the module may have.
    expand: tuple[str, ...] = ("gate_proj", "up_proj")  # One matrix may hold both, the gate first.
    reduce: str = "down_proj"
    gated: bool = True
    bias: bool = False
    clamp: Clamp | None = None  # Takes the activation's place.
    # A package codes it. An MoE model's dense layers stay uncoded: they are few, and every token
    # passes through them.
    codable: bool = True
    among_experts: bool = False  # It is a shared expert, and is sharded like the routed ones.

    @property
    def uncodable(self) -> str | None:
        return "clamped MLPs" if self.clamp else uncodable(self.activation)

    def channels(self, shard: Shard) -> range:
        if self.among_experts:
            return shard.expert_channels(self.intermediate)
        return shard.channels(self.intermediate, self.codable)

    def buffers(self, shard: Shard) -> Buffers:
        width = len(self.channels(shard))
        return named(expanded=(1 + self.gated) * width, activated=width)

    def parameters(self, shard: Shard) -> Parameters:
        count = (2 + self.gated) * self.hidden * len(self.channels(shard))
        return Parameters(coded=count) if self.codable else Parameters(other=count)

    def load(self, at: Packer) -> Sublayer:
        return at.summed(self.load_own(at))

    def load_own(self, at: Packer) -> "PlainMlp | CodedMlp":
        """This rank's channels, whose output has yet to be summed with the other ranks'."""
        at = at.within(at.among((self.module, *self.aliases), f".{self.reduce}.weight"))
        own, count = self.channels(at.shard), 1 + self.gated
        hidden, width, rows = self.hidden, self.intermediate, scaled(own)

        def read() -> Iterator[tuple[Linear, Linear]]:
            first = at.joined(self.expand, [width] * count, hidden, self.bias, [rows] * count)
            yield first, at.linear(self.reduce, hidden, width, self.bias, columns=rows)

        if at.coder and self.codable:
            shape = ExpertShape(1, 1, hidden, width, self.activation)
            name = at.at.removesuffix(".")
            return at.coded(MlpSource(name, shape, self.gated, self.bias, read, range(1), own))
        ((expand, reduce),) = read()
        buffers = self.buffers(at.shard)
        return PlainMlp(buffers, at.pack(expand), self.activation, self.clamp, at.pack(reduce))


@dataclass(frozen=True, slots=True)
class PlainMlp:
    """A loaded MLP whose matrices are not coded."""

    buffers: Buffers
    expand: object
    activation: Activation
    clamp: Clamp | None
    reduce: object

    def run(
        self, k: Kernels[Any, Any], x: Activations, caches: object, batch: Batch | None
    ) -> tuple[()]:
        b = x.view(self.buffers)
        k.linear(b.expanded, x.normed, self.expand)
        k.activate(b.activated, b.expanded, self.activation, self.clamp)
        k.linear(x.delta, b.activated, self.reduce)
        return ()
