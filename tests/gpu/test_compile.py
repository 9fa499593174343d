"""Every kernel variant that the engine launches compiles, fits the GPU, and is in the warm-up."""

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
from tests.support.deepseek_v4 import FLASH

pytestmark = [pytest.mark.skipif(ON_GPU, reason="needs no GPU"), pytest.mark.timeout(900)]

# The KiB of shared memory that a program gets. Code for sm_80 stands for sm_86 and sm_89 too.
SHARED_MEMORY = {80: 99, 89: 99, 90: 227, 100: 227, 120: 99}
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
FRUIT_EXPERTS = GRANITE | {"num_local_experts": 256}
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
DEEPSEEK_V4 = FLASH | {"num_hidden_layers": 2, "compress_ratios": [4, 128, 0], "num_hash_layers": 1}
DEEPSEEK_V4 |= {"tie_word_embeddings": True}
TWO_LAYERS = {"num_hidden_layers": 2, "tie_word_embeddings": True, "dtype": "bfloat16"}
QWEN_35 = TWO_LAYERS | {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    "hidden_size": 4096,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
# The sizes of 26B-A4B, with the shared cache and the per-layer inputs of the smaller models.
GEMMA_4 = TWO_LAYERS | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "num_kv_shared_layers": 1,
    "sliding_window": 1024,
    "hidden_size": 2816,
    "hidden_size_per_layer_input": 256,
    "intermediate_size": 2112,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "num_global_key_value_heads": 2,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "final_logit_softcapping": 30.0,
}
GPT_OSS = TWO_LAYERS | {"model_type": "gpt_oss", "num_local_experts": 32}
NEMOTRON_H = TWO_LAYERS | {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "ME",
    "hidden_size": 2688,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "ssm_state_size": 128,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}


def kernels(names):
    return {f"{name}_kernel" for name in names.split()}


EXPERTS, LATENT = kernels("route group expert combine"), kernels("rotate scatter attend_latent")
INDEX, DRAFTS = kernels("score shortlist"), kernels("accept")
RECURRENT, GATES = kernels("convolve keep_inputs recur"), kernels("add cap")
CODED = kernels("coded_input coded_expand coded_reduce coded_output")
QSRT = kernels("qsrt_input qsrt_product qsrt_activate qsrt_output")
PACKED = kernels("packed_linear packed_embed gather round_inputs")
COMPRESSED = kernels("rotate_tail store_recent load_recent compress attend_compressed")
STREAMS = kernels("project_streams read_streams write_streams")
ENCODER = kernels("attend_bidirectional pool clip")


class Compiler:
    """The process of `tests.gpu.compiler`. It starts at the first job, and again after a crash."""

    def __init__(self):
        self._process = None

    def run(self, *job):
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-m", "tests.gpu.compiler"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"TRITON_INTERPRET": "0"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        try:
            print(json.dumps(job), file=self._process.stdin, flush=True)
            line = self._process.stdout.readline()
            assert line, f"the compiler exited with status {self._process.wait()}"
        except BaseException:  # After a timeout, its late answer must not reach the next test.
            self.stop()
            raise
        answer = json.loads(line)
        assert "error" not in answer, answer["error"]
        return answer["variants"]

    def stop(self):
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()


@pytest.fixture(scope="session")
def compile_all(tmp_path_factory):
    """A function from a capability, a config and the compiler's options to checked variants.

    The name of a quantized layout, or of an encoder's attention, may take the config's place.
    """
    compiler, done = Compiler(), {}

    def compile_all(capability, config, *options):
        if (job := json.dumps([capability, config, options])) not in done:
            if not isinstance(config, str):
                config = str(save_shape(tmp_path_factory.mktemp("shape"), config))
            done[job] = compiler.run(capability, config, *options)
        check_variants(done[job], capability)
        return done[job]

    yield compile_all
    compiler.stop()


def check_variants(variants, capability):
    for variant in variants:
        assert variant["target"] == f"sm_{capability}"
        assert variant["shared"] <= SHARED_MEMORY[capability] * 1024, variant
        if variant["kernel"] in kernels(
            "attend linear expert attend_latent score coded_expand coded_reduce packed_linear "
            "attend_compressed project_streams qsrt_product attend_bidirectional"
        ):
            assert variant["tensor_cores"], variant
        if variant["kernel"] == "attend_kernel" and variant["constants"]["DECODE"]:
            assert variant["buffers"] == 2 or not variant["pipelined"], variant
        if variant["kernel"] in kernels("narrow cutoff route score recur compress read_streams"):
            # A sum fused with a product could round differently in each thread.
            assert not variant["fused_reduction"], variant


def every_kernel():
    package = tailrace.kernels.gpu
    modules = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    names = (name for module in modules for name in vars(importlib.import_module(module.name)))
    return {name for name in names if name.endswith("_kernel")}


@pytest.mark.parametrize(("capability", "ranks"), [(80, "2"), (90, "8")])
def test_the_collectives_compile_once_for_any_step(compile_all, capability, ranks):
    variants = compile_all(capability, "collectives", ranks)
    assert len(variants) == 5
    assert not any(variant["spilled"] for variant in variants)
    assert not any(variant["barrier_in_wait"] for variant in variants)


@pytest.mark.parametrize("capability", [80, 90])
def test_the_adapters_kernel_compiles_once_for_any_step(compile_all, capability):
    variants = compile_all(capability, "adapters", "bfloat16")
    assert [variant["kernel"] for variant in variants] == ["adapt_kernel"] * 2
    assert all(variant["tensor_cores"] for variant in variants)
    assert not any(variant["spilled"] for variant in variants)


@pytest.mark.parametrize("capability", [80, 90])
def test_every_dense_kernel_compiles_in_bf16_without_spilling(compile_all, capability):
    variants = [
        *compile_all(capability, LARGE),
        *compile_all(capability, SMALL, "int8"),
        *compile_all(capability, LARGE, "deterministic"),
    ]
    others = EXPERTS | LATENT | INDEX | DRAFTS | CODED | QSRT | RECURRENT | PACKED
    others |= COMPRESSED | STREAMS | ENCODER | kernels("adapt cap all_reduce all_gather localize")
    others |= kernels("expand_latents attend_expanded")
    assert {v["kernel"] for v in variants} == every_kernel() - others
    for variant in variants:
        assert not variant["spilled"], variant
        assert variant["pipelined"] or not variant["tensor_cores"], variant


@pytest.mark.parametrize("capability", [100, 120])
def test_a_sample_compiles_for_blackwell_without_spilling(compile_all, capability):
    sample = "attend_kernel TILE_Q=16", "attend_kernel TILE_Q=128", "expert_kernel TILE_M=128"
    variants = compile_all(capability, GRANITE | {"head_dim": 128}, *sample)
    assert sorted(v["kernel"] for v in variants) == ["attend_kernel"] * 2 + ["expert_kernel"] * 2
    for variant in variants:
        assert variant["pipelined"], variant
        assert not variant["spilled"], variant


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("config", "weights"),
    [(QWEN, "auto"), (GPT2 | {"dtype": "float16"}, "auto"), (GPT2 | {"dtype": "float32"}, "int8")],
    ids=["wide heads", "fp16", "fp32"],
)
def test_other_families_and_precisions_compile(compile_all, capability, config, weights):
    assert compile_all(capability, config, weights)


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
    compile_all, capability, config, options, names
):
    variants = compile_all(capability, config, *options, *names)
    assert {variant["kernel"] for variant in variants} == names
    if "deterministic" in options:
        assert len(variants) == len(names) + 3 + 2  # Each shape, and the experts' short tile.
    for variant in variants:
        assert not variant["spilled"], variant
        if variant["kernel"] in kernels("expert attend_latent score"):
            assert variant["pipelined"], variant


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("config", "options", "names"),
    [
        (QWEN_35, ["drafts"], RECURRENT | kernels("norm activate attend copy_blocks")),
        (GEMMA_4, [], GATES | kernels("norm activate store_kv attend merge route")),
        (GPT_OSS, [], kernels("attend expert")),
        (NEMOTRON_H, [], RECURRENT | kernels("activate expert")),
    ],
    ids=["Qwen3.5", "Gemma 4", "gpt-oss", "Nemotron-H"],
)
def test_recurrent_layers_wide_heads_and_sinks_compile_without_spilling(
    compile_all, capability, config, options, names
):
    variants = compile_all(capability, config, *options, *names)
    compiled = [variant["kernel"] for variant in variants]
    assert set(compiled) == names
    assert compiled.count("recur_kernel") <= 1  # So that a token's bits can't depend on its step.
    for variant in variants:
        assert not variant["spilled"], variant
        assert variant["pipelined"] or not variant["tensor_cores"], variant


def test_deepseek_v4_compiles_in_its_published_formats_without_spilling(compile_all):
    """The sampled products are the grouped output, and the indexer's queries."""
    names = COMPRESSED | STREAMS | INDEX | kernels("route expert activate")
    products = "packed_linear_kernel STRIDE=8192"
    variants = compile_all(90, DEEPSEEK_V4, "published", "drafts", *names, products)
    assert {variant["kernel"] for variant in variants} == names | kernels("packed_linear")
    assert any(variant["constants"].get("PARTS") == FLASH["o_groups"] for variant in variants)
    for variant in variants:
        assert not variant["spilled"], variant
        window_only = variant["constants"].get("STRIDE", 0) is None
        assert variant["pipelined"] or window_only or not variant["tensor_cores"], variant
        if variant["kernel"] in kernels("packed_linear expert"):
            assert variant["loop"] == {"waits_for_loads": False, "changes_layout": False}, variant


@pytest.mark.parametrize(("ranks", "options"), [(4, ["deterministic"]), (8, [])])
def test_a_ranks_share_of_deepseek_v4s_heads_compiles_without_spilling(compile_all, ranks, options):
    share = {name: FLASH[name] // ranks for name in ("num_attention_heads", "o_groups")}
    config = DEEPSEEK_V4 | share
    variants = compile_all(90, config, "published", *options, "attend_compressed_kernel")
    assert sorted(variant["constants"]["STRIDE"] for variant in variants) == [4, 128]
    for variant in variants:
        assert variant["pipelined"], variant
        assert not variant["spilled"], variant


@pytest.mark.parametrize(
    ("capability", "config", "stored"),
    [(90, LARGE, "kv_fp8"), (80, GEMMA_4, "kv_int8"), (80, GPT2 | {"dtype": "float16"}, "kv_fp8")],
    ids=["Llama", "Gemma 4", "GPT-2"],
)
def test_8_bit_kv_caches_compile_without_spilling(compile_all, capability, config, stored):
    names = kernels("store_kv attend")
    variants = compile_all(capability, config, stored, *names)
    assert {variant["kernel"] for variant in variants} == names
    for variant in variants:
        assert variant["constants"]["FP8"] == (stored == "kv_fp8")
        assert not variant["spilled"], variant
        assert variant["pipelined"] or not variant["tensor_cores"], variant


@pytest.mark.parametrize(
    ("capability", "config", "bits"),
    [
        (90, GRANITE, "bits4"),
        (80, DEEPSEEK_V3, "bits3"),
        (80, GPT2 | {"dtype": "float16"}, "bits4"),
    ],
    ids=["Granite", "DeepSeek-V3", "GPT-2"],
)
def test_both_paths_of_a_package_compile_without_spilling(compile_all, capability, config, bits):
    variants = compile_all(capability, config, "int8", bits, *CODED)
    assert {variant["kernel"] for variant in variants} == CODED
    for variant in variants:
        assert not variant["spilled"], variant


@pytest.mark.parametrize(
    ("capability", "sample", "names"),
    [(90, QSRT, QSRT), (80, ["qsrt_product_kernel TILE_M=16"], kernels("qsrt_product"))],
    ids=["sm_90", "sm_80"],
)
def test_qsrt_is_decoded_in_registers_without_spilling(compile_all, capability, sample, names):
    variants = compile_all(capability, FRUIT_EXPERTS, "qsrt", *sorted(sample))
    assert {variant["kernel"] for variant in variants} == names
    for variant in variants:
        assert not variant["spilled"], variant
        if variant["tensor_cores"]:
            assert variant["pipelined"], variant
            assert variant["loop"] == {"waits_for_loads": False, "changes_layout": False}, variant


@pytest.mark.parametrize(
    ("capability", "layout", "operations"),
    [
        (80, "int4 offset", ["linear 1"]),
        (90, "int4 offset", ["linear 1", "linear 64", "linear 2048"]),
        (80, "int6", ["linear 2048"]),
        (80, "fp8", ["linear 64"]),
        (90, "int5", ["linear 1", "embed", "shuffled"]),
        (80, "table", ["linear 1"]),
        (90, "nvfp4", ["mix 1"]),
    ],
)
def test_quantized_weights_are_decoded_in_registers_without_spilling(
    compile_all, capability, layout, operations
):
    variants = compile_all(capability, layout, *operations)
    products = [variant for variant in variants if variant["tensor_cores"]]
    assert products
    assert not any(variant["spilled"] for variant in variants), variants
    for variant in products:
        assert variant["pipelined"], variant
        assert variant["loop"] == {"waits_for_loads": False, "changes_layout": False}, variant


@pytest.mark.parametrize(
    ("capability", "name", "dtype"),
    [
        (80, "MiniLM", "bfloat16"),
        (80, "MPNet", "float32"),
        (90, "ModernBERT's windows", "bfloat16"),
        (90, "Gemma 3's tower", "bfloat16"),
        (80, "heads of 80", "bfloat16"),
        (80, "grouped heads of 128", "bfloat16"),
    ],
)
def test_bidirectional_attention_has_one_variant_that_does_not_spill(
    compile_all, capability, name, dtype
):
    (variant,) = compile_all(capability, name, dtype)
    assert not variant["spilled"], variant
    assert variant["pipelined"], variant


@pytest.mark.parametrize(
    ("capability", "operations", "instruction"),
    [
        (89, ["linear 2048"], "QMMA"),
        (90, ["linear 65", "mix 2048"], "QGMMA"),
        (100, ["linear 2048"], "UTCQMMA"),
        (120, ["linear 2048"], "QMMA"),
    ],
)
def test_w8a8_uses_the_fp8_tensor_cores_without_spilling(
    compile_all, capability, operations, instruction
):
    variants = compile_all(capability, "fp8", "w8a8", *operations)
    products = [variant for variant in variants if variant["tensor_cores"]]
    assert products
    assert not any(variant["spilled"] for variant in variants), variants
    for variant in products:
        assert variant["fp8_instructions"] == [instruction], variant
        assert variant["pipelined"], variant
        assert not (variant["loop"] and variant["loop"]["waits_for_loads"]), variant


def test_an_encoders_other_kernels_compile_once_without_spilling(compile_all):
    variants = compile_all(90, "MiniLM", "float32", "others")
    assert {variant["kernel"] for variant in variants} == ENCODER | kernels("rotate activate")
    assert not any(variant["spilled"] for variant in variants), variants


def test_the_warm_up_launches_every_variant_for_quantized_weights(compile_all):
    """Just one small kernel is compiled. The job fails if any has a new variant after warm-up."""
    assert compile_all(90, SMALL, "int4", "embed_kernel")
    assert compile_all(90, GRANITE, "fp8", "embed_kernel")


def test_a_deterministic_engine_has_one_variant_for_attention_and_three_tiles(compile_all):
    """The head has too few rows for the tall tile."""
    names = [v["kernel"] for v in compile_all(90, LARGE, "deterministic")]
    assert (names.count("attend_kernel"), names.count("linear_kernel")) == (1, 5 * 3 - 1)
    assert "merge_kernel" not in names
