"""Multi-head or grouped-query attention over the paged KV cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.engine.models.activations import Activations, Buffers, named
from tailrace.engine.models.layers.kind import Kind, Parameters, small_sizes
from tailrace.engine.models.layers.projections import (
    FusedProjection,
    NormedPart,
    SeparateProjection,
)
from tailrace.engine.models.packing import Packer
from tailrace.engine.models.rope import Rope
from tailrace.engine.models.shard import Shard, scaled
from tailrace.engine.models.sources import ALL, Linear
from tailrace.engine.models.state import KeysAndValues, SharedWith, State
from tailrace.engine.models.sublayer import Attend, Sublayer
from tailrace.kernels.interface import Batch, Heads, Kernels, Norm, Size
from tailrace.kernels.weights import concatenate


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
    norms_follow_rope: bool = False
    value_norm: bool = False  # It has no weight.
    value_dim: int | None = None  # If it is below `head_dim`, values are padded with zeros.
    value_scale: float | None = None
    gated: bool = False  # Each head's query is followed by a sigmoid gate for its output.
    sinks: tuple[str, ...] = ()  # The tensor has one of these names.
    soft_cap: float | None = None
    shared: SharedWith | None = None  # It has no keys and values of its own.
    strictly_causal: bool = False  # Even the tokens of an image see no later ones.

    @property
    def sizes(self) -> dict[Size, int]:
        return {"head_dim": self.head_dim}

    def faults(self) -> Iterator[str]:
        yield from small_sizes(self)
        if self.heads % self.kv_heads:
            yield f"{self.kv_heads} KV heads can't share evenly its {self.heads} attention heads"
        if self._value_dim > self.head_dim:
            yield f"its v_head_dim of {self.value_dim} is above its head_dim of {self.head_dim}"

    def state(self, shard: Shard) -> Sequence[State]:
        kv_heads = len(shard.heads(self.heads, self.kv_heads)[1])
        return [self.shared or KeysAndValues(kv_heads, self.head_dim, self.window)]

    def buffers(self, shard: Shard) -> Buffers:
        queries, keys = self._widths(shard)
        buffers = named(qkv=queries + 2 * keys, attended=queries, query_gain=1)
        if self.norms_span_heads or self.norms_follow_rope:
            all_queries, all_keys = self._widths(self._projecting(shard))
            buffers += named(queries=all_queries, keys=all_keys, values=keys)
        return buffers + named(output_gates=queries * self.gated)

    def parameters(self, shard: Shard) -> Parameters:
        queries, keys = self._widths(shard)
        outputs = sum(self._widths(self._projecting(shard))) + (1 + self.gated) * queries + keys
        return Parameters(other=self.hidden * outputs)

    @property
    def _value_dim(self) -> int:
        return self.value_dim or self.head_dim

    def _projecting(self, shard: Shard) -> Shard:
        """For norms that span the heads, every rank computes all queries and keys."""
        return Shard() if self.norms_span_heads else shard

    def _widths(self, shard: Shard) -> tuple[int, int]:
        """Of this rank's queries, and of its keys."""
        heads, kv_heads = shard.heads(self.heads, self.kv_heads)
        return len(heads) * self.head_dim, 0 if self.shared else len(kv_heads) * self.head_dim

    def load(self, at: Packer) -> Sublayer:
        dim, own = self.head_dim, at.shard.heads(self.heads, self.kv_heads)[0]
        inputs, columns = self.heads * self._value_dim, scaled(own, self._value_dim)
        out = at.linear(self.out, self.hidden, inputs, self.out_bias, columns=columns)
        if self._value_dim < dim:
            out = out.columns(self._padded(0, len(own)))
        order = self.rope.order(dim) if self.rope else torch.arange(dim)
        # `store_kv` needs angles only for the dimensions that turn, and `rotate` for all.
        width = self.rope.rotated if self.rope and not self.norms_follow_rope else dim
        rope = at.rope(self.rope, width) if self.rope else None
        qkv, gates = self._read(at, order)
        head_norms: list[Norm | None] = [None, None]
        projection: FusedProjection | SeparateProjection
        if self.norms_span_heads or self.norms_follow_rope:
            projection = self._separate(at, qkv, order, rope if self.norms_follow_rope else None)
        else:
            projection = FusedProjection(at.pack(qkv))
            if not self.norms:
                at.require_absent("self_attn.q_norm.weight")
            for index, name in enumerate((self.norms or ())[: 1 if self.shared else 2]):
                head_norms[index] = at.norm(name, dim, order)
        sinks = at.vector(at.among(self.sinks), self.heads) if self.sinks else None
        heads = Heads(
            len(own),
            self.scale,
            self.window,
            None if self.norms_follow_rope else rope,
            query_norm=head_norms[0],
            key_norm=head_norms[1],
            value_norm=at.unweighted_norm(dim) if self.value_norm else None,
            sinks=None if sinks is None else sinks[scaled(own)].clone(),
            soft_cap=self.soft_cap,
            shares_cache=bool(self.shared),
        )
        scale, values = self.value_scale, self._widths(at.shard)[1]
        loaded = _Attention(
            self.buffers(at.shard),
            projection,
            at.query_gains(self.rope) if self.rope else None,
            heads,
            None if scale is None else at.floats(torch.full([1, values], float(scale))),
            at.pack(gates) if gates else None,
            at.pack(out),
            self.strictly_causal,
        )
        return at.summed(loaded)

    def _read(self, at: Packer, order: Tensor) -> tuple[Linear, Linear | None]:
        """The queries, keys and values that this rank computes, in `order`, and their gates."""
        own, own_keys = self._projecting(at.shard).heads(self.heads, self.kv_heads)
        own_values, dim = at.shard.heads(self.heads, self.kv_heads)[1], self.head_dim
        each, parts = dim * (1 + self.gated), 1 if self.shared else 3
        sizes = [self.heads * each, self.kv_heads * dim, self.kv_heads * self._value_dim]
        rows = [scaled(own, each), scaled(own_keys, dim), scaled(own_values, self._value_dim)]
        qkv = at.joined(self.qkv[:parts], sizes[:parts], self.hidden, self.qkv_bias, rows[:parts])
        ends = [len(own) * each, len(own) * each + len(own_keys) * dim]
        if self._value_dim < dim:
            zeros = torch.zeros(1, self.hidden, dtype=at.files.dtype)
            if isinstance(qkv.weight, Tensor):
                zeros = zeros.to(qkv.weight)
            bias = None if qkv.bias is None else functional.pad(qkv.bias, (0, 1))
            padded = torch.cat([torch.arange(ends[1]), self._padded(ends[1], len(own_values))])
            origins = tuple(origin.padded(0, 1) for origin in qkv.origins)
            qkv = Linear(concatenate([qkv.weight, zeros]), bias, origins)[padded]
        if not self.gated and order.equal(torch.arange(dim)):
            return qkv, None
        queries, keys, values = torch.arange(len(qkv.weight)).tensor_split(ends)
        queries, keys = queries.view(len(own), each), keys.view(len(keys) // dim, dim)
        chosen = torch.cat([queries[:, order].flatten(), keys[:, order].flatten(), values])
        return qkv[chosen], qkv[queries[:, dim:].flatten()] if self.gated else None

    def _padded(self, first: int, heads: int) -> Tensor:
        """Indexes the heads' values from `first` on, with -1 to pad each to a key's size."""
        by_head = first + torch.arange(heads * self._value_dim).view(heads, -1)
        return functional.pad(by_head, (0, self.head_dim - self._value_dim), value=-1).flatten()

    def _separate(
        self, at: Packer, qkv: Linear, order: Tensor, rope: Tensor | None
    ) -> SeparateProjection:
        assert self.norms
        dim, parts, first = self.head_dim, [], 0
        widths = self._widths(self._projecting(at.shard))
        owned = at.shard.heads(self.heads, self.kv_heads)
        for name, width, own in zip(self.norms, widths, owned, strict=True):
            normed, columns = (width, scaled(own, dim)) if self.norms_span_heads else (dim, ALL)
            norm = at.norm(name, normed, torch.arange(normed).view(-1, dim)[:, order].flatten())
            parts.append(NormedPart(at.pack(qkv[first : first + width]), norm, columns))
            first += width
        return SeparateProjection(parts[0], parts[1], at.pack(qkv[first:]), rope)


@dataclass(frozen=True, slots=True)
class _Attention:
    buffers: Buffers
    projection: FusedProjection | SeparateProjection
    query_gains: Tensor | None  # [positions, 1]
    heads: Heads
    value_scale: Tensor | None  # [1, kv_heads * head_dim]
    gates: object | None
    out: object
    strictly_causal: bool

    def _attended(self, step: Batch, table: int) -> Batch:
        if self.strictly_causal and step.horizons is not None:
            step = replace(step, horizons=None)
        return step.in_table(table)

    def run(
        self, k: Kernels[Any, Any], x: Activations, caches: Iterator[Any], batch: Batch
    ) -> Iterator[Attend]:
        b, (cache, table) = x.view(self.buffers), next(caches)
        self.projection.run(k, b, x.normed, batch)
        if self.value_scale is not None:
            values = b.qkv[:, -self.value_scale.shape[1] :]
            k.gate(values, values, self.value_scale, "identity")
        k.store_kv(b.qkv, cache, self.heads, batch.in_table(table))
        if self.query_gains is not None:
            k.select(b.query_gain, self.query_gains, batch.positions)
            queries = b.qkv[:, : b.attended.shape[1]]
            k.gate(queries, queries, b.query_gain, "identity")
        yield lambda step: k.attend(
            b.attended, b.qkv, cache, self.heads, self._attended(step, table)
        )
        if self.gates is not None:
            k.linear(b.output_gates, x.normed, self.gates)
            k.gate(b.attended, b.attended, b.output_gates, "sigmoid")
        k.linear(x.delta, b.attended, self.out)
