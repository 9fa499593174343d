"""The CPU's kernels for hyper-connections. `kernels/streams.py` has their formulas."""

from torch import Tensor

from tailrace.kernels.cpu.device import NativeDevice, at_most, expect
from tailrace.kernels.streams import Connection


class HyperConnections(NativeDevice):
    """The part of `CpuKernels` that reads and writes a residual of several streams."""

    def _stream_count(self, streams: Tensor, hidden: int) -> int:
        count = streams.shape[1] // hidden
        at_most("the number of streams", count, self._native.MAX_STREAMS)
        return count

    def read_streams(
        self, out: Tensor, gates: Tensor | None, streams: Tensor, rule: Connection
    ) -> None:
        tokens, hidden = out.shape
        n = self._stream_count(streams, hidden)
        rows = n if gates is None else (2 + n) * n
        if gates is not None:
            expect(gates, tokens, n + n * n)
        expect(rule.scales, rows)
        expect(rule.biases, rows)
        self._device.read_streams(
            *(self._at(out), self._at(gates), self._strided(streams, tokens, n * hidden)),
            *(tokens, n, hidden, self._strided(rule.weight, rows, n * hidden)),
            *(self._at(rule.scales), self._at(rule.biases)),
            *(rule.norm_eps, rule.eps, rule.iterations),
        )

    def write_streams(self, streams: Tensor, delta: Tensor, gates: Tensor) -> None:
        tokens, hidden = delta.shape
        n = self._stream_count(streams, hidden)
        self._device.write_streams(
            self._strided(streams, tokens, n * hidden),
            self._strided(delta, tokens, hidden),
            self._strided(gates, tokens, n + n * n),
            *(tokens, n, hidden),
        )
