"""Reads the parts of a config that many GGUF architectures share."""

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
SLIDING, FULL, RECURRENT = "sliding_attention", "full_attention", "linear_attention"
KV_HEADS, WINDOW = "attention.head_count_kv", "attention.sliding_window"
EPS, CENTERED_EPS = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
ROUTER, CHOICE_BIAS = "ffn_gate_inp.weight", "exp_probs_b.bias"


def sizes(given: Hyperparameters, model_type: str, among: list[bool] | None = None) -> Fields:
    """The sizes that every family has. The layers `among` give the number of KV heads."""
    hidden = given.size("embedding_length")
    heads = given.shared("attention.head_count", most=MOST_HEADS)
    return {
        "model_type": model_type,
        "hidden_size": hidden,
        "num_hidden_layers": len(given.layers),
        "max_position_embeddings": given.size("context_length", most=LONGEST),
        "num_attention_heads": heads,
        "num_key_value_heads": given.shared(KV_HEADS, heads, MOST_HEADS, among),
        "head_dim": given.size("attention.key_length", hidden // heads, most=LARGEST_HEAD),
        "intermediate_size": given.inputs("ffn_down") or _expert_width(given),
        "attention_bias": given.has("attn_q.bias", "attn_qkv.bias", "attn_kv_a_mqa.bias"),
    }


def dense(given: Hyperparameters, model_type: str) -> Fields:
    fields = sizes(given, model_type)
    return fields | {
        "rms_norm_eps": given.number(EPS),
        "rope_parameters": ropes.rope(given, fields["head_dim"]),
        "mlp_bias": given.has("ffn_down.bias"),
    }


def _expert_width(given: Hyperparameters) -> int:
    return given.inputs("ffn_down_exps", "ffn_down.0")


def experts(given: Hyperparameters, count: str = "num_local_experts") -> Fields:
    """`count` is the family's name for the number of experts."""
    return {
        count: given.size("expert_count", most=1 << 14),
        "num_experts_per_tok": given.shared("expert_used_count"),
        "moe_intermediate_size": _expert_width(given),
    }


def grouped_experts(given: Hyperparameters, normalized: bool = False) -> Fields:
    return experts(given, "n_routed_experts") | {
        "n_group": given.size("expert_group_count", 0, least=0) or 1,
        "topk_group": given.size("expert_group_used_count", 0, least=0) or 1,
        "norm_topk_prob": given.flag("expert_weights_norm", normalized),
        "routed_scaling_factor": given.number("expert_weights_scale", 0) or 1.0,
    }


def sigmoid_only(given: Hyperparameters) -> None:
    given.only("expert_gating_func", ExpertGatingFuncType.SIGMOID.value)


def leading_dense(given: Hyperparameters) -> int:
    return [*given.holding(ROUTER), True].index(True)


def shared_experts(given: Hyperparameters) -> int:
    return given.inputs("ffn_down_shexp") // max(_expert_width(given), 1)


def named(flags: list[bool], yes: str, no: str) -> list[str]:
    return [yes if flag else no for flag in flags]


def windows(given: Hyperparameters, period: int, default: int | None = None) -> Fields:
    """Unless the file lists them, all layers have the window but the last of each `period`."""
    window, key = given.size(WINDOW, default, 0, LONGEST), f"{WINDOW}_pattern"
    if isinstance(given.get(key, period), list):
        sliding = [bool(each and window) for each in given.by_layer(key)]
    else:
        period = given.size(key, period, 0, MOST_LAYERS)
        sliding = [bool(window and (not period or (i + 1) % period)) for i in given.layers]
    types = {"layer_types": named(sliding, SLIDING, FULL)}
    return types | ({"sliding_window": window} if window else {})


def two_ropes(given: Hyperparameters, full: Fields, local_theta: float) -> Fields:
    """The layers with a window have a rope of their own, which is never scaled."""
    local = ropes.plain_rope(given, "rope.freq_base_swa", local_theta)
    if full["rope_type"] != "proportional" and "partial_rotary_factor" in full:
        local["partial_rotary_factor"] = full["partial_rotary_factor"]
    return {"rope_parameters": {FULL: full, SLIDING: local}}


def state_space(given: Hyperparameters) -> tuple[int, int, int, int, int]:
    """A recurrent layer's heads, their size, its groups, its state's size and its taps."""
    heads = given.size("ssm.time_step_rank", most=MOST_HEADS)
    return (
        heads,
        given.size("ssm.inner_size") // heads,
        given.size("ssm.group_count", most=MOST_HEADS),
        given.size("ssm.state_size", most=LARGEST_HEAD),
        given.size("ssm.conv_kernel", most=64),
    )


def query_growth(given: Hyperparameters, default: float = 0.0) -> Fields:
    if not (beta := given.number("attention.temperature_scale", default)):
        return {"llama_4_scaling_beta": 0.0}
    given.only("attention.temperature_length", period := ropes.trained_context(given))
    return {"llama_4_scaling_beta": beta, "original_max_position_embeddings": period}


def deepseek_experts(given: Hyperparameters) -> Fields:
    return grouped_experts(given) | {
        "first_k_dense_replace": leading_dense(given),
        "n_shared_experts": shared_experts(given),
    }
