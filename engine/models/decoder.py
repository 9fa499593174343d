"""The decoder-only transformer, written once against the kernel interface."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tailrace.engine.models.activations import Activations
from tailrace.engine.models.adapters import Adapters
from tailrace.engine.models.coded import ActivationPaths
from tailrace.engine.models.parallelism import Parallelism
from tailrace.engine.models.rope import RopeTables
from tailrace.engine.models.spec import ModelSpec
from tailrace.engine.models.streams import StreamMerge
from tailrace.engine.models.sublayer import Collective, Launch, Sublayer
from tailrace.kernels.interface import Batch, Kernels, Norm
from tailrace.kernels.streams import Connection

ImageRows = list[tuple[int, Tensor]]
"""Runs of a vision tower's outputs, each with the index of its first token in the batch."""


@dataclass(frozen=True, slots=True)
class Block:
    """One addition to the residual: a sublayer between its norms."""

    name: str  # Such as "layer 3's attention", for errors.
    norm: Norm
    sublayer: Sublayer
    post_norm: Norm | None
    stateful: bool  # It writes a cache.
    connection: Connection | None = None  # In a model with streams.


@dataclass(frozen=True, slots=True)
class MtpMerge:
    """The MTP weights that combine a token's embedding with the previous token's final state."""

    state_norm: Norm
    from_state: object
    token_norm: Norm
    from_token: object

    def run(self, k: Kernels[Any, Any], x: Activations) -> Tensor:
        """Takes the previous tokens' states in `x.normed`. Returns what to add to the residual."""
        k.norm(x.delta, x.normed, None, self.state_norm)
        k.norm(x.normed, x.residual, None, self.token_norm)
        k.linear(x.residual, x.delta, self.from_state)
        k.linear(x.delta, x.normed, self.from_token)
        return x.delta


@dataclass(frozen=True, slots=True)
class Decoder:
    """A loaded model, or one rank's shard of it: the packed weights and the forward pass."""

    kernels: Kernels[Any, Any]
    spec: ModelSpec
    embedding: object
    positions: object | None
    prologue: list[Sublayer]
    blocks: list[Block]
    final_norm: Norm
    head: object
    paths: ActivationPaths  # A draft model shares the target model's.
    parallel: Parallelism | None = None
    merge: MtpMerge | StreamMerge | None = None
    final_connection: Connection | None = None
    ropes: RopeTables | None = None
    adapters: Adapters | None = None

    def allocate_buffers(self, tokens: int) -> Activations:
        return Activations.allocate(self.kernels, self.spec.hidden, self.spec.buffers, tokens)

    def trunk(
        self,
        batch: Batch,
        caches: Iterable[object],
        buffers: Activations,
        states: bool = True,
        images: Mapping[int, ImageRows] | None = None,
    ) -> Iterator[Launch]:
        """Runs the layers over the batch and writes their caches.

        With `states`, the final hidden states are left in `buffers.normed`. With `merge`, the
        previous tokens' states must be where it expects them at the start.

        `images[0]` takes the place of embeddings, and any `images[n]` is added after n blocks.

        Attention launches, and collectives that are not kernels, are yielded for the caller to run.
        Everything else depends only on the token count, so it can be captured in pieces for any mix
        of requests.
        """
        k, x, remaining_caches = self.kernels, buffers.first(len(batch.tokens)), iter(caches)
        if self.adapters:
            k = self.adapters.applied(k, batch.rows)
        yield from self._embed(k, x, batch, images[0] if images else [])
        for sublayer in self.prologue:
            yield from sublayer.run(k, x, remaining_caches, batch)
        delta = self._first_delta(k, x, batch)
        stop_at = None if states else self._last_stateful_block()
        for depth, block in enumerate(self.blocks, 1):
            self._add_and_norm(x, delta, block.norm, block.connection)
            launches = block.sublayer.run(k, x, remaining_caches, batch)
            if block is stop_at:
                next(iter(launches), None)  # The last cache is written, and nothing reads the rest.
                return
            yield from launches
            if block.post_norm:
                k.norm(x.delta, x.delta, None, block.post_norm)
            for first, rows in images.get(depth, ()) if images else ():
                residual = x.residual[first : first + len(rows)]
                k.add(residual, residual, rows)
            delta = x.delta
        self._add_and_norm(x, delta, self.final_norm, self.final_connection)

    def _last_stateful_block(self) -> Block | None:
        return next((block for block in reversed(self.blocks) if block.stateful), None)

    def _embed(
        self, k: Kernels[Any, Any], x: Activations, batch: Batch, images: ImageRows
    ) -> Iterator[Launch]:
        """Writes the tokens' embeddings to the residual, and images' rows over their own."""
        if self.parallel and self.spec.shard.by_tensor:
            yield from self.parallel.embed(k, x.residual, self.embedding, batch.tokens)
        else:
            k.embed(x.residual, self.embedding, batch.tokens)
        for first, rows in images:
            k.add(x.residual[first : first + len(rows)], rows, None)

    def _first_delta(self, k: Kernels[Any, Any], x: Activations, batch: Batch) -> Tensor | None:
        """Starts any streams. Returns what to add to the residual before the first block."""
        delta = None
        if self.positions is not None:
            k.embed(delta := x.delta, self.positions, batch.positions)
        if self.merge:
            return self.merge.run(k, x)
        if self.spec.streams:
            self.spec.streams.start(k, x)
        return delta

    def _add_and_norm(
        self, x: Activations, delta: Tensor | None, norm: Norm, connection: Connection | None
    ) -> None:
        if self.spec.streams and connection:
            self.spec.streams.advance(self.kernels, x, delta, connection)
            delta = None
        self.kernels.norm(x.normed, x.residual, delta, norm)

    def score(self, logits: Tensor, batch: Batch, buffers: Activations) -> list[Collective]:
        """After `trunk`, writes the logits [N, vocab] of the batch's picks.

        The picks' hidden states are left in `buffers.delta`. The caller runs the returned
        collectives.
        """
        picked = buffers.delta[: len(batch.picks)]
        k = self.kernels
        k.select(picked, buffers.normed, batch.picks)
        if self.adapters:
            k = self.adapters.applied(k, batch.rows, batch.picks)

        def project(out: Tensor) -> None:
            k.linear(out, picked, self.head)
            if self.spec.logit_cap:
                k.cap(out, self.spec.logit_cap)

        if self.parallel and self.spec.shard.by_tensor:
            return self.parallel.score(logits, project)
        project(logits)
        return []
