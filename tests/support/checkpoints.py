"""Tiny random checkpoints, saved by transformers, with a byte-level tokenizer."""

import copy
import json
import shutil

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL = ["<s>", "</s>", "<|turn|>"]
VOCAB = 256 + len(SPECIAL)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

# Sizes that fill no panel, vector or int8 group exactly.
_LLAMA_LIKE = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16384,
}
_SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
_GPT2 = {"n_embd": 72, "n_layer": 2, "n_head": 3, "n_positions": 512}
_WINDOW = {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1}
_EXPERTS = {"num_local_experts": 7, "num_experts_per_tok": 3}
_MULTIPLIERS = {
    "embedding_multiplier": 5.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.3,
    "rms_norm_eps": 0.05,
}
_GROUPED = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 36,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
_LATENT = _GROUPED | {
    "num_key_value_heads": 6,
    "kv_lora_rank": 40,
    "q_lora_rank": 28,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 8,
    "v_head_dim": 14,
}
_YARN = {
    "max_position_embeddings": 256,
    "rope_parameters": {**_SCALED, "rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0},
}
_INDEXED = _LATENT | {"index_n_heads": 20, "index_head_dim": 24, "index_topk": 37}
_DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "attention_bias": True,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 14,
}
_SHARED_EXPERT = {
    "num_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 36,
    "shared_expert_intermediate_size": 44,
}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA = {
    "num_hidden_layers": 3,
    "layer_types": [_SLIDING, _SLIDING, _FULL],
    "sliding_window": 40,
    "head_dim": 20,
    "attention_bias": True,
    "final_logit_softcapping": 4.0,
}
_GEMMA4 = _GEMMA | {"global_head_dim": 40, "vocab_size_per_layer_input": VOCAB}
_NEMOTRON = {
    "head_dim": 16,
    "mamba_num_heads": 6,
    "mamba_head_dim": 14,
    "ssm_state_size": 20,
    "n_groups": 2,
}
_NEMOTRON_EXPERTS = _NEMOTRON | {
    name: value for name, value in _GROUPED.items() if name != "first_k_dense_replace"
}
_NEMOTRON_EXPERTS |= {"hybrid_override_pattern": "M*E", "moe_shared_expert_intermediate_size": 44}
_GRANITE_HYBRID = _MULTIPLIERS | {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "shared_intermediate_size": 44,
    "mamba_n_heads": 8,
    "mamba_d_state": 20,
    "mamba_chunk_size": 32,
}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", _FULL, "conv"]}
_HUNYUAN = {
    "head_dim": 16,
    "attention_bias": True,
    "intermediate_size": 36,
    "rope_parameters": {"rope_type": "dynamic", "rope_theta": 500.0, "factor": 1.0, "alpha": 9.0},
}
_GROWING = {"llama_4_scaling_beta": 0.3}


def _rope(kind, **more):
    parameters = {**_SCALED, "rope_type": kind, **more}
    return "llama", {"max_position_embeddings": 256, "rope_parameters": parameters}


KINDS = {
    "llama": ("llama", {}),
    "llama-tied-biased": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama-wide-head": ("llama", {"vocab_size": 4 * VOCAB}),
    "rope-llama3": _rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0),
    "rope-linear": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}},
    ),
    "rope-yarn": _rope("yarn"),
    "rope-yarn-tuned": _rope("yarn", beta_fast=4.0, mscale=2.0, mscale_all_dim=0.5, truncate=False),
    "rope-dynamic": (
        "llama",
        {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 500.0, "factor": 4.0}},
    ),
    "mistral": ("mistral", {"sliding_window": 40, "head_dim": 16}),
    "qwen2": ("qwen2", _WINDOW),
    "qwen3": ("qwen3", {"head_dim": 40, **_WINDOW}),
    "granite": ("granite", _MULTIPLIERS | {"attention_bias": True, "mlp_bias": True}),
    "granitemoe": ("granitemoe", _MULTIPLIERS | _EXPERTS | {"tie_word_embeddings": True}),
    "mixtral": ("mixtral", _EXPERTS | {"sliding_window": 40}),
    "qwen3-moe": (
        "qwen3_moe",
        {"num_experts": 20, "num_experts_per_tok": 4, "moe_intermediate_size": 36}
        | {
            "head_dim": 16,
            "num_hidden_layers": 4,
            "decoder_sparse_step": 2,
            "mlp_only_layers": [3],
        },
    ),
    "glm4-moe": (
        "glm4_moe",
        _GROUPED
        | {"head_dim": 24, "use_qk_norm": True, "attention_bias": True, "n_group": 1}
        | {"topk_group": 1},
    ),
    "deepseek-v3": ("deepseek_v3", _LATENT | _YARN | {"n_shared_experts": 2}),
    "deepseek-v3-lite": (
        "deepseek_v3",
        _LATENT
        | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}
        | {"attention_bias": True},
    ),
    "deepseek-v32": ("deepseek_v32", _INDEXED | _YARN),
    "deepseek-v4": (
        "deepseek_v4",
        {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1}
        | {"num_key_value_heads": 1, "head_dim": 40, "qk_rope_head_dim": 10, "q_lora_rank": 28}
        | {"o_groups": 2, "o_lora_rank": 22, "sliding_window": 40, "swiglu_limit": 1.5}
        | {"index_n_heads": 20, "index_head_dim": 24, "index_topk": 17}
        | {"intermediate_size": 36, "n_routed_experts": 12, "num_experts_per_tok": 3}
        | {"rope_theta": 200.0, "compress_rope_theta": 900.0, "max_position_embeddings": 1024}
        | {"rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 64}},
    ),
    "glm5": (
        "glm_moe_dsa",
        _INDEXED | {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"]},
    ),
    "qwen3.5": ("qwen3_5_text", _DELTA_NET),
    "qwen3.5-moe": ("qwen3_5_moe_text", _DELTA_NET | _SHARED_EXPERT),
    "qwen3-next": (
        "qwen3_next",
        _DELTA_NET
        | _SHARED_EXPERT
        | {"num_hidden_layers": 2, "layer_types": ["linear_attention", _FULL]}
        | {"mlp_only_layers": [1], "norm_topk_prob": False},
    ),
    "gemma2": ("gemma2", _GEMMA | {"query_pre_attn_scalar": 30, "attn_logit_softcapping": 2.0}),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {"query_pre_attn_scalar": 30, "rope_theta": 900.0, "rope_local_base_freq": 200.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 5, "layer_types": [_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL]}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 12},
    ),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 2, "layer_types": [_SLIDING, _FULL]}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3}
        | {"moe_intermediate_size": 36, "hidden_size_per_layer_input": 0},
    ),
    "gemma4-unified": (
        "gemma4_unified_text",
        _GEMMA | {"global_head_dim": 40, "attention_k_eq_v": True},
    ),
    "gpt-oss": (
        "gpt_oss",
        _EXPERTS
        | {"head_dim": 16, "sliding_window": 40, "intermediate_size": 36, "swiglu_limit": 1.5}
        | {"rope_parameters": {**_SCALED, "rope_type": "yarn", "truncate": False}}
        | {"max_position_embeddings": 256},
    ),
    "lfm2": ("lfm2", _LFM2 | {"conv_bias": True, "block_multiple_of": 10}),
    "lfm2-moe": (
        "lfm2_moe",
        _LFM2
        | {"num_dense_layers": 1, "num_experts": 7, "num_experts_per_tok": 3, "conv_L_cache": 4}
        | {"moe_intermediate_size": 36, "routed_scaling_factor": 1.5},
    ),
    "nemotron-h": (
        "nemotron_h",
        _NEMOTRON
        | {"hybrid_override_pattern": "M*-M", "num_hidden_layers": 4}
        | {"use_bias": True, "mlp_bias": True, "time_step_limit": (0.3, 1.5)},
    ),
    "nemotron-h-moe": ("nemotron_h", _NEMOTRON_EXPERTS | {"use_conv_bias": False}),
    "nemotron-h-latent": (
        "nemotron_h",
        _NEMOTRON_EXPERTS | {"moe_latent_size": 28, "mlp_bias": True, "n_groups": 3},
    ),
    "granite4": (
        "granitemoehybrid",
        _GRANITE_HYBRID | {"num_local_experts": 0, "position_embedding_type": "nope"},
    ),
    "granite4-moe": (
        "granitemoehybrid",
        _GRANITE_HYBRID
        | _EXPERTS
        | {"position_embedding_type": "rope", "attention_bias": True}
        | {"mamba_n_groups": 2, "mamba_proj_bias": True},
    ),
    "phi3": (
        "phi3",
        {"partial_rotary_factor": 0.5, "sliding_window": 40, "pad_token_id": 0}
        | {"max_position_embeddings": 256, "original_max_position_embeddings": 64}
        | {
            "rope_scaling": {
                "type": "longrope",
                "short_factor": [1, 1, 1],
                "long_factor": [1, 2, 5],
            }
        },
    ),
    "smollm3": (
        "smollm3",
        {"no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 40}
        | {"attention_bias": True, "mlp_bias": True, "pad_token_id": 0},
    ),
    "olmo3": (
        "olmo3",
        {"layer_types": [_SLIDING, _FULL], "sliding_window": 40, "attention_bias": True}
        | {"max_position_embeddings": 256, "rope_scaling": {**_SCALED, "rope_type": "yarn"}},
    ),
    "ministral3": (
        "ministral3",
        _YARN | {"head_dim": 16, "rope_parameters": _YARN["rope_parameters"] | _GROWING},
    ),
    "mistral4": (
        "mistral4",
        _LATENT | _YARN | {"rope_parameters": _YARN["rope_parameters"] | _GROWING},
    ),
    "minimax-m2": ("minimax_m2", _EXPERTS | {"head_dim": 16, "rotary_dim": 8}),
    "glm4-lite": ("glm4_moe_lite", _LATENT),
    "hunyuan": ("hunyuan_v1_dense", _HUNYUAN),
    "hunyuan-moe": ("hunyuan_v1_moe", _HUNYUAN | {"num_experts": 7, "moe_topk": [3, 3]}),
    "hy3": (
        "hy_v3",
        {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 36, "head_dim": 16}
        | {"num_shared_experts": 2, "router_scaling_factor": 1.5, "attention_bias": True},
    ),
    "mimo": (
        "mimo_v2_flash",
        _GROUPED
        | {"layer_types": [_FULL, _SLIDING, _SLIDING], "sliding_window": 40, "attention_bias": True}
        | {"num_key_value_heads": 1, "head_dim": 24, "v_head_dim": 14},
    ),
    "gpt2": ("gpt2", {}),
    "gpt2-layer-scaled": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 90}),
}


def byte_tokenizer():
    pieces = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def tiny_config(kind):
    family, changes = KINDS[kind]
    fields = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 1}
    fields |= (_GPT2 if family == "gpt2" else _LLAMA_LIKE) | changes
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(fields))


def model_class(config):
    """transformers' class that generates text for this config."""
    text_only = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    with_images = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING  # Mistral 4 is only here.
    return (with_images if type(config) in with_images else text_only)[type(config)]


def built(config):
    return model_class(config)._from_config(config, dtype=torch.float32)


def tiny_model(kind):
    return randomize(built(tiny_config(kind)))


def randomize(model, seed=0):
    """The usual start has zero biases, unit norms and flat attention, which would hide mistakes."""
    random = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        # Some families store a norm's weights minus 1, and so start them at zero.
        gain = parameter.ndim == 1 and name.endswith(("weight", "scale")) and parameter.any()
        parameter.data = torch.randn(parameter.shape, generator=random) * 0.15
        if gain:
            parameter.data += 1
        elif name.endswith("A_log"):  # Heads remember from a few tokens to a few hundred.
            parameter.data += torch.linspace(-5, -1, len(parameter))
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias", "layer_scalar")):
            buffer.copy_(torch.randn(buffer.shape, generator=random) * 0.15 + ("scalar" in name))
        elif name.endswith("tid2eid"):  # Some tokens take one expert twice.
            buffer.random_(model.config.n_routed_experts, generator=random)
    for module in model.modules():
        # Gemma 4 leaves it to the norms' weights to scale its scores.
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
            module.q_norm.weight.data *= module.head_dim**-0.5
    return model.eval()


def save_tiny(folder, kind, dtype=torch.float32, **saving):
    tiny_model(kind).to(dtype).save_pretrained(folder, **saving)
    byte_tokenizer().save_pretrained(folder)
    return folder


def copy_of(folder, destination, **config):
    """A copy with these keys of config.json changed; None removes one."""
    shutil.copytree(folder, destination, dirs_exist_ok=True)
    edit_json(destination / "config.json", **config)
    return destination


def edit_json(path, **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({k: v for k, v in content.items() if changes.get(k, 0) is not None}))
