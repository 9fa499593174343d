"""Multi-head or grouped-query attention over the paged KV cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tailrace.engine.models.activations import Activations, Buffers, named
from tailrace.engine.models.layers.kind import Kind, Parameters, small_sizes
from tailrace.engine.models.packing import Packer
from tailrace.engine.models.rope import Rope
from tailrace.engine.models.shard import Shard, scaled
from tailrace.engine.models.sources import Linear
from tailrace.engine.models.state import KeysAndValues, SharedWith, State
from tailrace.engine.models.sublayer import Attend, Sublayer
from tailrace.kernels.interface import Batch, Heads, Kernels, Norm, Size


@dataclass(frozen=True, slots=True, kw_only=True)
class Attention(Kind):
    """Causal attention, with the options that the families have added to it."""

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # Multiplies the scores.
    window: int | None = None
    rope: Rope | None = None
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # Or one.
    out: str = "self_attn.o_proj"
    qkv_bias: bool = False
    out_bias: bool = False
    norms: tuple[str, str] | None = None  # Of each head's query and key.
    norms_span_heads: bool = False  # They normalize all heads' queries, or keys, as one vector.
    value_norm: bool = False  # It has no weight.
    gated: bool = False  # Each head's query is followed by a sigmoid gate for its output.
    sinks: str | None = None
    soft_cap: float | None = None
    shared: SharedWith | None = None  # It has no keys and values of its own.

    @property
    def sizes(self) -> dict[Size, int]:
        return {"head_dim": self.head_dim}

    def faults(self) -> Iterator[str]:
        yield from small_sizes(self)
        if self.heads % self.kv_heads:
            yield f"{self.kv_heads} KV heads can't share evenly its {self.heads} attention heads"

    def state(self, shard: Shard) -> Sequence[State]:
        kv_heads = len(shard.heads(self.heads, self.kv_heads)[1])
        return [self.shared or KeysAndValues(kv_heads, self.head_dim, self.window)]

    def buffers(self, shard: Shard) -> Buffers:
        queries, keys = self._widths(shard)
        buffers = named(qkv=queries + 2 * keys, attended=queries, query_gain=1)
        if self.norms_span_heads:
            buffers += named(queries=self.heads * self.head_dim, values=keys)
            buffers += named(keys=self.kv_heads * self.head_dim)
        return buffers + named(output_gates=queries * self.gated)

    def parameters(self, shard: Shard) -> Parameters:
        queries, keys = self._widths(shard)
        outputs = (2 + self.gated) * queries + 2 * keys
        if self.norms_span_heads:
            outputs += (self.heads + self.kv_heads) * self.head_dim - queries - keys
        return Parameters(other=self.hidden * outputs)

    def _widths(self, shard: Shard) -> tuple[int, int]:
        """Of this rank's queries, and of its keys."""
        heads, kv_heads = shard.heads(self.heads, self.kv_heads)
        return len(heads) * self.head_dim, 0 if self.shared else len(kv_heads) * self.head_dim

    def load(self, at: Packer) -> Sublayer:
        dim, (own, own_kv) = self.head_dim, at.shard.heads(self.heads, self.kv_heads)
        columns = scaled(own, dim)
        out = at.linear(self.out, self.hidden, self.heads * dim, self.out_bias, columns=columns)
        order = self.rope.order(dim) if self.rope else torch.arange(dim)
        head_norms: list[Norm | None] = [None, None]
        if self.norms and self.norms_span_heads:
            projection, gates = self._spanning(at, self.norms, order, own, own_kv), None
        else:
            qkv, gates = self._read(at, order, own, own_kv)
            projection = _Fused(at.pack(qkv))
            if not self.norms:
                at.require_absent("self_attn.q_norm.weight")
            for index, name in enumerate((self.norms or ())[: 1 if self.shared else 2]):
                head_norms[index] = at.norm(name, dim, order)
        heads = Heads(
            len(own),
            self.scale,
            self.window,
            at.rope(self.rope, dim) if self.rope else None,
            query_norm=head_norms[0],
            key_norm=head_norms[1],
            value_norm=at.unweighted_norm(dim) if self.value_norm else None,
            sinks=at.vector(self.sinks, self.heads)[scaled(own)].clone() if self.sinks else None,
            soft_cap=self.soft_cap,
            shares_cache=bool(self.shared),
        )
        gains = at.query_gains(self.rope) if self.rope else None
        packed = at.pack(gates) if gates else None, at.pack(out)
        return at.summed(_Attention(self.buffers(at.shard), projection, gains, heads, *packed))

    def _read(
        self, at: Packer, order: Tensor, own: range, own_kv: range
    ) -> tuple[Linear, Linear | None]:
        """The given heads' queries, keys and values, in the kernels' order, and their gates."""
        dim, each, parts = self.head_dim, self.head_dim * (1 + self.gated), 1 if self.shared else 3
        sizes = [self.heads * each, *[self.kv_heads * dim] * 2][:parts]
        rows = [scaled(own, each), *[scaled(own_kv, dim)] * 2][:parts]
        qkv = at.joined(self.qkv[:parts], sizes, self.hidden, self.qkv_bias, rows)
        if not self.gated and order.equal(torch.arange(dim)):
            return qkv, None
        queries, rest = torch.arange(len(qkv.weight)).tensor_split([len(own) * each])
        queries, (keys, values) = (
            queries.view(len(own), each),
            rest.view(2, len(rest) // (2 * dim), dim),
        )
        chosen = torch.cat([queries[:, order], keys[:, order], values]).flatten()
        return qkv[chosen], qkv[queries[:, dim:].flatten()] if self.gated else None

    def _spanning(
        self, at: Packer, norms: tuple[str, str], order: Tensor, own: range, own_kv: range
    ) -> "_Fused | _Spanning":
        dim, counts = self.head_dim, (self.heads, self.kv_heads)
        qkv, _ = self._read(at, order, range(self.heads), range(self.kv_heads))
        parts = []
        for name, count, first, mine in zip(
            norms, counts, (0, self.heads), (own, own_kv), strict=True
        ):
            permuted = torch.arange(count * dim).view(count, dim)[:, order].flatten()
            matrix = at.pack(qkv[first * dim : (first + count) * dim])
            parts.append((matrix, at.norm(name, count * dim, permuted), scaled(mine, dim)))
        return _Spanning(parts, at.pack(qkv[sum(counts) * dim :][scaled(own_kv, dim)]))


@dataclass(frozen=True, slots=True)
class _Fused:
    """Computes queries, keys and values in one product."""

    matrix: object

    def run(self, k: Kernels[Any, Any], b: Any, x: Tensor) -> None:
        k.linear(b.qkv, x, self.matrix)


@dataclass(frozen=True, slots=True)
class _Spanning:
    """For norms that span the heads: every rank computes all queries and keys."""

    normed: list[tuple[object, Norm, slice]]  # For the queries, and for the keys.
    values: object

    def run(self, k: Kernels[Any, Any], b: Any, x: Tensor) -> None:
        *places, values = torch.split(b.qkv, [b.attended.shape[1], *[b.values.shape[1]] * 2], 1)
        for place, whole, (matrix, norm, own) in zip(
            places, (b.queries, b.keys), self.normed, strict=True
        ):
            k.linear(whole, x, matrix)
            k.norm(whole, whole, None, norm)
            k.add(place, whole[:, own], None)
        k.linear(b.values, x, self.values)
        k.add(values, b.values, None)


@dataclass(frozen=True, slots=True)
class _Attention:
    buffers: Buffers
    projection: _Fused | _Spanning
    query_gains: Tensor | None  # [positions, 1]
    heads: Heads
    gates: object | None
    out: object

    def run(
        self, k: Kernels[Any, Any], x: Activations, caches: Iterator[Any], batch: Batch
    ) -> Iterator[Attend]:
        b, (cache, table) = x.view(self.buffers), next(caches)
        self.projection.run(k, b, x.normed)
        k.store_kv(b.qkv, cache, self.heads, batch.in_table(table))
        if self.query_gains is not None:
            k.select(b.query_gain, self.query_gains, batch.positions)
            queries = b.qkv[:, : b.attended.shape[1]]
            k.gate(queries, queries, b.query_gain, "identity")
        yield lambda step: k.attend(b.attended, b.qkv, cache, self.heads, step.in_table(table))
        if self.gates is not None:
            k.linear(b.output_gates, x.normed, self.gates)
            k.gate(b.attended, b.attended, b.output_gates, "sigmoid")
        k.linear(x.delta, b.attended, self.out)
