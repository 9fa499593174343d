import gc
import weakref

import pytest
import torch

from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.interface import CaptureError
from tests.support.batches import randn

REVERSED = torch.arange(99, -1, -1).int()


def test_a_replay_reads_what_the_buffers_hold_now(kernels):
    x, out = torch.zeros(101, 3), torch.zeros(100, 3)
    tape = kernels.capture(lambda: kernels.select(out, x[1:], REVERSED))
    for seed in range(3):
        x[:] = randn(101, 3, seed=seed)
        tape.replay()
        assert torch.equal(out, x[1:].flip(0))


@pytest.mark.parametrize(
    "op",
    [lambda x: x + 1, lambda x: x.zero_(), lambda x: x[0, 0].item(), lambda x: torch.empty(3)],
    ids=["arithmetic", "in place", "read-back", "allocation"],
)
def test_a_torch_op_during_capture_is_an_error(kernels, op):
    x, out = randn(100, 3), torch.zeros(100, 3)
    with pytest.raises(CaptureError, match="only kernels and views"):
        kernels.capture(lambda: op(x))
    kernels.select(out, x, REVERSED)
    assert torch.equal(out, x.flip(0)), "the failed capture is still recording"


def test_a_tape_keeps_its_buffers_alive(kernels):
    buffers = [torch.zeros(100, 3), randn(100, 3)]
    alive = weakref.ref(buffers[1])
    tape = kernels.capture(lambda: kernels.select(*buffers, REVERSED))
    buffers.clear()
    gc.collect()
    assert alive() is not None
    del tape
    gc.collect()
    assert alive() is None


def test_each_op_sees_all_of_the_last_with_more_threads_than_cores(kernel_set):
    kernels = CpuKernels(kernel_set, threads=9)
    a, b = randn(100, 64), torch.zeros(100, 64)
    shift, start = torch.arange(100).roll(-1).int(), a.clone()
    tape = kernels.capture(lambda: [kernels.select(*p, shift) for p in [(b, a), (a, b)] * 101])
    for _ in range(20):
        tape.replay()
    assert torch.equal(a, start.roll(-20 * 202, 0))
