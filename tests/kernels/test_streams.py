import pytest
import torch

from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.reference.backend import ReferenceKernels
from tailrace.kernels.streams import Connection
from tests.support.batches import randn, same_bits

TOKENS = 53
sizes = pytest.mark.parametrize(("n", "hidden"), [(4, 4096), (1, 5), (2, 48), (3, 701), (8, 36)])


def connection(n, hidden, writes=True, iterations=20, scale=1.0):
    rows = (2 + n) * n if writes else n
    weight = randn(rows, n * hidden, seed=1) / (n * hidden) ** 0.5
    return Connection(
        weight, randn(rows, seed=2) * scale, randn(rows, seed=3), 1e-5, 1e-3, iterations
    )


def inputs(n, hidden):
    """The first token is zero, and the next are small enough for the norm's epsilon to show."""
    streams = randn(TOKENS, n * hidden) * torch.logspace(-4, 0, TOKENS)[:, None]
    streams[0] = 0
    return streams, randn(TOKENS, hidden, seed=4)


def advance(kernels, rule, streams, delta):
    """Reads, and then writes if the rule does. A spare row shows a write past a buffer's end."""
    n = streams.shape[1] // delta.shape[1]
    widths = delta.shape[1], n + n * n, streams.shape[1]
    buffers = [torch.full((len(delta) + 1, width), 7.0) for width in widths]
    out, gates, written = (buffer[:-1] for buffer in buffers)
    writes = len(rule.weight) > n
    kernels.read_streams(out, gates if writes else None, written.copy_(streams), rule)
    if writes:
        kernels.write_streams(written, delta, gates)
    assert all((buffer[-1] == 7).all() for buffer in buffers)
    return out, gates, written


@sizes
@pytest.mark.parametrize(("writes", "iterations"), [(True, 20), (True, 1), (True, 2), (False, 20)])
def test_streams_match_the_reference(kernels, n, hidden, writes, iterations):
    case = connection(n, hidden, writes, iterations), *inputs(n, hidden)
    expected = advance(ReferenceKernels(), *case)
    torch.testing.assert_close(advance(kernels, *case), expected, atol=2e-5, rtol=0)


def test_saturated_gates_match_the_reference(kernels):
    case = connection(4, 40, scale=300), *inputs(4, 40)
    expected = advance(ReferenceKernels(), *case)
    torch.testing.assert_close(advance(kernels, *case), expected, atol=1e-3, rtol=0)


@sizes
def test_a_tokens_bits_ignore_the_batch_and_the_threads(kernels, kernel_set, n, hidden):
    rule, (streams, delta) = connection(n, hidden), inputs(n, hidden)
    streams[-4] = torch.nan
    whole = advance(CpuKernels(kernel_set, 1), rule, streams, delta)
    assert [int(part.isnan().any(1).sum()) for part in whole] == [1, 1, 1]
    for own in (
        slice(0, 1),
        slice(17, 18),
        slice(3, 5),
        slice(30, 37),
        slice(1, 49),
        slice(50, 53),
    ):
        parts = advance(kernels, rule, streams[own], delta[own])
        assert all(same_bits(part, every[own]) for part, every in zip(parts, whole, strict=True))


def test_a_replay_reads_the_streams_anew_and_is_timed(kernels):
    rule, (values, delta) = connection(3, 20), inputs(3, 20)
    out, gates, streams = (torch.zeros(TOKENS, width) for width in (20, 12, 60))

    def region():
        kernels.read_streams(out, gates, streams, rule)
        kernels.write_streams(streams, delta, gates)

    tape, expected = kernels.capture(region), advance(kernels, rule, values, delta)
    streams[:] = values
    kernels.profile()
    tape.replay()
    assert all(map(same_bits, (out, gates, streams), expected))
    assert [name for name, _ in kernels.laps()()] == ["read_streams", "write_streams"]


def test_too_many_streams_are_refused(kernels):
    assert kernels.size_limits["hc_mult"] == 8
    with pytest.raises(ValueError, match="streams 9 is above 8"):
        advance(kernels, connection(9, 4), *inputs(9, 4))
