from dataclasses import dataclass, replace

import pytest
import torch

from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.recurrent import Convolution, DeltaRule, StateSpace
from tailrace.kernels.reference.backend import ReferenceKernels
from tests.support.batches import Sequences, randn, same_bits

LENGTH, ROWS = 40, 4
RAGGED = [{1: 17, 2: 1, 3: 2}, {3: 1, 1: 1, 2: 30}, {1: 1, 2: 1, 3: 1, 4: 1}, {1: 21}]


@dataclass
class Layer:
    kernel: str
    parameters: object
    inputs: list[int]  # The width of each.
    outputs: int
    state: int


def convolution(taps, channels, biased, silu):
    conv = Convolution(randn(taps, channels), randn(channels, seed=1) if biased else None, silu)
    return Layer("convolve", conv, [channels], channels, (taps - 1) * channels)


def delta_net(key_heads, heads, key_dim, value_dim):
    rates, biases = randn(heads).exp() / 8, randn(heads, seed=1)
    rule, values = DeltaRule(key_heads, heads, key_dim, value_dim, rates, biases), heads * value_dim
    inputs = [2 * key_heads * key_dim + values, 2 * heads]
    return Layer("delta_rule", rule, inputs, values, key_dim * values)


def mamba(groups, heads, state_dim, head_dim, limits=(0.0, torch.inf)):
    by_head = randn(heads).exp() / 8, randn(heads, seed=1), randn(heads, seed=2)
    space, values = (
        StateSpace(groups, heads, state_dim, head_dim, *by_head, limits),
        heads * head_dim,
    )
    inputs = [values + 2 * groups * state_dim, heads]
    return Layer("scan", space, inputs, values, state_dim * values)


LAYERS = {
    "convolution": convolution(4, 1061, True, True),
    "one tap": convolution(1, 5, False, True),
    "eight taps": convolution(8, 32, False, False),
    "delta net": delta_net(2, 4, 128, 64),
    "odd delta net": delta_net(7, 21, 5, 43),
    "deep delta net": delta_net(1, 1, 256, 24),
    "mamba": mamba(2, 4, 128, 80),
    "odd mamba": mamba(1, 19, 7, 3, (0.2, 1.5)),
}
layers = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


class Requests:
    """Runs a layer over column slices. What surrounds them, and every new state, is NaN."""

    def __init__(self, kernels, layer):
        self.kernels, self.layer = kernels, layer
        self.sequences = Sequences(kernels, ROWS, LENGTH)
        self.inputs = [randn(ROWS + 1, LENGTH, n, seed=n) * 2 for n in layer.inputs]
        self.outputs = torch.zeros(ROWS + 1, LENGTH, layer.outputs)
        self.memory = torch.full((ROWS + 1, layer.state // 16 * 16 + 32), torch.nan)
        self.state = self.memory[:, 16 : 16 + layer.state]

    def stage(self, step, padding=0):
        batch = self.sequences.step({row: [0] * n for row, n in step.items()}, padding=padding)
        widths = [self.layer.outputs, *self.layer.inputs]
        wide = [torch.full((len(batch.rows), width + 3), torch.nan) for width in widths]
        for buffer, values in zip(wide[1:], self.inputs, strict=True):
            buffer[:, 1:-2] = values[batch.rows, batch.positions]
        return batch, wide

    def launch(self, batch, wide, write=True, keep=True):
        out, *inputs = (buffer[:, 1:-2] for buffer in wide)
        kernel = getattr(self.kernels, self.layer.kernel)
        kernel(out if write else None, *inputs, self.state, self.layer.parameters, batch, keep)

    def collect(self, batch, wide):
        assert wide[0][:, [0, -2, -1]].isnan().all()
        assert self.memory[:, :16].isnan().all()
        assert self.memory[:, 16 + self.layer.state :].isnan().all()
        self.outputs[batch.rows, batch.positions] = wide[0][:, 1:-2]

    def run(self, steps, padding=0):
        for step in steps:
            staged = self.stage(step, padding)
            self.launch(*staged)
            self.collect(*staged)
        return self


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=5e-6 * float(theirs.abs().max()))


def assert_same_first_row(ours, theirs):
    assert same_bits(ours.outputs[1], theirs.outputs[1])
    assert same_bits(ours.memory[1], theirs.memory[1])


@layers
def test_ragged_steps_match_the_reference(kernels, layer):
    ours, theirs = (Requests(k, layer).run(RAGGED) for k in (kernels, ReferenceKernels()))
    assert_close(ours.outputs, theirs.outputs)


@pytest.mark.parametrize("name", ["odd delta net", "odd mamba"])
def test_extreme_gates_match_the_reference(kernels, name):
    layer = LAYERS[name]
    if name == "odd mamba":
        layer = replace(layer, parameters=replace(layer.parameters, step_limits=(0.0, torch.inf)))
    sides = [Requests(k, layer) for k in (kernels, ReferenceKernels())]
    for side in sides:
        side.inputs[1] *= torch.logspace(0, 3, LENGTH)[:, None]
        side.inputs[0][:, 3] = 0
    assert_close(*(side.run(RAGGED).outputs for side in sides))


@layers
def test_a_tokens_bits_ignore_chunks_neighbours_and_threads(kernels, kernel_set, layer):
    whole = Requests(CpuKernels(kernel_set, 1), layer).run([{1: LENGTH}])
    assert_same_first_row(Requests(kernels, layer).run([{1: 1}] * LENGTH), whole)
    crowded = [{2: 5, 1: size, 3: 1} for size in (2, 7, 1, 3, 27)]
    assert_same_first_row(Requests(kernels, layer).run(crowded), whole)


@layers
@pytest.mark.parametrize("together", [False, True], ids=["write then keep", "one call"])
def test_rejected_drafts_leave_no_trace(kernels, layer, together):
    requests = Requests(kernels, layer)
    for tokens, rejected in ((3, 2), (4, 0), (5, 3), (2, 2), (4, 1), (30, 0)):
        batch, wide = requests.stage({2: 1, 1: tokens})
        for buffer in wide[1:]:
            buffer[len(buffer) - rejected :] *= -3
        if not together:
            before = requests.memory.clone()
            requests.launch(batch, wide, keep=False)
            assert same_bits(requests.memory, before)
        batch.state.lengths[1] -= rejected
        requests.launch(batch, wide, write=together)
        requests.collect(batch, wide)
    assert_same_first_row(requests, Requests(kernels, layer).run([{1: LENGTH}]))


@layers
def test_another_kernel_set_can_continue_from_a_state(kernels, layer):
    """Prefill and decode workers may have different processors."""
    requests = Requests(CpuKernels("portable", 1), layer).run(RAGGED[:2])
    requests.kernels = kernels
    assert_close(requests.run(RAGGED[2:]).outputs, Requests(kernels, layer).run(RAGGED).outputs)


@layers
def test_padding_gets_zeros_and_changes_no_state(kernels, layer):
    requests = Requests(kernels, layer)
    requests.outputs[0, 0] = 1
    requests.run([{1: 1, 2: 1}], padding=2)
    assert not requests.outputs[0].any()
    assert requests.memory[[0, 3, 4]].isnan().all()


@pytest.mark.parametrize("name", ["convolution", "delta net", "mamba"])
def test_a_replay_finds_its_runs_anew_and_is_timed(kernels, name):
    steps = [{1: 3, 2: 1}, {2: 2, 3: 1, 1: 1}, {1: 4}]
    requests = Requests(kernels, LAYERS[name])
    batch, wide = requests.stage(steps[0])
    batch = replace(batch, rows=batch.rows.clone(), positions=batch.positions.clone())
    tape = kernels.capture(lambda: requests.launch(batch, wide))
    kernels.profile()
    for step in [None, *steps[1:]]:
        if step:
            now, values = requests.stage(step)
            batch.rows[:], batch.positions[:] = now.rows, now.positions
            for buffer, fresh in zip(wide, values, strict=True):
                buffer[:] = fresh
        tape.replay()
        requests.collect(batch, wide)
    assert [lap for lap, _ in kernels.laps()()].count(LAYERS[name].kernel) == len(steps)
    assert same_bits(requests.outputs, Requests(kernels, LAYERS[name]).run(steps).outputs)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (convolution(9, 4, False, False), "taps 9 is above 8"),
        (delta_net(1, 1, 257, 4), "257 is above 256"),
        (mamba(1, 1, 257, 4), "257 is above 256"),
        (mamba(2, 3, 4, 4), "3 heads can't share 2"),
        (replace(delta_net(1, 1, 4, 4), state=15), "expected a buffer of shape"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(kernels, layer, message):
    with pytest.raises(ValueError, match=message):
        Requests(kernels, layer).run([{1: 1}])
