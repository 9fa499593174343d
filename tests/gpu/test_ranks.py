"""The GPU's kernels, graphs and self-check on two ranks. gloo stands in for NCCL."""

import threading

import numpy
import pytest

from tailrace.engine.runner import selfcheck
from tests.support.devices import InterpretedDevice
from tests.support.engines import Driver, request
from tests.support.packages import RELEASED
from tests.support.ranks import ranked

pytestmark = pytest.mark.timeout(900)

_INTERPRETER = threading.Lock()


class ImmediateQueue:
    """Runs work as it is queued. The ranks are threads, and take turns at the interpreter."""

    def append(self, work):
        with _INTERPRETER:
            work[1]()

    def extend(self, works):
        for work in works:
            self.append(work)


class ImmediateDevice(InterpretedDevice):
    """Defers nothing, so kernels and a collective's torch ops run in order, as on one stream."""

    def __init__(self):
        super().__init__()
        self.queue = self._sink = ImmediateQueue()

    def free_memory(self):
        return 1 << 30


def test_two_ranks_pass_the_self_check_and_compile_nothing_late(monkeypatch):
    monkeypatch.setattr(selfcheck, "_REQUESTS", [(2, 1, selfcheck._REQUESTS[1][2])])
    package, asked = RELEASED / "v1-experts", request(1, 5, 2)
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 3, "max_model_len": 32}
    with ranked(package, 2, 2, differs=lambda _: {"gpu": ImmediateDevice()}, **sizes) as driver:
        _, ours = driver.run(asked)["r1"]
        assert driver.runner.eager_steps == 0
    _, expected = Driver(package, package_activations="a16").run(asked)["r1"]
    assert abs(numpy.frombuffer(ours[0], "f4") - numpy.frombuffer(expected[0], "f4")).mean() < 0.05
