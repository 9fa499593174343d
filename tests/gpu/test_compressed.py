"""DeepSeek-V4's rings, compressors, indexer and attention, against the reference kernels."""

import pytest
import torch

from tailrace.kernels.compressed import Compressor, Entries
from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.gpu.checked import CheckedKernels, MismatchError
from tailrace.kernels.interface import BLOCK_SIZE, PADDING_ROW, Heads
from tests.gpu.test_parity import REFERENCE, assert_close, get, put, sliced
from tests.support.batches import Sequences, randn, same_bits

ROWS, LENGTH = 3, 320
in_float16 = pytest.mark.parametrize("dtype", [torch.float16], ids=str)


def apart(kernels, x, dtype):
    """Like `put`, but the elements of dimension 0 are not adjacent."""
    wider = put(kernels, torch.full((len(x), x[0].numel() + 16), torch.nan), dtype)
    return wider[:, 8:-8].view(x.shape).copy_(x)


def cache_type(dtype):
    return torch.bfloat16 if dtype == torch.bfloat16 else torch.float16


def step(sequences, counts, padding=0):
    tokens = {row: [0] * count for row, count in counts.items()}
    return sequences.step(tokens, padding=padding, sampled=False)


def by_place(kernels, batch, width, seed=0):
    """Inputs that depend only on a token's row and position."""
    at = zip(get(kernels, batch.rows).tolist(), get(kernels, batch.positions).tolist(), strict=True)
    return torch.stack([randn(width, seed=(seed * 9 + row) * LENGTH + p) for row, p in at])


def rope_of(kernels, rotated):
    angles = randn(LENGTH, rotated // 2, seed=5) * 3
    return put(kernels, torch.cat([angles.cos(), angles.sin()], 1), torch.float32)


def assert_close_where_written(actual, expected, dtype, roundings=1):
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_close(actual.nan_to_num(), expected.float().nan_to_num(), dtype, roundings)


@pytest.mark.parametrize(("heads", "dim", "rotated", "inverse"), [(1, 64, 64, 0), (19, 24, 10, 1)])
def test_the_ends_of_heads_rotate(kernels, dtype, heads, dim, rotated, inverse):
    def run(k):
        x, positions = put(k, randn(3, heads * dim).to(dtype)), torch.tensor([8, 0, 3])
        k.rotate_tail(x, dim, rope_of(k, rotated), put(k, positions, torch.int32), bool(inverse))
        return get(k, x)

    assert_close(run(kernels), run(REFERENCE), dtype)


def test_a_ring_keeps_the_finite_ends_of_runs(kernels, dtype):
    def run(k):
        sequences = Sequences(k, ROWS, LENGTH)
        ring = apart(k, torch.full((1 + ROWS, 5, 1030), torch.nan), cache_type(dtype))
        ring[PADDING_ROW] = 0
        for counts in ({1: 3, 2: 1}, {2: 12, 1: 1}):
            x = by_place(k, batch := step(sequences, counts, padding=2), 1030).to(dtype)
            x[:, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
            k.store_recent(ring, put(k, x), batch)
        k.load_recent(out := put(k, torch.zeros_like(x)), ring, batch)
        return get(k, ring), get(k, out).to(dtype)

    assert all(map(same_bits, run(kernels), run(REFERENCE)))


class Pooling:
    """One compressor, whose entries and state start as NaN."""

    def __init__(self, kernels, dtype, stride, overlaps, ops=None):
        self.kernels, self._ops, span = kernels, ops or kernels, 22 * (1 + overlaps)
        floats = (put(kernels, x, torch.float32) for x in (randn(stride, span), randn(22) + 2))
        self._rule = Compressor(stride, *floats, 1e-3, rope_of(kernels, 6))
        self._sequences = Sequences(kernels, ROWS, LENGTH)
        unwritten = torch.full((self._sequences.blocks, -(-BLOCK_SIZE // stride), 22), torch.nan)
        self.entries = Entries(apart(kernels, unwritten, cache_type(dtype)), stride)
        self.state = sliced(kernels, torch.full((1 + ROWS, 3 * span), torch.nan), torch.float32)

    def batch(self, counts, padding=0):
        return step(self._sequences, counts, padding)

    def launch(self, batch, write=True, keep=True):
        k, cache = self.kernels, self.entries if write else None
        x = by_place(k, batch, 2 * self._rule.biases.shape[1]) * 3
        self._ops.compress(cache, sliced(k, x, torch.float32), self.state, self._rule, batch, keep)
        k.synchronize()

    def run(self, *steps, padding=0):
        for counts in steps:
            self.launch(self.batch(counts, padding))
        return self


@in_float16
@pytest.mark.parametrize(("stride", "overlaps"), [(4, True), (3, False), (1, True), (40, False)])
def test_groups_are_pooled_across_ragged_steps(kernels, dtype, stride, overlaps):
    steps = {2: 1, 1: 3 * stride + 2, 3: stride}, {3: 1, 2: 1}, {1: stride, 2: 6, 3: 8}
    ours, theirs = (
        Pooling(k, dtype, stride, overlaps).run(*steps, padding=9) for k in (kernels, REFERENCE)
    )
    assert_close_where_written(ours.entries.memory.cpu(), theirs.entries.memory, dtype)
    empty_as_zero = theirs.state.masked_fill(theirs.state.isneginf(), 0)
    assert_close_where_written(ours.state.cpu(), empty_as_zero, torch.float32)


@in_float16
@pytest.mark.parametrize(("stride", "overlaps"), [(4, True), (5, False)])
def test_chunks_and_rejected_drafts_change_no_bit_of_an_entry(kernels, dtype, stride, overlaps):
    whole = Pooling(kernels, dtype, stride, overlaps).run({1: 31})
    cut, length = Pooling(kernels, dtype, stride, overlaps).run({1: 1}, {1: 2}), 3
    for drafted, kept in [(4, 1), (3, 0), (2, 2), (12, 11), (8, 3)]:
        batch, before = cut.batch({1: drafted}), cut.state.clone()
        cut.launch(batch, keep=False)
        assert same_bits(cut.state, before)
        kernels.upload(batch.state.lengths, 1, [length := length + kept])
        cut.launch(batch, write=False)
    cut.run({1: 10}, {1: 1})
    assert same_bits(cut.entries.memory, whole.entries.memory)
    assert same_bits(cut.state, whole.state)


@in_float16
@pytest.mark.parametrize("skipped", ["entries", "state"])
def test_the_self_check_names_a_compressor_that_skips_work(kernels, dtype, monkeypatch, skipped):
    checked, right = CheckedKernels(kernels, {}, 1 + ROWS, captured=False), kernels.compress
    pooling = Pooling(kernels, dtype, 4, True, checked).run({1: 4}, {1: 3}, padding=1)

    def wrong(cache, *arguments):
        right(cache if skipped == "state" else None, *arguments[:-1], skipped != "state")

    monkeypatch.setattr(kernels, "compress", wrong)
    with pytest.raises(MismatchError, match="the compress kernel differs"):
        pooling.run({1: 1})


def after_prompts(kernels, dtype, lengths, counts, stride, vectors):
    """A step of rows with these `lengths`, and the entries that it sees. The others are NaN."""
    sequences = Sequences(kernels, ROWS, LENGTH)
    step(sequences, lengths)
    batch = step(sequences, counts, padding=2)
    kernels.reserve(len(batch.rows), 1, 1, LENGTH)
    if not stride:
        return batch, None
    memory = torch.full((sequences.blocks, -(-BLOCK_SIZE // stride), vectors.shape[1]), torch.nan)
    table, vectors = get(kernels, batch.state.block_table), vectors.float()
    for row, count in counts.items():
        last = torch.arange(lengths.get(row, 0) + count)[stride - 1 :: stride]
        memory[table[row, last // BLOCK_SIZE], last % BLOCK_SIZE // stride] = vectors[last + row]
    return batch, Entries(apart(kernels, memory, cache_type(dtype)), stride)


@pytest.mark.parametrize(("stride", "most"), [(4, 5), (4, 70), (3, 40), (128, 1)])
def test_the_best_entries_with_ties_to_the_lowest(kernels, dtype, stride, most):
    """Inputs are small whole numbers, so that every score is exact and many tie."""

    def run(k):
        keys, counts = randn(LENGTH, 24, seed=3).round(), {2: 3, 1: 2, 3: 2}
        batch, entries = after_prompts(k, dtype, {1: 302, 2: 1, 3: 22}, counts, stride, keys)
        queries, gains = (by_place(k, batch, n, n).round() for n in (3 * 24, 3))
        out = put(k, torch.full((len(gains), most), -7), torch.int32)
        k.index_entries(out, put(k, queries), put(k, gains, torch.float32), entries, batch)
        return get(k, out)

    assert torch.equal(run(kernels), run(REFERENCE))


def attend(kernels, dtype, geometry, stride, most, lengths, counts, spoiled=False):
    """The ring holds only the keys that the step's first token sees. The rest of it is NaN."""
    k, (count, dim, window), size = kernels, geometry, geometry[2] + 3
    batch, entries = after_prompts(k, dtype, lengths, counts, stride, randn(LENGTH, dim).to(dtype))
    keys = randn(1 + ROWS, LENGTH, dim, seed=1).to(dtype)
    ring = torch.full((1 + ROWS, size, dim), torch.nan)
    if spoiled:
        keys[:, ::5, 0] = torch.inf
    for row, length in lengths.items():
        past = torch.arange(max(0, length + 1 - window), length)
        ring[row, past % size] = keys[row, past].to(cache_type(dtype)).nan_to_num().float()
    chosen, positions = None, get(k, batch.positions)
    if most:
        chosen = torch.full((len(positions), most), 2**30)
        for own, seen in zip(chosen, ((positions + 1) // stride).tolist(), strict=True):
            own[:seen] = randn(seen).argsort()[:most].sort().values
    queries = put(k, by_place(k, batch, count * dim).to(dtype))
    out, keys = torch.zeros_like(queries), put(k, keys[get(k, batch.rows), positions])
    heads = Heads(count, dim**-0.5, window, sinks=put(k, randn(count) * 3, torch.float32))
    ring, chosen = apart(k, ring, cache_type(dtype)), put(k, chosen, torch.int32)
    k.attend_compressed(out, queries, keys, ring, entries, chosen, heads, batch)
    return get(k, out)


CACHES = pytest.mark.parametrize(("stride", "most"), [(None, None), (4, 35), (128, None)])


@CACHES
@pytest.mark.parametrize(
    ("geometry", "counts"),
    [((6, 40, 37), {2: 4, 1: 1, 3: 3}), ((6, 40, 37), {1: 1}), ((35, 512, 128), {1: 1})],
    ids=["ragged", "split", "wide"],
)
def test_attention(kernels, dtype, geometry, counts, stride, most):
    ours, theirs = (
        attend(k, dtype, geometry, stride, most, {1: 270, 3: 126}, counts)
        for k in (kernels, REFERENCE)
    )
    assert_close(ours, theirs, dtype, roundings=3)


@CACHES
def test_a_key_gives_the_same_bits_from_the_step_and_the_ring(
    invariant_kernels, dtype, stride, most
):
    """The first run is longer than the ring."""
    given = invariant_kernels, dtype, (2, 24, 35), stride, most
    alone = attend(*given, {1: 161}, {1: 1})[0]
    for length in (121, 158):
        crowded = attend(*given, {1: length}, {2: 1, 1: 162 - length})
        assert same_bits(crowded[162 - length], alone)


@in_float16
def test_keys_of_the_step_are_clamped_as_the_ring_will_hold_them(kernels, dtype):
    given = dtype, (2, 24, 7), None, None, {1: 9}, {1: 3}
    ours, theirs = (attend(k, *given, spoiled=True) for k in (kernels, REFERENCE))
    assert_close(ours, theirs, dtype)


def test_rows_and_blocks_beyond_the_reach_of_32_bit_offsets(device):
    """Of the 4 GiB, only the pages that are written take any memory on a host."""
    k = GpuKernels(device, torch.float16, False)
    k.reserve(9, 1, 1, BLOCK_SIZE)
    biases, gain = (put(k, x, torch.float32) for x in (randn(4, 16), randn(16)))
    rule, heads = Compressor(4, biases, gain, 1, rope_of(k, 4)), Heads(1, 1, 4, sinks=gain)
    x, pooled = put(k, randn(9, 16)), put(k, randn(9, 32), torch.float32)

    def run(stride):
        memory = torch.empty(2 * stride + 512, dtype=torch.float16, device=device.place)
        ring, keys, state = memory.as_strided((3, 3, 128), (128, stride, 1))
        ring, keys = ring.view(3, 8, 16), Entries(keys.view(3, 8, 16), 4)
        sequences, chosen = Sequences(k, 2, 18), put(k, torch.zeros(9, 2), torch.int32)
        k.upload(step(sequences, {1: 1}).state.block_table[2], 0, [2])
        for _ in range(2):
            batch, out, loaded = step(sequences, {2: 9}), x * 0, x * 0
            k.compress(keys, pooled, state.view(torch.float32), rule, batch, True)
            k.index_entries(chosen, x, pooled[:, :1].abs(), keys, batch)
            k.attend_compressed(out, x, x, ring, keys, chosen, heads, batch)
            k.store_recent(ring, x, batch)
            k.load_recent(loaded, ring, batch)
        return get(k, out), get(k, loaded)

    assert all(map(same_bits, run(2**30), run(512)))
