"""The Qwen families."""

from typing import Any

from tailrace.engine.models.families import parts
from tailrace.engine.models.layers.attention import Attention
from tailrace.engine.models.layers.delta_net import DeltaNet
from tailrace.engine.models.packing import NormStyle
from tailrace.engine.models.spec import ModelSpec, Predictor
from tailrace.kernels.interface import Routing


def qwen2(config: Any) -> ModelSpec:
    attention = parts.attention(config, qkv_bias=True)
    return parts.decoder(config, parts.windowed(config, attention), parts.mlp(config))


def _normed_attention(config: Any, **options: Any) -> Attention:
    return parts.attention(config, norms=parts.QUERY_KEY_NORMS, **parts.biased(config), **options)


def qwen3(config: Any) -> ModelSpec:
    attentions = parts.windowed(config, _normed_attention(config))
    return parts.decoder(config, attentions, parts.mlp(config))


def qwen3_moe(config: Any) -> ModelSpec:
    step, layers = parts.divisor(config, "decoder_sparse_step"), range(config.num_hidden_layers)
    sparse = (i not in config.mlp_only_layers and (i + 1) % step == 0 for i in layers)
    experts = parts.mixture(config, Routing(normalized=config.norm_topk_prob))
    attention = _normed_attention(config, window=config.sliding_window)
    return parts.decoder(config, attention, parts.mixed(config, experts, sparse))


def qwen3_5(config: Any) -> ModelSpec:
    parts.only(config, hidden_act="silu")
    attention, mlp = _normed_attention(config, partial_rope=True, gated=True), parts.mlp(config)
    delta_net = DeltaNet(
        hidden=config.hidden_size,
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
    )
    recurrent = parts.by_layer(config, "layer_types", "linear_attention", "full_attention")
    mtp = Predictor(
        parts.layer(attention, mlp),
        root="mtp",
        merge="fc",
        token_norm="pre_fc_norm_embedding",
        state_norm="pre_fc_norm_hidden",
        final_norm="norm",
    )
    mixers = [delta_net if each else attention for each in recurrent]
    norms = NormStyle(config.rms_norm_eps, offset=1.0)
    return parts.decoder(config, mixers, mlp, norms=norms, mtp=mtp)
