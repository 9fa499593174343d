"""DeepSeek-V4: compressed attention and experts, on a residual of several streams."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tailrace.engine.models.families import parts
from tailrace.engine.models.layers.compressed import CompressedAttention, EntryIndexer, Pooling
from tailrace.engine.models.layers.expert_weights import ExpertNames
from tailrace.engine.models.layers.kind import Kind
from tailrace.engine.models.layers.mixture import Mixture
from tailrace.engine.models.layers.router import Router
from tailrace.engine.models.rope import read_rope
from tailrace.engine.models.spec import BlockSpec, LayerSpec, ModelSpec, Names, Predictor
from tailrace.engine.models.streams import Streams
from tailrace.kernels.interface import Clamp, Routing

_SLIDING, _SPARSE = "sliding_attention", "compressed_sparse_attention"
_RATIOS = 0, 4, 128
_TABLE = "ffn.gate.tid2eid"
# Any other field that starts like one of these is an option of a later revision.
_PREFIXES = "candidate_", "compress_", "engram_", "hc_", "index_", "kv_source_", "o_", "swiglu_"
_KNOWN = (
    *("compress_rate_csa", "compress_rate_hca", "compress_rates", "compress_ratios"),
    *("compress_rope_theta", "hc_eps", "hc_mult", "hc_sinkhorn_iters", "index_head_dim"),
    *("index_n_heads", "index_topk", "o_groups", "o_lora_rank", "swiglu_limit"),
)
# transformers saves its own names, or by default a mixture of its own and DeepSeek's.
_RENAMES = (
    (r"^model\.", ""),
    (r"^embed_tokens\.", "embed."),
    (r"^lm_head\.", "head."),
    (r"\bhc_head\.hc_", "hc_head_"),
    (r"\.(attn|ffn)_hc\.", r".hc_\1_"),
    (r"\.input_layernorm\.", ".attn_norm."),
    (r"\.post_attention_layernorm\.", ".ffn_norm."),
    (r"\.self_attn\.", ".attn."),
    (r"\.mlp\.", ".ffn."),
    (r"\.sinks$", ".attn_sink"),
    (r"\.([qo])_([ab])_proj\.", r".w\1_\2."),
    (r"\.q_a_norm\.", ".q_norm."),
    (r"\.kv_proj\.", ".wkv."),
    (r"\.attn\.norm\.", ".attn.kv_norm."),
    (r"\.compressor\.indexer\.(?:scorer\.)?(wq_b|weights_proj)\.", r".indexer.\1."),
    (r"\.compressor\.indexer\.", ".indexer.compressor."),
    (r"\.compressor\.gate_proj\.", ".compressor.wgate."),
    (r"\.compressor\.kv_norm\.", ".compressor.norm."),
    (r"\.position_bias$", ".ape"),
    (r"\.e_score_correction_bias$", ".bias"),
    (r"\.gate_proj\.", ".w1."),
    (r"\.down_proj\.", ".w2."),
    (r"\.up_proj\.", ".w3."),
)
_NAMES = Names(prefixes=("",), embedding="embed", heads=("head",), renames=_RENAMES)


def check_fields(fields: Mapping[str, Any]) -> None:
    """Refuses what transformers would ignore, or fail on without naming it."""
    options = (name for name in fields if name.startswith(_PREFIXES) and name not in _KNOWN)
    if lacking := sorted(name for name in options if fields[name] not in (None, [])):
        raise ValueError(f"deepseek_v4 is served without {', '.join(lacking)}")
    if (ratios := fields.get("compress_ratios")) is not None:
        layers = fields.get("num_hidden_layers")
        if not isinstance(ratios, list) or (isinstance(layers, int) and len(ratios) < layers):
            raise ValueError(f"compress_ratios must list a ratio for each of its {layers} layers")
    for ratio in ratios or ():
        if ratio not in _RATIOS:
            raise ValueError(
                f"deepseek_v4 is served with compress_ratios of {_RATIOS}, not {ratio}"
            )
    if (kind := fields.get("expert_dtype")) not in (None, "fp4", "fp8"):
        raise ValueError(f"deepseek_v4 is served with expert_dtype 'fp4' or 'fp8', not {kind!r}")


def _attentions(config: Any) -> dict[str, CompressedAttention]:
    """By the type of layer. Those with a compressor have a rope of their own."""
    dim = config.head_dim
    sliding = CompressedAttention(
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        head_dim=dim,
        query_rank=config.q_lora_rank,
        groups=config.o_groups,
        output_rank=config.o_lora_rank,
        window=config.sliding_window,
        rope=read_rope(config, dim, True, "main"),
    )
    kinds, rope = {_SLIDING: sliding}, read_rope(config, dim, True, "compress")
    for name in set(config.layer_types) - {_SLIDING}:
        pooling = Pooling(dim, config.compress_rates[name], overlaps=name == _SPARSE)
        keys = replace(pooling, width=config.index_head_dim)
        indexer = EntryIndexer(config.index_n_heads, keys, config.index_topk)
        kinds[name] = replace(
            sliding, rope=rope, pooling=pooling, indexer=indexer if name == _SPARSE else None
        )
    return kinds


def _experts(config: Any, by_token_id: bool) -> Mixture:
    rule = Routing(sqrt_softplus=True, scale=config.routed_scaling_factor)
    router = Router(rule, ("ffn.gate",), choice_bias=("ffn.gate.bias",), absent=(_TABLE,))
    if by_token_id:
        router = Router(rule, ("ffn.gate",), table=_TABLE, vocab=config.vocab_size)
    clamp, width = Clamp(parts.divisor(config, "swiglu_limit")), config.moe_intermediate_size
    names = ExpertNames(("ffn.experts.{}.w1", "ffn.experts.{}.w3"), "ffn.experts.{}.w2")
    shared = parts.shared_expert(config, width, "ffn.shared_experts", clamp=clamp)
    shared = replace(shared, expand=("w1", "w3"), reduce="w2")
    mixture = parts.mixture(config, router, names=replace(names, fused="ffn.experts"))
    return replace(mixture, shape=replace(mixture.shape, clamp=clamp), shared=shared)


def _layer(attention: Kind, experts: Kind) -> LayerSpec:
    first = BlockSpec("attn_norm", attention, connection="hc_attn")
    return LayerSpec((first, BlockSpec("ffn_norm", experts, connection="hc_ffn")))


def deepseek_v4(config: Any) -> ModelSpec:
    parts.only(config, scoring_func="sqrtsoftplus", topk_method="noaux_tc", norm_topk_prob=True)
    parts.only(config, num_key_value_heads=1, n_shared_experts=1, hidden_act="silu")
    parts.only(config, attention_bias=False, mlp_bias=False)
    if groups := getattr(config, "n_group", None):
        parts.only(config, topk_group=groups)
    attentions, scored = _attentions(config), _experts(config, by_token_id=False)
    experts = {"moe": scored, "hash_moe": _experts(config, by_token_id=True)}
    kinds = zip(config.layer_types, config.mlp_layer_types, strict=True)
    layers = [_layer(attentions[mixer], experts[mlp]) for mixer, mlp in kinds]
    sizes = config.hc_mult, config.hidden_size, config.hc_sinkhorn_iters
    streams = Streams(*sizes, config.hc_eps, final="hc_head")
    mtp = Predictor(
        _layer(attentions[_SLIDING], scored),
        root="mtp.0",
        holds_layer=True,
        merge="e_proj",
        state_merge="h_proj",
        final_norm="norm",
        window=config.sliding_window,
    )
    # A DSpark checkpoint is the same model, with another kind of drafter in the MTP layer's place.
    predicts = config.num_nextn_predict_layers and not getattr(config, "dspark_block_size", None)
    return parts.model(
        config,
        layers,
        names=_NAMES,
        streams=streams,
        mtp=mtp if predicts else None,
        transceiver="nixl",
    )
