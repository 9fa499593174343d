"""The kernels of a step that verifies drafts.

Its entries differ in length, and some are empty. Attention takes each token as an entry of its own.
"""

from dataclasses import astuple, replace

import pytest
import torch

from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.gpu.checked import CheckedKernels, MismatchError
from tailrace.kernels.interface import (
    BLOCK_SIZE,
    LAST_TOKEN,
    PADDING_ROW,
    CacheShape,
    Heads,
    Latents,
)
from tests.gpu.test_parity import REFERENCE, assert_close, get, put
from tests.support.batches import Sequences, randn, same_bits, second_cache
from tests.support.sampling import adjusted_rows

DTYPE, LENGTH, MOST = torch.bfloat16, 96, 33
# Tokens already cached, by row. Row 1's drafts cross the end of a block and of a tile of keys.
# Row 3's take it past MOST, the size of the window and of the indexer's list.
PASTS = {1: 62, 2: 1, 3: 31}
ENTRIES = [(3, 4), (PADDING_ROW, 0), (2, 1), (1, 3), (PADDING_ROW, 1), (PADDING_ROW, 0)]


def ints(kernels, values):
    return put(kernels, torch.tensor(values), torch.int32)


def prepared(kernels, batch, entries):
    """`batch` with these (row, tokens) entries instead, and with every token sampled."""
    tokens = [token for _, own in entries for token in own]
    sizes = torch.tensor([0, *(len(own) for _, own in entries)])
    batch = replace(
        batch,
        entry_rows=ints(kernels, [row for row, _ in entries]),
        starts=ints(kernels, sizes.cumsum(0).tolist()),
        tokens=ints(kernels, tokens),
        picks=ints(kernels, range(len(tokens))),
        depths=ints(kernels, [depth for _, own in entries for depth in range(len(own))]),
        **{name: ints(kernels, [-9] * len(tokens)) for name in ("rows", "positions", "slots")},
    )
    kernels.prepare(batch)
    kernels.synchronize()
    return batch


def attention(kernels, op, entries, by_token, most=None):
    """Runs `op` over caches of random values. A token's query depends on its row and position."""
    sequences = Sequences(kernels, 3, LENGTH)
    batch = sequences.step({row: [0] * past for row, past in PASTS.items()})
    batch = prepared(kernels, batch, [(row, [0] * size) for row, size in entries])
    count, at = len(batch.tokens), (batch.rows.cpu(), batch.positions.cpu())
    kernels.reserve(count, 1, 1, LENGTH)
    if by_token:
        batch = replace(batch, entry_rows=batch.rows, starts=ints(kernels, range(count + 1)))

    def given(width, dtype=None):
        return put(kernels, randn(4, LENGTH, width, seed=width)[at].to(DTYPE), dtype)

    def filled(cache):
        return cache.copy_(randn(*cache.shape).to(DTYPE))

    def slots(width):
        return filled(kernels.allocate_slots(sequences.blocks, width))

    out = put(kernels, torch.zeros(count, 4 * 24))
    if op == "attend":
        cache = filled(second_cache(kernels, CacheShape(2, 24), sequences.blocks))
        kernels.attend(out, given(8 * 24), cache, Heads(4, 0.2, most), batch)
        return get(kernels, out), None
    chosen = ints(kernels, [[2**30] * most] * count) if most else None
    if most:
        kernels.index(chosen, given(20 * 16), given(20, torch.float32), slots(16), batch)
    cache = Latents(slots(24), slots(8))
    kernels.attend_latent(out, given(4 * 24), given(4 * 8), cache, 0.2, chosen, batch)
    return get(kernels, out), most and get(kernels, chosen).tolist()


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("most", [None, MOST], ids=["all keys", "a window or an index"])
@pytest.mark.parametrize("op", ["attend", "attend_latent"])
def test_tokens_of_one_row_attend_as_entries_of_their_own(device, op, most, deterministic):
    device.multiprocessors = 18  # Enough to split the keys.
    kernels, whole = GpuKernels(device, DTYPE, deterministic), [e for e in ENTRIES if e[1]]
    out, chosen = attention(kernels, op, ENTRIES, True, most)
    expected, listed = attention(REFERENCE, op, whole, False, most)
    assert chosen == listed
    assert_close(out, expected, DTYPE, roundings=2)
    if deterministic:
        assert same_bits(attention(kernels, op, [(1, 3)], False, most)[0], out[5:8])


@pytest.mark.parametrize(
    ("style", "deterministic"), [({}, False), ({"temperature": 0.3, "min_p": 0.01}, True)], ids=str
)
def test_a_verify_step_leaves_the_references_samples_and_state(device, style, deterministic):
    vocab, sizes = 70, [3, 1, 4, 2, 3, 0, 3, 2]  # Tokens in rows 1 to 8.
    logits, admissions, masks = adjusted_rows(vocab, [style])  # Every mix of adjustments.
    likeliest = logits[:, :vocab].argmax(1).tolist()
    entries = [
        (row, [LAST_TOKEN, *[token] * 3][:size])
        for row, (size, token) in enumerate(zip(sizes, likeliest, strict=True), 1)
    ]
    entries = [*reversed(entries), (PADDING_ROW, []), (PADDING_ROW, [0, 0]), (PADDING_ROW, [])]
    past = BLOCK_SIZE - 2

    def run(k, checked=False):
        sequences = Sequences(k, len(sizes), 2 * BLOCK_SIZE, vocab=vocab)
        sequences.admit(admissions, [replace(mask, until=past + mask.until) for mask in masks])
        batch = sequences.step({row + 1: [0] * past for row in range(len(sizes))})
        k.upload(batch.state.last_tokens, 1, range(11, 19))
        words = (randn(4 * len(batch.state.lengths), 3) * 2**29).int()
        tables = replace(batch.tables, masks=put(k, words, torch.int32))
        batch = prepared(k, replace(batch, tables=tables), entries)
        k.reserve(1, len(batch.picks), vocab)
        out = torch.zeros_like(batch.picks)
        ops = CheckedKernels(k, {}, 1 + len(sizes), captured=False) if checked else k
        picked = put(k, logits[batch.rows.cpu() - 1], torch.float32)
        ops.sample(out, picked, vocab, batch, not style)
        ops.accept(out, batch)
        return get(k, out), batch.tables.counts, astuple(replace(batch, tables=None)), batch

    *ours, batch = run(GpuKernels(device, DTYPE, deterministic), checked=True)
    *theirs, _ = run(REFERENCE)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_device=False)
    kept = (batch.state.lengths[1:] - past).tolist()
    assert max(kept) > 1
    assert kept != sizes


def test_the_self_check_names_an_accept_that_keeps_a_rejected_draft(device, monkeypatch):
    kernels = GpuKernels(device, DTYPE, False)
    batch = prepared(kernels, Sequences(kernels, 1, 8).step({1: [0]}), [(1, [0, 5])])
    monkeypatch.setattr(kernels, "accept", lambda *_: None)
    with pytest.raises(MismatchError, match="in the sampler, the accept kernel"):
        CheckedKernels(kernels, {}, 2, captured=False).accept(ints(kernels, [0, 0]), batch)
