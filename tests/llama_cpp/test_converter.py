"""Files that llama.cpp's own converter makes of the tiny checkpoints.

LLAMA_CPP names a checkout of llama.cpp. Nothing in it needs to be built.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.models.shard import Shard
from tests.support.checkpoints import byte_tokenizer, copy_of, edit_json
from tests.support.gguf_models import (
    RECORDABLE,
    WIDE,
    assert_gives,
    assert_loads_like,
    dequantized,
    loader_of,
    logits_of,
    recordable_model,
)
from tests.support.predictors import save_pair, tiny_pair


class Case(NamedTuple):
    kind: str
    type_name: str = "F32"
    option: str = ""  # Of the converter.

    def __str__(self):
        return "-".join(filter(None, self))


PLAIN = [Case(kind) for kind in RECORDABLE]
FUSED = [Case(kind, option="fuse_qkv") for kind in ("llama-tied-biased", "qwen3", "mimo")]
FUSED += [Case("qwen3.5-moe", option="fuse_gate_up_exps")]
QUANTIZED = [Case(kind, type_name) for kind in WIDE for type_name in ("Q8_0", "Q4_0")]
PREDICTING = ["deepseek-v32", "glm4-moe", "glm4-lite", "glm5", "hy3"]
PREDICTING = [Case(kind, option="mtp") for kind in (*PREDICTING, "qwen3.5", "qwen3.5-moe")]
SHARDED = [Case(kind) for kind in ("granitemoe", "phi3", "qwen3.5-moe", "qwen3-next", "gpt-oss")]
SHARDED += [Case(kind) for kind in ("deepseek-v3", "nemotron-h-moe", "gemma4")]


def as_published(config):
    """The fields that the converter reads, where transformers saves a config without them."""
    layers = config.get("num_hidden_layers")
    match config["model_type"]:
        case "gpt2":
            return {"n_ctx": config["n_positions"]}
        case "granitemoehybrid":
            names = {"linear_attention": "mamba", "full_attention": "attention"}
            return {"layer_types": [names[kind] for kind in config["layer_types"]]}
        case "hunyuan_v1_moe":
            width = config["intermediate_size"]
            return {"moe_intermediate_size": [width] * layers, "num_shared_expert": [1] * layers}
        case "gemma4_unified_text":
            return {"architectures": ["Gemma4UnifiedForConditionalGeneration"]}
        case "mistral4":
            wrapper = {"model_type": "mistral3", "text_config": config}
            return wrapper | {"architectures": ["Mistral3ForConditionalGeneration"]}
        case "mimo_v2_flash":
            full = config["rope_parameters"]["full_attention"]
            return {
                "hybrid_layer_pattern": [int("sliding" in kind) for kind in config["layer_types"]],
                "swa_num_key_value_heads": 2 * config["num_key_value_heads"],
                "swa_num_attention_heads": config["num_attention_heads"],
                "swa_head_dim": config["head_dim"],
                "swa_v_head_dim": config["v_head_dim"],
                "topk_method": "noaux_tc",
                "rope_parameters": config["rope_parameters"]
                | {"partial_rotary_factor": full["partial_rotary_factor"]},
            }
    return {}


class Converted(NamedTuple):
    folder: Path
    path: Path
    logits: object


def prepared(root, case):
    folder, logits = root / str(case), None
    if case.option == "mtp":
        save_pair(folder, *tiny_pair(case.kind))
        edit_json(folder / "config.json", num_nextn_predict_layers=1)
    else:
        model = recordable_model(case.kind, wide=case.type_name != "F32")
        logits = logits_of(model if case.type_name == "F32" else dequantized(model, case.type_name))
        model.save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    copy_of(folder, folder.with_name(f"{case}-published"), **as_published(config))
    return Converted(folder, root / f"{case}.gguf", logits)


@pytest.fixture(scope="module")
def convert(request, tmp_path_factory):
    """Converts the selected tests' checkpoints in one process."""
    checkout = Path(os.environ.get("LLAMA_CPP", ""))
    if not (checkout / "convert_hf_to_gguf.py").exists():
        pytest.fail("set LLAMA_CPP to the path of a checkout of llama.cpp", pytrace=False)
    root, items = tmp_path_factory.mktemp("converted"), request.session.items
    cases = {item.callspec.params["case"] for item in items if item.module is request.module}
    made = {case: prepared(root, case) for case in sorted(cases)}
    jobs = [
        (f"{each.folder}-published", str(each.path), c.type_name, {c.option: 1} if c.option else {})
        for c, each in made.items()
    ]
    (root / "jobs.json").write_text(json.dumps(jobs))
    script = Path(__file__).with_name("convert.py")
    subprocess.run([sys.executable, "-B", script, checkout, root / "jobs.json"], check=True)

    def converted(case):
        if (error := made[case].path.with_suffix(".error")).exists():
            pytest.fail(error.read_text(), pytrace=False)
        return made[case]

    return converted


@pytest.mark.parametrize("case", PLAIN + FUSED, ids=str)
def test_logits_match_transformers_on_the_original(convert, case):
    assert_gives(convert(case).path, convert(case).logits)


@pytest.mark.parametrize("case", QUANTIZED, ids=str)
def test_logits_match_transformers_on_the_dequantized_weights(convert, case):
    assert Checkpoint(str(convert(case).path)).quantized.name == case.type_name
    assert_gives(convert(case).path, convert(case).logits)


@pytest.mark.parametrize("case", PREDICTING, ids=str)
def test_the_mtp_layer_is_the_original_one(convert, case):
    assert loader_of(convert(case).path).has_predictor
    assert_loads_like(convert(case).path, convert(case).folder)


@pytest.mark.parametrize("case", SHARDED, ids=str)
def test_a_rank_loads_its_shard_of_the_original(convert, case):
    assert_loads_like(convert(case).path, convert(case).folder, Shard(rank=1, tensor=2))
