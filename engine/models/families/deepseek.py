"""DeepSeek-V3, and the families that route their experts as it does."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tailrace.engine.models.families import parts
from tailrace.engine.models.layers.kind import Kind
from tailrace.engine.models.layers.latent import IndexerSpec, LatentAttention
from tailrace.engine.models.layers.mixture import Mixture
from tailrace.engine.models.layers.router import Router
from tailrace.engine.models.rope import Rope, read_rope
from tailrace.engine.models.spec import ModelSpec, Predictor


def experts(config: Any) -> Mixture:
    bias = ("mlp.gate.e_score_correction_bias",)
    return parts.mixture(config, Router(parts.grouped_routing(config, True), choice_bias=bias))


def _with_experts(config: Any, attention: Kind, layers: Sequence[Kind] | None = None) -> ModelSpec:
    """`attention` is the MTP layer's, and every layer's unless `layers` lists theirs."""
    parts.only(config, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    if attention.searches:
        sparse = parts.by_layer(config, "mlp_layer_types", "sparse", "dense")
    elif config.model_type == "glm4_moe_lite":
        sparse = parts.sparse_layers(config)
    else:
        sparse = [i >= config.first_k_dense_replace for i in range(config.num_hidden_layers)]
    mixture = experts(config)
    mlps, mtp = parts.mixed(config, mixture, sparse), Predictor(parts.layer(attention, mixture))
    return parts.decoder(config, layers or attention, mlps, mtp=mtp, transceiver="nixl")


def glm4_moe(config: Any) -> ModelSpec:
    norms = parts.QUERY_KEY_NORMS if config.use_qk_norm else None
    attention = parts.attention(config, True, norms=norms, qkv_bias=config.attention_bias)
    return _with_experts(config, attention)


def latent_attention(
    config: Any, indexer: IndexerSpec | None = None, rope: Rope | None = None
) -> LatentAttention:
    plain, rotary = config.qk_nope_head_dim, config.qk_rope_head_dim
    rope = rope or read_rope(config, rotary)
    return LatentAttention(
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        rank=config.kv_lora_rank,
        query_rank=config.q_lora_rank,
        plain_dim=plain,
        rotary_dim=rotary,
        value_dim=config.v_head_dim,
        scale=(plain + rotary) ** -0.5 * rope.score_gain,
        rope=rope,
        interleaved=indexer is not None or bool(config.rope_interleave),
        bias=config.attention_bias,
        indexer=indexer,
    )


def deepseek_v3(config: Any) -> ModelSpec:
    return _with_experts(config, latent_attention(config))


def _indexed_attention(config: Any, interleaved: bool) -> LatentAttention:
    parts.only(config, rope_interleave=True, indexer_rope_interleave=interleaved)
    sizes = config.index_n_heads, config.index_head_dim, config.index_topk
    return latent_attention(config, IndexerSpec(*sizes, interleaved))


def indexed(config: Any, interleaved: bool) -> ModelSpec:
    return _with_experts(config, _indexed_attention(config, interleaved))


def glm5(config: Any) -> ModelSpec:
    attention = _indexed_attention(config, interleaved=True)
    sharing = [not own for own in parts.by_layer(config, "indexer_types", "full", "shared")]
    if any(sharing[:1]):
        raise ValueError(
            "its first layer shares an indexer, but has no earlier layer to share with"
        )
    return _with_experts(config, attention, [replace(attention, shares_indexer=s) for s in sharing])
