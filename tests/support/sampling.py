"""Calls a back end's sampler directly."""

import torch

from tests.support.batches import Sequences


def draw(kernels, logits, samplings, vocab=None, greedy=False, positions=1):
    """[positions, rows] tokens."""
    vocab, logits = vocab or logits.shape[1], logits.to(kernels.device)
    kernels.reserve(1, len(logits), vocab)
    sequences = Sequences(kernels, len(samplings), positions, samplings, vocab)
    tokens = torch.zeros(positions, len(samplings), dtype=torch.int32, device=kernels.device)
    for out in tokens:
        batch = sequences.step({row + 1: [0] for row in range(len(samplings))})
        kernels.sample(out, logits, vocab, batch, greedy)
        kernels.synchronize()
        assert torch.equal(batch.state.last_tokens[1:], out.clamp_min(0))
    return tokens.cpu()
