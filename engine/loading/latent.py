"""Cuts DeepSeek's attention weights into the matrices of the absorbed form."""

from collections.abc import Callable

import torch
from torch import Tensor

from tailrace.engine.loading.packing import Packer
from tailrace.engine.models.layers import Indexer, LatentAttention
from tailrace.engine.models.shard import Shard, scaled
from tailrace.engine.models.sources import Linear
from tailrace.engine.models.spec import LayerSpec, ModelSpec
from tailrace.kernels.interface import Norm

_EPS = 1e-6  # For the norms inside attention, whatever the config sets for the other norms.


def latent_attention(
    at: Packer, shard: Shard, layer: LayerSpec, rope: Callable[[int], Tensor], out: object
) -> LatentAttention:
    """Loads one layer's multi-head latent attention. `rope` maps a head size to its table."""
    spec = shard.whole
    assert spec.latent
    assert spec.rope
    latent, heads, hidden = spec.latent, len(shard.heads), spec.hidden
    rank, plain, rotary = latent.rank, latent.plain_dim, latent.rotary_dim
    order = spec.rope.order(rotary, latent.interleaved)
    if not latent.indexer:
        at.require_absent("self_attn.indexer.wk.weight")

    def norm(name: str, width: int) -> Norm:
        return Norm(at.vector(f"self_attn.{name}.weight", width), _EPS)

    def own_heads(name: str, each: int, inputs: int) -> Linear:
        return at.linear(name, spec.heads * each, inputs, rows=scaled(shard.heads, each))

    query, name = None, "self_attn.q_proj"
    if latent.query_rank:
        down = at.linear("self_attn.q_a_proj", latent.query_rank, hidden, spec.qkv_bias)
        query, name = (
            (at.pack(down), norm("q_a_layernorm", latent.query_rank)),
            "self_attn.q_b_proj",
        )
    queries = own_heads(name, plain + rotary, latent.query_rank or hidden)
    by_head = torch.arange(heads * (plain + rotary)).view(heads, -1)
    down = at.linear("self_attn.kv_a_proj_with_mqa", rank + rotary, hidden, spec.qkv_bias)
    up = own_heads("self_attn.kv_b_proj", plain + spec.head_dim, rank).weight
    up = up.view(heads, -1, rank)
    return LatentAttention(
        query=query,
        plain_queries=at.pack(queries[by_head[:, :plain].flatten()]),
        rotary_queries=at.pack(queries[by_head[:, plain + order].flatten()]),
        latent=at.pack(down[:rank]),
        latent_norm=norm("kv_a_layernorm", rank),
        rotary_key=at.pack(down[rank + order]),
        absorb=at.kernels.pack_heads(up[:, :plain].mT.contiguous(), int8=at.int8),
        values=at.kernels.pack_heads(up[:, plain:].contiguous(), int8=at.int8),
        out=out,
        rope=rope(rotary),
        scale=layer.scale,
        indexer=_indexer(at, spec, rope) if layer.indexes else None,
    )


def _indexer(at: Packer, spec: ModelSpec, rope: Callable[[int], Tensor]) -> Indexer:
    """Loads the indexer. The scores' constant factors are left out, as they change no ranking."""
    assert spec.latent
    assert spec.latent.query_rank
    assert spec.indexer
    assert spec.rope
    heads, dim, name = spec.indexer.heads, spec.indexer.head_dim, "self_attn.indexer"
    order = spec.rope.order(dim, spec.indexer.interleaved)
    rows = torch.arange(heads * dim).view(heads, dim)[:, order].flatten()
    gain, bias = (at.vector(f"{name}.k_norm.{part}", dim)[order] for part in ("weight", "bias"))
    return Indexer(
        queries=at.pack(at.linear(f"{name}.wq_b", heads * dim, spec.latent.query_rank)[rows]),
        gains=at.pack(at.linear(f"{name}.weights_proj", heads, spec.hidden), exact=True),
        key=at.pack(at.linear(f"{name}.wk", dim, spec.hidden)[order], exact=True),
        key_norm=Norm(gain, _EPS, bias, centered=True),
        rope=rope(dim),
    )
