"""The kinds of attention and of MLP. Each reads `normed` and writes `delta`.

A matrix is an opaque object that the back end packed. An attention layer takes its caches from an
iterator over the whole model's, writes them, and then yields the launches whose grids depend on
more than the number of tokens.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from tailrace.engine.models.activations import Activations
from tailrace.engine.models.coded import CodedMlp
from tailrace.kernels.interface import (
    Activation,
    Batch,
    CodedCall,
    Heads,
    Kernels,
    Latents,
    Norm,
    Routing,
)

Attention = Callable[[Batch], None]
"""Launches one layer's attention for a step."""


@dataclass(frozen=True, slots=True)
class Collective:
    """Work that waits for other ranks, and so can't be captured in a graph."""

    run: Callable[[], None]

    def __call__(self, batch: Batch | None = None) -> None:
        self.run()


Launch = Attention | Collective


class Sublayer(Protocol):
    """A layer's attention or MLP. `run` yields the launches that the caller must make."""

    def run(
        self, k: Kernels[Any, Any], x: Activations, caches: Iterator[Any], batch: Batch
    ) -> Iterable[Launch]: ...


@dataclass(frozen=True, slots=True)
class GroupedAttention:
    """Multi-head or grouped-query attention over the paged KV cache."""

    qkv: object
    heads: Heads
    out: object

    def run(
        self, k: Kernels[Any, Any], x: Activations, caches: Iterator[Any], batch: Batch
    ) -> Iterator[Attention]:
        k.linear(x.qkv, x.normed, self.qkv)
        k.store_kv(x.qkv, cache := next(caches), self.heads, batch)
        yield partial(k.attend, x.attended, x.qkv, cache, self.heads)
        k.linear(x.delta, x.attended, self.out)


@dataclass(frozen=True, slots=True)
class Indexer:
    """Selects the top-k cached positions that each query attends to in sparse latent attention."""

    queries: object
    gains: object
    key: object
    key_norm: Norm
    rope: Tensor

    def run(
        self, k: Kernels[Any, Any], x: Activations, keys: Tensor, batch: Batch
    ) -> Iterator[Attention]:
        k.linear(x.raw_index_key, x.normed, self.key)
        k.norm(x.index_key, x.raw_index_key, None, self.key_norm)
        k.rotate(x.index_key, self.rope, batch.positions)
        k.scatter(keys, x.index_key, batch.slots)
        k.linear(x.index_queries, x.query, self.queries)
        k.rotate(x.index_queries, self.rope, batch.positions)
        k.linear(x.index_gains, x.normed, self.gains)
        yield partial(k.index, x.chosen, x.index_queries, x.index_gains, keys)


@dataclass(frozen=True, slots=True)
class LatentAttention:
    """Multi-head latent attention (MLA), always in the absorbed form.

    Queries are projected into the latent space, and no key is ever expanded.
    """

    query: tuple[object, Norm] | None  # The queries' low-rank down projection and its norm.
    plain_queries: object
    rotary_queries: object
    latent: object
    latent_norm: Norm
    rotary_key: object
    absorb: object
    values: object
    out: object
    rope: Tensor
    scale: float
    indexer: Indexer | None

    def run(
        self, k: Kernels[Any, Any], x: Activations, caches: Iterator[Any], batch: Batch
    ) -> Iterator[Attention]:
        cache = Latents(next(caches), next(caches))
        k.linear(x.raw_latent, x.normed, self.latent)
        k.norm(x.latent, x.raw_latent, None, self.latent_norm)
        k.scatter(cache.plain, x.latent, batch.slots)
        k.linear(x.rotary_key, x.normed, self.rotary_key)
        k.rotate(x.rotary_key, self.rope, batch.positions)
        k.scatter(cache.rotary, x.rotary_key, batch.slots)

        source = x.normed
        if self.query:
            k.linear(x.raw_query, x.normed, self.query[0])
            k.norm(source := x.query, x.raw_query, None, self.query[1])
        k.linear(x.plain_queries, source, self.plain_queries)
        k.linear_heads(x.absorbed, x.plain_queries, self.absorb)
        k.linear(x.rotary_queries, source, self.rotary_queries)
        k.rotate(x.rotary_queries, self.rope, batch.positions)

        if self.indexer:
            yield from self.indexer.run(k, x, next(caches), batch)
        chosen = x.chosen if x.chosen.shape[1] else None  # Set by the latest indexer.
        queries = x.absorbed, x.rotary_queries
        yield partial(k.attend_latent, x.latent_values, *queries, cache, self.scale, chosen)
        k.linear_heads(x.attended, x.latent_values, self.values)
        k.linear(x.delta, x.attended, self.out)


@dataclass(frozen=True, slots=True)
class Mlp:
    """A dense MLP. `expand` is the up projection, after any gate, and `reduce` the down one."""

    expand: object
    activation: Activation
    reduce: object

    def run(self, k: Kernels[Any, Any], x: Activations, caches: object, batch: Batch) -> tuple[()]:
        self.run_in(k, x, x.expanded, x.activated)
        return ()

    def run_in(
        self, k: Kernels[Any, Any], x: Activations, expanded: Tensor, activated: Tensor
    ) -> None:
        k.linear(expanded, x.normed, self.expand)
        k.activate(activated, expanded, self.activation)
        k.linear(x.delta, activated, self.reduce)


@dataclass(frozen=True, slots=True)
class Mixture:
    """A mixture of experts: a router, the routed experts and an optional shared expert."""

    router: object
    routing: Routing
    experts: object  # Or a CodedMlp.
    shared: Mlp | CodedMlp | None

    def run(self, k: Kernels[Any, Any], x: Activations, caches: object, batch: Batch) -> tuple[()]:
        self.route(k, x, batch.in_prompt)
        add = self.shared is not None
        self.mix(k, x.delta, x.normed, x.choices, x.weights, add, batch.in_prompt)
        return ()

    def route(self, k: Kernels[Any, Any], x: Activations, in_prompt: Tensor | None) -> None:
        """Chooses each token's experts and their weights, and runs the shared expert."""
        k.linear(x.routed, x.normed, self.router)
        k.route(x.choices, x.weights, x.routed, self.routing)
        if isinstance(self.shared, Mlp):
            self.shared.run_in(k, x, x.shared_expanded, x.shared_activated)
        elif self.shared:
            self.shared.mix(k, x.delta, x.normed, CodedCall(False, in_prompt=in_prompt))

    def mix(
        self,
        k: Kernels[Any, Any],
        out: Tensor,
        x: Tensor,
        choices: Tensor,
        weights: Tensor,
        add: bool,
        in_prompt: Tensor | None,
    ) -> None:
        if isinstance(self.experts, CodedMlp):
            self.experts.mix(k, out, x, CodedCall(False, choices, weights, add, in_prompt))
        else:
            k.mix(out, x, self.experts, choices, weights, add)
