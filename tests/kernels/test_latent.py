from dataclasses import replace

import pytest
import torch

from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.interface import BLOCK_SIZE, CaptureError, Latents
from tailrace.kernels.reference.backend import ReferenceKernels
from tests.support.batches import Sequences, randn, same_bits

LENGTH = 3300
UNWRITTEN = -7
# Each token's row and position.
ROWS = [1] * 8 + [2] * 4 + [0]
POSITIONS = [0, 1, 11, 12, 47, 48, 49, 200, 31, 32, 1535, LENGTH - 1, 0]


def batch_at(kernels, rows=ROWS, positions=POSITIONS):
    """A batch of just these tokens, and the number of blocks in its cache."""
    sequences = Sequences(kernels, 2, LENGTH)
    rows, positions = torch.tensor([rows, positions]).int()
    batch = replace(sequences.step({1: [0] * len(rows)}), rows=rows, positions=positions)
    return batch, sequences.blocks


def filled(kernels, blocks, width, seed=0):
    return kernels.allocate_slots(blocks, width).copy_(randn(blocks * BLOCK_SIZE, width, seed=seed))


def alone(batch, t):
    names = "tokens", "rows", "positions"
    return replace(batch, **{name: getattr(batch, name)[t : t + 1] for name in names})


def attention_case(kernels, heads, rank, rotary_dim, most):
    batch, blocks = batch_at(kernels)
    cache = Latents(filled(kernels, blocks, rank), filled(kernels, blocks, rotary_dim, seed=1))
    queries = randn(len(ROWS), heads * rank, seed=2), randn(len(ROWS), heads * rotary_dim, seed=3)
    chosen = None
    if most:
        chosen = torch.full((len(ROWS), most), 2**30).int()
        for places, position in zip(chosen, POSITIONS, strict=True):
            places[: position + 1] = randn(position + 1).argsort()[:most].sort().values
    return *queries, cache, 2 * rank**-0.5, chosen, batch


def attend(kernels, plain, *rest):
    out = torch.full((len(plain) + 1, plain.shape[1]), 7.0)
    kernels.attend_latent(out[:-1], plain, *rest)
    assert (out[-1] == 7).all()
    return out[:-1]


def index_case(kernels, heads, dim, whole=False):
    """Whole numbers make every score exact, and many of them equal."""
    batch, blocks = batch_at(kernels)
    kernels.reserve(len(ROWS), 1, 1, LENGTH)
    queries, gains = randn(len(ROWS), heads * dim, seed=1), randn(len(ROWS), heads, seed=2)
    buffers = queries, gains, filled(kernels, blocks, dim)
    return *(buffer.round_() if whole else buffer for buffer in buffers), batch


def index(kernels, most, queries, *rest):
    out = torch.full((len(queries), most), UNWRITTEN).int()
    kernels.index(out, queries, *rest)
    return out


@pytest.mark.parametrize("geometry", [(6, 40, 8), (1, 5, 2), (37, 48, 18), (64, 512, 64)], ids=str)
@pytest.mark.parametrize("most", [None, 50])
def test_attention_matches_the_reference(kernels, geometry, most):
    case = attention_case(kernels, *geometry, most)
    expected = attend(ReferenceKernels(), *case)
    torch.testing.assert_close(attend(kernels, *case), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("heads", "dim"), [(1, 3), (6, 24), (37, 16), (64, 128)])
@pytest.mark.parametrize("most", [1, 48, 2048])
def test_the_index_matches_the_reference_ties_included(kernels, heads, dim, most):
    case = index_case(kernels, heads, dim, whole=True)
    assert torch.equal(index(kernels, most, *case), index(ReferenceKernels(), most, *case))


def test_a_tokens_bits_ignore_the_batch_and_the_threads(kernels, kernel_set):
    one_thread = CpuKernels(kernel_set, 1)
    one_thread.reserve(1, 1, 1, LENGTH)
    queries, gains, keys, batch = index_case(kernels, 37, 24)
    chosen = index(kernels, 60, queries, gains, keys, batch)
    plain, rotary, cache, scale, _, _ = attention_case(kernels, 37, 40, 8, None)
    dense, sparse = (attend(kernels, plain, rotary, cache, scale, c, batch) for c in (None, chosen))
    for t, position in enumerate(POSITIONS):
        own, at = alone(batch, t), slice(t, t + 1)
        assert torch.equal(index(one_thread, 60, queries[at], gains[at], keys, own), chosen[at])
        for out, seen in ((dense, None), (sparse, chosen[at])):
            by_itself = attend(one_thread, plain[at], rotary[at], cache, scale, seen, own)
            assert same_bits(by_itself, out[at])
        assert same_bits(dense[t], sparse[t]) == (position < 60)


@pytest.mark.parametrize("broken", [torch.nan, torch.inf, -torch.inf])
def test_the_index_lists_visible_positions_whatever_the_scores(kernels, broken):
    queries, gains, keys, batch = index_case(kernels, 6, 24)
    queries[::2], gains[1::2, 0] = broken, broken
    lists = index(kernels, 20, queries, gains, keys, batch).tolist()
    for places, position in zip(lists, POSITIONS, strict=True):
        assert places[: position + 1] == sorted(set(places) & set(range(position + 1)))
        assert set(places[position + 1 :]) <= {UNWRITTEN}


def test_a_replay_reads_the_positions_anew(kernels):
    queries, gains, keys, batch = index_case(kernels, 6, 24)
    plain, rotary, cache, scale, chosen, _ = attention_case(kernels, 6, 40, 8, 30)
    out = torch.zeros_like(plain)

    def region():
        kernels.index(chosen, queries, gains, keys, batch)
        kernels.attend_latent(out, plain, rotary, cache, scale, chosen, batch)

    tape, reference = kernels.capture(region), ReferenceKernels()
    for _ in range(2):
        batch.positions[:-1] = batch.positions[:-1].roll(5)
        tape.replay()
        seen = index(reference, 30, queries, gains, keys, batch)
        expected = attend(reference, plain, rotary, cache, scale, seen, batch)
        torch.testing.assert_close(out, expected, atol=2e-5, rtol=0)


def test_what_the_kernels_have_no_room_for_is_refused(kernels):
    case = index_case(kernels, 6, 24)
    kernels.reserve(len(ROWS), 1, 1)
    with pytest.raises(CaptureError, match="reserved"):
        index(kernels, 20, *case)
    with pytest.raises(ValueError, match="257 is above 256"):
        index(kernels, 20, *index_case(kernels, 1, 257))
    with pytest.raises(ValueError, match="642 is above 640"):
        attend(kernels, *attention_case(kernels, 1, 640, 2, None))
