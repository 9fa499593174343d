"""Each supported family, declared as a function from its transformers config to a ModelSpec."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from tailrace.engine.errors import StartupError
from tailrace.engine.models.rope import read_rope
from tailrace.engine.models.spec import (
    ExpertNames,
    IndexerSpec,
    LatentSpec,
    LayerSpec,
    MixtureSpec,
    ModelSpec,
    Names,
)
from tailrace.kernels.interface import Activation, ExpertShape, Routing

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

_NORMED_NAMES = replace(_LLAMA_NAMES, query_key_norms=("self_attn.q_norm", "self_attn.k_norm"))

_GRANITE_EXPERTS = ExpertNames(
    router="block_sparse_moe.router.layer",
    expand=("block_sparse_moe.input_linear",),
    reduce="block_sparse_moe.output_linear",
    fused_router="block_sparse_moe.router",
    fused="block_sparse_moe.experts",
)

_MIXTRAL_EXPERTS = ExpertNames(
    router="block_sparse_moe.gate",
    expand=("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
    reduce="block_sparse_moe.experts.{}.w2",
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


def _only(config: Any, **supported: object) -> None:
    """Refuses other values of fields that transformers ignores but the maker's code obeys."""
    for name, value in supported.items():
        if (given := getattr(config, name, value)) != value:
            raise ValueError(f"{config.model_type} is served with {name} {value!r}, not {given!r}")


def _divisor(config: Any, name: str) -> float:
    if not (value := getattr(config, name)) > 0:
        raise ValueError(f"its {name} is not above 0")
    return float(value)


def _by_layer(config: Any, name: str, yes: str, no: str) -> list[bool]:
    kinds, count = getattr(config, name), config.num_hidden_layers
    if len(kinds) < count or not set(kinds) <= {yes, no}:
        raise ValueError(f"{name} must say {yes!r} or {no!r} for each of its {count} layers")
    return [kind == yes for kind in kinds[:count]]


def _llama_like(
    config: Any, windows: list[int | None] | None = None, partial_rope: bool = False
) -> ModelSpec:
    windows = windows or [None] * config.num_hidden_layers
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = read_rope(config, head_dim, partial_rope)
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
        _llama_like(config),
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
        mlp_bias=getattr(config, "mlp_bias", False),
    )


def _mistral(config: Any) -> ModelSpec:
    if getattr(config, "layer_types", None):
        return _llama_like(config, _windows_by_layer_type(config))
    return _llama_like(config, [config.sliding_window] * config.num_hidden_layers)


def _qwen2(config: Any) -> ModelSpec:
    return replace(_llama_like(config, _windows_by_layer_type(config)), qkv_bias=True)


def _qwen3(config: Any, windows: list[int | None] | None = None) -> ModelSpec:
    return replace(
        _llama_like(config, windows or _windows_by_layer_type(config)),
        names=_NORMED_NAMES,
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
    )


def _granite(config: Any) -> ModelSpec:
    return replace(
        _llama(config),
        layers=(LayerSpec(config.attention_multiplier),) * config.num_hidden_layers,
        embedding_scale=config.embedding_multiplier,
        delta_scale=config.residual_multiplier,
        logit_scale=1 / _divisor(config, "logits_scaling"),
    )


def _with_experts(
    spec: ModelSpec,
    config: Any,
    names: ExpertNames,
    routing: Routing,
    sparse: Callable[[int], bool] = lambda _: True,
) -> ModelSpec:
    width = getattr(config, "moe_intermediate_size", spec.intermediate)
    count = getattr(config, "num_local_experts", None)
    if count is None:  # Qwen3-MoE, in the first releases of transformers 5.
        count = config.num_experts
    shape = ExpertShape(count, config.num_experts_per_tok, spec.hidden, width, spec.activation)
    shared = width * getattr(config, "n_shared_experts", 0)
    layers = tuple(replace(layer, sparse=sparse(i)) for i, layer in enumerate(spec.layers))
    return replace(spec, mixture=MixtureSpec(names, shape, routing, shared), layers=layers)


def _granite_moe(config: Any) -> ModelSpec:
    return _with_experts(_granite(config), config, _GRANITE_EXPERTS, Routing())


def _mixtral(config: Any) -> ModelSpec:
    return _with_experts(_mistral(config), config, _MIXTRAL_EXPERTS, Routing())


def _qwen3_moe(config: Any) -> ModelSpec:
    step = _divisor(config, "decoder_sparse_step")
    return _with_experts(
        _qwen3(config, [config.sliding_window] * config.num_hidden_layers),
        config,
        ExpertNames(),
        Routing(normalized=config.norm_topk_prob),
        lambda i: i not in config.mlp_only_layers and (i + 1) % step == 0,
    )


def _with_deepseek_experts(spec: ModelSpec, config: Any) -> ModelSpec:
    _only(config, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    routing = Routing(
        sigmoid=True,
        normalized=bool(config.norm_topk_prob),
        scale=config.routed_scaling_factor,
        groups=config.n_group,
        kept_groups=config.topk_group,
    )
    if spec.indexer:
        sparse = _by_layer(config, "mlp_layer_types", "sparse", "dense")
    else:
        sparse = [i >= config.first_k_dense_replace for i in range(len(spec.layers))]
    spec = replace(spec, predicts=True, transceiver="nixl")
    return _with_experts(spec, config, ExpertNames(), routing, sparse.__getitem__)


def _glm4_moe(config: Any) -> ModelSpec:
    spec = replace(
        _llama_like(config, partial_rope=True),
        names=_NORMED_NAMES if config.use_qk_norm else _LLAMA_NAMES,
        qkv_bias=config.attention_bias,
    )
    return _with_deepseek_experts(spec, config)


def _deepseek(config: Any, indexer: IndexerSpec | None = None) -> ModelSpec:
    config.head_dim = config.qk_rope_head_dim
    spec = _llama(config)
    assert spec.rope
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5 * spec.rope.score_gain
    layers = (LayerSpec(scale, indexes=indexer is not None),) * len(spec.layers)
    latent = LatentSpec(
        rank=config.kv_lora_rank,
        query_rank=config.q_lora_rank,
        plain_dim=config.qk_nope_head_dim,
        rotary_dim=config.qk_rope_head_dim,
        interleaved=indexer is not None or bool(config.rope_interleave),
        indexer=indexer,
    )
    spec = replace(spec, kv_heads=1, head_dim=config.v_head_dim, layers=layers, latent=latent)
    return _with_deepseek_experts(spec, config)


def _indexed(config: Any, interleaved: bool) -> ModelSpec:
    _only(config, rope_interleave=True, indexer_rope_interleave=interleaved)
    sizes = config.index_n_heads, config.index_head_dim, config.index_topk
    return _deepseek(config, IndexerSpec(*sizes, interleaved))


def _glm5(config: Any) -> ModelSpec:
    spec, own = _indexed(config, True), _by_layer(config, "indexer_types", "full", "shared")
    layers = tuple(replace(layer, indexes=own[i]) for i, layer in enumerate(spec.layers))
    return replace(spec, layers=layers)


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
    "deepseek_v3": _deepseek,
    "deepseek_v32": partial(_indexed, interleaved=False),
    "glm4_moe": _glm4_moe,
    "glm_moe_dsa": _glm5,
    "gpt2": _gpt2,
    "granite": _granite,
    "granitemoe": _granite_moe,
    "llama": _llama,
    "mistral": _mistral,
    "mixtral": _mixtral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
}
"""By the `model_type` of config.json."""
