"""The Granite families, which scale their embeddings, scores, residuals and logits."""

from collections.abc import Sequence
from typing import Any

from tailrace.engine.models.families import parts
from tailrace.engine.models.layers.attention import Attention
from tailrace.engine.models.layers.expert_weights import ExpertNames
from tailrace.engine.models.layers.kind import Kind
from tailrace.engine.models.layers.mamba import Mamba2
from tailrace.engine.models.layers.mixture import Mixture
from tailrace.engine.models.layers.mlp import Mlp
from tailrace.engine.models.layers.router import Router
from tailrace.engine.models.spec import ModelSpec, Names

_ROUTER = "block_sparse_moe.router.layer", "block_sparse_moe.router"


def _attention(config: Any, **options: Any) -> Attention:
    options |= parts.biased(config)
    return parts.attention(config, scale=config.attention_multiplier, **options)


def _experts(config: Any, shared: Mlp | None = None) -> Mixture:
    router = Router(names=_ROUTER)
    names = ExpertNames(
        expand=("block_sparse_moe.input_linear",),
        reduce="block_sparse_moe.output_linear",
        fused="block_sparse_moe.experts",
    )
    return parts.mixture(config, router, names=names, shared=shared)


def _decoder(config: Any, mixers: Kind | Sequence[Kind], feed_forward: Kind) -> ModelSpec:
    return parts.decoder(
        config,
        mixers,
        feed_forward,
        names=Names(absent=() if feed_forward.routed else tuple(f"{n}.weight" for n in _ROUTER)),
        embedding_scale=config.embedding_multiplier,
        delta_scale=config.residual_multiplier,
        logit_scale=1 / parts.divisor(config, "logits_scaling"),
    )


def granite(config: Any) -> ModelSpec:
    return _decoder(config, _attention(config), parts.mlp(config, bias=config.mlp_bias))


def granite_moe(config: Any) -> ModelSpec:
    return _decoder(config, _attention(config), _experts(config))


def granite_hybrid(config: Any) -> ModelSpec:
    """Granite 4. It may have no Mamba layers, no routed experts or no rope."""
    parts.only(config, hidden_act="silu", normalization_function="rmsnorm")
    if (positions := config.position_embedding_type) not in ("rope", "nope", None):
        raise ValueError(f"position_embedding_type must be 'rope' or 'nope', not {positions!r}")
    attention = _attention(config) if positions == "rope" else _attention(config, rope=None)
    mamba = Mamba2(
        hidden=config.hidden_size,
        heads=config.mamba_n_heads,
        head_dim=config.mamba_d_head,
        groups=config.mamba_n_groups,
        state_dim=config.mamba_d_state,
        taps=config.mamba_d_conv,
        step_limits=parts.step_limits(config),
        bias=bool(config.mamba_proj_bias),
        conv_bias=bool(config.mamba_conv_bias),
        module="mamba",
    )
    mlp = parts.mlp(
        config,
        intermediate=config.shared_intermediate_size,
        module="shared_mlp",
        expand=("input_linear",),
        reduce="output_linear",
        among_experts=bool(config.num_local_experts),
    )
    recurrent = parts.by_layer(config, "layer_types", "linear_attention", "full_attention")
    mixers = [mamba if each else attention for each in recurrent]
    return _decoder(config, mixers, _experts(config, mlp) if config.num_local_experts else mlp)
