"""Tencent's Hunyuan families."""

from typing import Any

from tailrace.engine.models.families import parts
from tailrace.engine.models.layers.attention import Attention
from tailrace.engine.models.layers.mixture import Mixture
from tailrace.engine.models.layers.router import Router
from tailrace.engine.models.rope import plain_rope, read_rope
from tailrace.engine.models.spec import ModelSpec, Predictor
from tailrace.kernels.interface import ExpertShape, Routing


def _v1_attention(config: Any) -> Attention:
    parts.only(config, use_cla=False, use_mla=False, use_qk_norm=True, use_rotary_pos_emb=True)
    parts.only(config, mlp_bias=False)
    dim, given = parts.head_dim(config), config.rope_parameters
    rope = read_rope(config, dim)
    if given["rope_type"] == "dynamic" and (alpha := given.get("alpha")):
        rope = plain_rope(given["rope_theta"] * alpha ** (dim / (dim - 2)), dim)
    norms = "self_attn.query_layernorm", "self_attn.key_layernorm"
    return parts.attention(
        config, rope=rope, norms=norms, norms_follow_rope=True, **parts.biased(config)
    )


def hunyuan_dense(config: Any) -> ModelSpec:
    return parts.decoder(config, _v1_attention(config), parts.mlp(config))


def _in_every_layer(config: Any, name: str, default: int = 0) -> int:
    """Reads a field that is one number, or a list that repeats it for each layer."""
    given = getattr(config, name, default)
    if len(values := set(given) if isinstance(given, list) else {given}) != 1:
        raise ValueError(f"its {name} must be the same in every layer")
    return int(values.pop())


def hunyuan_moe(config: Any) -> ModelSpec:
    parts.only(config, use_mixed_mlp_moe=True, moe_layer_num_skipped=0, norm_topk_prob=True)
    hidden, width = config.hidden_size, config.intermediate_size
    for name, value in (("num_shared_expert", 1), ("moe_intermediate_size", width)):
        if _in_every_layer(config, name, value) != value:
            raise ValueError(f"{config.model_type} is served with {name} {value}")
    counts = _in_every_layer(config, "num_experts"), _in_every_layer(config, "moe_topk")
    experts = Mixture(
        hidden=hidden,
        shape=ExpertShape(counts[0], counts[1], hidden, width, parts.activation(config.hidden_act)),
        router=Router(names=("mlp.gate.wg",)),
        shared=parts.shared_expert(config, width, "mlp.shared_mlp"),
    )
    return parts.decoder(config, _v1_attention(config), experts)


def hy_v3(config: Any) -> ModelSpec:
    parts.only(config, moe_router_use_sigmoid=True, moe_router_enable_expert_bias=True)
    parts.only(config, qk_norm=True, route_norm=True, mlp_bias=False)
    attention = parts.attention(config, norms=parts.QUERY_KEY_NORMS, **parts.biased(config))
    router = Router(
        Routing(sigmoid=True, scale=config.router_scaling_factor),
        names=("mlp.router.gate", "mlp.gate"),
        choice_bias=("mlp.expert_bias", "mlp.e_score_correction_bias"),
    )
    width = config.moe_intermediate_size * config.num_shared_experts
    shared = parts.shared_expert(config, width, "mlp.shared_mlp", aliases=("mlp.shared_experts",))
    experts = parts.mixture(config, router, shared=shared)
    mtp = Predictor(parts.layer(attention, experts), final_norm="final_layernorm")
    mlps = parts.mixed(config, experts, parts.sparse_layers(config))
    return parts.decoder(config, attention, mlps, mtp=mtp)
