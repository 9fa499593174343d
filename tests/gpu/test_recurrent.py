"""Short convolutions, gated delta nets and Mamba-2, against the reference kernels."""

from dataclasses import fields, replace

import pytest
import torch

from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.gpu.checked import CheckedKernels, MismatchError
from tailrace.kernels.interface import PADDING_ROW
from tailrace.kernels.recurrent import Convolution, DeltaRule, StateSpace
from tests.gpu.test_parity import REFERENCE, assert_close, get, put, sliced
from tests.support.batches import Sequences, randn, same_bits

ROWS, LENGTH = 3, 16


def rates(heads):
    return randn(heads, seed=1).exp(), randn(heads, seed=2) * 2 - 2


# Each is an op and its parameters. No size is a power of two, and keys of 130 divide a head's
# values between two programs.
CASES = {
    "four taps": ("convolve", Convolution(randn(4, 300), randn(300, seed=1), silu=True)),
    "three taps": ("convolve", Convolution(randn(3, 21), None, silu=False)),
    "delta net": ("delta_rule", DeltaRule(2, 4, 12, 10, *rates(4))),
    "wide delta net": ("delta_rule", DeltaRule(1, 1, 130, 11, *rates(1))),
    "Mamba-2": ("scan", StateSpace(2, 4, 12, 10, *rates(4), randn(4), (0.01, 1.5))),
    "wide Mamba-2": ("scan", StateSpace(1, 1, 130, 11, *rates(1), randn(1), (0, torch.inf))),
}
EACH_OP = ["four taps", "delta net", "Mamba-2"]


def sizes_of(rule):
    """The widths of the input, the gates, the output and the state."""
    match rule:
        case Convolution(weight):
            return weight.shape[1], 0, weight.shape[1], weight[1:].numel()
        case DeltaRule(groups, heads, keys, values):
            gates = 2 * heads
        case StateSpace(groups, heads, keys, values):
            gates = heads
    return 2 * groups * keys + heads * values, gates, heads * values, heads * keys * values


class Layer:
    """One layer's kernel, whose rows start as NaN. Inputs depend only on row and position."""

    def __init__(self, kernels, dtype, case, ops=None):
        self.kernels, self._dtype, (op, rule) = kernels, dtype, CASES[case]
        self._op, self._sizes = getattr(ops or kernels, op), sizes_of(rule)
        tensors = {f.name: x for f in fields(rule) if torch.is_tensor(x := getattr(rule, f.name))}
        moved = {name: put(kernels, x, torch.float32) for name, x in tensors.items()}
        self._rule, self.sequences = replace(rule, **moved), Sequences(kernels, ROWS, LENGTH)
        unwritten = torch.full((1 + ROWS, self._sizes[3]), torch.nan)
        self.state = sliced(kernels, unwritten, torch.float32)
        self.outputs = torch.zeros(1 + ROWS, LENGTH, self._sizes[2])

    def batch(self, counts, padding=0):
        tokens = {row: [0] * count for row, count in counts.items()}
        return self.sequences.step(tokens, padding=padding, sampled=False)

    def launch(self, batch, write=True, keep=True):
        k, (width, gates, outputs, _) = self.kernels, self._sizes
        at = get(k, batch.rows), get(k, batch.positions)
        inputs = [sliced(k, randn(1 + ROWS, LENGTH, width)[at].to(self._dtype))]
        if gates:
            inputs.append(sliced(k, randn(1 + ROWS, LENGTH, gates, seed=3)[at] * 3, torch.float32))
        out = sliced(k, torch.full((len(at[0]), outputs), torch.nan)) if write else None
        self._op(out, *inputs, self.state, self._rule, batch, keep)
        k.synchronize()
        if write:
            self.outputs[at] = out.cpu().float()

    def run(self, *steps, padding=0):
        for counts in steps:
            self.launch(self.batch(counts, padding))
        return self


@pytest.mark.parametrize("case", CASES)
def test_ragged_steps_with_padding_match_the_reference(kernels, dtype, case):
    steps = {2: 1, 1: 9, 3: 2}, {3: 1, 2: 1}, {1: 2, 2: 4}
    ours, theirs = (Layer(k, dtype, case).run(*steps, padding=2) for k in (kernels, REFERENCE))
    assert_close(ours.outputs, theirs.outputs, dtype)
    assert_close(ours.state[1:].cpu(), theirs.state[1:], torch.float32)
    assert ours.state[PADDING_ROW].isnan().all()
    assert not ours.outputs[PADDING_ROW].any()


@pytest.mark.parametrize("case", EACH_OP)
def test_chunks_neighbours_and_rejected_drafts_change_no_bit(kernels, dtype, case):
    whole = Layer(kernels, dtype, case).run({1: 11})
    layer = Layer(kernels, dtype, case).run({2: 1, 1: 1}, {1: 2, 3: 1})
    length = 3
    for drafted, kept in [(4, 1), (3, 0), (2, 2), (5, 4)]:
        batch, before = layer.batch({1: drafted, 2: 1}), layer.state.clone()
        layer.launch(batch, keep=False)
        assert same_bits(layer.state, before)
        kernels.upload(batch.state.lengths, 1, [length := length + kept])
        layer.launch(batch, write=False)
    layer.run({1: 1})
    assert same_bits(layer.outputs[1], whole.outputs[1])
    assert same_bits(layer.state[1], whole.state[1])
    assert kernels.variants == 1 + (2 if case == "four taps" else 1)  # With `prepare`.


def test_a_run_that_is_longer_than_one_search_for_its_end(device, monkeypatch):
    monkeypatch.setattr("tailrace.kernels.gpu.recurrence._TILE_SEARCH", 4)
    ours, theirs = (
        Layer(k, torch.float32, "wide Mamba-2").run({1: 9, 2: 5, 3: 7})
        for k in (GpuKernels(device, torch.float32, False), REFERENCE)
    )
    assert_close(ours.outputs, theirs.outputs, torch.float32)


@pytest.mark.parametrize("case", EACH_OP)
@pytest.mark.parametrize("skipped", ["outputs", "state"])
def test_the_self_check_names_a_kernel_that_skips_part_of_its_work(
    device, monkeypatch, case, skipped
):
    kernels, op = GpuKernels(device, torch.bfloat16, False), CASES[case][0]
    checked, right = CheckedKernels(kernels, {}, 1 + ROWS, captured=False), getattr(kernels, op)
    layer = Layer(kernels, torch.bfloat16, case, checked).run({1: 2}, padding=1)

    def wrong(out, *arguments):
        right(out if skipped == "state" else None, *arguments[:-1], skipped != "state")

    monkeypatch.setattr(kernels, op, wrong)
    with pytest.raises(MismatchError, match=f"the {op} kernel differs"):
        layer.run({1: 1})
