"""Gemma 4's feed-forward block: a dense MLP beside a mixture of experts, each between norms."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tailrace.engine.models.activations import Activations, Buffers, named
from tailrace.engine.models.layers.kind import Kind, Parameters
from tailrace.engine.models.layers.mixture import Mixture
from tailrace.engine.models.layers.mlp import Mlp
from tailrace.engine.models.packing import Packer
from tailrace.engine.models.shard import Shard
from tailrace.engine.models.sublayer import Launch, Sublayer
from tailrace.kernels.interface import Batch, ExpertShape, Kernels, Norm, Size


@dataclass(frozen=True, slots=True, kw_only=True)
class MlpAndExperts(Kind):
    """Its block has no norm, since the MLP, the router and the experts each have their own."""

    mlp: Mlp
    experts: Mixture
    before_mlp: str
    after_mlp: str
    after_experts: str

    @property
    def routed(self) -> ExpertShape:
        return self.experts.routed

    @property
    def exact(self) -> tuple[str, ...]:
        return self.experts.exact

    @property
    def sizes(self) -> dict[Size, int]:
        return self.experts.sizes

    @property
    def uncodable(self) -> str | None:
        return self.experts.uncodable

    def faults(self) -> Iterator[str]:
        yield from self.mlp.faults()
        yield from self.experts.faults()

    def buffers(self, shard: Shard) -> Buffers:
        return self.mlp.buffers(shard) + self.experts.buffers(shard) + named(dense=self.mlp.hidden)

    def parameters(self, shard: Shard) -> Parameters:
        return self.mlp.parameters(shard) + self.experts.parameters(shard)

    def load(self, at: Packer) -> Sublayer:
        names = self.before_mlp, self.after_mlp, self.after_experts
        norms = (at.norm(name, self.mlp.hidden) for name in names)
        buffers = self.buffers(at.shard)
        return _MlpAndExperts(buffers, self.mlp.load(at), self.experts.load(at), *norms)


@dataclass(frozen=True, slots=True)
class _MlpAndExperts:
    buffers: Buffers
    mlp: Sublayer
    experts: Sublayer
    before_mlp: Norm
    after_mlp: Norm
    after_experts: Norm

    def run(
        self, k: Kernels[Any, Any], x: Activations, caches: Iterator[Any], batch: Batch
    ) -> Iterator[Launch]:
        dense = x.view(self.buffers).dense  # The MLP's input, and then its output.
        k.norm(dense, x.normed, None, self.before_mlp)
        yield from self.mlp.run(k, replace(x, normed=dense), caches, batch)
        k.norm(dense, x.delta, None, self.after_mlp)
        yield from self.experts.run(k, x, caches, batch)
        k.norm(x.delta, x.delta, None, self.after_experts)
        k.add(x.delta, x.delta, dense)
