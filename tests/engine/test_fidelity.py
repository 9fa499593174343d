"""Real models against transformers in float32, on the language reference that Python ships."""

import functools
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.kernels.cpu.backend import CpuKernels
from tests.conftest import DISTILGPT2
from tests.support.engines import scorer

TOPICS = ("specialnames", "compound", "types")


@functools.lru_cache(maxsize=1)
def oracle(model):
    folder = Checkpoint(model).folder
    Checkpoint(model).tensors()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chunks = [tokenizer(topics[topic][:4000]).input_ids[:512] for topic in TOPICS]
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return chunks, [network(torch.tensor([c])).logits[0].log_softmax(1) for c in chunks]


@pytest.fixture
def model(request, real_model):
    if request.config.getoption("--emulated-avx512"):
        pytest.skip("too slow on emulated instructions")
    return real_model if request.param == "chat model" else request.param


@pytest.mark.parametrize("weights", ["auto", "int8"])
@pytest.mark.parametrize("model", ["chat model", DISTILGPT2], indirect=True)
def test_real_models_agree_with_transformers(model, weights, kernel_set, note):
    score = scorer(model, CpuKernels(kernel_set, 2), int8=weights == "int8")
    divergences, agreements = [], []
    for chunk, expected in zip(*oracle(model), strict=True):
        ours = score(chunk).log_softmax(1)
        divergences.append((expected.exp() * (expected - ours)).sum(1))
        agreements.append(expected.argmax(1) == ours.argmax(1))
    kl, agreed = torch.cat(divergences), torch.cat(agreements).float().mean()
    note(f"{model}, {weights}, {kernel_set}: KL {kl.mean():.2g}, top token {agreed:.2%}")
    assert len(kl) >= 1000
    if weights == "int8":
        assert kl.mean() <= 0.005
    else:
        assert kl.mean() < 1e-3
        assert agreed >= 0.99
