"""Wraps a model's sharded layers with collectives that are made of messages.

A captured graph can't hold such a collective, so each is yielded for the runner to run eagerly.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tailrace.engine.models.activations import Activations
from tailrace.engine.models.adapters import for_tokens
from tailrace.engine.models.layers.mixture import Experts
from tailrace.engine.models.shard import scaled, spans
from tailrace.engine.models.spec import ModelSpec
from tailrace.engine.models.sublayer import Collective, Launch, Sublayer
from tailrace.engine.parallel.experts import Dispatcher, ReceivedTokens
from tailrace.engine.parallel.group import Group
from tailrace.kernels.interface import Batch, Kernels


class MessageParallelism:
    """Implements `Parallelism` for ranks that can't map each other's memory."""

    def __init__(self, group: Group, spec: ModelSpec) -> None:
        self.group, self.spec, self.shard, experts = group, spec, spec.shard, spec.experts
        self.dispatcher = Dispatcher(group, experts) if spec.shard.by_expert and experts else None
        self._dispatched: list[Dispatched] = []

    @property
    def rank(self) -> int:
        return self.group.rank

    @property
    def sends_pairs(self) -> bool:
        return self.dispatcher is not None

    def from_first_rank(self, what: str, own: Any) -> Any:
        return self.group.rendezvous.all_gather(what, own)[0]

    def summed(self, own: Sublayer, layer: int) -> Sublayer:
        return Summed(own, self, layer) if self.shard.by_tensor else own

    def dispatched(self, own: Experts, layer: int) -> Sublayer:
        if self.dispatcher:
            self._dispatched.append(Dispatched(own, self, self.dispatcher, layer))
            return self._dispatched[-1]
        return self.summed(own, layer)

    def reserve(self, tokens: int, picks: int, like: Tensor) -> int:
        """Returns the most rows that a kernel may be given. `like` has the activations' type."""
        spec, size = self.spec, self.group.size
        logits = picks * -(-spec.vocab // size) if self.shard.by_tensor else 0
        self.group.reserve(tokens, 4 * spec.hidden)
        self.group.data.reserve(4 * logits)
        if self.dispatcher is None:
            return tokens
        self.dispatcher.reserve(tokens, like)
        return tokens * self.dispatcher.fan_out

    def warm_up(self, k: Kernels[Any, Any], x: Activations, split: bool) -> None:
        """Compiles the kernel variants that real routing may need and dummy steps would miss."""
        kinds = {layer.own.router.rule.table is None: layer for layer in reversed(self._dispatched)}
        for layer in kinds.values():
            layer.warm_up(k, x, split)

    def collective(self, layer: int | None, work: Callable[[], None]) -> Collective:
        def run() -> None:
            self.group.position.layer = layer
            work()

        return Collective(run)

    def embed(
        self, k: Kernels[Any, Any], out: Tensor, table: object, ids: Tensor
    ) -> list[Collective]:
        """The rank whose vocabulary shard holds a token looks it up, and the others add zeros."""
        own = self.shard.part(self.spec.vocab)

        def work() -> None:
            local = ids - own.start
            k.embed(out, table, held := local.clamp(0, len(own) - 1))
            out.masked_fill_((held != local)[:, None], 0)
            self.group.all_reduce(out)

        return [self.collective(None, work)]

    def score(self, logits: Tensor, project: Callable[[Tensor], None]) -> list[Collective]:
        """Every rank gets all the logits, and so samples the same tokens."""
        picks, width = len(logits), len(self.shard.part(self.spec.vocab))
        project(own := logits.view(-1)[: picks * width].view(picks, width))
        parts = [logits[:, scaled(s)] for s in spans(logits.shape[1], self.group.size)]
        return [self.collective(None, partial(self.group.gather, "all-reduce", own, parts))]


@dataclass(frozen=True, slots=True)
class Summed:
    """A tensor-parallel sublayer: each rank runs its heads or channels, then all-reduces."""

    own: Sublayer
    parallel: MessageParallelism
    layer: int

    def run(
        self, k: Kernels[Any, Any], x: Activations, caches: Iterator[Any], batch: Batch
    ) -> Iterator[Launch]:
        yield from self.own.run(k, x, caches, batch)
        yield self.parallel.collective(self.layer, partial(self.parallel.group.all_reduce, x.delta))


@dataclass(frozen=True, slots=True)
class Dispatched:
    """An expert-parallel MoE layer: each rank routes some tokens and owns some experts."""

    own: Experts
    parallel: MessageParallelism
    dispatcher: Dispatcher
    layer: int

    def run(
        self, k: Kernels[Any, Any], x: Activations, caches: Iterator[Any], batch: Batch
    ) -> Iterator[Launch]:
        group = self.parallel.group
        slices = [scaled(s) for s in spans(len(x.delta), group.size)]
        parts, mine = [x.delta[rows] for rows in slices], slices[group.rank]
        ours = replace(x.first(len(parts[group.rank])), normed=x.normed[mine])
        marks = None if batch.in_prompt is None else batch.in_prompt[mine]
        k = for_tokens(k, mine)

        def work() -> None:
            """Runs eagerly, routing and experts included, since the sizes depend on the routing."""
            if len(ours.normed):
                # Copies, since a GPU's kernels are compiled for the alignment of their buffers.
                ids = batch.tokens[mine].clone()
                self.own.route(k, ours, ids, None if marks is None else marks.clone())
            routed, (inputs, out) = ours.view(self.own.buffers), self.own.ends(ours)
            results = self.dispatcher.run(inputs, routed.choices, marks, partial(self._mix, k))
            total = out.float() if self.own.adds else torch.zeros_like(out, dtype=torch.float32)
            for weighted in (results * routed.weights[..., None]).unbind(1):
                total += weighted
            if len(out.copy_(total)):
                self.own.finish(k, ours)
            group.gather("combine", ours.delta.clone(), parts)

        yield self.parallel.collective(self.layer, work)

    def warm_up(self, k: Kernels[Any, Any], x: Activations, split: bool) -> None:
        sizes = [
            size
            for doubling in range((len(x.delta) * self.dispatcher.fan_out).bit_length())
            for size in (1 << doubling, (1 << doubling) + 1)
        ]
        for size, marked in itertools.product(sizes, {False, split}):
            received = self.dispatcher.received_tokens(size, marked)
            self._mix(k, received)
            ours = x.first(size)
            received = self.dispatcher.received_tokens(len(ours.delta), marked)
            self.own.route(k, ours, received.choices[:, 0], received.in_prompt)
            self.own.finish(k, ours)

    def _mix(self, k: Kernels[Any, Any], received: ReceivedTokens) -> None:
        self.own.mix(
            k,
            received.out,
            received.x,
            received.choices,
            received.weights,
            False,
            received.in_prompt,
        )
