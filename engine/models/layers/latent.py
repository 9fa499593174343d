"""DeepSeek's multi-head latent attention (arXiv 2405.04434), and its sparse-attention indexer.

It runs in the absorbed form, where queries are projected into the latent space. A back end may take
long chunks of prompts in the expanded form instead, which kernels/expanded.py describes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from tailrace.engine.models.activations import Activations, Buffers, named
from tailrace.engine.models.layers.kind import Kind, Parameters, small_sizes
from tailrace.engine.models.packing import Packer
from tailrace.engine.models.rope import Rope
from tailrace.engine.models.shard import Shard, scaled
from tailrace.engine.models.sources import Linear
from tailrace.engine.models.state import State, Vectors
from tailrace.engine.models.sublayer import Attend, Sublayer
from tailrace.kernels import expanded
from tailrace.kernels.expanded import Expanding, Expansion
from tailrace.kernels.interface import Batch, Kernels, Latents, Norm, Size
from tailrace.kernels.weights import decode

_EPS = 1e-6  # For the norms inside attention, whatever the config sets for the other norms.
_ALIGNED = 8  # Tokens. A GPU's kernels are compiled for addresses that are multiples of 16.


@dataclass(frozen=True, slots=True)
class IndexerSpec:
    """The sizes of the indexer that selects positions for sparse attention."""

    heads: int
    head_dim: int
    most: int  # The top-k: how many positions a query attends to.
    interleaved: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class LatentAttention(Kind):
    """Attention whose heads all share one low-rank vector for each cached token."""

    hidden: int
    heads: int
    rank: int
    query_rank: int | None
    plain_dim: int  # The part of a query or key that RoPE does not rotate.
    rotary_dim: int
    value_dim: int
    scale: float
    rope: Rope
    interleaved: bool  # Dimensions rotate in neighbouring pairs, rather than across halves.
    bias: bool = False
    indexer: IndexerSpec | None = None
    shares_indexer: bool = False  # It attends where the latest layer with an indexer did.

    @property
    def searches(self) -> bool:
        return self.indexer is not None and not self.shares_indexer

    @property
    def exact(self) -> tuple[str, ...]:
        return "indexer.wk", "indexer.weights_proj"

    @property
    def sizes(self) -> dict[Size, int]:
        return {
            "kv_lora_rank": self.rank,
            "kv_lora_rank + qk_rope_head_dim": self.rank + self.rotary_dim,
            "index_head_dim": self.indexer.head_dim if self.indexer else 0,
        }

    def faults(self) -> Iterator[str]:
        yield from small_sizes(self, indexer := self.indexer)
        if indexer and not self.query_rank:
            yield "its indexer needs a q_lora_rank"
        if indexer and (indexer.head_dim % 2 or indexer.head_dim < self.rotary_dim):
            yield f"index_head_dim must be even, and at least {self.rotary_dim}"

    def state(self, shard: Shard) -> Sequence[State]:
        keys = [Vectors(self.indexer.head_dim)] if self.indexer and self.searches else []
        return [Vectors(self.rank), Vectors(self.rotary_dim), *keys]

    def buffers(self, shard: Shard) -> Buffers:
        """A `raw_` buffer holds a vector before its norm."""
        heads, query = len(self._own(shard)), self.query_rank or 0
        buffers = named(raw_query=query, query=query, raw_latent=self.rank, latent=self.rank)
        buffers += named(absorbed=heads * self.rank, latent_values=heads * self.rank)
        buffers += named(plain_queries=heads * self.plain_dim, attended=heads * self.value_dim)
        buffers += named(rotary_queries=heads * self.rotary_dim, rotary_key=self.rotary_dim)
        if indexer := self.indexer:
            buffers += named(raw_index_key=indexer.head_dim, index_key=indexer.head_dim)
            buffers += named(index_queries=indexer.heads * indexer.head_dim)
            buffers += named(torch.float32, index_gains=indexer.heads)
            buffers += named(torch.int32, chosen=indexer.most)
        return buffers + named(query_gain=1)

    def parameters(self, shard: Shard) -> Parameters:
        heads, source = len(self._own(shard)), self.query_rank or self.hidden
        count = self.hidden * (self.rank + self.rotary_dim + (self.query_rank or 0))
        count += heads * source * (self.plain_dim + self.rotary_dim)
        count += heads * self.rank * (self.plain_dim + self.value_dim)
        if (indexer := self.indexer) and self.searches:
            count += indexer.heads * indexer.head_dim * source
            count += (indexer.heads + indexer.head_dim) * self.hidden
        return Parameters(other=count + self.hidden * heads * self.value_dim)

    def _own(self, shard: Shard) -> range:
        return shard.heads(self.heads, self.heads)[0]

    def load(self, at: Packer) -> Sublayer:
        own, hidden = self._own(at.shard), self.hidden
        rank, plain, rotary, values = self.rank, self.plain_dim, self.rotary_dim, self.value_dim
        order, at = self.rope.order(rotary, self.interleaved), at.within("self_attn")
        out = at.linear(
            "o_proj", hidden, self.heads * values, self.bias, columns=scaled(own, values)
        )
        if not self.indexer:
            at.require_absent("indexer.wk.weight")

        def own_heads(name: str, each: int, inputs: int) -> Linear:
            return at.linear(name, self.heads * each, inputs, rows=scaled(own, each))

        query, name = None, "q_proj"
        if self.query_rank:
            down = at.linear("q_a_proj", self.query_rank, hidden, self.bias)
            norm = replace(at.norm("q_a_layernorm", self.query_rank), eps=_EPS)
            query, name = (at.pack(down), norm), "q_b_proj"
        queries = own_heads(name, plain + rotary, self.query_rank or hidden)
        by_head = torch.arange(len(own) * (plain + rotary)).view(len(own), -1)
        down = at.linear("kv_a_proj_with_mqa", rank + rotary, hidden, self.bias)
        # Half of it is used transposed, where no scale would be shared along a row. So a quantized
        # one is decoded, and stays in floats rather than being rounded twice.
        stored = (both := own_heads("kv_b_proj", plain + values, rank)).weight
        up, int8 = decode(stored).view(len(own), -1, rank), at.int8 and isinstance(stored, Tensor)
        loaded = _LatentAttention(
            buffers=self.buffers(at.shard),
            query=query,
            plain_queries=at.pack(queries[by_head[:, :plain].flatten()]),
            rotary_queries=at.pack(queries[by_head[:, plain + order].flatten()]),
            query_gains=at.query_gains(self.rope),
            latent=at.pack(down[:rank]),
            latent_norm=replace(at.norm("kv_a_layernorm", rank), eps=_EPS),
            rotary_key=at.pack(down[rank + order]),
            absorb=at.kernels.pack_heads(up[:, :plain].mT.contiguous(), int8=int8),
            values=at.kernels.pack_heads(up[:, plain:].contiguous(), int8=int8),
            out=at.pack(out),
            rope=at.rope(self.rope, rotary),
            scale=self.scale,
            sparse=self.indexer is not None,
            indexer=self._load_indexer(at.within("indexer")) if self.searches else None,
        )
        if at.adapters:
            heads = [both.origins[0][r] for r in torch.arange(len(stored)).view(len(own), -1)]
            at.adapters.note_heads(loaded.absorb, [head[:plain] for head in heads], True)
            at.adapters.note_heads(loaded.values, [head[plain:] for head in heads], False)
        elif isinstance(at.kernels, Expanding):  # An expansion would miss an adapter's updates.
            at.kernels.offer_expansion(Expansion(loaded.absorb, loaded.values, rotary))
        return at.summed(loaded)

    def _load_indexer(self, at: Packer) -> "_Indexer":
        """The scores' constant factors are left out, as they change no ranking."""
        assert self.indexer
        assert self.query_rank
        heads, dim = self.indexer.heads, self.indexer.head_dim
        order = self.rope.order(dim, self.indexer.interleaved)
        rows = torch.arange(heads * dim).view(heads, dim)[:, order].flatten()
        gain, bias = (at.vector(f"k_norm.{part}", dim)[order] for part in ("weight", "bias"))
        return _Indexer(
            queries=at.pack(at.linear("wq_b", heads * dim, self.query_rank)[rows]),
            gains=at.pack(at.linear("weights_proj", heads, self.hidden), exact=True),
            key=at.pack(at.linear("wk", dim, self.hidden)[order], exact=True),
            key_norm=Norm(gain, _EPS, bias, centered=True),
            rope=at.rope(self.rope, dim),
        )


@dataclass(frozen=True, slots=True)
class _Indexer:
    queries: object
    gains: object
    key: object
    key_norm: Norm
    rope: Tensor

    def run(self, k: Kernels[Any, Any], b: Any, x: Tensor, keys: Tensor, batch: Batch) -> Attend:
        k.linear(b.raw_index_key, x, self.key)
        k.norm(b.index_key, b.raw_index_key, None, self.key_norm)
        k.rotate(b.index_key, self.rope, batch.positions)
        k.scatter(keys, b.index_key, batch.slots)
        k.linear(b.index_queries, b.query, self.queries)
        k.rotate(b.index_queries, self.rope, batch.positions)
        k.linear(b.index_gains, x, self.gains)
        return partial(k.index, b.chosen, b.index_queries, b.index_gains, keys)


@dataclass(frozen=True, slots=True)
class _LatentAttention:
    buffers: Buffers
    query: tuple[object, Norm] | None  # The queries' low-rank down projection and its norm.
    plain_queries: object
    rotary_queries: object
    query_gains: Tensor | None  # [positions, 1]
    latent: object
    latent_norm: Norm
    rotary_key: object
    absorb: object
    values: object
    out: object
    rope: Tensor
    scale: float
    sparse: bool
    indexer: _Indexer | None

    def run(
        self, k: Kernels[Any, Any], x: Activations, caches: Iterator[Any], batch: Batch
    ) -> Iterator[Attend]:
        b, cache = x.view(self.buffers), Latents(next(caches), next(caches))
        k.linear(b.raw_latent, x.normed, self.latent)
        k.norm(b.latent, b.raw_latent, None, self.latent_norm)
        k.scatter(cache.plain, b.latent, batch.slots)
        k.linear(b.rotary_key, x.normed, self.rotary_key)
        k.rotate(b.rotary_key, self.rope, batch.positions)
        k.scatter(cache.rotary, b.rotary_key, batch.slots)

        source = x.normed
        if self.query:
            k.linear(b.raw_query, x.normed, self.query[0])
            k.norm(source := b.query, b.raw_query, None, self.query[1])
        k.linear(b.plain_queries, source, self.plain_queries)
        k.linear(b.rotary_queries, source, self.rotary_queries)
        k.rotate(b.rotary_queries, self.rope, batch.positions)
        if self.query_gains is not None:
            k.select(b.query_gain, self.query_gains, batch.positions)
            for part in (b.plain_queries, b.rotary_queries):
                k.gate(part, part, b.query_gain, "identity")

        # Only a step's entries tell which tokens take which form, so neither can be captured.
        either = len(x.normed) >= expanded.SHORTEST_CHUNK and k.expands(self.absorb)
        if not either:
            k.linear_heads(b.absorbed, b.plain_queries, self.absorb)
        if self.indexer:
            yield self.indexer.run(k, b, x.normed, next(caches), batch)
        chosen = b.chosen if self.sparse else None  # Set by the latest indexer.
        if either:
            yield partial(self._attend_in_either_form, k, b, cache, chosen)
        else:
            queries = b.absorbed, b.rotary_queries
            yield partial(k.attend_latent, b.latent_values, *queries, cache, self.scale, chosen)
            k.linear_heads(b.attended, b.latent_values, self.values)
        k.linear(x.delta, b.attended, self.out)

    def _attend_in_either_form(
        self, k: Kernels[Any, Any], b: Any, cache: Latents, chosen: Tensor | None, batch: Batch
    ) -> None:
        chunks = list(batch.chunks)
        if chosen is not None:  # Past the top-k each token has keys of its own, and none is shared.
            cut = (c._replace(tokens=min(c.tokens, chosen.shape[1] - c.position)) for c in chunks)
            chunks = [chunk for chunk in cut if chunk.tokens >= expanded.SHORTEST_CHUNK]
        starts = [0, *(chunk.first + chunk.tokens for chunk in chunks)]
        ends = [*(chunk.first for chunk in chunks), len(b.attended)]
        for start, end in zip(starts, ends, strict=True):
            if start == end:
                continue
            own = slice(start - start % _ALIGNED, end)  # The chunk before it is written later.
            tokens = replace(batch, rows=batch.rows[own], positions=batch.positions[own])
            k.linear_heads(absorbed := b.absorbed[own], b.plain_queries[own], self.absorb)
            values, rotary = b.latent_values[own], b.rotary_queries[own]
            listed = None if chosen is None else chosen[own]
            k.attend_latent(values, absorbed, rotary, cache, self.scale, listed, tokens)
            k.linear_heads(b.attended[own], values, self.values)
        expansion = Expansion(self.absorb, self.values, cache.rotary.shape[1])
        for chunk in chunks:
            inputs = b.plain_queries, b.rotary_queries, cache, self.scale, expansion
            cast(Expanding, k).attend_expanded(b.attended, *inputs, chunk, batch)
