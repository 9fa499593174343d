"""A request's tokens, and the bits of its logits, depend on nothing but the request."""

import pytest
import torch

from tailrace.kernels.cpu.backend import CpuKernels
from tests.support.checkpoints import save_tiny
from tests.support.engines import Driver, crowd, request
from tests.support.kernel_sets import matrix


def subject():
    return request(7, prompt=101, max_tokens=70, temperature=0.9, top_k=80, top_p=0.95)


DENSE = [("llama", "auto"), ("qwen3", "int8"), ("gpt2", "int8")]
SPARSE = [("qwen3-moe", "int8"), ("deepseek-v3", "auto"), ("glm5", "int8")]


@pytest.fixture(scope="module", params=matrix(DENSE + SPARSE, [DENSE[0], SPARSE[2]]), ids=str)
def driver(request, tiny):
    set_name, (kind, weights) = request.param

    def build(threads=2, **settings):
        return Driver(tiny(kind), CpuKernels(set_name, threads), weights=weights, **settings)

    return build


@pytest.fixture(scope="module")
def alone(driver):
    result = driver(threads=1, graphs="off", prefix_cache=False).run(subject())["r7"]
    assert len(set(result[0])) > 20, "a repetitive reply would hide differences"
    return result


def test_in_a_crowd(driver, alone):
    others = crowd(31)
    assert (
        driver(threads=3, max_num_seqs=32).run(*others[:9], subject(), *others[9:])["r7"] == alone
    )


@pytest.mark.extended_sets
def test_in_a_crowd_with_bfloat16_weights(kernels, tmp_path):
    folder, others = save_tiny(tmp_path, "deepseek-v3", torch.bfloat16), crowd(5)
    by_itself = Driver(folder, kernels, max_num_seqs=1, max_num_batched_tokens=3).run(subject())
    assert Driver(folder, kernels).run(*others, subject())["r7"] == by_itself["r7"]


@pytest.mark.parametrize("budget", [1, 7, 33])
def test_chunked_differently(driver, alone, budget):
    assert driver(max_num_seqs=1, max_num_batched_tokens=budget).run(subject())["r7"] == alone


def test_from_a_warm_cache(driver, alone):
    engine, again = driver(), subject()
    engine.run(subject(), *crowd(3))
    assert engine.run(again)["r7"] == alone
    assert again.timeline.cached_tokens == 96


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_after_preemption(driver, prefix_cache):
    def requests():
        return [request(seed, 30, 150, temperature=1.0) for seed in range(8)]

    pressed = requests()
    cramped = driver(kv_cache_tokens=384, prefix_cache=prefix_cache)
    assert cramped.run(*pressed) == driver().run(*requests())
    assert sum(r.timeline.preemptions > 0 for r in pressed) >= 4


def test_another_seed_gives_other_tokens(tiny):
    first, second = (request(7, temperature=1.0) for _ in range(2))
    second = type(second)("other", second.prompt, 20, request(8, temperature=1.0).sampling)
    results = Driver(tiny()).run(first, second)
    assert results["r7"][0] != results["other"][0]
