"""MiMo-V2-Flash: windows with sinks, values narrower than keys, and DeepSeek's routing."""

from dataclasses import replace
from typing import Any

from tailrace.engine.models.families import deepseek, parts
from tailrace.engine.models.layers.attention import Attention
from tailrace.engine.models.rope import read_rope
from tailrace.engine.models.spec import ModelSpec


def _check_published_fields(config: Any, sparse: list[bool]) -> None:
    """transformers ignores the maker's own fields, so they must agree with what it does read."""
    full, sliding = (config.rope_parameters[f"{kind}_attention"] for kind in ("full", "sliding"))
    parts.only(
        config,
        hybrid_layer_pattern=[int(kind == "sliding_attention") for kind in config.layer_types],
        moe_layer_freq=list(map(int, sparse)),
        layernorm_epsilon=config.rms_norm_eps,
        add_swa_attention_sink_bias=True,
        add_full_attention_sink_bias=False,
        swa_num_attention_heads=config.num_attention_heads,
        swa_num_key_value_heads=2 * config.num_key_value_heads,
        swa_head_dim=config.head_dim,
        swa_v_head_dim=config.v_head_dim,
        rope_theta=full["rope_theta"],
        swa_rope_theta=sliding["rope_theta"],
        partial_rotary_factor=full["partial_rotary_factor"],
        scoring_func="sigmoid",
        topk_method="noaux_tc",
        n_shared_experts=None,
    )


def mimo_v2_flash(config: Any) -> ModelSpec:
    def attention(layer_type: str) -> Attention:
        if "partial_rotary_factor" not in config.rope_parameters[layer_type]:
            raise ValueError(f"its rope for {layer_type} has no partial_rotary_factor")
        full = parts.attention(
            config,
            rope=read_rope(config, config.head_dim, partial=True, layer_type=layer_type),
            qkv_bias=config.attention_bias,
            value_dim=config.v_head_dim,
            value_scale=config.attention_value_scale,
        )
        sinks = "self_attn.attention_sink_bias", "self_attn.sinks"
        sliding = replace(full, kv_heads=2 * full.kv_heads, sinks=sinks)
        return sliding if layer_type == "sliding_attention" else full

    attentions, sparse = parts.by_layer_type(config, attention), parts.sparse_layers(config)
    _check_published_fields(config, sparse)
    return parts.decoder(config, attentions, parts.mixed(config, deepseek.experts(config), sparse))
