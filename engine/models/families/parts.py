"""Reads the parts that most families share from a transformers config."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from tailrace.engine.errors import StartupError
from tailrace.engine.models.layers.attention import Attention
from tailrace.engine.models.layers.kind import Kind
from tailrace.engine.models.layers.mixture import ExpertNames, Mixture
from tailrace.engine.models.layers.mlp import Mlp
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


def attention(config: Any, partial_rope: bool = False, **options: Any) -> Attention:
    """Llama's attention, with `options` in place of its fields."""
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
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


def mlp(config: Any, **options: Any) -> Mlp:
    fields = {"hidden": config.hidden_size, "intermediate": config.intermediate_size}
    if "activation" not in options:
        fields["activation"] = activation(config.hidden_act)
    return Mlp(**fields | options)


def mixture(config: Any, routing: Routing, names: ExpertNames | None = None) -> Mixture:
    width = getattr(config, "moe_intermediate_size", config.intermediate_size)
    count = getattr(config, "num_local_experts", None)
    if count is None:
        count = config.num_experts
    kind = activation(config.hidden_act)
    shape = ExpertShape(count, config.num_experts_per_tok, config.hidden_size, width, kind)
    shared = None
    if size := width * getattr(config, "n_shared_experts", 0):
        shared = mlp(config, intermediate=size, module="mlp.shared_experts", among_experts=True)
    return Mixture(shape=shape, routing=routing, names=names or ExpertNames(), shared=shared)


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
