"""Wraps a model's sharded layers with collectives that are kernels, so a step is one graph."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tailrace.engine.models.activations import Activations
from tailrace.engine.models.layers.mixture import Experts
from tailrace.engine.models.parallelism import Parallelism
from tailrace.engine.models.spec import ModelSpec
from tailrace.engine.models.sublayer import Collective, Launch, Sublayer
from tailrace.engine.parallel.expert_spans import ExpertSpans
from tailrace.engine.parallel.group import Group
from tailrace.engine.parallel.layers import MessageParallelism
from tailrace.engine.parallel.mapped import MappedCollectives
from tailrace.kernels.interface import Batch, Kernels


def parallelism(group: Group, spec: ModelSpec) -> Parallelism:
    if group.mapped:
        return MappedParallelism(group, group.mapped, spec)
    return MessageParallelism(group, spec)


class MappedParallelism:
    """Implements `Parallelism` for ranks that map each other's memory."""

    sends_pairs = False

    def __init__(self, group: Group, mapped: MappedCollectives, spec: ModelSpec) -> None:
        self.rank, self._group, self._mapped, self._shard = group.rank, group, mapped, spec.shard
        self._vocab = spec.shard.part(spec.vocab)
        if spec.shard.by_expert and spec.experts:
            self._experts = spec.shard.experts(spec.experts.count)
            group.position.local_experts = count = len(self._experts)
            layers = len(spec.layers) + 1  # An MTP layer comes after the model's own.
            group.expert_spans = ExpertSpans(layers, count, group.data.transport.device)

    def from_first_rank(self, what: str, own: Any) -> Any:
        return self._group.rendezvous.all_gather(what, own)[0]

    def summed(self, own: Sublayer, layer: int) -> Sublayer:
        return _Summed(own, self._mapped, layer) if self._shard.by_tensor else own

    def dispatched(self, own: Experts, layer: int) -> Sublayer:
        if spans := self._group.expert_spans:
            return _Combined(own, self._mapped, layer, self._experts, *spans.of_layer(layer))
        return self.summed(own, layer)

    def reserve(self, tokens: int, picks: int, like: Tensor) -> int:
        if self._shard.by_tensor:
            self._logits = like.new_zeros(picks, len(self._vocab), dtype=torch.float32)
            self._local_ids = like.new_zeros(tokens, dtype=torch.int32)
            self._held = like.new_zeros(tokens, dtype=torch.float32)
        return tokens

    def warm_up(self, k: Kernels[Any, Any], x: Activations, split: bool) -> None:
        """No launch depends on the routing."""

    def embed(
        self, k: Kernels[Any, Any], out: Tensor, table: object, ids: Tensor
    ) -> list[Collective]:
        """The rank whose vocabulary shard holds a token looks it up, and the others add zeros."""
        local, held = self._local_ids[: len(ids)], self._held[: len(ids)]
        self._mapped.kernels.localize(local, held, ids, self._vocab)
        k.embed(out, table, local)
        k.gate(out, out, held[:, None], "identity")
        self._mapped.all_reduce("all-reduce", None, out)
        return []

    def score(self, logits: Tensor, project: Callable[[Tensor], None]) -> list[Collective]:
        """Every rank gets all the logits, and so samples the same tokens."""
        project(own := self._logits[: len(logits)])
        self._mapped.all_gather(logits, own)
        return []


@dataclass(frozen=True, slots=True)
class _Summed:
    """A tensor-parallel sublayer: each rank runs its heads or channels, then all-reduces."""

    own: Sublayer
    mapped: MappedCollectives
    layer: int

    def run(
        self, k: Kernels[Any, Any], x: Activations, caches: Iterator[Any], batch: Batch
    ) -> Iterator[Launch]:
        yield from self.own.run(k, x, caches, batch)
        self.mapped.all_reduce("all-reduce", self.layer, x.delta)


@dataclass(frozen=True, slots=True)
class _Combined:
    """An expert-parallel MoE layer whose sizes don't depend on the routing.

    Every rank already has every token, so none travels. Each rank routes them all, runs the pairs
    that chose its own experts, and adds its sums to the other ranks'.
    """

    own: Experts
    mapped: MappedCollectives
    layer: int
    experts: range
    tally: Tensor
    times: Tensor

    def run(self, k: Kernels[Any, Any], x: Activations, caches: object, batch: Batch) -> tuple[()]:
        own, routed, (inputs, out) = self.own, x.view(self.own.buffers), self.own.ends(x)
        own.route(k, x, batch.tokens, batch.in_prompt)
        self.mapped.kernels.dispatch(routed.choices, routed.weights, self.experts, self.tally)
        adds = own.adds and not self.experts.start  # The shared expert must count only once.
        own.mix(k, out, inputs, routed.choices, routed.weights, adds, batch.in_prompt)
        self.mapped.all_reduce("combine", self.layer, out, self.times)
        own.finish(k, x)
        return ()
