"""DeepSeek-V4's published config, names and formats, and the memory that it takes."""

import itertools
import json
import math
import random
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from tailrace import StartupError
from tailrace.engine.devices import ComputeDevice
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.loading.sizing import Sizing
from tailrace.engine.models.rounding import rounded
from tailrace.engine.settings import EngineSettings
from tailrace.kernels.quantized import FP4, FP8
from tests.engine.loading.test_checkpoints import edit_tensors, logits, refusal
from tests.support.batches import same_bits
from tests.support.checkpoints import VOCAB, copy_of, edit_json, tiny_model
from tests.support.deepseek_v4 import (
    FLASH,
    FLASH_BYTES,
    FLASH_TYPES,
    PRO,
    PRO_BYTES,
    inventory,
    published_shapes,
    save_published,
)
from tests.support.drafts import Drafting
from tests.support.engines import Driver, request, scorer
from tests.support.kernel_sets import best_kernels
from tests.support.oracles import Choices, FullPrecisionKernels, divergences, load_oracle

# The published indexer keeps 512 entries, which 2,048 tokens fill.
TOKENS = random.Random(2).choices(range(VOCAB), k=2200)
TABLE = "model.layers.0.ffn.gate.tid2eid"


@pytest.fixture(scope="module")
def published(shared_folders):
    """transformers reads these very files, and decodes them itself."""
    return shared_folders.get("published-v4", save_published)


def test_at_full_size_our_made_up_checkpoint_has_the_published_tensors_to_the_byte():
    assert inventory(FLASH) == (FLASH_BYTES, FLASH_TYPES)
    assert inventory(PRO)[0] == PRO_BYTES


def test_flashs_ropes_are_those_of_deepseeks_code(tmp_path):
    """Comparing logits can't show this, since we take YaRN's frequencies from transformers."""
    layers = flash_sizing(tmp_path).spec.layers
    window, *compressed = (layers[index].blocks[0].kind.rope for index in (0, 2, 3))
    pairs = torch.arange(32)
    torch.testing.assert_close(window.frequencies, 10_000 ** -(pairs / 32), atol=0, rtol=1e-5)
    # The pairs that turn 32 times and once in 65,536 tokens, rounded outwards.
    fast, slow = (32 * math.log(65_536 / (2 * math.pi * turns), 160_000) for turns in (32, 1))
    slowed = ((pairs - math.floor(fast)) / (math.ceil(slow) - math.floor(fast))).clamp(0, 1)
    expected = 160_000 ** -(pairs / 32) * (1 - slowed + slowed / 16)
    for rope in compressed:
        torch.testing.assert_close(rope.frequencies, expected, atol=0, rtol=1e-5)
    assert {rope.amplitude for rope in (window, *compressed)} == {1}


def test_narrow_flash_in_its_published_formats_matches_transformers(published):
    choices = Choices(kernels := best_kernels())
    ours = scorer(published, kernels, context=len(TOKENS))(TOKENS)
    oracle = load_oracle(published)
    with choices.favoured(near=0.1):  # The CPU rounds the activations of MXFP4 products to 8 bits.
        exact = oracle(torch.tensor([TOKENS]), use_cache=False).logits[0]
    found = divergences(exact, ours)
    assert max(found.mean(), found[2052:].mean()) < 2e-4


def test_with_float32_arithmetic_every_logit_of_it_matches(published):
    with torch.no_grad():
        exact = load_oracle(published)(torch.tensor([TOKENS[:300]])).logits[0]
    ours = scorer(published, FullPrecisionKernels())(TOKENS[:300])
    torch.testing.assert_close(ours, exact, atol=2e-4, rtol=0)


def test_its_experts_and_grouped_projections_keep_their_bits_and_it_drafts(published):
    kernels, books = best_kernels(), set()
    pack_experts, pack_heads = kernels.pack_experts, kernels.pack_heads

    def experts(shape, weights, **options):
        weights = list(weights)
        books.update(("experts", each.codebook) for pair in weights for each in pair)
        return pack_experts(shape, weights, **options)

    def heads(weights, **options):
        books.update(("groups", each.codebook) for each in weights)
        return pack_heads(weights, **options)

    kernels.pack_experts, kernels.pack_heads = experts, heads
    engine = Drafting(published, kernels, speculate="mtp")
    assert books == {("experts", FP4), ("groups", FP8)}
    assert engine.loaded.resolved["weights"].value == "mxfp4+fp8"
    asked = request(1, 140, 30, temperature=3.0)
    assert engine.run(asked) == Driver(published).run(asked)
    assert min(engine.accepted, engine.rejected) > 0


def test_the_vision_release_serves_its_text_model(published, tmp_path):
    """Each of its routers has both biases, even where a table chooses the experts."""

    def add_vision(tensors):
        for layer, name in itertools.product(range(4), ("bias", "bias_vl")):
            tensors.setdefault(f"layers.{layer}.ffn.gate.{name}", torch.arange(12.0))
        for name in ("vision.patch_embed.proj.weight", "aligner.w1.weight"):
            tensors[name] = torch.ones(8, 8, dtype=torch.bfloat16)

    later = {"vision_n_layers": 32, "dspark_block_size": 5, "num_nextn_predict_layers": 3}
    edit_tensors(copy_of(published, tmp_path, **later) / "model.safetensors", add_vision)
    assert same_bits(logits(tmp_path), logits(published))
    edit_json(tmp_path / "config.json", num_hash_layers=2)
    assert "has layers.2.ffn.gate.tid2eid, but its config has none" in refusal(tmp_path)


def test_transformers_own_names_give_the_same_bits(tiny, tmp_path):
    folder, own = copy_of(tiny("deepseek-v4"), tmp_path), tiny_model("deepseek-v4").state_dict()
    assert len(own.keys() - load_file(folder / "model.safetensors").keys()) > 50
    save_file(own, folder / "model.safetensors")
    assert same_bits(logits(folder), logits(tiny("deepseek-v4")))


@pytest.mark.parametrize("weights", ["fp8", "int4"])
def test_quantized_as_it_loads_it_matches_transformers_on_the_rounded_matrices(tiny, weights):
    class PlainTables(FullPrecisionKernels):
        def pack(self, weight, bias, **_):
            return super().pack(weight, bias, int8=False)

    oracle, asked = load_oracle(tiny("deepseek-v4")), request(1, prompt=150, max_tokens=1)
    for name, matrix in oracle.model.layers.requires_grad_(False).named_parameters():
        if "proj" in name and not re.search(r"indexer\.(kv|gate|scorer)", name):
            rows = matrix.flatten(0, -2)
            rows.copy_(rounded(rows, weights, rows.device).decode())
    engine = Driver(tiny("deepseek-v4"), PlainTables(), graphs="off", weights=weights)
    engine.run(asked)
    expected = oracle(torch.tensor([asked.prompt])).logits[0, -1]
    torch.testing.assert_close(engine.runner.logits[0], expected, atol=2e-4, rtol=0)


def flash_sizing(folder, fields=FLASH, **settings):
    """On a device with room for anything."""
    (folder / "config.json").write_text(json.dumps(fields))
    kernels = best_kernels(1)
    device = ComputeDevice("large", lambda _: kernels, lambda: 1 << 40, {}, threads=1)
    return Sizing(
        Checkpoint(str(folder)), EngineSettings(**settings), FLASH["vocab_size"], device, None
    )


@pytest.mark.parametrize(("fields", "size"), [(FLASH, FLASH_BYTES), (PRO, PRO_BYTES)])
def test_the_weights_are_counted_from_the_config(tmp_path, fields, size):
    sizing = flash_sizing(tmp_path, fields, speculate="mtp")
    shapes = (shape for name, shape in published_shapes(fields).items() if "tid2eid" not in name)
    assert sizing.parameters == sum(math.prod(shape) for shape in shapes if len(shape) > 1)
    assert 0.98 * size < sizing.memory(torch.bfloat16).weights < size


@pytest.mark.parametrize("speculate", ["off", "mtp"])
def test_a_million_tokens_take_within_a_tenth_of_the_least_cache(tmp_path, speculate):
    tokens, ratios = 1 << 20, FLASH["compress_ratios"][:43]
    # In 16 bits: each layer's window, and its entries with their indexer's keys.
    least = 2 * sum(128 * 512 + (tokens // r * (512 + 128 * (r == 4)) if r else 0) for r in ratios)
    sizing = flash_sizing(tmp_path, speculate=speculate, kv_cache_tokens=tokens, max_num_seqs=1)
    limits, _ = sizing.fit(memory := sizing.memory(torch.bfloat16))
    assert limits.context == tokens
    assert least < limits.blocks * memory.block + memory.row < 1.1 * least


def test_the_sizing_is_what_is_allocated(predicting_v4):
    loaded = Driver(predicting_v4, speculate="mtp").loaded
    runner, limits, memory = loaded.runner, loaded.limits, loaded.memory
    assert runner.pages.block_bytes == memory.block
    rows = runner.caches.rows.nbytes + runner.drafts.caches.rows.nbytes
    assert rows == (limits.rows + 1) * memory.row


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"engram_layer_ids": [1], "kv_source_layer_ids": [2]}, "without engram_layer_ids, kv_sou"),
        ({"index_source_layer_ids": [1]}, "without index_source_layer_ids"),
        ({"compress_ratios": [0, 2, 1]}, "compress_ratios of (0, 4, 128), not 2"),
        ({"compress_ratios": [0, 4]}, "compress_ratios must list a ratio for each of its 3 layers"),
        ({"compress_ratios": 4}, "compress_ratios must list"),
        ({"model_type": "deepseek_v41"}, "architecture 'deepseek_v41'"),
        ({"expert_dtype": "int4"}, "expert_dtype 'fp4' or 'fp8', not 'int4'"),
        ({"scoring_func": "softmax"}, "scoring_func 'sqrtsoftplus', not 'softmax'"),
        ({"n_group": 4, "topk_group": 2}, "topk_group 4, not 2"),
        ({"n_shared_experts": 2}, "n_shared_experts 1, not 2"),
        ({"num_key_value_heads": 2}, "num_key_value_heads 1, not 2"),
        ({"swiglu_limit": 0.0}, "swiglu_limit is not above 0"),
        ({"o_groups": 4}, "6 attention heads don't divide into 4 o_groups"),
        ({"hc_mult": 64}, "hc_mult of 64, but cpu-"),
        ({"hc_sinkhorn_iters": 0}, "`iterations` is below 1"),
        ({"index_head_dim": 8}, "index_head_dim must be even, and at least 10"),
        ({"layer_types": ["sliding_attention"] * 3}, "has layers.1.attn.compressor.ape, but"),
        ({"mlp_layer_types": ["moe"] * 3}, "no tensor layers.0.ffn.gate.bias"),
        ({"num_hidden_layers": 2}, "but its config has 2 layers"),
    ],
    ids=str,
)
def test_a_config_that_does_not_fit_is_refused_by_name(tiny, tmp_path, config, words):
    assert words in refusal(copy_of(tiny("deepseek-v4"), tmp_path, **config))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t[TABLE][5].fill_(12), "tid2eid holds 12, but must be from 0 to 11"),
        (lambda t: t[TABLE][5].fill_(-1), "tid2eid holds -1"),
        (lambda t: t.update({TABLE: t[TABLE].float()}), "float32, but must be int32 or int64"),
        (lambda t: t.update({TABLE[6:]: t[TABLE].clone()}), "which name one tensor"),
    ],
    ids=["too high", "negative", "floats", "twice"],
)
def test_a_broken_routing_table_is_refused(tiny, tmp_path, change, words):
    edit_tensors(copy_of(tiny("deepseek-v4"), tmp_path) / "model.safetensors", change)
    assert words in refusal(tmp_path)


def test_settings_that_it_can_not_take_are_refused(tiny, predicting_v4, tmp_path):
    dspark = copy_of(predicting_v4, tmp_path, dspark_block_size=5)
    for folder, settings, words in (
        (dspark, {"speculate": "mtp"}, "has no multi-token-prediction layer"),
        (tiny("deepseek-v4"), {"speculate": "mtp"}, "has no multi-token-prediction layer"),
        (dspark, {"kv_cache_dtype": "int8"}, "compressed attention, whose cache is always 16-bit"),
        (tiny(), {"speculate": "draft", "draft_model": dspark}, "recurrent layers or compressors"),
    ):
        with pytest.raises(StartupError, match=words):
            Driver(folder, **settings)


def test_random_weights_need_only_the_config(tiny, tmp_path):
    (copy_of(tiny("deepseek-v4"), tmp_path) / "model.safetensors").unlink()
    engine = Drafting(tmp_path, load_format="random", speculate="mtp")
    assert len(engine.run(request(1, temperature=1.0))["r1"][0]) == 20
