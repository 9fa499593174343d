"""Hyper-connections, against the reference kernels."""

import pytest
import torch

from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.interface import CaptureError
from tailrace.kernels.streams import Connection
from tests.gpu.test_parity import REFERENCE, assert_close, get, put
from tests.support.batches import randn, same_bits


def read(kernels, streams, n, writes=True, iterations=3, eps=1e-3):
    rows, (tokens, width) = (2 + n) * n if writes else n, streams.shape
    parameters = randn(rows, width, seed=1) * width**-0.5, randn(rows, seed=2) + 2, randn(rows)
    rule = Connection(*(put(kernels, x, torch.float32) for x in parameters), 0.1, eps, iterations)
    out, gates = (
        put(kernels, torch.full((tokens, size), 7), torch.float32)
        for size in (width // n, n + n * n)
    )
    kernels.read_streams(out, gates if writes else None, put(kernels, streams, torch.float32), rule)
    return get(kernels, out), get(kernels, gates)


@pytest.fixture
def kernels(device):
    """Streams are float32 whatever the activations' type."""
    return GpuKernels(device, torch.float16, deterministic=False)


@pytest.mark.parametrize(
    ("n", "hidden", "options"),
    [
        (4, 530, {"iterations": 20}),
        (4, 40, {"writes": False}),
        (3, 21, {"eps": 0}),
        (1, 40, {}),
        (8, 10, {"iterations": 1}),
    ],
    ids=str,
)
def test_reading_streams(kernels, n, hidden, options):
    kernels.reserve(3, 1, 1)
    results = (read(k, randn(3, n * hidden) * 2, n, **options) for k in (kernels, REFERENCE))
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs, torch.float32, roundings=2)


def test_a_token_has_the_same_bits_in_any_tile_or_slice_of_a_step(kernels, monkeypatch):
    monkeypatch.setattr("tailrace.kernels.gpu.connections._MOST_SUMS", 33 * 2 * 9)
    kernels.reserve(35, 1, 1)
    streams = randn(35, 2 * 300)
    for crowded, few in zip(read(kernels, streams, 2), read(kernels, streams[31:], 2), strict=True):
        assert same_bits(crowded[31:], few)


def test_reading_needs_scratch(kernels):
    with pytest.raises(CaptureError, match="no scratch was reserved for hyper-connections"):
        read(kernels, randn(1, 8), 2)


@pytest.mark.parametrize(("n", "hidden"), [(4, 530), (3, 21)])
def test_writing_streams(kernels, dtype, n, hidden):
    def run(k):
        streams, gates = (put(k, randn(3, w), torch.float32) for w in (n * hidden, n + n * n))
        k.write_streams(streams, put(k, randn(3, hidden, seed=1), dtype), gates)
        return get(k, streams)

    assert_close(run(kernels), run(REFERENCE), torch.float32)
