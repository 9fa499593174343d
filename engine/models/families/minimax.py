"""MiniMax-M2: Mixtral's experts with sigmoid scores, and norms that span the attention heads."""

from typing import Any

from tailrace.engine.models.families import mistral, parts
from tailrace.engine.models.layers.router import Router
from tailrace.engine.models.spec import ModelSpec
from tailrace.kernels.interface import Routing


def minimax_m2(config: Any) -> ModelSpec:
    parts.only(config, use_qk_norm=True, qk_norm_type="per_layer", sliding_window=None)
    parts.only(config, scoring_func="sigmoid", use_routing_bias=True, shared_intermediate_size=0)
    if set(getattr(config, "attn_type_list", ())) - {1}:
        raise ValueError("its attn_type_list must have a 1, for full attention, in every layer")
    attention = parts.attention(
        config, partial_rope=True, norms=parts.QUERY_KEY_NORMS, norms_span_heads=True
    )
    bias = "block_sparse_moe.e_score_correction_bias", "mlp.e_score_correction_bias"
    router = Router(Routing(sigmoid=True), mistral.MIXTRAL_ROUTER, choice_bias=bias)
    experts = parts.mixture(config, router, names=mistral.MIXTRAL_EXPERTS)
    return parts.decoder(config, attention, experts)
