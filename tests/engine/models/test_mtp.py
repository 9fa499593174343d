"""The multi-token-prediction layer against transformers' own."""

import itertools

import pytest
import torch

from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.loading.weights import WeightLoader
from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.reference.sampler import gumbel_noise
from tests.engine.loading.test_checkpoints import logits
from tests.engine.models.test_families import TOKENS
from tests.support.batches import Sequences, same_bits
from tests.support.checkpoints import VOCAB
from tests.support.engines import Driver, caches_of, request
from tests.support.kernel_sets import best_kernels
from tests.support.oracles import Choices, FullPrecisionKernels, divergences
from tests.support.predictors import (
    PLAINLY_PREDICTING,
    PREDICTING,
    predict,
    save_pair,
    save_trained,
    tiny_pair,
)


def loader(folder, kernels):
    checkpoint = Checkpoint(str(folder))
    return WeightLoader(checkpoint.tensors(), checkpoint.spec, kernels, "auto", 256)


def drafted_logits(folder, kernels, tokens):
    """Place i scores token i + 2. A prompt comes in two chunks, and then a token at a time."""
    weights, count = loader(folder, kernels), len(tokens) - 1
    model = weights.load()
    predictor = weights.load_predictor(model)
    buffers = model.allocate_buffers(count)
    kernels.reserve(count, 1, model.spec.vocab, 256)
    sides = []
    for shift, decoder in enumerate((model, predictor)):
        sequences = Sequences(kernels, 1, count)
        sides.append((shift, decoder, sequences, caches_of(decoder, sequences)))
    scores = torch.zeros(count, model.spec.vocab)
    for start, end in itertools.pairwise([0, 70, *range(count - 3, count + 1)]):
        for shift, decoder, sequences, caches in sides:
            batch = sequences.step({1: tokens[start + shift : end + shift]}, pick_all=True)
            for attend in decoder.trunk(batch, caches, buffers):
                attend(batch)
        predictor.score(scores[start:end], batch, buffers)
    return scores


@torch.no_grad()
def oracle_logits(model, predictor, tokens):
    tokens = torch.tensor([tokens])
    states = model(tokens[:, :-1], output_hidden_states=True).hidden_states[-1]
    return model.lm_head(predict(predictor, states, tokens[:, 1:]))[0]


@pytest.mark.parametrize(
    "kind", [*PREDICTING, *PLAINLY_PREDICTING, "deepseek-v32", "glm5", "glm4-lite"]
)
def test_the_layer_matches_transformers(tmp_path, kind):
    save_pair(tmp_path, *(pair := tiny_pair(kind)))
    ours = drafted_logits(tmp_path, FullPrecisionKernels(), TOKENS)
    torch.testing.assert_close(ours, oracle_logits(*pair, TOKENS), atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", [*PREDICTING, "qwen3.5-moe"])
def test_the_native_kernels_run_it_too(tmp_path, kind):
    save_pair(tmp_path, *(pair := tiny_pair(kind)))
    choices = Choices(kernels := best_kernels())
    ours = drafted_logits(tmp_path, kernels, TOKENS)
    with choices.favoured():
        assert divergences(oracle_logits(*pair, TOKENS), ours).mean() < 1e-5


@pytest.mark.parametrize("kind", [*PREDICTING, "qwen3.5", "hy3"])
def test_a_model_is_the_same_with_the_layer_or_without(tiny, tmp_path, kind):
    save_pair(tmp_path, *tiny_pair(kind))
    kernels = CpuKernels("portable", 1)
    assert loader(tmp_path, kernels).has_predictor
    assert not loader(tiny(kind), kernels).has_predictor
    assert same_bits(logits(tmp_path), logits(tiny(kind)))


@pytest.mark.parametrize("kind", PREDICTING)
def test_the_trained_layer_guesses_some_tokens_and_misses_others(tmp_path, kind):
    engine = Driver(save_trained(tmp_path, kind), graphs="off")
    for temperature in (0, 1):
        asked = request(3, prompt=40, max_tokens=100, temperature=temperature)
        reply, _ = engine.run(asked)[asked.id]
        scores = drafted_logits(tmp_path, CpuKernels("portable", 1), [*asked.prompt, *reply])[39:-1]
        noise = [gumbel_noise(asked.sampling.stream, 40 + i, VOCAB) for i in range(len(scores))]
        drafts = (scores + temperature * torch.stack(noise)).argmax(1)
        assert 0.5 < (drafts == torch.tensor(reply[1:])).float().mean() < 0.9
        assert len(set(reply)) > 30
