"""The hybrid, windowed and multimodal families: their published configs, and those refused."""

import copy

import numpy
import pytest
import torch
from transformers import AutoConfig

from tailrace import StartupError
from tailrace.engine.loading.checkpoint import Checkpoint
from tests.engine.loading.test_published import write_config
from tests.engine.models.test_families import ONE_OF_EACH, assert_matches_transformers
from tests.support.checkpoints import VOCAB, built, copy_of, randomize
from tests.support.engines import Driver, request
from tests.support.kernel_sets import best_kernels
from tests.support.published_recent import RECENT

NARROW = {"hidden_size": 32, "intermediate_size": 32, "block_ff_dim": 48, "block_multiple_of": 8}
NARROW |= {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "moe_latent_size": 16}
NARROW |= {"moe_shared_expert_intermediate_size": 8, "shared_intermediate_size": 16}
NARROW |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "mamba_num_heads": 8}
NARROW |= {"num_global_key_value_heads": 1, "q_lora_rank": 16, "sliding_window": 128}
NARROW |= {"vocab_size_per_layer_input": VOCAB, "num_dense_layers": 1, "num_kv_shared_layers": 2}
MISTRAL_FP8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
BY_LAYER = "layer_types", "no_rope_layers", "hybrid_layer_pattern", "moe_layer_freq", "moe_topk"


def text_config(fields):
    fields = copy.deepcopy(fields.get("text_config", fields))
    return AutoConfig.for_model(
        fields.pop("model_type").replace("kimi_k2", "deepseek_v3"), **fields
    )


def narrowed(published):
    """Two heads, and one layer of each type. Head sizes, routing and ropes stay as they are."""
    whole, config = copy.deepcopy(published), text_config(published)
    fields = whole.get("text_config", whole)
    fields |= {name: size for name, size in NARROW.items() if fields.get(name)}
    latent = "kv_lora_rank" in fields
    fields |= {"num_attention_heads": 2, "num_key_value_heads": 1 + latent}
    fields |= {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 1}
    if "mamba_d_head" in fields:
        fields["mamba_n_heads"] = 2 * fields["hidden_size"] // fields["mamba_d_head"]
    lists = {n: v for n in BY_LAYER if isinstance(v := getattr(config, n, None), list)}
    layers = list(dict.fromkeys(zip(*lists.values(), strict=True))) or [()] * 2
    layers *= 2 if fields.get("num_kv_shared_layers") else 1
    fields |= {name: [layer[i] for layer in layers] for i, name in enumerate(lists)}
    if fields["model_type"] == "nemotron_h":
        fields["layers_block_type"] = fields.pop("layer_types")
    fields["num_hidden_layers"] = len(layers)
    return whole


@pytest.mark.parametrize("name", RECENT)
def test_a_published_config_is_accepted_and_its_weights_are_counted(tmp_path, name):
    spec, config = (
        Checkpoint(str(write_config(tmp_path, RECENT[name]))).spec,
        text_config(RECENT[name]),
    )
    with torch.device("meta"):
        model = built(config)
    matrices = (
        p for n, p in model.named_parameters() if p.ndim > 1 and "bias" not in n and p.shape[1] > 1
    )
    stored, counted = sum(p.numel() for p in matrices), spec.parameters(predicts=False).total
    # In these, values are repeated keys, or are padded.
    if name in ("gemma-4-26B-A4B", "gemma-4-31B", "MiMo-V2-Flash"):
        assert stored < counted < 1.01 * stored
    else:
        assert counted == stored
    assert spec.context == config.max_position_embeddings


@pytest.mark.parametrize("name", RECENT)
def test_made_narrow_and_shallow_it_matches_transformers(tmp_path, name):
    fields, ours = narrowed(RECENT[name]), tmp_path / "ours"
    model = randomize(built(text_config(fields)))
    model.save_pretrained(saved := tmp_path / "saved", save_original_format=False)  # It is faster.
    write_config(copy_of(saved, ours), fields)
    assert_matches_transformers(ours, best_kernels(2), oracle_folder=saved)


@pytest.mark.parametrize(
    ("start", "config", "expected"),
    [
        ("gpt-oss", {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, "mxfp4"),
        ("Ministral", MISTRAL_FP8, "fp8"),
        ("Mistral-Small-4", MISTRAL_FP8, "fp8"),
    ],
)
def test_a_published_quantization_is_accepted(tmp_path, start, config, expected):
    fields = next(RECENT[name] for name in RECENT if name.startswith(start))
    write_config(tmp_path, fields | {"quantization_config": config})
    assert Checkpoint(str(tmp_path)).quantized.name == expected


@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_random_weights_give_logits_of_the_size_that_the_head_implies(tiny, tmp_path, kind):
    folder = copy_of(tiny(kind), tmp_path, rms_norm_eps=1e-6)
    driver = Driver(folder, load_format="random", graphs="off", max_num_seqs=1)
    logits = numpy.frombuffer(b"".join(driver.run(request(1, 40, 3))["r1"][1]), "f4")
    assert 0.5 < logits.std() / (0.02 * 72**0.5) < 2.5


@pytest.mark.parametrize(
    ("kind", "config", "words"),
    [
        ("gpt-oss", {"swiglu_limit": 0.0}, "swiglu_limit is not above 0"),
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate True, not False"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3.5", {"linear_num_key_heads": 4}, "4 key heads don't divide"),
        ("qwen3.5", {"model_type": "qwen3_5"}, "has no text_config"),
        ("qwen3.5", {"model_type": "qwen4_text"}, "architecture 'qwen4_text'"),
        ("qwen3.5-moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping None, not 50.0"),
        ("gemma3", {"final_logit_softcapping": -1.0}, "final_logit_softcapping"),
        ("gemma3", {"per_layer_config": {"1": {"head_dim": 8}}}, "per_layer_config"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4", {"num_kv_shared_layers": 5}, "num_kv_shared_layers"),
        ("gemma4", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "intermediate_size"),
        ("gemma4", {"enable_moe_block": True}, "top_k_experts"),
        ("lfm2", {"block_use_swiglu": False}, "block_use_swiglu"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention", "conv"]}, "layer_types"),
        ("lfm2-moe", {"conv_L_cache": 0}, "`taps` is below 1"),
        ("nemotron-h", {"mamba_hidden_act": "gelu"}, "mamba_hidden_act"),
        ("nemotron-h", {"sliding_window": 64}, "sliding_window"),
        ("nemotron-h", {"n_groups": 4}, "4 groups can't share evenly"),
        ("nemotron-h", {"time_step_limit": [2.0, 1.0]}, "time_step_limit"),
        ("nemotron-h-moe", {"n_shared_experts": 2}, "n_shared_experts"),
        ("granite4", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("phi3", {"lm_head_bias": True}, "lm_head_bias"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("ministral3", {"is_causal": False}, "is_causal"),
        ("minimax-m2", {"attn_type_list": [0, 1]}, "attn_type_list"),
        ("minimax-m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("hunyuan", {"use_cla": True}, "use_cla"),
        ("hunyuan-moe", {"moe_topk": [2, 3]}, "moe_topk must be the same in every layer"),
        ("hy3", {"first_k_dense_replace": 0}, "first_k_dense_replace"),
        ("mimo", {"add_full_attention_sink_bias": True}, "add_full_attention_sink_bias"),
        ("mimo", {"v_head_dim": 32}, "v_head_dim of 32 is above"),
    ],
    ids=str,
)
def test_an_option_that_is_not_implemented_is_refused_by_name(tiny, tmp_path, kind, config, words):
    (copy_of(tiny(kind), tmp_path, **config) / "model.safetensors").unlink()
    with pytest.raises(StartupError) as raised:
        Checkpoint(str(tmp_path))
    assert words in str(raised.value).replace(str(tmp_path), "")
    assert "\n" not in str(raised.value)
