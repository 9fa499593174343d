"""A multimodal checkpoint serves its text model."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tailrace import StartupError
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.loading.tensors import TensorFiles
from tests.engine.loading.test_checkpoints import logits
from tests.engine.loading.test_published import FP8, write_config
from tests.engine.models.test_families import assert_matches_transformers
from tests.support.batches import same_bits
from tests.support.checkpoints import built, randomize, tiny_config
from tests.support.kernel_sets import best_kernels

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "depth": 1}
TOWER |= {"num_attention_heads": 2, "num_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
TOWER |= {"out_hidden_size": 72, "position_embedding_size": 8, "mm_embed_dim": 16}
NESTED, WHOLE = "model.language_model.", "language_model.model."


@pytest.mark.parametrize(
    ("wrapper", "kind", "published"),
    [
        ("qwen3_5", "qwen3.5", NESTED),
        ("qwen3_5_moe", "qwen3.5-moe", NESTED),
        ("gemma3", "gemma3", WHOLE),
        ("gemma4", "gemma4", NESTED),
        ("gemma4_unified", "gemma4-unified", NESTED),
        ("mistral3", "ministral3", WHOLE),
        ("mistral3", "mistral4", WHOLE),
        ("lfm2_vl", "lfm2", NESTED),
        ("kimi_k25", "deepseek-v3", WHOLE),
    ],
)
def test_both_formats_match_transformers_and_no_tower_is_read(
    tmp_path, monkeypatch, wrapper, kind, published
):
    text = tiny_config(kind)
    if wrapper == "gemma3":  # transformers' multimodal class has no cap, nor has any checkpoint.
        text.final_logit_softcapping = None
    outer = {"projector_hidden_size": 16, "projection_hidden_size": 16}
    outer |= {"tie_word_embeddings": text.tie_word_embeddings, "vision_config": dict(TOWER)}
    model = randomize(built(AutoConfig.for_model(wrapper, text_config=text, **outer)))
    model.save_pretrained(original := tmp_path / "original")
    model.save_pretrained(in_memory := tmp_path / "in-memory", save_original_format=False)
    names, read, right = load_file(original / "model.safetensors").keys(), set(), TensorFiles.read
    assert f"{published}embed_tokens.weight" in names
    monkeypatch.setattr(TensorFiles, "read", lambda *a, **k: read.add(a[1]) or right(*a, **k))
    assert_matches_transformers(original, best_kernels(2))
    assert read == {name for name in names if name.startswith(published) or "lm_head" in name}
    assert read < names
    assert same_bits(logits(in_memory), expected := logits(original))
    if wrapper == "kimi_k25":  # transformers doesn't save the names that are published.
        tensors = load_file(path := original / "model.safetensors")
        save_file(
            {n.replace("model.blocks.", "model.layers."): t for n, t in tensors.items()}, path
        )
        assert same_bits(logits(original), expected)


@pytest.fixture
def nested(tiny, tmp_path):
    """Opens a config with the given fields at its two levels."""
    text = json.loads((tiny("ministral3") / "config.json").read_text())
    for name in ("dtype", "eos_token_id", "tie_word_embeddings"):
        del text[name]

    def opened(outer, inner):
        fields = {"model_type": "mistral3", "text_config": text | inner} | outer
        return Checkpoint(str(write_config(tmp_path, fields)))

    return opened


@pytest.mark.parametrize("outside", [True, False], ids=["outside", "inside"])
def test_the_fields_that_the_levels_share_may_be_at_either(nested, outside):
    def opened(**fields):
        return nested(fields, {}) if outside else nested({}, fields)

    plain = opened()
    assert (plain.end_tokens(), plain.dtype, plain.spec.tied_head) == (set(), torch.bfloat16, False)
    assert opened(eos_token_id=[5, 6]).end_tokens() == {5, 6}
    assert opened(dtype="float16").dtype == opened(torch_dtype="float16").dtype == torch.float16
    assert opened(tie_word_embeddings=True).spec.tied_head
    assert opened(quantization_config=FP8).quantized.name == "fp8"
    with pytest.raises(StartupError, match="quantized as 'bitsandbytes'"):
        opened(quantization_config={"quant_method": "bitsandbytes"})


def test_end_tokens_at_both_levels_all_count(nested):
    assert nested({"eos_token_id": [1, 106]}, {"eos_token_id": 7}).end_tokens() == {1, 7, 106}


def test_a_text_model_of_an_unknown_family_is_refused_by_its_own_type(nested):
    with pytest.raises(StartupError, match="architecture 'mamba'"):
        nested({}, {"model_type": "mamba"})
