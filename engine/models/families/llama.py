"""Llama, and the families that change little of it."""

from dataclasses import replace
from typing import Any

from tailrace.engine.models.families import parts
from tailrace.engine.models.layers.attention import Attention
from tailrace.engine.models.rope import read_rope
from tailrace.engine.models.spec import BlockSpec, LayerSpec, ModelSpec


def llama(config: Any) -> ModelSpec:
    attention = parts.attention(config, **parts.biased(config))
    return parts.decoder(config, attention, parts.mlp(config, bias=config.mlp_bias))


def phi3(config: Any) -> ModelSpec:
    parts.only(config, attention_bias=False, mlp_bias=False, lm_head_bias=False)
    attention = parts.attention(
        config, partial_rope=True, qkv=("self_attn.qkv_proj",), window=config.sliding_window
    )
    return parts.decoder(config, attention, parts.mlp(config, expand=("gate_up_proj",)))


def smollm3(config: Any) -> ModelSpec:
    attentions = parts.windowed(config, parts.attention(config, **parts.biased(config)))
    # Despite its name, `no_rope_layers` has a 1 for each layer that has a rope.
    if len(rotates := config.no_rope_layers) < len(attentions):
        raise ValueError(
            f"no_rope_layers must have a 0 or a 1 for each of {len(attentions)} layers"
        )
    attentions = [a if rotates[i] else replace(a, rope=None) for i, a in enumerate(attentions)]
    return parts.decoder(config, attentions, parts.mlp(config, bias=config.mlp_bias))


def olmo3(config: Any) -> ModelSpec:
    """Its norms follow the sublayers, and none precedes them."""

    def attention(layer_type: str) -> Attention:
        return parts.attention(
            config,
            rope=read_rope(config, parts.head_dim(config), layer_type=layer_type),
            norms=parts.QUERY_KEY_NORMS,
            norms_span_heads=True,
            **parts.biased(config),
        )

    mlp = BlockSpec(None, parts.mlp(config), "post_feedforward_layernorm")
    layers = [
        LayerSpec((BlockSpec(None, each, "post_attention_layernorm"), mlp))
        for each in parts.by_layer_type(config, attention)
    ]
    return parts.model(config, layers)
