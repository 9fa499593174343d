"""Llama, and the families that change little of it."""

from dataclasses import replace
from typing import Any

from tailrace.engine.models.families import parts
from tailrace.engine.models.layers.attention import Attention
from tailrace.engine.models.layers.kind import Kind
from tailrace.engine.models.layers.mixture import ExpertNames
from tailrace.engine.models.spec import ModelSpec
from tailrace.kernels.interface import Routing

GRANITE_EXPERTS = ExpertNames(
    router="block_sparse_moe.router.layer",
    expand=("block_sparse_moe.input_linear",),
    reduce="block_sparse_moe.output_linear",
    fused_router="block_sparse_moe.router",
    fused="block_sparse_moe.experts",
)
MIXTRAL_EXPERTS = ExpertNames(
    router="block_sparse_moe.gate",
    expand=("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
    reduce="block_sparse_moe.experts.{}.w2",
)


def llama(config: Any) -> ModelSpec:
    attention = parts.attention(config, **parts.biased(config))
    return parts.decoder(config, attention, parts.mlp(config, bias=config.mlp_bias))


def _mistral_attention(config: Any) -> Attention | list[Attention]:
    attention = parts.attention(config)
    if getattr(config, "layer_types", None):
        return parts.windowed(config, attention)
    return replace(attention, window=config.sliding_window)


def mistral(config: Any) -> ModelSpec:
    return parts.decoder(config, _mistral_attention(config), parts.mlp(config))


def mixtral(config: Any) -> ModelSpec:
    experts = parts.mixture(config, Routing(), MIXTRAL_EXPERTS)
    return parts.decoder(config, _mistral_attention(config), experts)


def granite_multipliers(config: Any) -> dict[str, float]:
    return {
        "embedding_scale": config.embedding_multiplier,
        "delta_scale": config.residual_multiplier,
        "logit_scale": 1 / parts.divisor(config, "logits_scaling"),
    }


def _granite(config: Any, feed_forward: Kind) -> ModelSpec:
    attention = parts.attention(config, scale=config.attention_multiplier, **parts.biased(config))
    return parts.decoder(config, attention, feed_forward, **granite_multipliers(config))


def granite(config: Any) -> ModelSpec:
    return _granite(config, parts.mlp(config, bias=config.mlp_bias))


def granite_moe(config: Any) -> ModelSpec:
    return _granite(config, parts.mixture(config, Routing(), GRANITE_EXPERTS))
