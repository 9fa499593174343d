"""DeepSeek-V4's attention: its rings, its compressor, its indexer and the attention itself."""

from dataclasses import dataclass, replace

import pytest
import torch

from tailrace.kernels.compressed import Compressor, Entries
from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.interface import BLOCK_SIZE, Heads
from tailrace.kernels.reference.backend import ReferenceKernels
from tests.support.batches import Sequences, randn, same_bits

LENGTH, ROWS, UNWRITTEN = 300, 3, -7
RAGGED = [{1: 3, 2: 1}, {2: 130, 1: 1, 3: 6}, {1: 1, 2: 1, 3: 1}, {1: 295}, {3: 9}]


@dataclass(frozen=True)
class Sizes:
    heads: int
    width: int
    rotated: int
    window: int
    stride: int
    overlaps: bool
    most: int | None = None  # The indexer's top-k. It searches the attention's own entries.


SIZES = {
    "flash": Sizes(8, 512, 64, 128, 4, True),
    "indexed": Sizes(37, 40, 10, 40, 4, True, most=20),
    "long groups": Sizes(6, 64, 18, 150, 128, False),
    "odd groups": Sizes(1, 6, 6, 1, 7, True),
    "no groups": Sizes(3, 34, 2, 16, 1, False),
}
each_size = pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)


def rope(rotated, length=LENGTH):
    angles = torch.arange(length)[:, None] * randn(rotated // 2)
    return torch.cat([angles.cos(), angles.sin()], 1)


def padded(count, *shape, dtype=torch.float16):
    """NaN memory, and a view of it whose first dimension is not contiguous."""
    size = torch.Size(shape).numel()
    memory = torch.full((count, size + 256), torch.nan, dtype=dtype)
    return memory, memory[:, 128:-128].view(count, *shape)


class Layer:
    """Runs the kernels as a layer does. Every place that no request has written holds NaN."""

    def __init__(self, kernels, sizes):
        self.kernels, self.sizes, width = kernels, sizes, sizes.width
        self.sequences, span = Sequences(kernels, ROWS, LENGTH), width * (1 + sizes.overlaps)
        kernels.reserve(ROWS * LENGTH, 1, 1, LENGTH)
        widths = sizes.heads * width, width, 2 * span, sizes.heads
        self.inputs = [randn(ROWS + 1, LENGTH, n, seed=i) for i, n in enumerate(widths)]
        self.outputs = torch.zeros(ROWS + 1, LENGTH, sizes.heads * width)
        biases, gain = randn(sizes.stride, span, seed=5) * 3, randn(width, seed=6)
        self.rule = Compressor(sizes.stride, biases, gain, 1e-6, rope(sizes.rotated))
        self.heads = Heads(sizes.heads, 2 * width**-0.5, sizes.window, sinks=randn(sizes.heads) * 3)
        self.memories, (self.ring, entries, self.state) = zip(
            padded(ROWS + 1, sizes.window + 9, width),
            padded(self.sequences.blocks, -(-BLOCK_SIZE // sizes.stride), width),
            padded(ROWS + 1, 3 * span, dtype=torch.float32),
            strict=True,
        )
        self.cache = Entries(entries, sizes.stride)

    def stage(self, step, padding=0):
        batch = self.sequences.step({row: [0] * n for row, n in step.items()}, padding=padding)
        inputs = [values[batch.rows, batch.positions] for values in self.inputs]
        chosen = torch.full((len(batch.rows), self.sizes.most or 0), UNWRITTEN).int()
        return batch, torch.full_like(inputs[0], torch.nan), chosen, *inputs

    def launch(self, batch, out, chosen, queries, keys, unpooled, gains, keep=True):
        k = self.kernels
        k.compress(self.cache, unpooled, self.state, self.rule, batch, keep)
        if self.sizes.most:
            k.index_entries(chosen, queries, gains, self.cache, batch)
        seen = chosen if self.sizes.most else None
        k.attend_compressed(out, queries, keys, self.ring, self.cache, seen, self.heads, batch)
        k.store_recent(self.ring, keys, batch)

    def collect(self, batch, out, *_):
        for memory in self.memories:
            assert torch.cat([memory[:, :128], memory[:, -128:]]).isnan().all()
        self.outputs[batch.rows, batch.positions] = out

    def run(self, steps, padding=0):
        for step in steps:
            staged = self.stage(step, padding)
            self.launch(*staged)
            self.collect(*staged)
        return self


class SharingEntries(ReferenceKernels):
    """Checks the entries that it pools, then goes on with those of `other`.

    An entry on a rounding boundary may land on either side, which would blur the comparison.
    """

    def __init__(self, other):
        self._other = other

    def compress(self, cache, *rest):
        super().compress(cache, *rest)
        ours = self._other.memory.where(~cache.memory.isnan(), torch.nan)
        torch.testing.assert_close(ours, cache.memory, rtol=1e-3, atol=1e-5, equal_nan=True)
        cache.memory[:] = ours


def assert_same_first_row(ours, theirs):
    assert ours.outputs[1].isfinite().all()
    assert same_bits(ours.outputs[1], theirs.outputs[1])
    assert same_bits(ours.state[1], theirs.state[1])


@each_size
def test_ragged_steps_match_the_reference(kernels, sizes):
    ours = Layer(kernels, sizes).run(RAGGED)
    theirs = Layer(SharingEntries(ours.cache), sizes).run(RAGGED)
    torch.testing.assert_close(ours.outputs, theirs.outputs, atol=3e-5, rtol=0)
    assert same_bits(ours.ring, theirs.ring)
    assert same_bits(ours.cache.memory, theirs.cache.memory)


@each_size
def test_a_tokens_bits_ignore_chunks_neighbours_and_threads(kernels, kernel_set, sizes):
    whole = Layer(CpuKernels(kernel_set, 1), sizes).run([{1: LENGTH}])
    crowded = [{2: 5, 1: size, 3: 1} for size in (2, 7, 1, 3, 114, 1, 165)]
    assert_same_first_row(Layer(kernels, sizes).run(crowded + [{1: 1}] * 7), whole)
    pairs = [{1: 254}] + [{1: 2, 2: 1}] * 23
    assert_same_first_row(Layer(kernels, sizes).run(pairs), whole)


@each_size
def test_rejected_drafts_leave_no_trace(kernels, sizes):
    layer = Layer(kernels, sizes)
    for tokens, rejected in ((3, 2), (4, 0), (5, 3), (118, 0), (9, 8), (2, 2), (9, 3), (168, 0)):
        batch, *buffers = layer.stage({2: 1, 1: tokens})
        for buffer in buffers[2:]:
            buffer[len(buffer) - rejected :] *= -3
        before = layer.state.clone()
        layer.launch(batch, *buffers, keep=False)
        assert same_bits(layer.state, before)
        batch.state.lengths[1] -= rejected
        kernels.compress(None, buffers[4], layer.state, layer.rule, batch, True)
        layer.collect(batch, *buffers)
    assert_same_first_row(layer, Layer(kernels, sizes).run([{1: LENGTH}]))


def test_another_kernel_set_can_continue_from_a_state(kernels):
    """Prefill and decode workers may have different processors."""
    layer = Layer(CpuKernels("portable", 1), SIZES["odd groups"]).run(RAGGED[:2])
    expected = Layer(kernels, layer.sizes).run(RAGGED).outputs
    layer.kernels = kernels
    torch.testing.assert_close(layer.run(RAGGED[2:]).outputs, expected, atol=5e-3, rtol=0)


def test_padding_is_finite_and_writes_nothing(kernels):
    layer = Layer(kernels, SIZES["indexed"])
    staged = layer.stage({1: 1}, padding=2)
    layer.launch(*staged)
    assert (staged[0].rows == 0).sum() == 2
    assert staged[1].isfinite().all()
    assert all(memory[0].isnan().all() for memory in layer.memories)


def test_a_replay_reads_its_tokens_anew_and_is_timed(kernels):
    steps = [{1: 30, 2: 1}, *[{2: 2, 3: 1, 1: 28}] * 4, {1: 31}]
    layer = Layer(kernels, SIZES["indexed"])
    batch, *buffers = layer.stage(steps[0])
    batch = replace(batch, rows=batch.rows.clone(), positions=batch.positions.clone())
    tape = kernels.capture(lambda: layer.launch(batch, *buffers))
    kernels.profile()
    for step in [None, *steps[1:]]:
        if step:
            now, *values = layer.stage(step)
            batch.rows[:], batch.positions[:] = now.rows, now.positions
            for buffer, fresh in zip(buffers, values, strict=True):
                buffer[:] = fresh
        tape.replay()
        layer.collect(batch, *buffers)
    names = [name for name, _ in kernels.laps()() if name != "prepare"]
    assert names == ["compress", "index_entries", "attend_compressed", "store_recent"] * len(steps)
    assert same_bits(layer.outputs, Layer(kernels, layer.sizes).run(steps).outputs)


def at_positions(kernels, positions):
    """A batch of lone tokens, which share one row's blocks."""
    sequences = Sequences(kernels, 1, max(positions) + len(positions))
    batch = replace(
        sequences.step({1: [0] * len(positions)}), positions=torch.tensor(positions).int()
    )
    return batch, sequences.blocks


@pytest.mark.parametrize(("heads", "dim"), [(3, 6), (16, 128), (37, 40), (64, 128)])
@pytest.mark.parametrize("tokens", [8, 100], ids=["shared by threads", "a thread each"])
def test_the_index_matches_the_reference_ties_included(kernels, heads, dim, tokens):
    """Whole numbers make every score exact, and many of them equal."""
    positions = [0, 2, 3, 202, 203, 1000, 6147, 13_001, *range(200, 192 + tokens)]
    batch, blocks = at_positions(kernels, positions)
    kernels.reserve(tokens, 1, 1, max(positions) + 1)
    keys = Entries(padded(blocks, 8, dim)[1].copy_(randn(blocks, 8, dim).round()), 4)
    queries, gains = randn(tokens, heads * dim, seed=1).round(), randn(tokens, heads).round()
    ours, theirs = torch.full((2, tokens, 50), UNWRITTEN).int()
    kernels.index_entries(ours, queries, gains, keys, batch)
    ReferenceKernels().index_entries(theirs, queries, gains, keys, batch)
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize("stride", [None, 4], ids=["window only", "entries"])
def test_decoding_deep_in_a_context_matches_the_reference(kernels, heads, stride):
    batch, blocks = at_positions(kernels, [5001])
    cache = Entries(randn(blocks, 8, 512, seed=1).half(), stride) if stride else None
    inputs = randn(1, heads * 512, seed=2), randn(1, 512, seed=3), randn(2, 160, 512).half(), cache
    rule, (ours, theirs) = (
        Heads(heads, 0.2, 128, sinks=randn(heads) * 20),
        torch.zeros(2, 1, heads * 512),
    )
    kernels.attend_compressed(ours, *inputs, None, rule, batch)
    ReferenceKernels().attend_compressed(theirs, *inputs, None, rule, batch)
    torch.testing.assert_close(ours, theirs, atol=5e-5, rtol=0)


@pytest.mark.parametrize(("heads", "dim", "rotated"), [(64, 512, 64), (3, 40, 10), (2, 86, 86)])
@pytest.mark.parametrize("inverse", [False, True])
def test_rotation_matches_the_reference(kernels, heads, dim, rotated, inverse):
    positions = torch.tensor([0, 299, 5, 5, 170, 1, 2, 3, 4]).int()
    ours, theirs = (randn(len(positions), heads * dim) for _ in range(2))
    kernels.rotate_tail(ours, dim, rope(rotated), positions, inverse)
    ReferenceKernels().rotate_tail(theirs, dim, rope(rotated), positions, inverse)
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("width", [38, 16384])
def test_a_ring_keeps_finite_values_of_the_last_positions(kernels, width):
    batch = Sequences(kernels, 2, 40).step({1: [0] * 25, 2: [0] * 3}, padding=1)
    x, results = randn(len(batch.rows), width), []
    x[24, :4] = torch.tensor([torch.nan, torch.inf, -1e9, 1e-7])
    for backend in (kernels, ReferenceKernels()):
        (memory, ring), out = padded(3, 10, width), torch.ones_like(x)
        ring[0] = 0
        backend.store_recent(ring, x, batch)
        backend.load_recent(out, ring, batch)
        results.append((memory, out))
    assert all(map(same_bits, *results))
    assert results[0][1].isfinite().all()


def test_rings_and_entries_may_lie_past_four_gibibytes(kernels):
    near = Layer(kernels, SIZES["indexed"]).run(RAGGED)
    far = Layer(kernels, near.sizes)

    def spread(view):
        """Only the pages that are touched take memory."""
        each = (5 << 30) // (len(view) - 1) // 256 * 256
        memory = torch.empty(len(view), each, dtype=torch.uint8).view(view.dtype)
        return memory[:, : view[0].numel()].view(view.shape).copy_(view)

    far.ring, far.cache = spread(far.ring), Entries(spread(far.cache.memory), 4)
    assert same_bits(far.run(RAGGED).outputs, near.outputs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"width": 514}, "514 is above 512"),
        ({"width": 258}, "258 is above 256"),
        ({"rotated": 42}, "rotated dimensions 42 is above 40"),
        ({"window": 0}, "needs a window"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(kernels, change, message):
    with pytest.raises(ValueError, match=message):
        Layer(kernels, replace(SIZES["indexed"], heads=1, **change)).run([{1: 1}])
