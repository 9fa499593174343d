"""A fake CUDA device that takes no time, so that all the time of a step is the host's."""

from types import SimpleNamespace
from unittest import mock

import torch

_PASSED = SimpleNamespace(query=lambda: True, elapsed_time=lambda _: 0.0)


class _Graph:
    def __init__(self):
        self.nodes = {"kernel": 1}

    def replay(self):
        pass


class InstantDevice:
    """Copies at once and runs no kernel, so every sample is token 0. Load it `unchecked`."""

    name = "a GPU that takes no time"
    place = torch.device("cpu")
    multiprocessors = 132
    capability = 90

    def launch(self, kernel, grid, arguments, constants):
        return kernel.fn.__name__

    def multiply(self, out, x, weight, bias):
        pass

    multiply_unsplit = multiply

    def pinned(self, size):
        return torch.zeros(size, dtype=torch.uint8)

    def copy(self, to, source):
        to.copy_(source, non_blocking=True)

    def event(self):
        return _PASSED

    def wait(self, event):
        pass

    def capture(self, region):
        region()
        return _Graph()

    def free_memory(self):
        return 8 << 30


def unchecked():
    """Skips the self-check at start, which a device that computes nothing would fail."""
    return mock.patch("tailrace.engine.runner.selfcheck.self_check")
