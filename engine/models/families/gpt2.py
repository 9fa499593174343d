"""GPT-2: learned positions, layer norms, and matrices stored transposed."""

from typing import Any

from tailrace.engine.models.families import parts
from tailrace.engine.models.layers.attention import Attention
from tailrace.engine.models.layers.mlp import Mlp
from tailrace.engine.models.packing import NormStyle
from tailrace.engine.models.spec import BlockSpec, LayerSpec, ModelSpec, Names


def gpt2(config: Any) -> ModelSpec:
    hidden, heads = config.n_embd, config.n_head
    scale = (hidden // heads) ** -0.5 if config.scale_attn_weights else 1.0
    mlp = Mlp(
        hidden=hidden,
        intermediate=config.n_inner or 4 * hidden,
        activation=parts.activation(config.activation_function),
        expand=("c_fc",),
        reduce="c_proj",
        gated=False,
        bias=True,
    )

    def layer(depth: int) -> LayerSpec:
        attention = Attention(
            hidden=hidden,
            heads=heads,
            kv_heads=heads,
            head_dim=hidden // heads,
            scale=scale / depth if config.scale_attn_by_inverse_layer_idx else scale,
            qkv=("attn.c_attn",),
            out="attn.c_proj",
            qkv_bias=True,
            out_bias=True,
        )
        return LayerSpec((BlockSpec("ln_1", attention), BlockSpec("ln_2", mlp)))

    return parts.model(
        config,
        [layer(depth) for depth in range(1, config.n_layer + 1)],
        names=Names(("transformer.",), "wte", "ln_f", "h", positions="wpe", transposed=True),
        norms=NormStyle(config.layer_norm_epsilon, centered=True),
    )
