"""Nemotron-H: each layer is one block of Mamba-2, attention without a rope, an MLP or experts."""

from typing import Any

from tailrace.engine.models.families import parts
from tailrace.engine.models.layers.expert_weights import ExpertNames
from tailrace.engine.models.layers.kind import Kind
from tailrace.engine.models.layers.mamba import Mamba2
from tailrace.engine.models.layers.mixture import LatentSpace, Mixture
from tailrace.engine.models.layers.router import Router
from tailrace.engine.models.packing import NormStyle
from tailrace.engine.models.spec import BlockSpec, LayerSpec, ModelSpec, Names
from tailrace.kernels.interface import ExpertShape


def _mlp_options(config: Any) -> dict[str, Any]:
    activation = parts.activation(config.mlp_hidden_act)
    return {
        "activation": activation,
        "expand": ("up_proj",),
        "gated": False,
        "bias": config.mlp_bias,
    }


def _experts(config: Any) -> Mixture:
    parts.only(config, n_shared_experts=1)
    options, width, latent = _mlp_options(config), config.hidden_size, None
    if config.moe_latent_size is not None:
        width = config.moe_latent_size
        latent = LatentSpace("mixer.fc1_latent_proj", "mixer.fc2_latent_proj", config.mlp_bias)
    sizes = config.n_routed_experts, config.num_experts_per_tok, width, config.moe_intermediate_size
    rule, bias = parts.grouped_routing(config, True), "mixer.gate.e_score_correction_bias"
    shared_width = config.moe_shared_expert_intermediate_size
    return Mixture(
        hidden=config.hidden_size,
        shape=ExpertShape(*sizes, options["activation"], gated=False),
        router=Router(rule, ("mixer.gate",), choice_bias=(bias,)),
        names=ExpertNames(
            ("mixer.experts.{}.up_proj",), "mixer.experts.{}.down_proj", "mixer.experts"
        ),
        shared=parts.shared_expert(config, shared_width, "mixer.shared_experts", **options),
        latent=latent,
    )


def nemotron_h(config: Any) -> ModelSpec:
    parts.only(config, mamba_hidden_act="silu", attention_bias=False, sliding_window=None)
    projections = "mixer.q_proj", "mixer.k_proj", "mixer.v_proj"
    kinds: dict[str, Kind] = {
        "linear_attention": Mamba2(
            hidden=config.hidden_size,
            heads=config.mamba_num_heads,
            head_dim=config.mamba_head_dim,
            groups=config.n_groups,
            state_dim=config.ssm_state_size,
            taps=config.conv_kernel,
            step_limits=parts.step_limits(config),
            bias=config.use_bias,
            conv_bias=config.use_conv_bias,
        ),
        "full_attention": parts.attention(config, rope=None, qkv=projections, out="mixer.o_proj"),
        "mlp": parts.mlp(config, module="mixer", **_mlp_options(config)),
    }
    if "moe" in config.layers_block_type:
        kinds["moe"] = _experts(config)
    return parts.model(
        config,
        [LayerSpec((BlockSpec("norm", kinds[each]),)) for each in config.layers_block_type],
        names=Names(("backbone.", "model."), "embeddings", "norm_f"),
        norms=NormStyle(config.layer_norm_epsilon),
    )
