"""The self-check of latent attention, in both of its forms."""

import torch
from torch import Tensor

from tailrace.kernels.expanded import Expansion
from tailrace.kernels.gpu.comparison import Comparison, first_blocks, host_copy, only_tokens
from tailrace.kernels.gpu.matrix import Matrix
from tailrace.kernels.interface import Batch, Chunk, Latents
from tailrace.kernels.reference import latent


def _used(cache: Latents, host_batch: Batch) -> Latents:
    table = host_batch.state.block_table
    return Latents(first_blocks(cache.plain, table), first_blocks(cache.rotary, table))


def _by_head(matrices: Matrix) -> Tensor:
    weights = matrices.rows(torch.arange(matrices.outputs, device=matrices.weight.device))
    return weights.cpu().reshape(matrices.parts, -1, matrices.inputs)


class LatentChecks(Comparison):
    """The part of `CheckedKernels` for latent attention."""

    def attend_latent(
        self,
        out: Tensor,
        plain: Tensor,
        rotary: Tensor,
        cache: Latents,
        scale: float,
        chosen: Tensor | None,
        batch: Batch,
    ) -> None:
        own = self._tokens_to_compare(len(out))
        host_batch, expected = only_tokens(self._on_host(batch), own), host_copy(out[own])
        self._reference.attend_latent(
            expected,
            host_copy(plain[own]),
            host_copy(rotary[own]),
            _used(cache, host_batch),
            scale,
            None if chosen is None else host_copy(chosen[own]),
            host_batch,
        )
        self._kernels.attend_latent(out, plain, rotary, cache, scale, chosen, batch)
        self._compare_tokens("attend_latent", out, own, expected)

    def attend_expanded(
        self,
        out: Tensor,
        plain: Tensor,
        rotary: Tensor,
        cache: Latents,
        scale: float,
        expansion: Expansion,
        chunk: Chunk,
        batch: Batch,
    ) -> None:
        own = chunk.first + torch.arange(chunk.tokens)[self._tokens_to_compare(chunk.tokens)]
        host_batch = only_tokens(self._on_host(batch), own)
        expected = latent.attend_projected(
            host_copy(plain[own]),
            host_copy(rotary[own]),
            _used(cache, host_batch),
            scale,
            _by_head(expansion.keys),
            _by_head(expansion.values),
            host_batch,
        )
        for short_passes in (True, False):
            out[own] = torch.nan  # So that the second can't pass on the first one's results.
            inputs = plain, rotary, cache, scale, expansion, chunk, batch
            self._kernels.attend_expanded(out, *inputs, short_passes)
            self._compare_tokens("attend_expanded", out, own, expected)
