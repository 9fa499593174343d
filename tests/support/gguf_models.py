"""Tiny models whose configs a GGUF file can record, and ways to compare a file with them."""

import copy
import dataclasses
import random

import gguf
import torch
import transformers

from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.loading.weights import WeightLoader
from tailrace.kernels.reference.backend import ReferenceKernels
from tests.support import checkpoints
from tests.support.checkpoints import KINDS, VOCAB, built, randomize
from tests.support.engines import scorer
from tests.support.oracles import FullPrecisionKernels

TOKENS = random.Random(0).choices(range(VOCAB), k=100)
_SLIDING, _FULL = "sliding_attention", "full_attention"
_YARN = KINDS["rope-yarn"][1]["rope_parameters"]
_NO_WINDOW = {"use_sliding_window": False, "sliding_window": None}
_ALL_SPARSE = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
_WHOLE_HEADS = {"mamba_head_dim": 32}  # All heads together must be a multiple of 64 wide.
# The converter drops or refuses these options, so a file's model has their usual values.
_RECORDABLE = {
    "rope-yarn-tuned": {"rope_parameters": _YARN | {"beta_fast": 4.0, "truncate": False}},
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "qwen2": _NO_WINDOW,
    "qwen3": _NO_WINDOW,
    "smollm3": _NO_WINDOW,
    "qwen3-moe": _ALL_SPARSE | {"num_hidden_layers": 2},
    "qwen3-next": _ALL_SPARSE,
    "lfm2": {"conv_bias": False},
    "deepseek-v3-lite": {"rope_interleave": True},
    "gemma2": {"query_pre_attn_scalar": 20, "layer_types": [_SLIDING, _FULL, _SLIDING]},
    "gemma3": {"query_pre_attn_scalar": 20, "num_hidden_layers": 6, "layer_types": None},
    "gpt-oss": {"swiglu_limit": 7.0},
    "lfm2-moe": {"routed_scaling_factor": 1.0},
    "nemotron-h": _WHOLE_HEADS | {"time_step_limit": (0.0, float("inf"))},
    "nemotron-h-moe": _WHOLE_HEADS,
    "nemotron-h-latent": _WHOLE_HEADS,
    "granite4-moe": {"position_embedding_type": "nope"},
    "mistral4": {
        "rope_parameters": KINDS["mistral4"][1]["rope_parameters"] | {"llama_4_scaling_beta": 0.1}
    },
    "hunyuan": {
        "max_position_embeddings": 32768,
        "rope_parameters": KINDS["hunyuan"][1]["rope_parameters"] | {"rope_theta": 10000.0},
    },
    "hunyuan-moe": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    "mimo": {"routed_scaling_factor": 1.0},
}
_ALL_ATTENTION = {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}
# Published models that are unlike every tiny kind once they are converted: (family, kind, changes).
_VARIANTS = {
    "granite4-micro": ("granitemoehybrid", "granite4", _ALL_ATTENTION | {"num_experts_per_tok": 0}),
    "granite4-tiny": ("granitemoehybrid", "granite4-moe", _ALL_ATTENTION),
    "olmo2": ("olmo2", "llama", {"pad_token_id": 0}),
    "deepseek-v2-lite": (
        "deepseek_v2",
        "deepseek-v3",
        {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "q_lora_rank": None}
        | {"rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    ),
}
_UNRECORDABLE = "gpt2-layer-scaled", "deepseek-v4"
RECORDABLE = [*(kind for kind in KINDS if kind not in _UNRECORDABLE), *_VARIANTS]
# Sizes that are whole blocks of 32 weights.
WIDE = {
    "llama": {},
    "granitemoe": {},
    "phi3": {"partial_rotary_factor": 0.375},
    "gpt-oss": {},
    "deepseek-v3": {"kv_lora_rank": 64, "q_lora_rank": 32, "qk_nope_head_dim": 32}
    | {"v_head_dim": 16},
    "qwen3.5-moe": {"linear_value_head_dim": 32, "head_dim": 32}
    | {"shared_expert_intermediate_size": 64},
}


def recordable_model(kind, wide=False):
    family, base, changes = _VARIANTS.get(kind) or (KINDS[kind][0], kind, {})
    fields = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 1}
    fields |= checkpoints._GPT2 if family == "gpt2" else checkpoints._LLAMA_LIKE
    fields |= KINDS[base][1] | _RECORDABLE.get(base, {}) | changes
    if wide:
        fields |= {"hidden_size": 96, "intermediate_size": 128} | WIDE[kind]
        fields |= {"moe_intermediate_size": 64} if "moe_intermediate_size" in fields else {}
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(fields))
    config._attn_implementation = "eager"  # Only this one applies a soft cap.
    return randomize(built(config))


def dequantized(model, type_name):
    """Gives the model the weights that the gguf package decodes after quantizing them.

    Quantizing those again changes nothing, so a file made from the model holds exactly them.
    """
    kind, config = gguf.GGMLQuantizationType[type_name], model.config

    def round_trip(weight):
        codes = gguf.quants.quantize(weight.contiguous().numpy(), kind)
        weight.copy_(torch.from_numpy(gguf.quants.dequantize(codes, kind)))

    for name, parameter in model.named_parameters():
        weight = parameter.data
        if name.endswith("kv_b_proj.weight"):  # Each head's keys are stored transposed.
            by_head = weight.view(config.num_attention_heads, -1, config.kv_lora_rank)
            round_trip(by_head[:, : config.qk_nope_head_dim].mT)
            round_trip(by_head[:, config.qk_nope_head_dim :])
        elif weight.ndim > 1 and "conv1d" not in name and not name.endswith("bias"):
            round_trip(weight.mT if config.model_type == "gpt_oss" and weight.ndim == 3 else weight)
    return model


def logits_of(model):
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0]


def assert_gives(path, logits):
    ours = scorer(path, FullPrecisionKernels())(TOKENS)
    torch.testing.assert_close(ours, logits, atol=2e-4, rtol=0)


def loader_of(model, shard=None):
    checkpoint = Checkpoint(str(model))
    spec = checkpoint.spec.sharded(shard) if shard else checkpoint.spec
    return WeightLoader(checkpoint.tensors(), spec, ReferenceKernels(), "auto", 128)


def tensors_in(loaded):
    """Every tensor in a loaded part of a model, in a fixed order."""
    if isinstance(loaded, torch.Tensor):
        return [loaded]
    if dataclasses.is_dataclass(loaded):
        loaded = [getattr(loaded, field.name) for field in dataclasses.fields(loaded)]
    parts = loaded if isinstance(loaded, list | tuple) else []
    return [tensor for part in parts for tensor in tensors_in(part)]


def assert_loads_like(path, folder, shard=None):
    """Compares all that a rank loads from a GGUF file with what it loads from safetensors."""
    ours, theirs = (loader_of(model, shard).parts() for model in (path, folder))
    assert list(ours) == list(theirs)
    for name, load in ours.items():
        expected = tensors_in(theirs[name]())
        assert expected
        torch.testing.assert_close(tensors_in(load()), expected, atol=1e-5, rtol=1e-5)
