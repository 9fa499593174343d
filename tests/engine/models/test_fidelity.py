"""Real models against transformers in float32, on the language reference that Python ships."""

import functools
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.cpu.sets import EXTENDED_SETS, runnable_sets
from tests.support.engines import scorer
from tests.support.kernel_sets import best_kernels
from tests.support.oracles import divergences
from tests.support.products import Bfloat16Inputs

TOPICS = ("specialnames", "compound", "types")


@functools.lru_cache(maxsize=1)
def oracle(model):
    folder = Checkpoint(model).folder
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chunks = [tokenizer(topics[topic][:4000]).input_ids[:512] for topic in TOPICS]
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return chunks, [network(torch.tensor([c])).logits[0] for c in chunks]


def compare(model, kernels, weights):
    """The mean KL, and the share of positions with the same top token."""
    chunks, expected = oracle(model)
    score = scorer(model, kernels, int8=weights == "int8")
    kl, agreed = [], []
    for ours, theirs in zip(map(score, chunks), expected, strict=True):
        kl.append(divergences(theirs, ours))
        agreed.append(theirs.argmax(1) == ours.argmax(1))
    assert sum(map(len, kl)) >= 1000
    return torch.cat(kl).mean(), torch.cat(agreed).float().mean()


@pytest.fixture
def model(request):
    return request.getfixturevalue(request.param)


def test_rounding_activations_to_bfloat16_keeps_a_real_model_close(real_model, request, note):
    """On the real instructions if the host has them. test_linear.py ties both to the reference."""
    real = [] if request.config.getoption("--emulated") else runnable_sets()
    extended = [CpuKernels(name, 2) for name in real if name in EXTENDED_SETS]
    for kernels in extended or [Bfloat16Inputs()]:
        kl, agreed = compare(real_model, kernels, "auto")
        note(f"{real_model}, bf16 activations, {kernels.name}: KL {kl:.2g}, top token {agreed:.2%}")
        assert kl < 0.002


@pytest.mark.parametrize("weights", ["auto", "int8"])
@pytest.mark.parametrize("model", ["real_model", "distilgpt2"], indirect=True)
def test_real_models_agree_with_transformers(model, weights, note):
    kl, agreed = compare(model, kernels := best_kernels(2), weights)
    note(f"{model}, {weights}, {kernels.name}: KL {kl:.2g}, top token {agreed:.2%}")
    if weights == "int8":
        assert kl <= 0.005
    else:
        assert kl < 1e-3
        assert agreed >= 0.99
