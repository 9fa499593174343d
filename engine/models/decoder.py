"""The decoder-only transformer, written once against the kernel interface."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tailrace.engine.models.activations import Activations
from tailrace.engine.models.coded import ActivationPaths
from tailrace.engine.models.layers import Collective, Launch, Sublayer
from tailrace.engine.models.parallelism import Parallelism
from tailrace.engine.models.spec import ModelSpec
from tailrace.kernels.interface import BLOCK_SIZE, Batch, Kernels, Norm


def block_bytes(kernels: Kernels[Any, Any], spec: ModelSpec) -> int:
    if spec.latent:
        return BLOCK_SIZE * 2 * sum(spec.latent_widths)
    return kernels.block_bytes(spec.cache_shape)


@dataclass(frozen=True, slots=True)
class Layer:
    """One transformer block: attention and an MLP, each with the norm before it."""

    attention_norm: Norm
    attention: Sublayer
    mlp_norm: Norm
    mlp: Sublayer


@dataclass(frozen=True, slots=True)
class MtpMerge:
    """The MTP weights that combine a token's embedding with the previous token's final state."""

    state_norm: Norm
    from_state: object
    token_norm: Norm
    from_token: object


@dataclass(frozen=True, slots=True)
class Decoder:
    """A loaded model, or one rank's shard of it: the packed weights and the forward pass."""

    kernels: Kernels[Any, Any]
    spec: ModelSpec
    embedding: object
    positions: object | None
    layers: list[Layer]
    final_norm: Norm
    head: object
    paths: ActivationPaths  # A draft model shares the target model's.
    parallel: Parallelism | None = None  # If set, `spec` has the widths of this rank's shard.
    merge: MtpMerge | None = None

    def allocate_caches(self, blocks: int) -> list[Any]:
        if self.spec.latent:
            return [self.kernels.allocate_slots(blocks, width) for width in self.spec.latent_widths]
        return self.kernels.allocate_cache(self.spec.cache_shape, blocks)

    def cache_memory(self, caches: list[Any]) -> list[Tensor]:
        return list(caches) if self.spec.latent else self.kernels.cache_memory(caches)

    def trunk(
        self, batch: Batch, caches: Sequence[object], buffers: Activations, states: bool = True
    ) -> Iterator[Launch]:
        """Runs the layers over the batch and writes its KV cache.

        With `states`, the final hidden states are left in `buffers.normed`. With `merge`, the
        previous tokens' states must be in `buffers.normed` at the start.

        Attention launches and collectives are yielded for the caller to run. Everything else
        depends only on the token count, so it can be captured in pieces for any mix of requests.
        """
        k, x, remaining_caches = self.kernels, buffers.first(len(batch.tokens)), iter(caches)
        if self.parallel and self.parallel.shard.by_tensor:
            yield self.parallel.embed(k, x.residual, self.embedding, batch.tokens)
        else:
            k.embed(x.residual, self.embedding, batch.tokens)
        delta = None
        if self.positions is not None:
            k.embed(delta := x.delta, self.positions, batch.positions)
        if merge := self.merge:
            k.norm(x.delta, x.normed, None, merge.state_norm)
            k.norm(x.normed, x.residual, None, merge.token_norm)
            k.linear(x.residual, x.delta, merge.from_state)
            k.linear(delta := x.delta, x.normed, merge.from_token)

        for layer in self.layers:
            k.norm(x.normed, x.residual, delta, layer.attention_norm)
            attention = layer.attention.run(k, x, remaining_caches, batch)
            if layer is self.layers[-1] and not states:
                next(iter(attention))  # The last cache is written, and nothing reads the rest.
                return
            yield from attention
            k.norm(x.normed, x.residual, delta := x.delta, layer.mlp_norm)
            yield from layer.mlp.run(k, x, remaining_caches, batch)
        k.norm(x.normed, x.residual, x.delta, self.final_norm)

    def score(self, logits: Tensor, batch: Batch, buffers: Activations) -> list[Collective]:
        """After `trunk`, writes the logits [N, vocab] of the batch's picks.

        The picks' hidden states are left in `buffers.delta`. The caller runs the returned
        collectives.
        """
        picked = buffers.delta[: len(batch.picks)]
        self.kernels.select(picked, buffers.normed, batch.picks)
        if self.parallel and self.parallel.shard.by_tensor:
            return [self.parallel.score(self.kernels, logits, picked, self.head)]
        self.kernels.linear(logits, picked, self.head)
        return []
