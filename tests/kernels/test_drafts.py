"""Tentative samples, and how they are settled."""

from dataclasses import astuple, replace

import pytest
import torch

from tailrace.kernels.interface import NO_TOKEN, PENALIZED
from tailrace.kernels.reference.backend import ReferenceKernels
from tests.support.batches import Sequences
from tests.support.sampling import adjusted_rows

DEPTHS = 4


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def written_state(batch):
    penalized = batch.state.adjustments & PENALIZED != 0
    return (
        batch.state.lengths.clone(),
        batch.state.last_tokens.clone(),
        batch.tables.counts[penalized],
    )


def drafted(kernels, vocab):
    """A batch whose drafts are their rows' likeliest tokens, some twice, and its logits."""
    logits, admissions, masks = adjusted_rows(vocab, [{}, {}, {"temperature": 0.7}])
    rows = len(admissions)
    kernels.reserve(1, DEPTHS * rows, vocab)
    sequences = Sequences(kernels, rows, DEPTHS, vocab=vocab)
    sequences.admit(admissions, masks)
    likely = logits[:, :vocab].topk(2).indices[:, [0, 1, 0, 0]].tolist()
    tokens = {row: own[: 1 + row % 5] for row, own in enumerate(likely, 1)}
    batch = sequences.step(tokens, pick_all=True, padding=2)
    seeded = torch.Generator().manual_seed(0)
    masks = torch.randint(-(2**31), 2**31, (DEPTHS * (rows + 1), -(-vocab // 32)), generator=seeded)
    tables = replace(batch.tables, masks=masks.int())
    return replace(batch, depths=batch.positions, tables=tables), logits[batch.rows - 1]


@pytest.mark.parametrize("vocab", [20, 259])
@pytest.mark.parametrize("lead", [0, 2])
def test_tentative_samples_match_the_reference_and_write_no_state(kernels, vocab, lead):
    results = []
    for backend in (kernels, ReferenceKernels()):
        batch, logits = drafted(backend, vocab)
        before, out = written_state(batch), torch.zeros_like(batch.tokens)
        backend.sample(out, logits, vocab, replace(batch, lead=lead), False)
        torch.testing.assert_close(written_state(batch), before)
        results.append(out)
    assert torch.equal(*results)


def test_a_replayed_accept_settles_rows_as_the_reference_does(kernels):
    ours, theirs = drafted(kernels, 20)[0], drafted(ReferenceKernels(), 20)[0]
    samples = torch.zeros_like(ours.tokens)
    tape = kernels.capture(lambda: kernels.accept(samples, ours))
    for wrong, every in ((7, 3), (NO_TOKEN, 4), (0, 99)):
        samples[:] = ours.tokens.roll(-1)
        samples[::every] = wrong
        tape.replay()
        ReferenceKernels().accept(samples, theirs)
        torch.testing.assert_close(written_state(ours), written_state(theirs))


def test_an_empty_entry_changes_nothing(kernels):
    results = []
    for backend in (kernels, ReferenceKernels()):
        batch = Sequences(backend, 3, 40).step({1: [5] * 3, 2: [6], 3: [7]})
        batch = replace(batch, entry_rows=ints([2, 1, 3, 0]), starts=ints([0, 0, 5, 5, 5]))
        backend.prepare(batch)
        assert batch.state.lengths.tolist() == [0, 8, 1, 1]
        backend.accept(ints([5, 9, 9, 9, 9]), batch)
        assert batch.state.lengths.tolist() == [0, 5, 1, 1]
        results.append((batch.rows, batch.positions, batch.slots, astuple(batch.state)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
