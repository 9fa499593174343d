"""Liquid's LFM2: gated short convolutions, with attention in a few layers."""

from collections.abc import Sequence
from typing import Any

from tailrace.engine.models.families import parts
from tailrace.engine.models.layers.expert_weights import ExpertNames
from tailrace.engine.models.layers.kind import Kind
from tailrace.engine.models.layers.mlp import Mlp
from tailrace.engine.models.layers.router import Router
from tailrace.engine.models.layers.short_conv import ShortConv
from tailrace.engine.models.packing import NormStyle
from tailrace.engine.models.spec import BlockSpec, LayerSpec, ModelSpec, Names
from tailrace.kernels.interface import Routing

_EXPERT_BIAS = "feed_forward.expert_bias"
_EXPERTS = ExpertNames(
    expand=("feed_forward.experts.{}.w1", "feed_forward.experts.{}.w3"),
    reduce="feed_forward.experts.{}.w2",
    fused="feed_forward.experts",
)


def _mlp(config: Any, **options: Any) -> Mlp:
    names = {"module": "feed_forward", "expand": ("w1", "w3"), "reduce": "w2"}
    return parts.mlp(config, activation="silu", **names, **options)


def _decoder(config: Any, mlps: Sequence[Kind]) -> ModelSpec:
    parts.only(config, block_use_swiglu=True, use_pos_enc=True, hidden_act="silu")
    norms = "self_attn.q_layernorm", "self_attn.k_layernorm"
    attention = parts.attention(config, norms=norms, out="self_attn.out_proj")
    conv = ShortConv(hidden=config.hidden_size, taps=config.conv_L_cache, bias=config.conv_bias)
    convolves = parts.by_layer(config, "layer_types", "conv", "full_attention")
    layers = [
        LayerSpec(
            (BlockSpec("operator_norm", conv if each else attention), BlockSpec("ffn_norm", mlp))
        )
        for each, mlp in zip(convolves, mlps, strict=True)
    ]
    absent = () if getattr(config, "use_expert_bias", False) else (_EXPERT_BIAS,)
    names = Names(final_norm="embedding_norm", absent=absent)
    return parts.model(config, layers, names=names, norms=NormStyle(config.norm_eps))


def lfm2(config: Any) -> ModelSpec:
    width = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        width = 2 * width // 3
        if (multiplier := config.block_ffn_dim_multiplier) is not None:
            width = int(multiplier * width)
            width += -width % int(parts.divisor(config, "block_multiple_of"))
    return _decoder(config, [_mlp(config, intermediate=width)] * config.num_hidden_layers)


def lfm2_moe(config: Any) -> ModelSpec:
    rule = Routing(True, config.norm_topk_prob, config.routed_scaling_factor)
    bias = (_EXPERT_BIAS,) if config.use_expert_bias else ()
    router = Router(rule, ("feed_forward.gate",), choice_bias=bias)
    experts, dense = parts.mixture(config, router, names=_EXPERTS), _mlp(config, codable=False)
    layers = range(config.num_hidden_layers)
    return _decoder(config, [dense if i < config.num_dense_layers else experts for i in layers])
