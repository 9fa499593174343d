"""Models too large to test: their configs, tensor names and number formats, on small weights."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tailrace.engine.loading import config_cache, tensors
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.kernels.cpu.backend import CpuKernels, runnable_sets
from tests.engine.loading.test_checkpoints import edit_tensors, logits, refusal
from tests.engine.models.test_families import assert_matches_transformers
from tests.support.checkpoints import VOCAB, copy_of, edit_json, randomize, save_tiny
from tests.support.kernel_sets import best_kernels
from tests.support.packages import pack_into
from tests.support.published import CONFIGS

BLOCK = (16, 32)  # Most matrices end in partial blocks along both sides.
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": BLOCK}
DOWN = "model.layers.1.mlp.experts.5.down_proj.weight"


def write_config(folder, fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


def built_from(folder):
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)


def unquantized(name):
    return {key: value for key, value in CONFIGS[name].items() if key != "quantization_config"}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_config_is_accepted_and_its_weights_are_counted(tmp_path, name):
    spec = Checkpoint(str(write_config(tmp_path, CONFIGS[name]))).spec
    with torch.device("meta"):
        model = built_from(write_config(tmp_path, unquantized(name)))
    assert spec.parameters(predicts=False).total == sum(
        p.numel() for p in model.parameters() if p.ndim > 1
    )
    assert spec.context == CONFIGS[name]["max_position_embeddings"]


def test_a_model_beyond_the_memory_is_refused_before_its_weights_are_sought(tmp_path):
    assert "memory" in refusal(write_config(tmp_path, CONFIGS["DeepSeek-V3"]))


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "GLM-5"])
def test_with_its_own_heads_routing_and_rope_a_narrow_model_matches_transformers(tmp_path, name):
    fields = unquantized(name)
    narrow = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 8}
    narrow |= {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 16}
    narrow |= {"vocab_size": VOCAB, "index_topk": 30}
    narrow |= {"num_hidden_layers": fields.get("first_k_dense_replace", 0) + 1}
    fields |= {key: value for key, value in narrow.items() if key in fields}
    randomize(built_from(write_config(tmp_path, fields))).save_pretrained(tmp_path)
    assert_matches_transformers(write_config(tmp_path, fields), CpuKernels(runnable_sets()[0], 2))


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("granitemoe", "block_sparse_moe.router.layer block_sparse_moe.input_linear"),
        ("mixtral", "block_sparse_moe.gate block_sparse_moe.experts.6.w3"),
        ("qwen3-moe", "mlp.gate mlp.experts.19.up_proj self_attn.q_norm"),
        ("glm4-moe", "mlp.experts.11.gate_proj mlp.shared_experts.down_proj"),
        ("deepseek-v3", "mlp.experts.11.down_proj self_attn.kv_a_proj_with_mqa self_attn.q_b_proj"),
        ("deepseek-v32", "mlp.experts.11.down_proj self_attn.indexer.wq_b"),
        ("glm5", "mlp.experts.11.down_proj self_attn.kv_b_proj"),
    ],
)
def test_the_tiny_checkpoints_have_the_published_names(tiny, kind, names):
    """In memory, transformers has other names and fuses the experts."""
    saved = load_file(tiny(kind) / "model.safetensors")
    assert {f"model.layers.1.{name}.weight" for name in names.split()} <= saved.keys()


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("qwen3-next", "model.layers.0.linear_attn.in_proj_qkvz.weight"),
        ("qwen3-next", "model.layers.0.mlp.experts.11.gate_proj.weight"),
        ("gemma4-moe", "model.layers.0.experts.gate_up_proj"),
        ("gpt-oss", "model.layers.0.mlp.experts.gate_up_proj_bias"),
        ("lfm2-moe", "model.layers.1.feed_forward.experts.6.w3.weight"),
        ("nemotron-h-moe", "backbone.layers.2.mixer.experts.11.up_proj.weight"),
        ("granite4-moe", "model.layers.0.block_sparse_moe.input_linear.weight"),
        ("minimax-m2", "model.layers.0.block_sparse_moe.e_score_correction_bias"),
        ("hy3", "model.layers.1.mlp.shared_mlp.up_proj.weight"),
        ("mimo", "model.layers.1.self_attn.attention_sink_bias"),
    ],
)
def test_so_do_those_of_the_hybrid_and_windowed_families(tiny, kind, name):
    assert name in load_file(tiny(kind) / "model.safetensors")


def test_the_header_of_a_file_of_many_experts_is_not_parsed_for_each(tiny, monkeypatch):
    opened, real = [], tensors.WeightFile
    monkeypatch.setattr(tensors, "WeightFile", lambda *given: opened.append(1) or real(*given))
    logits(tiny("qwen3-moe"))
    assert len(opened) == 1


def save_fp8(folder, kind, dtype=torch.float32):
    """Two checkpoints: one with FP8 codes and their scales, and one with what they stand for."""
    plain = save_tiny(folder / "plain", kind, dtype)
    coded, random = {}, torch.Generator().manual_seed(0)

    def quantize(weights):
        for name, weight in weights.items():
            if weight.ndim == 2 and "layers" in name and not name.endswith("mlp.gate.weight"):
                rows, columns = (
                    torch.arange(n) // b for n, b in zip(weight.shape, BLOCK, strict=True)
                )
                scales = 0.003 + torch.rand(rows[-1] + 1, columns[-1] + 1, generator=random) / 50
                each = scales[rows[:, None], columns]
                codes = (weight / each).to(torch.float8_e4m3fn)
                coded.update({name: codes, f"{name}_scale_inv": scales})
                weight.copy_(codes.float() * each)

    edit_tensors(plain / "model.safetensors", quantize)
    fp8 = copy_of(plain, folder / "fp8", quantization_config=FP8)
    edit_tensors(fp8 / "model.safetensors", lambda weights: weights.update(coded))
    return fp8, plain


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("deepseek-v3", torch.float32),
        ("deepseek-v32", torch.bfloat16),
        ("qwen3-moe", torch.bfloat16),
    ],
    ids=str,
)
def test_block_scaled_fp8_is_the_model_that_it_stands_for(tmp_path, kind, dtype):
    fp8, plain = save_fp8(tmp_path, kind, dtype)
    files = Checkpoint(str(fp8)).tensors()
    assert files.dtype == dtype
    for name, weight in load_file(plain / "model.safetensors").items():
        assert torch.equal(files.read(name, *weight.shape), weight)
    if dtype == torch.float32:  # Served weights are not rounded to the checkpoint's precision.
        assert_matches_transformers(fp8, best_kernels(1), oracle_folder=plain)


def test_block_scaled_fp8_is_packed_as_the_model_that_it_stands_for(tmp_path):
    packages = [
        pack_into(source, tmp_path / f"{source.name}-packed", 4)
        for source in save_fp8(tmp_path, "llama", torch.bfloat16)
    ]
    ours, expected = ({p.name: p.read_bytes() for p in at.glob("packed-*")} for at in packages)
    assert len(ours) == 3
    assert ours == expected


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t.pop(f"{DOWN}_scale_inv"), f"no tensor {DOWN}_scale_inv"),
        (lambda t: t.update({f"{DOWN}_scale_inv": torch.ones(72, 1)}), "implies [5, 2]"),
        (lambda t: t[f"{DOWN}_scale_inv"].fill_(torch.inf), "holds NaN or infinite"),
        (lambda t: t[DOWN].view(torch.uint8)[3, 4:5].fill_(0x7F), "holds NaN or infinite"),
        (lambda t: t.update({DOWN: t[DOWN].to(torch.float8_e5m2)}), "float8_e5m2"),
        (lambda t: t.pop(DOWN), f"no tensor {DOWN}"),
        (lambda t: t.pop("model.layers.2.mlp.gate.e_score_correction_bias"), "correction_bias"),
    ],
    ids=["no scales", "row scales", "infinity", "NaN", "e5m2", "no expert", "no routing bias"],
)
def test_a_broken_fp8_checkpoint_is_refused(tmp_path, change, words):
    fp8, _ = save_fp8(tmp_path, "deepseek-v3")
    edit_tensors(fp8 / "model.safetensors", change)
    assert words in refusal(fp8)


def test_a_family_that_transformers_lacks_asks_for_an_upgrade(tiny, monkeypatch):
    folder = tiny("glm5")
    monkeypatch.setattr(config_cache.transformers, "__version__", "5.0.0")
    monkeypatch.setattr(config_cache.transformers, "CONFIG_MAPPING", {"llama": None})
    assert "can't read a glm_moe_dsa config; upgrade it" in refusal(folder)


def test_fp8_without_its_config_is_refused(tmp_path):
    fp8, _ = save_fp8(tmp_path, "deepseek-v3")
    edit_json(fp8 / "config.json", quantization_config=None)
    assert "holds F8_E4M3 tensors" in refusal(fp8)


@pytest.mark.parametrize(
    ("kind", "config", "words"),
    [
        ("deepseek-v3", {"model_type": "deepseek_v2"}, "architecture 'deepseek_v2'"),
        ("deepseek-v3", {"quantization_config": FP8 | {"weight_block_size": [0, 8]}}, "[0, 8]"),
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func 'sigmoid', not 'softmax'"),
        ("deepseek-v3", {"topk_method": "greedy"}, "topk_method 'noaux_tc', not 'greedy'"),
        ("deepseek-v3", {"n_group": 5}, "can't keep 2 of 5 equal groups of its 12 experts"),
        ("deepseek-v3", {"topk_group": 5}, "can't keep 5 of 4"),
        ("deepseek-v3", {"n_group": 0}, "`groups` is below 1"),
        ("deepseek-v3", {"num_experts_per_tok": 7}, "takes 7 experts, but has only 6"),
        ("deepseek-v3", {"n_routed_experts": 8}, "has shape [12, 72]"),
        ("deepseek-v3", {"n_shared_experts": 0}, "shared_experts"),
        ("deepseek-v3", {"n_shared_experts": -1}, "shared"),
        ("deepseek-v3", {"first_k_dense_replace": 0}, "no tensor model.layers.0.mlp.gate.weight"),
        ("deepseek-v3", {"qk_rope_head_dim": 7}, "can't rotate in pairs"),
        ("deepseek-v3", {"kv_lora_rank": 0}, "`rank` is below 1"),
        ("deepseek-v3", {"num_hidden_layers": 2}, "but its config has 2 layers"),
        ("deepseek-v32", {"model_type": "deepseek_v3", "layer_types": None}, "indexer"),
        ("deepseek-v32", {"index_topk": 0}, "`most` is below 1"),
        ("deepseek-v32", {"index_head_dim": 6}, "index_head_dim must be even, and at least 8"),
        ("deepseek-v32", {"indexer_rope_interleave": True}, "indexer_rope_interleave False, not"),
        ("glm5", {"rope_interleave": False}, "rope_interleave True, not False"),
        ("glm5", {"indexer_types": ["shared", "full"] * 2}, "no earlier layer to share with"),
        ("glm5", {"indexer_types": ["full"]}, "for each of its 4 layers"),
        ("glm5", {"indexer_types": ["full", "half"] * 2}, "must say 'full' or 'shared'"),
        ("glm5", {"indexer_types": ["full"] * 4}, "no tensor model.layers.1.self_attn.indexer"),
        ("gemma4", {"hidden_size_per_layer_input": 0}, "has model.layers.0.per_layer_input_gate"),
        ("gemma4-moe", {"enable_moe_block": False}, "has model.layers.0.router.proj"),
        ("granite4-moe", {"num_local_experts": 0}, "has model.layers.0.block_sparse_moe.router"),
        ("lfm2-moe", {"use_expert_bias": False}, "has model.layers.1.feed_forward.expert_bias"),
        ("glm4-moe", {"use_qk_norm": False}, "q_norm"),
        ("mixtral", {"num_experts_per_tok": 0}, "`active` is below 1"),
        ("qwen3-moe", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ("granitemoe", {"logits_scaling": 0.0}, "logits_scaling"),
        ("granitemoe", {"num_local_experts": 6}, "has shape [7, 72]"),
    ],
    ids=str,
)
def test_a_config_that_does_not_fit_is_refused_in_one_line(tiny, tmp_path, kind, config, words):
    assert words in refusal(copy_of(tiny(kind), tmp_path, **config)).replace(str(tmp_path), "")
