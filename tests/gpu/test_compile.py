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
SMALL, LARGE = (config | ONE_LAYER for config in SHAPES.values())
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
        if variant["kernel"] in ("attend_kernel", "linear_kernel"):
            assert variant["tensor_cores"], variant
        if variant["kernel"] == "cutoff_kernel":  # Its threads must agree on every sum.
            assert not variant["fused_reduction"], variant
    return variants


def every_kernel():
    package = tailrace.kernels.gpu
    modules = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    names = (name for module in modules for name in vars(importlib.import_module(module.name)))
    return {name for name in names if name.endswith("_kernel")}


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_in_bf16_without_spilling(tmp_path, capability):
    variants = [
        *compile_all(tmp_path, capability, LARGE),
        *compile_all(tmp_path, capability, SMALL, "int8"),
        *compile_all(tmp_path, capability, LARGE, "deterministic"),
    ]
    assert {variant["kernel"] for variant in variants} == every_kernel()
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


def test_a_deterministic_engine_has_one_variant_for_each_product_and_for_attention(tmp_path):
    kernels = [v["kernel"] for v in compile_all(tmp_path, 90, LARGE, "deterministic")]
    assert (kernels.count("attend_kernel"), kernels.count("linear_kernel")) == (1, 5)
    assert "merge_kernel" not in kernels
