"""The CPU's KV caches, and the kernels that write and read them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tailrace.kernels.cpu.device import INDEX, NativeDevice, at_most, expect
from tailrace.kernels.cpu.memory import map_bytes
from tailrace.kernels.interface import BLOCK_SIZE, Batch, CacheShape, Heads, Latents


@dataclass(frozen=True, slots=True)
class LayerCache:
    """One layer's KV cache. `memory` is the allocation that all layers share."""

    native: Any
    memory: Tensor
    shape: CacheShape


class Attention(NativeDevice):
    """The part of `CpuKernels` that allocates caches and runs attention and the indexer."""

    cache_type = torch.float16

    def __init__(self, kernel_set: str, threads: int) -> None:
        super().__init__(kernel_set, threads)
        self._indexed = 0
        self._index_scratch = torch.empty(0)

    def _index_floats(self, indexed: int) -> int:
        return self._threads * int(self._native.index_scratch_floats(indexed))

    def _reserve_index(self, indexed: int) -> None:
        self._indexed = indexed + -indexed % BLOCK_SIZE
        self._index_scratch = torch.empty(self._index_floats(self._indexed))

    def _paging(self, batch: Batch) -> tuple[int, ...]:
        table = batch.state.block_table
        return *(self._at(b, INDEX) for b in (batch.rows, batch.positions, table)), table.shape[1]

    def _or_positions(self, given: Tensor | None, batch: Batch) -> int:
        given = batch.positions if given is None else given
        expect(given, len(batch.tokens))
        return self._at(given, INDEX)

    def _cache_class(self, shape: CacheShape) -> Any:
        if shape.dtype == "fp8":
            raise ValueError("the CPU kernels have no fp8 KV cache")
        return self._native.Int8Cache if shape.dtype == "int8" else self._native.Float16Cache

    def cache_bytes(self, shape: CacheShape) -> int:
        return shape.kv_heads * int(self._cache_class(shape).head_bytes(shape.head_dim))

    def block_bytes(self, contents: int) -> int:
        # A block holds all its layers, so only blocks in use are resident. An odd multiple of
        # 4 KiB keeps one layer's blocks from all mapping to the same CPU cache sets. Arm's pages
        # of 16 or 64 KiB would not, and would waste memory.
        return (-(-contents // 4096) | 1) * 4096

    def allocate_blocks(self, blocks: int, size: int) -> Tensor:
        return map_bytes(blocks * size).view(blocks, size)

    def cache_in(self, memory: Tensor, offset: int, shape: CacheShape) -> LayerCache:
        at_most("head size", shape.head_dim, self._native.MAX_HEAD_DIM)
        at_most("the end of a layer's cache", offset + self.cache_bytes(shape), memory.shape[1])
        start, stride = memory.data_ptr() + offset, memory.stride(0)
        native = self._cache_class(shape)(start, stride, shape.kv_heads, shape.head_dim)
        return LayerCache(native, memory, shape)

    def copy_blocks(self, memory: Tensor, blocks: Tensor, flat: Tensor, to_blocks: bool) -> None:
        count, size = len(blocks), memory.shape[1]
        self._device.copy_blocks(
            *self._strided(memory, len(memory), size, torch.uint8),
            *self._strided(flat, count, size, torch.uint8),
            *(self._at(blocks, INDEX), count, size, to_blocks),
        )

    def allocate_slots(self, blocks: int, width: int) -> Tensor:
        return map_bytes(2 * blocks * BLOCK_SIZE * width).view(torch.float16).view(-1, width)

    def _heads(self, qkv: Tensor, cache: LayerCache, heads: Heads, batch: Batch) -> tuple[Any, ...]:
        tokens, kv_heads = len(batch.tokens), 0 if heads.shares_cache else cache.shape.kv_heads
        rows = self._strided(qkv, tokens, (heads.count + 2 * kv_heads) * cache.shape.head_dim)
        self._keep(cache.memory)
        return rows, tokens, heads.count, cache.native, *self._paging(batch)

    def store_kv(self, qkv: Tensor, cache: LayerCache, heads: Heads, batch: Batch) -> None:
        norms = heads.query_norm, heads.key_norm, heads.value_norm
        rotated = 0 if heads.rope is None else heads.rope.shape[1]
        at_most("the number of rotated dimensions", rotated, cache.shape.head_dim)
        self._device.store_kv(
            *self._heads(qkv, cache, heads, batch),
            self._at(heads.rope),
            rotated,
            self._or_positions(batch.rope_rows, batch),
            *(self._at(norm.weight) if norm else 0 for norm in norms),
            next((norm.eps for norm in norms if norm), 0.0),
            heads.shares_cache,
        )

    def attend(
        self, out: Tensor, qkv: Tensor, cache: LayerCache, heads: Heads, batch: Batch
    ) -> None:
        expect(out, qkv.shape[0], heads.count * cache.shape.head_dim)
        if heads.sinks is not None:
            expect(heads.sinks, heads.count)
        self._device.attend(
            self._at(out),
            *self._heads(qkv, cache, heads, batch),
            self._or_positions(batch.horizons, batch),
            heads.scale,
            heads.window or 0,
            self._at(heads.sinks),
            heads.soft_cap or 0.0,
        )

    def scatter(self, cache: Tensor, x: Tensor, slots: Tensor) -> None:
        expect(x, len(slots), cache.shape[1])
        self._device.scatter(
            self._at(cache, torch.float16), self._at(x), self._at(slots, INDEX), *x.shape
        )

    def _search(
        self, out: Tensor, queries: Tensor, gains: Tensor, keys: Any, dim: int, batch: Batch
    ) -> tuple[Any, ...]:
        """The indexer's arguments, for native `Entries` of width `dim`."""
        tokens, most, heads = len(batch.tokens), out.shape[1], gains.shape[1]
        at_most("the indexer's head size", dim, self._native.MAX_INDEX_DIM)
        expect(out, tokens, most)
        expect(queries, tokens, heads * dim)
        expect(gains, tokens, heads)
        return (
            *(self._at(out, INDEX), most, self._at(queries), self._at(gains), tokens, heads),
            *(keys, *self._paging(batch), self._indexed),
            self._scratch(self._index_scratch, self._index_floats(max(1, self._indexed))),
        )

    def index(
        self, out: Tensor, queries: Tensor, gains: Tensor, keys: Tensor, batch: Batch
    ) -> None:
        dim = keys.shape[1]
        entries = self._native.Entries(self._at(keys, torch.float16), BLOCK_SIZE * dim, dim, 1)
        self._device.index(*self._search(out, queries, gains, entries, dim, batch))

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
        tokens, rank, rotary_dim = len(batch.tokens), cache.plain.shape[1], cache.rotary.shape[1]
        heads, most = plain.shape[1] // rank, 0 if chosen is None else chosen.shape[1]
        at_most("the size of a latent key", rank + rotary_dim, self._native.MAX_LATENT_WIDTH)
        expect(out, tokens, heads * rank)
        expect(plain, tokens, heads * rank)
        expect(rotary, tokens, heads * rotary_dim)
        if chosen is not None:
            expect(chosen, tokens, most)
        self._device.attend_latent(
            *(self._at(out), self._at(plain), self._at(rotary), tokens, heads),
            *(self._at(cache.plain, torch.float16), rank),
            *(self._at(cache.rotary, torch.float16), rotary_dim),
            *(scale, self._at(chosen, INDEX), most, *self._paging(batch)),
        )
