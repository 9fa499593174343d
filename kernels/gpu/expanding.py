"""The back end's ops for latent attention in the expanded form."""

from dataclasses import replace

import torch
from torch import Tensor

from tailrace.kernels import expanded as form
from tailrace.kernels.expanded import Expansion
from tailrace.kernels.gpu import expanded
from tailrace.kernels.gpu.launcher import Launcher
from tailrace.kernels.interface import Batch, CaptureError, Chunk, Latents


class ExpandingKernels:
    """The part of `GpuKernels` that implements `Expanding`. No graph holds its scratch."""

    _launch: Launcher
    _like: Tensor
    _deterministic: bool
    _expansions: dict[int, Expansion]  # By the id() of their keys.
    _expanded_scratch: expanded.ExpandedScratch | None = None

    def offer_expansion(self, expansion: Expansion) -> None:
        # Tiles that are tall enough to gain would not fit shared memory in float32.
        if not self._deterministic and self._like.itemsize == 2:
            self._expansions[id(expansion.keys)] = expansion

    def expands(self, keys: object) -> bool:
        return id(keys) in self._expansions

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
        short_passes: bool = False,
    ) -> None:
        """With `short_passes`, the self-check's short context takes several."""
        scratch = self._expanded_scratch
        if scratch is None or chunk.tokens > scratch.tokens:
            raise CaptureError(f"no scratch was reserved to expand for {chunk.tokens} tokens")
        if short_passes:
            scratch = replace(scratch, keys=expanded.TILE_KEYS)
        inputs = plain, rotary, cache, scale, expansion, chunk
        expanded.attend(self._launch, out, *inputs, batch.state.block_table, batch.rows, scratch)

    def _reserve_expanded(self, tokens: int) -> None:
        self._expanded_scratch = None
        if self._expansions and tokens >= form.SHORTEST_CHUNK:
            allocate = expanded.ExpandedScratch.allocate
            self._expanded_scratch = allocate(tokens, self._expansions.values(), self._like)

    def _warm_up_expanded(self) -> None:
        """No step of a warm-up has a long chunk. The variants are the same for one token."""
        if self._launch.frozen or not (scratch := self._expanded_scratch):
            return
        zeros, first = self._like.new_zeros, self._like.new_zeros(1, 1, dtype=torch.int32)
        for expansion in self._expansions.values():
            keys, values = expansion.keys, expansion.values
            cache = Latents(zeros(1, values.inputs), zeros(1, expansion.rotary_dim))
            plain, rotary = (zeros(1, keys.parts * n) for n in (keys.inputs, expansion.rotary_dim))
            inputs = plain, rotary, cache, 1.0, expansion, Chunk(0, 1, 0)
            expanded.attend(self._launch, zeros(1, values.outputs), *inputs, first, first, scratch)
