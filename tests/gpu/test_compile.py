"""Every variant that the engine launches compiles, fits the chip, and is ready before traffic."""

import importlib
import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import tailrace.kernels.gpu
from tests.conftest import ON_GPU
from tests.gpu.shapes import SHAPES, save_shape

pytestmark = [pytest.mark.skipif(ON_GPU, reason="needs no GPU"), pytest.mark.timeout(900)]

SHARED_MEMORY = 99 * 1024  # What the smallest supported GPUs give a program.
ONE_LAYER = {"num_hidden_layers": 1, "tie_word_embeddings": True}
SMALL, LARGE, GRANITE = (config | ONE_LAYER for config in SHAPES.values())
QWEN = SMALL | {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "use_sliding_window": True,
    "max_window_layers": 0,
}
GPT2 = {"model_type": "gpt2", "n_layer": 1}
MIXTRAL = LARGE | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
DEEPSEEK_V3 = ONE_LAYER | {
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "first_k_dense_replace": 0,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
INDEXER = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
DEEPSEEK_V32 = DEEPSEEK_V3 | INDEXER | {"model_type": "deepseek_v32"}


def kernels(names):
    return {f"{name}_kernel" for name in names.split()}


EXPERTS, LATENT = kernels("route group expert combine"), kernels("rotate scatter attend_latent")
INDEX, DRAFTS = kernels("score shortlist"), kernels("accept")
CODED = kernels("coded_input coded_expand coded_reduce coded_output")


def compile_all(tmp_path, capability, config, *options):
    command = [sys.executable, "-m", "tests.gpu.compiler", str(capability)]
    done = subprocess.run(
        [*command, save_shape(tmp_path, config), *options],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    variants = json.loads(done.stdout)
    for variant in variants:
        assert variant["target"] == f"sm_{capability}"
        assert variant["shared"] <= SHARED_MEMORY, variant
        if variant["kernel"] in kernels(
            "attend linear expert attend_latent score coded_expand coded_reduce"
        ):
            assert variant["tensor_cores"], variant
        if variant["kernel"] in kernels("cutoff route score"):  # Threads must agree on every sum.
            assert not variant["fused_reduction"], variant
    return variants


def every_kernel():
    package = tailrace.kernels.gpu
    modules = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    names = (name for module in modules for name in vars(importlib.import_module(module.name)))
    return {name for name in names if name.endswith("_kernel")}


@pytest.mark.parametrize("capability", [80, 90])
def test_every_dense_kernel_compiles_in_bf16_without_spilling(tmp_path, capability):
    variants = [
        *compile_all(tmp_path, capability, LARGE),
        *compile_all(tmp_path, capability, SMALL, "int8"),
        *compile_all(tmp_path, capability, LARGE, "deterministic"),
    ]
    assert {
        variant["kernel"] for variant in variants
    } == every_kernel() - EXPERTS - LATENT - INDEX - DRAFTS - CODED
    for variant in variants:
        assert not variant["spilled"], variant
        assert variant["pipelined"] or not variant["tensor_cores"], variant


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("config", "weights"),
    [(QWEN, "auto"), (GPT2 | {"dtype": "float16"}, "auto"), (GPT2 | {"dtype": "float32"}, "int8")],
    ids=["wide heads", "fp16", "fp32"],
)
def test_other_families_and_precisions_compile(tmp_path, capability, config, weights):
    assert compile_all(tmp_path, capability, config, weights)


@pytest.mark.parametrize(
    ("capability", "config", "options", "names"),
    [
        (80, GRANITE, ["drafts"], EXPERTS | DRAFTS | kernels("scan choose")),
        (90, MIXTRAL, ["int8"], EXPERTS),
        (80, DEEPSEEK_V3, ["int8", "deterministic"], EXPERTS | LATENT),
        (90, DEEPSEEK_V32, ["drafts"], EXPERTS | LATENT | INDEX | DRAFTS | kernels("merge linear")),
    ],
    ids=["Granite", "Mixtral", "DeepSeek-V3", "DeepSeek-V3.2"],
)
def test_experts_latents_and_drafts_compile_without_spilling(
    tmp_path, capability, config, options, names
):
    variants = compile_all(tmp_path, capability, config, *options, *names)
    assert {variant["kernel"] for variant in variants} == names
    assert "deterministic" not in options or len(variants) == len(names) + 3  # One for each shape.
    for variant in variants:
        assert not variant["spilled"], variant
        if variant["kernel"] in kernels("expert attend_latent score"):
            assert variant["pipelined"], variant


@pytest.mark.parametrize(
    ("capability", "config", "bits"),
    [
        (90, GRANITE, "bits4"),
        (80, DEEPSEEK_V3, "bits3"),
        (80, GPT2 | {"dtype": "float16"}, "bits4"),
    ],
    ids=["Granite", "DeepSeek-V3", "GPT-2"],
)
def test_both_paths_of_a_package_compile_without_spilling(tmp_path, capability, config, bits):
    variants = compile_all(tmp_path, capability, config, "int8", bits, *CODED)
    assert {variant["kernel"] for variant in variants} == CODED
    for variant in variants:
        assert not variant["spilled"], variant


def test_a_deterministic_engine_has_one_variant_for_each_product_and_for_attention(tmp_path):
    names = [v["kernel"] for v in compile_all(tmp_path, 90, LARGE, "deterministic")]
    assert (names.count("attend_kernel"), names.count("linear_kernel")) == (1, 5)
    assert "merge_kernel" not in names
