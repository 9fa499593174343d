"""Each supported family, declared as a function from its transformers config to a ModelSpec."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tailrace.engine.errors import StartupError
from tailrace.engine.models.rope import read_rope
from tailrace.engine.models.spec import LayerSpec, ModelSpec, Names
from tailrace.kernels.interface import Activation

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}

_LLAMA_NAMES = Names(
    prefix="model.",
    embedding="embed_tokens",
    final_norm="norm",
    layers="layers",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp_in=("mlp.gate_proj", "mlp.up_proj"),
    mlp_out="mlp.down_proj",
)

_GPT2_NAMES = Names(
    prefix="transformer.",
    embedding="wte",
    final_norm="ln_f",
    layers="h",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    mlp_in=("mlp.c_fc",),
    mlp_out="mlp.c_proj",
    positions="wpe",
    transposed=True,
)


def _activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise StartupError(f"activation {name!r} is not supported; these are: {known}")
    return _ACTIVATIONS[name]


def _llama_like(config: Any, windows: list[int | None]) -> ModelSpec:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = read_rope(config, head_dim)
    return ModelSpec(
        names=_LLAMA_NAMES,
        vocab=config.vocab_size,
        context=max(config.max_position_embeddings, rope.reach),
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        layers=tuple(LayerSpec(head_dim**-0.5, window) for window in windows),
        activation=_activation(config.hidden_act),
        norm_eps=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        rope=rope,
    )


def _windows_by_layer_type(config: Any) -> list[int | None]:
    return [config.sliding_window if t == "sliding_attention" else None for t in config.layer_types]


def _llama(config: Any) -> ModelSpec:
    return replace(
        _llama_like(config, [None] * config.num_hidden_layers),
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )


def _mistral(config: Any) -> ModelSpec:
    if getattr(config, "layer_types", None):
        return _llama_like(config, _windows_by_layer_type(config))
    return _llama_like(config, [config.sliding_window] * config.num_hidden_layers)


def _qwen2(config: Any) -> ModelSpec:
    return replace(_llama_like(config, _windows_by_layer_type(config)), qkv_bias=True)


def _qwen3(config: Any) -> ModelSpec:
    return replace(
        _llama_like(config, _windows_by_layer_type(config)),
        names=replace(_LLAMA_NAMES, query_key_norms=("self_attn.q_norm", "self_attn.k_norm")),
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
    )


def _gpt2(config: Any) -> ModelSpec:
    head_dim = config.n_embd // config.n_head
    scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
    return ModelSpec(
        names=_GPT2_NAMES,
        vocab=config.vocab_size,
        context=config.n_positions,
        hidden=config.n_embd,
        intermediate=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=head_dim,
        layers=tuple(
            LayerSpec(scale / depth if config.scale_attn_by_inverse_layer_idx else scale)
            for depth in range(1, config.n_layer + 1)
        ),
        activation=_activation(config.activation_function),
        norm_eps=config.layer_norm_epsilon,
        tied_head=config.tie_word_embeddings,
        layer_norm=True,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
    )


FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    "gpt2": _gpt2,
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
}
"""By the `model_type` of config.json."""
