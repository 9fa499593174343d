"""More published configs, like those in `published.py`: hybrid, windowed and multimodal ones.

Fields at transformers' defaults are left out, and so are the towers' configs. These were not
checked against whole copies: Gemma 3, Gemma 4 E2B, LFM2-8B, granite-4.0-h-350m, Phi-3, Olmo-3-7B,
Ministral 3, Mistral Small 4, GLM-4.7-Flash and Hunyuan.
"""

_SLIDING, _FULL = "sliding_attention", "full_attention"


def _sizes(layers, hidden, intermediate, heads, kv_heads, vocab, context):
    names = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"
    names += "num_key_value_heads", "vocab_size", "max_position_embeddings"
    sizes = layers, hidden, intermediate, heads, kv_heads, vocab, context
    return {name: size for name, size in zip(names, sizes, strict=True) if size}


def _yarn(factor, trained, **more):
    ramp = {"beta_fast": 32.0, "beta_slow": 1.0, "original_max_position_embeddings": trained}
    return {"rope_type": "yarn", "factor": factor} | ramp | more


def _multimodal(model_type, text, **outer):
    return {"model_type": model_type, "dtype": "bfloat16", "text_config": text} | outer


# fmt: off
_DELTA_NET = {
    "full_attention_interval": 4, "head_dim": 256, "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128, "linear_num_key_heads": 16, "linear_value_head_dim": 128,
    "mlp_only_layers": [],
}
_QWEN3_5 = _DELTA_NET | {
    "attn_output_gate": True, "eos_token_id": 248044, "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False,
    "rope_parameters": {
        "mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default",
        "rope_theta": 10000000, "partial_rotary_factor": 0.25,
    },
}
_GEMMA4 = {
    "model_type": "gemma4_text", "final_logit_softcapping": 30.0, "global_head_dim": 512,
    "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "vocab_size_per_layer_input": 262144,
    "rope_parameters": {
        _FULL: {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
        _SLIDING: {"rope_theta": 10000.0, "rope_type": "default"},
    },
}
_NEMOTRON = {
    "model_type": "nemotron_h", "head_dim": 128, "conv_kernel": 4, "mamba_head_dim": 64,
    "n_groups": 8, "ssm_state_size": 128, "mlp_hidden_act": "relu2", "n_group": 1, "topk_group": 1,
    "n_shared_experts": 1, "partial_rotary_factor": 1.0, "rope_theta": 10000,
    "sliding_window": None,
}
_GRANITE = {
    "model_type": "granitemoehybrid", "embedding_multiplier": 12, "mamba_d_state": 128,
    "mamba_n_groups": 1, "mamba_n_heads": 48, "normalization_function": "rmsnorm",
    "position_embedding_type": "nope", "rms_norm_eps": 1e-05, "rope_scaling": None,
    "rope_theta": 10000, "tie_word_embeddings": True,
}
_MSCALE = {"mscale": 1.0, "mscale_all_dim": 1.0}
_GROWING = _MSCALE | {"llama_4_scaling_beta": 0.1, "type": "yarn"}

RECENT = {
    "Qwen3.5-0.8B": _multimodal(
        "qwen3_5",
        _QWEN3_5 | _sizes(24, 1024, 3584, 8, 2, 248320, 262144)
        | {"model_type": "qwen3_5_text", "linear_num_value_heads": 16, "tie_word_embeddings": True},
        tie_word_embeddings=True,
    ),
    "Qwen3.5-122B-A10B": _multimodal(
        "qwen3_5_moe",
        _QWEN3_5 | _sizes(48, 3072, None, 32, 2, 248320, 262144) | {
            "model_type": "qwen3_5_moe_text", "linear_num_value_heads": 64, "num_experts": 256,
            "num_experts_per_tok": 8, "moe_intermediate_size": 1024,
            "shared_expert_intermediate_size": 1024,
        },
        tie_word_embeddings=False,
    ),
    "Qwen3-Next-80B-A3B": _DELTA_NET | _sizes(48, 2048, 5120, 16, 2, 151936, 262144) | {
        "model_type": "qwen3_next", "linear_num_value_heads": 32, "num_experts": 512,
        "num_experts_per_tok": 10, "moe_intermediate_size": 512, "partial_rotary_factor": 0.25,
        "shared_expert_intermediate_size": 512, "rope_scaling": None, "rope_theta": 10000000,
        "use_sliding_window": False,
    },
    "gemma-3-4b": _multimodal(
        "gemma3",
        _sizes(34, 2560, 10240, None, None, None, None) | {
            "model_type": "gemma3_text", "sliding_window": 1024,
            "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        },
        eos_token_id=[1, 106],
    ),
    "gemma-4-E2B": _multimodal(
        "gemma4",
        _GEMMA4 | _sizes(35, 1536, 6144, 8, 1, 262144, 131072) | {
            "layer_types": ([_SLIDING] * 4 + [_FULL]) * 7, "sliding_window": 512,
            "hidden_size_per_layer_input": 256, "num_kv_shared_layers": 20,
            "use_double_wide_mlp": True, "num_global_key_value_heads": None,
        },
    ),
    "gemma-4-26B-A4B": _multimodal(
        "gemma4",
        _GEMMA4 | _sizes(30, 2816, 2112, 16, 8, 262144, 262144) | {
            "layer_types": ([_SLIDING] * 5 + [_FULL]) * 5, "sliding_window": 1024,
            "hidden_size_per_layer_input": 0, "attention_k_eq_v": True,
            "num_global_key_value_heads": 2, "enable_moe_block": True, "num_experts": 128,
            "top_k_experts": 8, "moe_intermediate_size": 704,
            "use_bidirectional_attention": "vision",
        },
    ),
    "gemma-4-31B": _multimodal(
        "gemma4",
        _GEMMA4 | _sizes(60, 5376, 21504, 32, 16, 262144, 262144) | {
            "layer_types": ([_SLIDING] * 5 + [_FULL]) * 10, "sliding_window": 1024,
            "hidden_size_per_layer_input": 0, "attention_k_eq_v": True,
            "num_global_key_value_heads": 4, "use_bidirectional_attention": "vision",
        },
        eos_token_id=[1, 106],
    ),
    "gpt-oss-20b": _sizes(24, 2880, 2880, 64, 8, 201088, 131072) | {
        "model_type": "gpt_oss", "head_dim": 64, "layer_types": [_SLIDING, _FULL] * 12,
        "sliding_window": 128, "experts_per_token": 4, "num_experts_per_tok": 4,
        "num_local_experts": 32, "swiglu_limit": 7.0, "rope_theta": 150000,
        "rope_scaling": _yarn(32.0, 4096, truncate=False),
    },
    "LFM2-1.2B": _sizes(16, 2048, None, 32, 8, 65536, 128000) | {
        "model_type": "lfm2", "block_auto_adjust_ff_dim": True, "block_ff_dim": 12288,
        "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256, "block_use_swiglu": True,
        "conv_L_cache": 3, "full_attn_idxs": [2, 5, 8, 10, 12, 14], "rope_theta": 1e6,
        "use_pos_enc": True,
    },
    "LFM2-8B-A1B": _sizes(24, 2048, 7168, 32, 8, 65536, 128000) | {
        "model_type": "lfm2_moe", "moe_intermediate_size": 1792, "num_dense_layers": 2,
        "layer_types": [_FULL if i in (2, 6, 10, 14, 18, 21) else "conv" for i in range(24)],
        "num_experts": 32, "num_experts_per_tok": 4, "rope_theta": 1e6, "use_expert_bias": True,
    },
    "Nemotron-H-56B": _sizes(118, 8192, 32768, 64, 8, 131072, 8192) | {
        "model_type": "nemotron_h", "attention_head_dim": 128, "mamba_num_heads": 256,
        "hybrid_override_pattern": "M-M-M-" + "M*-M-M-M-M-" * 10 + "M-", "ssm_state_size": 256,
        "time_step_limit": [0.0, float("inf")],
    },
    "Nemotron-3-Nano-30B-A3B": _NEMOTRON | _sizes(52, 2688, 1856, 32, 2, 131072, 262144) | {
        "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        "mamba_num_heads": 64, "moe_intermediate_size": 1856, "n_routed_experts": 128,
        "moe_shared_expert_intermediate_size": 3712, "num_experts_per_tok": 6,
        "routed_scaling_factor": 2.5,
    },
    "Nemotron-3-Ultra": _NEMOTRON | _sizes(None, 8192, 5120, 64, 2, 131072, 262144) | {
        "layers_block_type": [
            block
            for pairs in (3, 2, 3, 3, 2, 3, 3, 2, 3, 3, 2, 3)
            for block in (*["mamba", "moe"] * pairs, "mamba", "attention", "moe")
        ] + ["mamba", "moe"] * 4,
        "mamba_num_heads": 256, "moe_intermediate_size": 5120, "moe_latent_size": 2048,
        "moe_shared_expert_intermediate_size": 10240, "n_routed_experts": 512,
        "num_experts_per_tok": 22, "routed_scaling_factor": 5.0, "num_nextn_predict_layers": 1,
        "mtp_layers_block_type": ["attention", "moe"], "time_step_limit": [0.0, float("inf")],
    },
    "granite-4.0-h-350m": _GRANITE | _sizes(32, 768, 2048, 12, 4, 100352, 32768) | {
        "layer_types": ["attention" if i in (10, 13, 17, 27) else "mamba" for i in range(32)],
        "attention_multiplier": 0.015625, "logits_scaling": 3, "residual_multiplier": 0.246,
        "mamba_d_head": 32, "num_experts_per_tok": 0, "num_local_experts": 0,
        "shared_intermediate_size": 2048,
    },
    "granite-4.0-h-tiny": _GRANITE | _sizes(40, 1536, 512, 12, 4, 100352, 131072) | {
        "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
        "attention_multiplier": 0.0078125, "logits_scaling": 6, "residual_multiplier": 0.22,
        "mamba_d_head": 64, "num_experts_per_tok": 6, "num_local_experts": 64,
        "shared_intermediate_size": 1024,
    },
    "Phi-3-mini-4k": _sizes(32, 3072, 8192, 32, 32, 32064, 4096) | {
        "model_type": "phi3", "attention_bias": False, "original_max_position_embeddings": 4096,
        "rope_scaling": None, "rope_theta": 10000.0, "sliding_window": 2047,
    },
    "SmolLM3-3B": _sizes(36, 2048, 11008, 16, 4, 128256, 65536) | {
        "model_type": "smollm3", "layer_types": [_FULL] * 36, "no_rope_layers": [1, 1, 1, 0] * 9,
        "rope_scaling": None, "rope_theta": 5e6, "sliding_window": None,
    },
    "Olmo-3-7B": _sizes(32, 4096, 11008, 32, 32, 100278, 65536) | {
        "model_type": "olmo3", "layer_types": ([_SLIDING] * 3 + [_FULL]) * 8, "rms_norm_eps": 1e-06,
        "rope_scaling": _yarn(8.0, 8192, attention_factor=1.2079441541679836),
        "rope_theta": 500000, "sliding_window": 4096,
    },
    "Ministral-3-8B": _multimodal(
        "mistral3",
        _sizes(34, 4096, 14336, 32, 8, 131072, 262144) | {
            "model_type": "ministral3", "head_dim": 128, "sliding_window": None,
            "rope_parameters": _yarn(16.0, 16384, rope_theta=1e6, **_GROWING),
        },
    ),
    "Devstral-Small-2-24B": _multimodal(
        "mistral3",
        _sizes(40, 5120, 32768, 32, 8, 131072, 393216) | {
            "model_type": "ministral3", "head_dim": 128, "sliding_window": None,
            "rope_parameters": _yarn(48.0, 8192, rope_theta=1e8, **_GROWING),
        },
        tie_word_embeddings=False,
    ),
    "Mistral-Small-4-119B": _multimodal(
        "mistral3",
        _sizes(36, 4096, 12288, 32, 32, 131072, 1048576) | {
            "model_type": "mistral4", "head_dim": 128, "kv_lora_rank": 256, "q_lora_rank": 1024,
            "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 128,
            "n_routed_experts": 128, "n_shared_experts": 1, "num_experts_per_tok": 4,
            "first_k_dense_replace": 0, "moe_intermediate_size": 2048, "rope_interleave": True,
            "rope_parameters": _yarn(128.0, 8192, rope_theta=10000.0, **_GROWING),
        },
    ),
    "MiniMax-M2.7": _sizes(62, 3072, 1536, 48, 8, 200064, 204800) | {
        "model_type": "minimax_m2", "attn_type_list": [1] * 62, "head_dim": 128, "rotary_dim": 64,
        "num_experts_per_tok": 8, "num_local_experts": 256, "qk_norm_type": "per_layer",
        "rope_theta": 5000000, "scoring_func": "sigmoid", "shared_intermediate_size": 0,
        "use_mtp": True, "use_qk_norm": True, "use_routing_bias": True,
    },
    "Kimi-K2": _sizes(61, 7168, 18432, 64, 64, 163840, 131072) | {
        "model_type": "kimi_k2", "first_k_dense_replace": 1, "kv_lora_rank": 512,
        "q_lora_rank": 1536, "moe_intermediate_size": 2048, "moe_layer_freq": 1, "n_group": 1,
        "topk_group": 1, "n_routed_experts": 384, "num_experts_per_tok": 8,
        "routed_scaling_factor": 2.827, "rope_theta": 50000.0,
        "rope_scaling": _yarn(32.0, 4096, beta_fast=1.0, **_MSCALE),
    },
    "GLM-4.7-Flash": _sizes(47, 2048, 10240, 20, 20, 154880, 202752) | {
        "model_type": "glm4_moe_lite", "first_k_dense_replace": 1, "kv_lora_rank": 512,
        "q_lora_rank": 768, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256,
        "n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536,
        "routed_scaling_factor": 1.8,
    },
    "Hunyuan-A13B": _sizes(32, 4096, 3072, 32, 8, 128167, 32768) | {
        "model_type": "hunyuan_v1_moe", "head_dim": 128, "num_experts": 64, "moe_topk": [8] * 32,
        "num_shared_expert": [1] * 32, "rope_theta": 10000.0, "tie_word_embeddings": True,
        "rope_scaling": {"alpha": 1000.0, "factor": 1.0, "type": "dynamic"}, "use_cla": False,
        "use_mixed_mlp_moe": True, "use_qk_norm": True,
    },
    "MiMo-V2-Flash": _sizes(48, 4096, 16384, 64, 4, 152576, 262144) | {
        "model_type": "mimo_v2_flash", "head_dim": 192, "v_head_dim": 128,
        "hybrid_layer_pattern": [0, 1, 1, 1, 1, 0] + [1, 1, 1, 1, 1, 0] * 7,
        "moe_layer_freq": [0] + [1] * 47, "moe_intermediate_size": 2048, "n_shared_experts": None,
        "add_swa_attention_sink_bias": True, "add_full_attention_sink_bias": False,
        "layernorm_epsilon": 1e-05, "partial_rotary_factor": 0.334, "rope_theta": 5000000,
        "swa_rope_theta": 10000, "sliding_window": 128, "sliding_window_size": 128,
        "swa_head_dim": 192, "swa_v_head_dim": 128, "routed_scaling_factor": None,
    },
}
# fmt: on
