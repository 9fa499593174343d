"""Each family against transformers in float32."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

from tailrace.kernels.reference.backend import ReferenceKernels
from tests.support.checkpoints import KINDS, VOCAB, save_tiny
from tests.support.engines import Driver, request, scorer

TOKENS = random.Random(0).choices(range(VOCAB), k=200)


class HalfPrecisionCache(DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(keys.half().float(), values.half().float(), *args, **kwargs)

    def update_compressed_states(self, keys, *args, **kwargs):
        return super().update_compressed_states(keys.half().float(), *args, **kwargs)


class FullPrecisionKernels(ReferenceKernels):
    def allocate_cache(self, shape, blocks):
        return [cache.float() for cache in super().allocate_cache(shape, blocks)]

    def allocate_slots(self, blocks, width):
        return super().allocate_slots(blocks, width).float()


def assert_matches_transformers(folder, kernels):
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    indexed = hasattr(oracle.config, "index_topk")
    with torch.no_grad():
        exact = oracle(torch.tensor([TOKENS])).logits[0].log_softmax(1)
        cache = HalfPrecisionCache(config=oracle.config if indexed else None)
        rounded = oracle(torch.tensor([TOKENS]), cache=cache).logits[0]
    ours = scorer(folder, kernels)(TOKENS)
    divergences = (exact.exp() * (exact - ours.log_softmax(1))).sum(1)
    # Rounding the cache may turn a near-tie between experts or positions, in the oracle too.
    chooses = hasattr(oracle.config, "num_experts_per_tok")
    assert (divergences.median() if chooses else divergences.mean()) < 1e-5
    # Logits spread by about 1.3. With the same cache, only keys on a rounding boundary differ.
    torch.testing.assert_close(ours, rounded, atol=0.004, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_logits_match_transformers(tiny, kind, kernels):
    assert_matches_transformers(tiny(kind), kernels)


@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_kernels_match_transformers(tiny, kind):
    assert_matches_transformers(tiny(kind), ReferenceKernels())


@pytest.mark.parametrize("kind", KINDS)
def test_with_a_float32_cache_every_logit_matches_transformers(tiny, kind):
    with torch.no_grad():
        exact = AutoModelForCausalLM.from_pretrained(tiny(kind))(torch.tensor([TOKENS])).logits[0]
    ours = scorer(tiny(kind), FullPrecisionKernels())(TOKENS)
    torch.testing.assert_close(ours, exact, atol=2e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "granitemoe", "deepseek-v3"])
def test_sharded_16_bit_checkpoints_match_transformers(tmp_path, kernels, kind, dtype):
    save_tiny(tmp_path, kind, dtype, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_matches_transformers(tmp_path, kernels)


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2", "granitemoe", "glm5"])
def test_greedy_generation_matches_transformers(tiny, kind):
    asked = request(1, prompt=45, max_tokens=40)
    oracle = AutoModelForCausalLM.from_pretrained(tiny(kind))
    prompt = torch.tensor([asked.prompt])
    expected = oracle.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=40, eos_token_id=None
    )
    tokens, _ = Driver(tiny(kind), max_num_batched_tokens=16).run(asked)[asked.id]
    assert tokens == expected[0, 45:].tolist()
