"""Reads the parts that most families share from a transformers config."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from tailrace.engine.errors import StartupError
from tailrace.engine.models.layers.attention import Attention
from tailrace.engine.models.layers.kind import Kind
from tailrace.engine.models.layers.mixture import Mixture
from tailrace.engine.models.layers.mlp import Mlp
from tailrace.engine.models.layers.router import Router
from tailrace.engine.models.packing import NormStyle
from tailrace.engine.models.rope import Rope, read_rope
from tailrace.engine.models.spec import BlockSpec, LayerSpec, ModelSpec
from tailrace.kernels.interface import Activation, ExpertShape, Routing

QUERY_KEY_NORMS = "self_attn.q_norm", "self_attn.k_norm"
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise StartupError(f"activation {name!r} is not supported; these are: {known}")
    return _ACTIVATIONS[name]


def only(config: Any, **supported: object) -> None:
    """Refuses any other value of these fields. A field that the config lacks is fine."""
    for name, value in supported.items():
        if (given := getattr(config, name, value)) != value:
            raise ValueError(f"{config.model_type} is served with {name} {value!r}, not {given!r}")


def divisor(config: Any, name: str) -> float:
    if not (value := getattr(config, name)) > 0:
        raise ValueError(f"its {name} is not above 0")
    return float(value)


def by_layer(config: Any, name: str, yes: str, no: str) -> list[bool]:
    kinds, count = getattr(config, name), config.num_hidden_layers
    if len(kinds) < count or not set(kinds) <= {yes, no}:
        raise ValueError(f"{name} must say {yes!r} or {no!r} for each of its {count} layers")
    return [kind == yes for kind in kinds[:count]]


def sparse_layers(config: Any) -> list[bool]:
    """Whether each layer has experts. transformers ignores the older field, so both must agree."""
    sparse = by_layer(config, "mlp_layer_types", "sparse", "dense")
    only(config, first_k_dense_replace=[*sparse, True].index(True))
    return sparse


def step_limits(config: Any) -> tuple[float, float]:
    """The range of a Mamba-2 layer's time steps."""
    limits = config.time_step_limit or (0.0, math.inf)
    if len(limits) != 2 or not limits[0] <= limits[1]:
        raise ValueError("its time_step_limit must be a least and a greatest step")
    return float(limits[0]), float(limits[1])


def head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def attention(config: Any, partial_rope: bool = False, **options: Any) -> Attention:
    """Llama's attention, with `options` in place of its fields."""
    dim = head_dim(config)
    fields = {
        "hidden": config.hidden_size,
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads,
        "head_dim": dim,
        "scale": dim**-0.5,
    }
    if "rope" not in options:
        fields["rope"] = read_rope(config, dim, partial_rope)
    return Attention(**fields | options)


def biased(config: Any) -> dict[str, Any]:
    """The options of an attention whose four projections follow `attention_bias`."""
    return {"qkv_bias": config.attention_bias, "out_bias": config.attention_bias}


def windowed(config: Any, kind: Attention) -> list[Attention]:
    """An attention for each layer, with a window where `layer_types` gives one."""
    sliding = by_layer(config, "layer_types", "sliding_attention", "full_attention")
    return [replace(kind, window=config.sliding_window if each else None) for each in sliding]


def by_layer_type(config: Any, attention_of: Callable[[str], Attention]) -> list[Attention]:
    """Like `windowed`, for families whose two types of layer differ in more than the window."""
    sliding = by_layer(config, "layer_types", "sliding_attention", "full_attention")
    kinds = {
        each: replace(attention_of("sliding_attention"), window=config.sliding_window)
        if each
        else attention_of("full_attention")
        for each in set(sliding)
    }
    return [kinds[each] for each in sliding]


def mlp(config: Any, **options: Any) -> Mlp:
    fields = {"hidden": config.hidden_size}
    if "intermediate" not in options:
        fields["intermediate"] = config.intermediate_size
    if "activation" not in options:
        fields["activation"] = activation(config.hidden_act)
    return Mlp(**fields | options)


def mixture(config: Any, router: Router, **options: Any) -> Mixture:
    """Gated experts, and DeepSeek's shared ones, with `options` in place of the fields."""
    width = getattr(config, "moe_intermediate_size", None)
    if width is None:
        width = config.intermediate_size
    count = getattr(config, "num_local_experts", None)
    if count is None:
        count = config.num_experts
    kind = activation(getattr(config, "hidden_act", "silu"))
    shape = ExpertShape(count, config.num_experts_per_tok, config.hidden_size, width, kind)
    fields = {"hidden": config.hidden_size, "shape": shape, "router": router}
    if size := width * (getattr(config, "n_shared_experts", 0) or 0):
        fields["shared"] = shared_expert(config, size, "mlp.shared_experts")
    return Mixture(**fields | options)


def shared_expert(config: Any, width: int, module: str, **options: Any) -> Mlp:
    return mlp(config, intermediate=width, module=module, among_experts=True, **options)


def grouped_routing(config: Any, sigmoid: bool) -> Routing:
    """DeepSeek's rule, from the fields that its followers also have."""
    return Routing(
        sigmoid=sigmoid,
        normalized=bool(config.norm_topk_prob),
        scale=config.routed_scaling_factor,
        groups=config.n_group,
        kept_groups=config.topk_group,
    )


def mixed(config: Any, experts: Mixture, sparse: Iterable[bool]) -> list[Kind]:
    """For each layer, `experts` if it is sparse, and otherwise a dense MLP."""
    return [experts if each else mlp(config, codable=False) for each in sparse]


def layer(mixer: Kind, feed_forward: Kind) -> LayerSpec:
    """Llama's layer: attention or another mixer of tokens, then an MLP, each after its norm."""
    return LayerSpec(
        (BlockSpec("input_layernorm", mixer), BlockSpec("post_attention_layernorm", feed_forward))
    )


def decoder(
    config: Any, mixers: Kind | Sequence[Kind], mlps: Kind | Sequence[Kind], **options: Any
) -> ModelSpec:
    """A model of Llama's layers. One kind, in place of a list, stands for every layer's."""
    both = (
        [each] * config.num_hidden_layers if isinstance(each, Kind) else each
        for each in (mixers, mlps)
    )
    return model(config, [layer(*pair) for pair in zip(*both, strict=True)], **options)


def model(config: Any, layers: Sequence[LayerSpec], **options: Any) -> ModelSpec:
    """A model of these layers, with Llama's tables and norms unless `options` say otherwise."""
    kinds = (block.kind for each in layers for block in each.blocks)
    ropes: list[Rope] = [rope for kind in kinds if (rope := getattr(kind, "rope", None))]
    rope = max(ropes, key=lambda each: each.reach, default=None)
    fields = {
        "vocab": config.vocab_size,
        "context": max(config.max_position_embeddings, rope.reach if rope else 0),
        "hidden": config.hidden_size,
        "layers": tuple(layers),
        "tied_head": config.tie_word_embeddings,
        "rope": rope,
    }
    if "norms" not in options:
        fields["norms"] = NormStyle(config.rms_norm_eps)
    return ModelSpec(**fields | options)
