"""DeepSeek-V4's attention: a short window, beside entries that each pool a group of tokens.

One vector is the key and the value of every head. Its last dimensions are rotated by RoPE, so the
output is rotated back by the query's position.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tailrace.engine.models.activations import Activations, Buffers, named
from tailrace.engine.models.layers.kind import Kind, Parameters, small_sizes
from tailrace.engine.models.layers.recurrence import recur, working_buffers
from tailrace.engine.models.packing import Packer
from tailrace.engine.models.rope import Rope
from tailrace.engine.models.shard import Shard, scaled
from tailrace.engine.models.state import Held, PerRow, Pooled, Recent, State
from tailrace.engine.models.sublayer import AfterAccept, Sublayer
from tailrace.kernels.compressed import Compressor, Entries
from tailrace.kernels.interface import Batch, Heads, Kernels, Norm, Size
from tailrace.kernels.weights import uniform


@dataclass(frozen=True, slots=True)
class Pooling:
    """The sizes of a compressor, which turns every `stride` tokens into one cached entry."""

    width: int
    stride: int
    overlaps: bool  # An entry also pools the group before its own.

    @property
    def span(self) -> int:
        return self.width * (1 + self.overlaps)

    @property
    def buffers(self) -> Buffers:
        return named(torch.float32, unpooled=2 * self.span)

    @property
    def state(self) -> list[State]:
        return [Pooled(self.width, self.stride), PerRow(3 * self.span), Held(self.buffers)]

    def parameters(self, hidden: int) -> int:
        return (2 * hidden + self.stride) * self.span

    def load(self, at: Packer, hidden: int, rope: Tensor, exact: bool) -> "_Compressor":
        at = at.within("compressor")
        matrix = at.joined(["wkv", "wgate"], [self.span] * 2, hidden)
        biases, norm = at.read("ape", self.stride, self.span), at.norm("norm", self.width)
        rule = Compressor(self.stride, at.floats(biases), norm.weight, norm.eps, rope)
        return _Compressor(self.buffers, at.pack(matrix, exact), rule)


@dataclass(frozen=True, slots=True)
class EntryIndexer:
    """The sizes of the indexer that chooses among entries, by smaller entries of its own."""

    heads: int
    keys: Pooling
    most: int  # The top-k: how many entries a query attends to.


@dataclass(frozen=True, slots=True, kw_only=True)
class CompressedAttention(Kind):
    """Attention to a window and, with `pooling`, to all entries or to those of an `indexer`."""

    hidden: int
    heads: int
    head_dim: int
    query_rank: int
    groups: int  # Each group of heads has its own projection to `output_rank` values.
    output_rank: int
    window: int
    rope: Rope
    pooling: Pooling | None = None
    indexer: EntryIndexer | None = None

    @property
    def searches(self) -> bool:
        return self.indexer is not None

    @property
    def sizes(self) -> dict[Size, int]:
        return {
            "head_dim of compressed attention": self.head_dim,
            "index_head_dim": self.indexer.keys.width if self.indexer else 0,
        }

    @property
    def _rotated(self) -> int:
        return 2 * len(self.rope.frequencies)

    @property
    def _poolings(self) -> list[Pooling]:
        return list(filter(None, [self.pooling, self.indexer.keys if self.indexer else None]))

    def faults(self) -> Iterator[str]:
        yield from small_sizes(self, indexer := self.indexer, *self._poolings)
        if self.heads % self.groups:
            yield f"its {self.heads} attention heads don't divide into {self.groups} o_groups"
        if indexer and (indexer.keys.width % 2 or indexer.keys.width < self._rotated):
            yield f"index_head_dim must be even, and at least {self._rotated}"

    def state(self, shard: Shard) -> Sequence[State]:
        """Every rank holds all of it, since all heads share it."""
        pooled = (state for pooling in self._poolings for state in pooling.state)
        return [Recent(self.head_dim, self.window), *pooled]

    def buffers(self, shard: Shard) -> Buffers:
        heads, groups = map(len, shard.heads(self.heads, self.groups))
        buffers = named(query=self.query_rank, key=self.head_dim, grouped=groups * self.output_rank)
        buffers += named(queries=heads * self.head_dim, attended=heads * self.head_dim)
        if indexer := self.indexer:
            buffers += named(index_queries=indexer.heads * indexer.keys.width)
            buffers += named(torch.float32, index_gains=indexer.heads)
            buffers += named(torch.int32, chosen=indexer.most)
        return buffers + tuple(each for pooling in self._poolings for each in pooling.buffers)

    def parameters(self, shard: Shard) -> Parameters:
        heads, groups = map(len, shard.heads(self.heads, self.groups))
        count = self.hidden * (self.query_rank + self.head_dim + groups * self.output_rank)
        count += heads * self.head_dim * (self.query_rank + self.output_rank)
        count += sum(pooling.parameters(self.hidden) for pooling in self._poolings)
        if indexer := self.indexer:
            count += indexer.heads * (indexer.keys.width * self.query_rank + self.hidden)
        return Parameters(other=count)

    def load(self, at: Packer) -> Sublayer:
        at, (own, groups) = at.within("attn"), at.shard.heads(self.heads, self.groups)
        hidden, dim, rank = self.hidden, self.head_dim, self.output_rank
        rope, sinks = at.rope(self.rope, self._rotated), at.vector("attn_sink", self.heads)
        if not self.pooling:
            at.require_absent("compressor.ape")
        if not self.indexer:
            at.require_absent("indexer.compressor.ape")
        queries = at.linear("wq_b", self.heads * dim, self.query_rank, rows=scaled(own, dim))
        out = at.linear("wo_b", hidden, self.groups * rank, columns=scaled(groups, rank))
        loaded = _CompressedAttention(
            buffers=self.buffers(at.shard),
            query=at.pack(at.linear("wq_a", self.query_rank, hidden)),
            query_norm=at.norm("q_norm", self.query_rank),
            queries=at.pack(queries),
            head_norm=at.unweighted_norm(dim),
            key=at.pack(at.linear("wkv", dim, hidden)),
            key_norm=at.norm("kv_norm", dim),
            heads=Heads(len(own), dim**-0.5, self.window, sinks=sinks[scaled(own)].clone()),
            rope=rope,
            compressor=self.pooling.load(at, hidden, rope, exact=False) if self.pooling else None,
            indexer=self._load_indexer(at.within("indexer"), rope) if self.indexer else None,
            grouped=self._load_grouped(at, own, groups),
            out=at.pack(out),
        )
        return at.summed(loaded)

    def _load_grouped(self, at: Packer, heads: range, groups: range) -> object:
        """Ranks that divide a group's heads each project a partial sum, which is linear too."""
        each, dim, rank = self.heads // self.groups, self.head_dim, self.output_rank
        first = heads.start % each
        columns = scaled(range(first, first + len(heads) // len(groups)), dim)
        part = at.linear(
            "wo_a", self.groups * rank, each * dim, False, scaled(groups, rank), columns
        )
        weight = uniform(at.rounded(part.weight))
        if isinstance(weight, Tensor):
            return at.kernels.pack_heads(weight.reshape(len(groups), rank, -1), int8=at.int8)
        by_group = [weight[start : start + rank] for start in range(0, len(weight), rank)]
        return at.kernels.pack_heads(by_group, int8=at.int8)

    def _load_indexer(self, at: Packer, rope: Tensor) -> "_Indexer":
        """The scores' constant factors are left out, as they change no ranking."""
        assert self.indexer
        heads, keys = self.indexer.heads, self.indexer.keys
        return _Indexer(
            compressor=keys.load(at, self.hidden, rope, exact=True),
            queries=at.pack(at.linear("wq_b", heads * keys.width, self.query_rank)),
            gains=at.pack(at.linear("weights_proj", heads, self.hidden), exact=True),
        )


@dataclass(frozen=True, slots=True)
class _Compressor:
    buffers: Buffers
    matrix: object
    rule: Compressor

    def run(
        self, k: Kernels[Any, Any], x: Activations, caches: Iterator[Any], batch: Batch
    ) -> tuple[Entries, list[AfterAccept]]:
        entries, state, held = next(caches), next(caches), next(caches)
        unpooled = working_buffers(x, held, self.buffers, batch).unpooled
        k.linear(unpooled, x.normed, self.matrix)

        def pool(write: bool, keep: bool) -> None:
            k.compress(entries if write else None, unpooled, state, self.rule, batch, keep)

        return entries, list(recur(pool, batch))


@dataclass(frozen=True, slots=True)
class _Indexer:
    compressor: _Compressor
    queries: object
    gains: object

    def choose(self, k: Kernels[Any, Any], b: Any, x: Tensor, keys: Entries, batch: Batch) -> None:
        rule = self.compressor.rule
        k.linear(b.index_queries, b.query, self.queries)
        k.rotate_tail(b.index_queries, len(rule.gain), rule.rope, batch.positions, False)
        k.linear(b.index_gains, x, self.gains)
        k.index_entries(b.chosen, b.index_queries, b.index_gains, keys, batch)


@dataclass(frozen=True, slots=True)
class _CompressedAttention:
    buffers: Buffers
    query: object
    query_norm: Norm
    queries: object
    head_norm: Norm
    key: object
    key_norm: Norm
    heads: Heads
    rope: Tensor
    compressor: _Compressor | None
    indexer: _Indexer | None
    grouped: object
    out: object

    def run(
        self, k: Kernels[Any, Any], x: Activations, caches: Iterator[Any], batch: Batch
    ) -> list[AfterAccept]:
        """Its kernels' launches depend only on the number of tokens, so it yields none."""
        b, ring, dim = x.view(self.buffers), next(caches), len(self.key_norm.weight)
        rotate = partial(k.rotate_tail, dim=dim, rope=self.rope, positions=batch.positions)
        k.linear(b.query, x.normed, self.query)
        k.norm(b.query, b.query, None, self.query_norm)
        k.linear(b.queries, b.query, self.queries)
        k.norm(by_head := b.queries.view(-1, dim), by_head, None, self.head_norm)
        rotate(b.queries, inverse=False)
        k.linear(b.key, x.normed, self.key)
        k.norm(b.key, b.key, None, self.key_norm)
        rotate(b.key, inverse=False)

        entries, chosen = None, None
        waiting: list[AfterAccept] = []
        if self.compressor:
            entries, waiting = self.compressor.run(k, x, caches, batch)
        if self.indexer:
            keys, more = self.indexer.compressor.run(k, x, caches, batch)
            self.indexer.choose(k, b, x.normed, keys, batch)
            chosen, waiting = b.chosen, waiting + more
        k.attend_compressed(b.attended, b.queries, b.key, ring, entries, chosen, self.heads, batch)
        k.store_recent(ring, b.key, batch)  # Only now, since a long run overwrites its own window.

        rotate(b.attended, inverse=True)
        k.linear_heads(b.grouped, b.attended, self.grouped)
        k.linear(x.delta, b.grouped, self.out)
        return waiting
