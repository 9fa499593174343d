"""Each family against transformers in float32."""

import random

import pytest
import torch

from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.reference.backend import ReferenceKernels
from tests.support.checkpoints import KINDS, VOCAB, save_tiny
from tests.support.engines import Driver, request, scorer
from tests.support.kernel_sets import matrix
from tests.support.oracles import (
    Choices,
    FullPrecisionKernels,
    HalfPrecisionCache,
    divergences,
    load_oracle,
)

TOKENS = random.Random(0).choices(range(VOCAB), k=200)
ONE_OF_EACH = [kind for kind in KINDS if not kind.startswith(("rope-", "llama-", "gpt2-"))]


def assert_matches_transformers(folder, kernels, oracle_folder=None, tokens=TOKENS):
    oracle = load_oracle(oracle_folder or folder)
    choices = Choices(kernels)
    ours = scorer(folder, kernels, context=max(512, len(tokens)))(tokens)
    with choices.favoured():
        exact = oracle(torch.tensor([tokens])).logits[0]
    with choices.favoured():
        rounded = oracle(torch.tensor([tokens]), cache=HalfPrecisionCache(oracle.config)).logits[0]
    assert divergences(exact, ours).mean() < 1e-5
    # Logits spread by about 1.3. With the same cache, only keys on a rounding boundary differ.
    torch.testing.assert_close(ours, rounded, atol=0.004, rtol=0)


@pytest.mark.parametrize(
    ("set_name", "kind"),
    matrix(KINDS, ["llama", "gpt2", "glm5", "qwen3.5", "nemotron-h", "deepseek-v4"]),
)
def test_logits_match_transformers(tiny, set_name, kind):
    assert_matches_transformers(tiny(kind), CpuKernels(set_name, 3))


@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_kernels_match_transformers(tiny, kind):
    assert_matches_transformers(tiny(kind), ReferenceKernels())


@pytest.mark.parametrize("kind", KINDS)
def test_with_a_float32_cache_every_logit_matches_transformers(tiny, kind):
    with torch.no_grad():
        exact = load_oracle(tiny(kind))(torch.tensor([TOKENS])).logits[0]
    ours = scorer(tiny(kind), FullPrecisionKernels())(TOKENS)
    torch.testing.assert_close(ours, exact, atol=2e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("set_name", "kind"), matrix(["qwen2", "gpt2", "granitemoe", "deepseek-v3"], ["qwen2"])
)
def test_sharded_16_bit_checkpoints_match_transformers(tmp_path, set_name, kind, dtype):
    save_tiny(tmp_path, kind, dtype, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_matches_transformers(tmp_path, CpuKernels(set_name, 3))


@pytest.mark.parametrize(
    "kind",
    [
        *("llama", "qwen3", "gpt2", "granitemoe", "deepseek-v3", "glm5"),
        *("qwen3.5", "gemma4", "gpt-oss", "lfm2", "granite4-moe", "olmo3", "ministral3"),
    ],
)
def test_greedy_generation_matches_transformers(tiny, kind):
    asked = request(1, prompt=45, max_tokens=40)
    oracle = load_oracle(tiny(kind))
    prompt = torch.tensor([asked.prompt])
    expected = oracle.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=40, eos_token_id=None
    )
    # With an indexer, every token of every layer has near-ties for the fp16 cache to turn.
    unrounded = {"kernels": FullPrecisionKernels(), "graphs": "off"} if kind == "glm5" else {}
    tokens, _ = Driver(tiny(kind), max_num_batched_tokens=16, **unrounded).run(asked)[asked.id]
    assert tokens == expected[0, 45:].tolist()


@pytest.mark.parametrize(("set_name", "kind"), matrix(ONE_OF_EACH, ["deepseek-v3"]))
def test_int8_stays_near_transformers(tiny, set_name, kind):
    choices = Choices(kernels := CpuKernels(set_name, 3))
    ours = scorer(tiny(kind), kernels, int8=True)(TOKENS)
    oracle = load_oracle(tiny(kind))
    with choices.favoured(near=0.5):
        exact = oracle(torch.tensor([TOKENS])).logits[0]
    assert 1e-5 < divergences(exact, ours).mean() < 0.005


def test_a_choice_that_is_no_near_tie_fails_the_comparison(tiny):
    class Recent(ReferenceKernels):
        def index(self, out, queries, gains, keys, batch):
            super().index(out, queries, gains, keys, batch)
            out[:, -1] = batch.positions  # In place of the latest position that it chose.

    with pytest.raises(AssertionError):
        assert_matches_transformers(tiny("glm5"), Recent())
