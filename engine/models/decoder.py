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
    attention_norm: Norm
    attention: Sublayer
    mlp_norm: Norm
    mlp: Sublayer


@dataclass(frozen=True, slots=True)
class MtpMerge:
    """How a multi-token-prediction layer joins a token to the final state of the one before it."""

    state_norm: Norm
    from_state: object
    token_norm: Norm
    from_token: object


@dataclass(frozen=True, slots=True)
class Decoder:
    kernels: Kernels[Any, Any]
    spec: ModelSpec
    embedding: object
    positions: object | None
    layers: list[Layer]
    final_norm: Norm
    head: object
    paths: ActivationPaths  # A draft model shares its target's.
    parallel: Parallelism | None = None  # With other ranks, `spec` has only this one's widths.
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
        """Caches the batch's tokens. With `states`, it leaves their final ones in `buffers.normed`.

        The caller launches each attention and collective that it yields. All else depends only on
        the number of tokens, so it can be captured in pieces for steps of any make-up. With
        `merge`, the earlier states must be in `buffers.normed` to begin with.
        """
        k, x, unused = self.kernels, buffers.first(len(batch.tokens)), iter(caches)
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
            attention = layer.attention.run(k, x, unused, batch)
            if layer is self.layers[-1] and not states:
                next(iter(attention))  # The last cache is written, and nothing reads the rest.
                return
            yield from attention
            k.norm(x.normed, x.residual, delta := x.delta, layer.mlp_norm)
            yield from layer.mlp.run(k, x, unused, batch)
        k.norm(x.normed, x.residual, x.delta, self.final_norm)

    def score(self, logits: Tensor, batch: Batch, buffers: Activations) -> list[Collective]:
        """After the trunk, writes the logits [N, vocab] of the batch's picks.

        It leaves their states in `buffers.delta`. The caller launches what it returns.
        """
        picked = buffers.delta[: len(batch.picks)]
        self.kernels.select(picked, buffers.normed, batch.picks)
        if self.parallel and self.parallel.shard.by_tensor:
            return [self.parallel.score(self.kernels, logits, picked, self.head)]
        self.kernels.linear(logits, picked, self.head)
        return []
