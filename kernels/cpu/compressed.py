"""The CPU's kernels for DeepSeek-V4's attention. `kernels/compressed.py` has their rules."""

from typing import Any

import torch
from torch import Tensor

from tailrace.kernels.compressed import Compressor, Entries
from tailrace.kernels.cpu.attention import Attention
from tailrace.kernels.cpu.device import INDEX, at_most, expect
from tailrace.kernels.cpu.recurrent import Recurrences
from tailrace.kernels.interface import BLOCK_SIZE, Batch, Heads


def _check_rope(rope: Tensor, dim: int) -> None:
    at_most("the number of rotated dimensions", rope.shape[1], dim)
    if rope.shape[1] % 2:
        raise ValueError(f"dimensions rotate in pairs, so there can't be {rope.shape[1]}")


class CompressedAttention(Attention, Recurrences):
    """The part of `CpuKernels` that fills rings and compressed entries, and attends to them."""

    def _vectors(self, memory: Tensor, count: int, width: int) -> tuple[int, int]:
        """Like `_strided`, for a cache whose rows or blocks each hold `count` adjacent vectors."""
        expect(memory, len(memory), count, width)
        if memory.dtype is not torch.float16 or not memory[0].is_contiguous():
            raise ValueError(f"expected contiguous float16 vectors, not these {memory.dtype} ones")
        self._keep(memory)
        return memory.data_ptr(), memory.stride(0)

    def _ring(self, ring: Tensor, width: int) -> Any:
        return self._native.Ring(*self._vectors(ring, ring.shape[1], width), ring.shape[1], width)

    def _entries(self, cache: Entries | None, width: int, stride: int) -> Any:
        if cache and cache.stride != stride:
            raise ValueError(f"expected entries of {stride} tokens, not of {cache.stride}")
        memory = self._vectors(cache.memory, -(-BLOCK_SIZE // stride), width) if cache else (0, 0)
        return self._native.Entries(*memory, width, stride)

    def rotate_tail(
        self, x: Tensor, dim: int, rope: Tensor, positions: Tensor, inverse: bool
    ) -> None:
        tokens, heads = len(positions), x.shape[1] // dim
        expect(x, tokens, heads * dim)
        _check_rope(rope, dim)
        self._device.rotate_tail(
            *(self._at(x), tokens, heads, dim, self._at(rope), rope.shape[1]),
            *(self._at(positions, INDEX), inverse),
        )

    def store_recent(self, ring: Tensor, x: Tensor, batch: Batch) -> None:
        tokens, width = len(batch.rows), ring.shape[2]
        expect(x, tokens, width)
        self._device.store_recent(
            *(self._ring(ring, width), self._at(x), tokens),
            *(self._at(b, INDEX) for b in (batch.rows, batch.positions, batch.state.lengths)),
        )

    def load_recent(self, out: Tensor, ring: Tensor, batch: Batch) -> None:
        tokens, width = len(batch.rows), ring.shape[2]
        expect(out, tokens, width)
        self._device.load_recent(
            *(self._at(out), self._ring(ring, width), tokens),
            *(self._at(b, INDEX) for b in (batch.rows, batch.positions)),
        )

    def compress(
        self,
        cache: Entries | None,
        x: Tensor,
        state: Tensor,
        rule: Compressor,
        batch: Batch,
        keep: bool,
    ) -> None:
        width, table = len(rule.gain), batch.state.block_table
        span = width * (1 + rule.overlaps)
        at_most("the size of a compressed entry", width, self._native.MAX_HEAD_DIM)
        expect(rule.biases, rule.stride, span)
        _check_rope(rule.rope, width)
        self._device.compress(
            self._entries(cache, width, rule.stride),
            self._strided(x, len(batch.rows), 2 * span),
            *self._runs(state, 3 * span, batch, keep),
            *(self._at(table, INDEX), table.shape[1], span, self._at(rule.biases)),
            *(self._at(rule.gain), rule.eps, self._at(rule.rope), rule.rope.shape[1]),
        )

    def index_entries(
        self, out: Tensor, queries: Tensor, gains: Tensor, keys: Entries, batch: Batch
    ) -> None:
        dim = keys.memory.shape[2]
        entries = self._entries(keys, dim, keys.stride)
        self._device.index_entries(*self._search(out, queries, gains, entries, dim, batch))

    def attend_compressed(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        ring: Tensor,
        cache: Entries | None,
        chosen: Tensor | None,
        heads: Heads,
        batch: Batch,
    ) -> None:
        tokens, width = len(batch.rows), keys.shape[1]
        most = 0 if chosen is None else chosen.shape[1]
        if not heads.window or heads.sinks is None:
            raise ValueError("compressed attention needs a window and sinks")
        at_most("head size", width, self._native.MAX_HEAD_DIM)
        at_most("the window", heads.window, ring.shape[1])
        expect(out, tokens, heads.count * width)
        expect(queries, tokens, heads.count * width)
        expect(keys, tokens, width)
        expect(heads.sinks, heads.count)
        if chosen is not None:
            expect(chosen, tokens, most)
        self._device.attend_compressed(
            *(self._at(out), self._at(queries), self._at(keys), tokens, heads.count),
            *(self._ring(ring, width), self._entries(cache, width, cache.stride if cache else 1)),
            *(self._at(chosen, INDEX), most, heads.scale, heads.window, self._at(heads.sinks)),
            *self._paging(batch),
        )
