"""Each GGUF architecture, as a function from a file's hyperparameters to a config.json.

What the converter doesn't record has the value that llama.cpp assumes, unless a comment says
otherwise. Optional parts, such as biases, follow from the tensors that the file holds.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from gguf import ExpertGatingFuncType

from tailrace.engine.loading.gguf import ropes
from tailrace.engine.loading.gguf.hyperparameters import (
    LARGEST_HEAD,
    LONGEST,
    MOST_HEADS,
    MOST_LAYERS,
    Hyperparameters,
)

Fields = dict[str, Any]
_SLIDING, _FULL, _RECURRENT = "sliding_attention", "full_attention", "linear_attention"
_KV_HEADS, _WINDOW = "attention.head_count_kv", "attention.sliding_window"
_EPS, _CENTERED_EPS = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
_ROUTER, _CHOICE_BIAS = "ffn_gate_inp.weight", "exp_probs_b.bias"


def _sizes(given: Hyperparameters, model_type: str, among: list[bool] | None = None) -> Fields:
    """The sizes that every family has. The layers `among` give the number of KV heads."""
    hidden = given.size("embedding_length")
    heads = given.shared("attention.head_count", most=MOST_HEADS)
    return {
        "model_type": model_type,
        "hidden_size": hidden,
        "num_hidden_layers": len(given.layers),
        "max_position_embeddings": given.size("context_length", most=LONGEST),
        "num_attention_heads": heads,
        "num_key_value_heads": given.shared(_KV_HEADS, heads, MOST_HEADS, among),
        "head_dim": given.size("attention.key_length", hidden // heads, most=LARGEST_HEAD),
        "intermediate_size": given.inputs("ffn_down") or _expert_width(given),
        "attention_bias": given.has("attn_q.bias", "attn_qkv.bias", "attn_kv_a_mqa.bias"),
    }


def _dense(given: Hyperparameters, model_type: str) -> Fields:
    fields = _sizes(given, model_type)
    return fields | {
        "rms_norm_eps": given.number(_EPS),
        "rope_parameters": ropes.rope(given, fields["head_dim"]),
        "mlp_bias": given.has("ffn_down.bias"),
    }


def _expert_width(given: Hyperparameters) -> int:
    return given.inputs("ffn_down_exps", "ffn_down.0")


def _experts(given: Hyperparameters, count: str = "num_local_experts") -> Fields:
    """`count` is the family's name for the number of experts."""
    return {
        count: given.size("expert_count", most=1 << 14),
        "num_experts_per_tok": given.shared("expert_used_count"),
        "moe_intermediate_size": _expert_width(given),
    }


def _grouped_experts(given: Hyperparameters, normalized: bool = False) -> Fields:
    return _experts(given, "n_routed_experts") | {
        "n_group": given.size("expert_group_count", 0, least=0) or 1,
        "topk_group": given.size("expert_group_used_count", 0, least=0) or 1,
        "norm_topk_prob": given.flag("expert_weights_norm", normalized),
        "routed_scaling_factor": given.number("expert_weights_scale", 0) or 1.0,
    }


def _sigmoid_only(given: Hyperparameters) -> None:
    given.only("expert_gating_func", ExpertGatingFuncType.SIGMOID.value)


def _leading_dense(given: Hyperparameters) -> int:
    return [*given.holding(_ROUTER), True].index(True)


def _shared_experts(given: Hyperparameters) -> int:
    return given.inputs("ffn_down_shexp") // max(_expert_width(given), 1)


def _named(flags: list[bool], yes: str, no: str) -> list[str]:
    return [yes if flag else no for flag in flags]


def _windows(given: Hyperparameters, period: int, default: int | None = None) -> Fields:
    """Unless the file lists them, all layers have the window but the last of each `period`."""
    window, key = given.size(_WINDOW, default, 0, LONGEST), f"{_WINDOW}_pattern"
    if isinstance(given.get(key, period), list):
        sliding = [bool(each and window) for each in given.by_layer(key)]
    else:
        period = given.size(key, period, 0, MOST_LAYERS)
        sliding = [bool(window and (not period or (i + 1) % period)) for i in given.layers]
    types = {"layer_types": _named(sliding, _SLIDING, _FULL)}
    return types | ({"sliding_window": window} if window else {})


def _two_ropes(given: Hyperparameters, full: Fields, local_theta: float) -> Fields:
    """The layers with a window have a rope of their own, which is never scaled."""
    local = ropes.plain_rope(given, "rope.freq_base_swa", local_theta)
    if full["rope_type"] != "proportional" and "partial_rotary_factor" in full:
        local["partial_rotary_factor"] = full["partial_rotary_factor"]
    return {"rope_parameters": {_FULL: full, _SLIDING: local}}


def _llama(given: Hyperparameters, model_type: str = "llama") -> Fields:
    """Mistral's and Mixtral's files are Llama's too. They don't record a window."""
    if not given.has(_ROUTER):
        return _dense(given, model_type)
    return _dense(given, "mixtral") | _experts(given)


def _query_growth(given: Hyperparameters, default: float = 0.0) -> Fields:
    if not (beta := given.number("attention.temperature_scale", default)):
        return {"llama_4_scaling_beta": 0.0}
    given.only("attention.temperature_length", period := ropes.trained_context(given))
    return {"llama_4_scaling_beta": beta, "original_max_position_embeddings": period}


def _mistral3(given: Hyperparameters) -> Fields:
    fields = _llama(given, "ministral3")
    rope = fields["rope_parameters"]
    if fields["model_type"] == "mixtral":
        given.only("attention.temperature_scale", 0.0)
    else:
        rope |= _query_growth(given)
    if rope["rope_type"] == "yarn":
        strength = given.number("rope.scaling.yarn_log_multiplier", 0)
        rope |= {"mscale": 1.0, "mscale_all_dim": strength}
    return fields


def _smollm3(given: Hyperparameters) -> Fields:
    usual = [int(i % 4 != 3) for i in given.layers]
    rotates = given.by_layer("attention.rope_pattern", usual)
    return _dense(given, "smollm3") | {"no_rope_layers": rotates}


def _phi3(given: Hyperparameters) -> Fields:
    """llama.cpp ignores the window, which the model was trained with."""
    return _dense(given, "phi3") | {
        "original_max_position_embeddings": ropes.trained_context(given),
        "sliding_window": given.size(_WINDOW, 0, 0, LONGEST) or None,
    }


def _olmo(given: Hyperparameters) -> Fields:
    """OLMo 2 is OLMo 3 without windows."""
    fields = _dense(given, "olmo3")
    full = fields["rope_parameters"]
    return fields | _windows(given, 4, default=0) | _two_ropes(given, full, full["rope_theta"])


def _gpt2(given: Hyperparameters) -> Fields:
    return {
        "model_type": "gpt2",
        "n_embd": given.size("embedding_length"),
        "n_layer": len(given.layers),
        "n_head": given.shared("attention.head_count", most=MOST_HEADS),
        "n_positions": given.size("context_length", most=LONGEST),
        "n_inner": given.inputs("ffn_down"),
        "layer_norm_epsilon": given.number(_CENTERED_EPS),
    }


def _gpt_oss(given: Hyperparameters) -> Fields:
    return _dense(given, "gpt_oss") | _experts(given) | _windows(given, 2)


def _state_space(given: Hyperparameters) -> tuple[int, int, int, int, int]:
    """A recurrent layer's heads, their size, its groups, its state's size and its taps."""
    heads = given.size("ssm.time_step_rank", most=MOST_HEADS)
    return (
        heads,
        given.size("ssm.inner_size") // heads,
        given.size("ssm.group_count", most=MOST_HEADS),
        given.size("ssm.state_size", most=LARGEST_HEAD),
        given.size("ssm.conv_kernel", most=64),
    )


def _granite(given: Hyperparameters) -> Fields:
    """The three architectures overlap: Granite 4 without Mamba layers has an older one's name."""
    routed, recurrent = given.has(_ROUTER), given.holding("ssm_in.weight")
    fields = _dense(given, "granitemoe" if routed else "granite")
    fields |= (_experts(given) if routed else {}) | {
        "attention_multiplier": given.number("attention.scale", 0) or fields["head_dim"] ** -0.5,
        "embedding_multiplier": given.number("embedding_scale", 0) or 1.0,
        "residual_multiplier": given.number("residual_scale", 0) or 1.0,
        "logits_scaling": given.number("logit_scale", 0) or 1.0,
    }
    rotates = given.flag("rope.scaling.finetuned", True)  # Granite's switch for its rope.
    if rotates and not any(recurrent) and not given.has("ffn_down_shexp.weight"):
        return fields
    hidden = fields["hidden_size"]
    heads, dim, groups, state, taps = (
        _state_space(given) if any(recurrent) else (1, hidden, 1, 1, 1)
    )
    return fields | {
        "model_type": "granitemoehybrid",
        "num_local_experts": fields.get("num_local_experts", 0),
        "shared_intermediate_size": given.inputs("ffn_down_shexp", "ffn_down"),
        "position_embedding_type": "rope" if rotates else "nope",
        "layer_types": _named(recurrent, _RECURRENT, _FULL),
        "mamba_n_heads": heads,
        "mamba_d_head": dim,
        "mamba_expand": heads * dim // hidden,
        "mamba_n_groups": groups,
        "mamba_d_state": state,
        "mamba_d_conv": taps,
        "mamba_conv_bias": given.has("ssm_conv1d.bias"),
        "mamba_proj_bias": given.has("ssm_in.bias"),
    }


def _nemotron(given: Hyperparameters) -> Fields:
    marks = {_RECURRENT: "ssm_in.weight", "moe": _ROUTER, "mlp": "ffn_down.weight"}
    held = {kind: given.holding(tensor) for kind, tensor in marks.items()}
    heads, dim, groups, state, taps = _state_space(given)
    fields = _sizes(given, "nemotron_h") | {
        "layers_block_type": [next((k for k in held if held[k][i]), _FULL) for i in given.layers],
        "layer_norm_epsilon": given.number(_EPS if _EPS in given else _CENTERED_EPS),
        "mamba_num_heads": heads,
        "mamba_head_dim": dim,
        "n_groups": groups,
        "ssm_state_size": state,
        "conv_kernel": taps,
        "use_conv_bias": given.has("ssm_conv1d.bias"),
        "use_bias": given.has("ssm_in.bias"),
        "mlp_bias": given.has("ffn_down.bias", "ffn_down_shexp.bias"),
    }
    if not given.has(_ROUTER):
        return fields
    fields["moe_shared_expert_intermediate_size"] = given.inputs("ffn_down_shexp")
    fields["moe_latent_size"] = given.inputs("ffn_latent_up") or None
    return fields | _grouped_experts(given)


def _qwen_experts(given: Hyperparameters) -> Fields:
    dense = [i for i, routed in enumerate(given.holding(_ROUTER)) if not routed]
    return _experts(given, "num_experts") | {"norm_topk_prob": True, "mlp_only_layers": dense}


def _qwen3_moe(given: Hyperparameters) -> Fields:
    return _dense(given, "qwen3_moe") | _qwen_experts(given)


def _qwen_hybrid(given: Hyperparameters, model_type: str) -> Fields:
    heads, dim, key_heads, key_dim, taps = _state_space(given)
    fields = _dense(given, model_type) | {
        "layer_types": _named(given.holding("ssm_out.weight"), _RECURRENT, _FULL),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": dim,
        "linear_num_key_heads": key_heads,
        "linear_key_head_dim": key_dim,
        "linear_conv_kernel_dim": taps,
    }
    fields["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    if model_type == "qwen3_5_text":
        return fields
    fields["shared_expert_intermediate_size"] = given.inputs("ffn_down_shexp")
    return fields | _qwen_experts(given)


def _softcap(given: Hyperparameters, which: str, default: float = 0.0) -> Fields:
    key = f"{which}_logit_softcapping"
    return {key: given.number(key, default) or None}


def _query_scalar(fields: Fields, largest_depth: int) -> Fields:
    """Only the 27B models, known by their depth, scale scores by other than the head's size."""
    largest = fields["num_hidden_layers"] == largest_depth
    share = fields["hidden_size"] // fields["num_attention_heads"]
    return {"query_pre_attn_scalar": share if largest else fields["head_dim"]}


def _gemma2(given: Hyperparameters) -> Fields:
    fields = _dense(given, "gemma2") | _windows(given, 2, default=4096)
    fields |= _softcap(given, "attn", 50.0) | _softcap(given, "final", 30.0)
    return fields | _query_scalar(fields, 46)


def _gemma3(given: Hyperparameters) -> Fields:
    fields = _dense(given, "gemma3_text") | _windows(given, 6, default=0)
    fields |= _two_ropes(given, fields["rope_parameters"], 10000.0)
    return fields | _softcap(given, "final") | _query_scalar(fields, 62)


def _gemma4(given: Hyperparameters) -> Fields:
    windows = _windows(given, 6)
    full = [kind == _FULL for kind in windows["layer_types"]]
    if not full[-1]:  # transformers would remove it.
        raise given.refusal("has a window in its last layer, which Gemma 4 is not served with")
    fields = _sizes(given, "gemma4_text", among=full)
    of_full = {name: fields[name] for name in ("head_dim", "num_key_value_heads")}
    local_dim = given.size("attention.key_length_swa", most=LARGEST_HEAD)
    given.only("rope.dimension_count_swa", local_dim)
    fields |= windows | _softcap(given, "final")
    fields |= _two_ropes(given, ropes.proportional_rope(given, of_full["head_dim"]), 10000.0)
    fields |= {
        "rms_norm_eps": given.number(_EPS),
        "head_dim": local_dim,
        "num_key_value_heads": given.shared(_KV_HEADS, None, MOST_HEADS, [not f for f in full]),
        "per_layer_config": {str(i): dict(of_full) for i in given.layers if full[i]},
        "attention_k_eq_v": not given.holding("attn_v.weight", "attn_qkv.weight")[full.index(True)],
        "num_kv_shared_layers": given.size("attention.shared_kv_layers", 0, 0, len(full)),
        "use_double_wide_mlp": given.inputs("ffn_down", last=True) > given.inputs("ffn_down"),
        "hidden_size_per_layer_input": given.size("embedding_length_per_layer_input", 0, least=0),
    }
    if table := given.files.tensors.get("per_layer_token_embd.weight"):
        fields["vocab_size_per_layer_input"] = table.shape[0]
    if given.has(_ROUTER):
        fields |= _experts(given, "num_experts") | {"enable_moe_block": True}
        fields["top_k_experts"] = fields.pop("num_experts_per_tok")
    return fields


def _deepseek_experts(given: Hyperparameters) -> Fields:
    return _grouped_experts(given) | {
        "first_k_dense_replace": _leading_dense(given),
        "n_shared_experts": _shared_experts(given),
    }


def _glm4_moe(given: Hyperparameters) -> Fields:
    _sigmoid_only(given)
    fields = _dense(given, "glm4_moe") | _deepseek_experts(given)
    fields["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return fields | {"use_qk_norm": given.has("attn_q_norm.weight")}


def _latent(given: Hyperparameters, model_type: str) -> Fields:
    """Files from before the converter split `attn_kv_b` have no keys that end in `_mla`."""
    fields = _sizes(given, model_type) | _deepseek_experts(given)
    rotary = given.size("rope.dimension_count", most=LARGEST_HEAD)
    key_dim = given.size("attention.key_length_mla", fields.pop("head_dim"), most=LARGEST_HEAD)
    value_key = "attention.value_length" + "_mla" * ("attention.value_length_mla" in given)
    rope = ropes.rope(given, rotary)
    if rope["rope_type"] == "yarn":
        strength = round(given.number("rope.scaling.yarn_log_multiplier", 0) * 10, 6)
        rope |= {"mscale": strength, "mscale_all_dim": strength}
    shape = len(given.layers), fields["hidden_size"], fields["n_routed_experts"]
    # Older files don't record DeepSeek-V3's groups of experts, and llama.cpp then does without.
    if "expert_group_count" not in given and shape == (61, 7168, 256):
        fields |= {"n_group": 8, "topk_group": 4}
    return fields | {
        "rms_norm_eps": given.number(_EPS),
        "rope_parameters": rope,
        "num_key_value_heads": fields["num_attention_heads"],
        "kv_lora_rank": given.size("attention.kv_lora_rank"),
        "q_lora_rank": given.inputs("attn_q_b") or None,
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": key_dim - rotary,
        "v_head_dim": given.size(value_key, most=LARGEST_HEAD),
    }


def _deepseek2(given: Hyperparameters) -> Fields:
    """DeepSeek-V3 and its followers, or Mistral 4, whose experts are scored by a softmax."""
    if given.has(_CHOICE_BIAS):
        _sigmoid_only(given)
        given.only("attention.temperature_scale", 0.0)
        return _latent(given, "deepseek_v3")
    given.only("expert_gating_func", ExpertGatingFuncType.SOFTMAX.value)
    fields, mistral = _latent(given, "mistral4"), given.architecture == "mistral4"
    if not mistral and fields["topk_group"] < fields["n_group"]:
        raise given.refusal("chooses among groups of experts as DeepSeek-V2, which is not served")
    rotary = fields["qk_rope_head_dim"]
    share = ropes.fraction(rotary, max(rotary + fields["qk_nope_head_dim"], 1))
    # The converter drops Mistral 4's scaling of late queries, so this is the published value.
    growth = _query_growth(given, 0.1 if mistral else 0.0)
    fields["rope_parameters"] |= growth | {"partial_rotary_factor": share}
    return fields


def _indexed(given: Hyperparameters, model_type: str) -> Fields:
    _sigmoid_only(given)
    return _latent(given, model_type) | {
        "index_n_heads": given.size("attention.indexer.head_count", most=MOST_HEADS),
        "index_head_dim": given.size("attention.indexer.key_length", most=LARGEST_HEAD),
        "index_topk": given.size("attention.indexer.top_k"),
    }


def _glm5(given: Hyperparameters) -> Fields:
    fields = _indexed(given, "glm_moe_dsa")
    # Early files of GLM-5.2, known by its context, don't say which layers share an indexer.
    shares = fields["max_position_embeddings"] >= 1 << 20
    usual = [int(not shares or i < 2 or i % 4 == 2) for i in given.layers]
    own = [bool(each) for each in given.by_layer("attention.indexer.types", usual)]
    return fields | {"indexer_types": _named(own, "full", "shared")}


def _hunyuan_moe(given: Hyperparameters) -> Fields:
    experts = _experts(given, "num_experts")
    experts["moe_topk"] = experts.pop("num_experts_per_tok")
    return _dense(given, "hunyuan_v1_moe") | experts


def _hy_v3(given: Hyperparameters) -> Fields:
    _sigmoid_only(given)
    given.only("expert_weights_norm", True)
    fields = _dense(given, "hy_v3") | _experts(given, "num_experts")
    return fields | {
        "mlp_layer_types": _named(given.holding(_ROUTER), "sparse", "dense"),
        "num_shared_experts": _shared_experts(given),
        "router_scaling_factor": given.number("expert_weights_scale", 0) or 1.0,
    }


def _lfm2(given: Hyperparameters, model_type: str) -> Fields:
    given.only(_WINDOW, 0)
    fields = _dense(given, model_type)
    fields["norm_eps"] = fields.pop("rms_norm_eps")
    return fields | {
        "layer_types": _named(given.holding("shortconv.conv.weight"), "conv", _FULL),
        "conv_L_cache": given.size("shortconv.l_cache", most=64),
        "conv_bias": given.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }


def _lfm2_moe(given: Hyperparameters) -> Fields:
    _sigmoid_only(given)
    fields = _lfm2(given, "lfm2_moe") | _experts(given, "num_experts")
    return fields | {
        "num_dense_layers": _leading_dense(given),
        "use_expert_bias": given.has(_CHOICE_BIAS),
        "routed_scaling_factor": given.number("expert_weights_scale", 0) or 1.0,
    }


def _mimo(given: Hyperparameters) -> Fields:
    _sigmoid_only(given)
    windows = _windows(given, 6)
    fields = _sizes(given, "mimo_v2_flash", [kind == _FULL for kind in windows["layer_types"]])
    full = {"partial_rotary_factor": 1.0} | ropes.rope(given, fields["head_dim"])
    fields |= windows | _two_ropes(given, full, 10000.0) | _grouped_experts(given, normalized=True)
    return fields | {
        "rms_norm_eps": given.number(_EPS),
        "mlp_layer_types": _named(given.holding(_ROUTER), "sparse", "dense"),
        "v_head_dim": given.size("attention.value_length", most=LARGEST_HEAD),
        "attention_value_scale": given.number("attention.value_scale", 0) or 1.0,
    }


def _minimax(given: Hyperparameters) -> Fields:
    _sigmoid_only(given)
    return _dense(given, "minimax_m2") | _experts(given)


ARCHITECTURES: dict[str, Callable[[Hyperparameters], Fields]] = {
    "deepseek2": _deepseek2,
    "deepseek32": partial(_indexed, model_type="deepseek_v32"),
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm-dsa": _glm5,
    "glm4moe": _glm4_moe,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "granite": _granite,
    "granitehybrid": _granite,
    "granitemoe": _granite,
    "hunyuan-dense": partial(_dense, model_type="hunyuan_v1_dense"),
    "hunyuan-moe": _hunyuan_moe,
    "hy_v3": _hy_v3,
    "lfm2": partial(_lfm2, model_type="lfm2"),
    "lfm2moe": _lfm2_moe,
    "llama": _llama,
    "mimo2": _mimo,
    "minimax-m2": _minimax,
    "mistral3": _mistral3,
    "mistral4": _deepseek2,
    "nemotron_h": _nemotron,
    "nemotron_h_moe": _nemotron,
    "olmo2": _olmo,
    "phi3": _phi3,
    "qwen2": partial(_dense, model_type="qwen2"),
    "qwen3": partial(_dense, model_type="qwen3"),
    "qwen35": partial(_qwen_hybrid, model_type="qwen3_5_text"),
    "qwen35moe": partial(_qwen_hybrid, model_type="qwen3_5_moe_text"),
    "qwen3moe": _qwen3_moe,
    "qwen3next": partial(_qwen_hybrid, model_type="qwen3_next"),
    "smollm3": _smollm3,
}
"""By the file's `general.architecture`."""
