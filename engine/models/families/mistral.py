"""The Mistral families."""

from dataclasses import replace
from typing import Any

from tailrace.engine.models.families import deepseek, parts
from tailrace.engine.models.layers.attention import Attention
from tailrace.engine.models.layers.expert_weights import ExpertNames
from tailrace.engine.models.layers.router import Router
from tailrace.engine.models.rope import Rope, read_rope
from tailrace.engine.models.spec import ModelSpec

MIXTRAL_ROUTER = "block_sparse_moe.gate", "mlp.gate"
MIXTRAL_EXPERTS = ExpertNames(
    expand=("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
    reduce="block_sparse_moe.experts.{}.w2",
)


def _attention(config: Any, **options: Any) -> Attention | list[Attention]:
    attention = parts.attention(config, **options)
    if getattr(config, "layer_types", None):
        return parts.windowed(config, attention)
    return replace(attention, window=config.sliding_window)


def mistral(config: Any) -> ModelSpec:
    return parts.decoder(config, _attention(config), parts.mlp(config))


def mixtral(config: Any) -> ModelSpec:
    experts = parts.mixture(config, Router(names=MIXTRAL_ROUTER), names=MIXTRAL_EXPERTS)
    return parts.decoder(config, _attention(config), experts)


def _with_query_growth(config: Any, rope: Rope) -> Rope:
    given = config.rope_parameters
    if not (beta := given.get("llama_4_scaling_beta")):
        return rope
    if (period := given.get("original_max_position_embeddings") or 0) < 1:
        raise ValueError("its llama_4_scaling_beta needs an original_max_position_embeddings")
    return replace(rope, query_growth=(float(beta), period))


def ministral3(config: Any) -> ModelSpec:
    rope = _with_query_growth(config, read_rope(config, parts.head_dim(config)))
    return parts.decoder(config, _attention(config, rope=rope), parts.mlp(config))


def mistral4(config: Any) -> ModelSpec:
    """DeepSeek-V3's attention, and experts that are scored by a softmax."""
    parts.only(config, sliding_window=None, mlp_bias=False)
    rope = read_rope(config, config.qk_nope_head_dim + config.qk_rope_head_dim, partial=True)
    if 2 * len(rope.frequencies) != config.qk_rope_head_dim:
        raise ValueError("its partial_rotary_factor disagrees with its qk_rope_head_dim")
    attention = deepseek.latent_attention(config, rope=_with_query_growth(config, rope))
    experts = parts.mixture(config, Router(parts.grouped_routing(config, sigmoid=False)))
    sparse = (i >= config.first_k_dense_replace for i in range(config.num_hidden_layers))
    return parts.decoder(config, attention, parts.mixed(config, experts, sparse))
