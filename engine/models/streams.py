"""A residual of several streams, which hyper-connections read and write (arXiv 2512.24880)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tailrace.engine.models.activations import Activations, Buffers, named
from tailrace.engine.models.packing import Packer
from tailrace.kernels.interface import Kernels, Norm
from tailrace.kernels.streams import Connection


@dataclass(frozen=True, slots=True)
class Streams:
    """The sizes of a model's hyper-connections, and the passes that use them.

    With streams, the buffer `residual` holds only their weighted sum, on its way to a norm.
    """

    count: int
    hidden: int
    iterations: int  # Of Sinkhorn's normalization.
    eps: float
    final: str  # The name of the connection before the final norm.

    @property
    def width(self) -> int:
        return self.count * self.hidden

    @property
    def buffers(self) -> Buffers:
        """`unit_streams` has each stream divided by its RMS, for an MTP layer."""
        gates = self.count + self.count**2
        buffers = named(torch.float32, streams=self.width, stream_gates=gates)
        return buffers + named(unit_streams=self.width)

    def parameters(self, blocks: int) -> int:
        return (blocks * (2 + self.count) + 1) * self.count * self.width

    def load(self, at: Packer, name: str) -> Connection:
        n = self.count
        sizes = [n] if name == self.final else [n, n, n * n]
        scales = at.read(f"{name}_scale", len(sizes)).cpu().repeat_interleave(torch.tensor(sizes))
        weight = at.floats(at.read(f"{name}_fn", sum(sizes), self.width))
        biases = at.vector(f"{name}_base", sum(sizes))
        return Connection(
            weight, at.floats(scales), biases, at.norms.eps, self.eps, self.iterations
        )

    def each(self, x: Activations) -> tuple[Tensor, ...]:
        return torch.split(x.view(self.buffers).streams, self.hidden, 1)

    def start(self, k: Kernels[Any, Any], x: Activations) -> None:
        """Every stream begins as the token's embedding."""
        for stream in self.each(x):
            k.add(stream, x.residual, None)

    def advance(
        self, k: Kernels[Any, Any], x: Activations, delta: Tensor | None, connection: Connection
    ) -> None:
        """Writes the last sublayer's output into the streams, and reads the next one's input."""
        b, writes = x.view(self.buffers), len(connection.weight) > self.count
        if delta is not None:
            k.write_streams(b.streams, delta, b.stream_gates)
        k.read_streams(x.residual, b.stream_gates if writes else None, b.streams, connection)


@dataclass(frozen=True, slots=True)
class StreamMerge:
    """The MTP weights that start each stream from a token's embedding and the previous token's.

    The previous token's final streams come divided by their RMS, so that 16 bits can hold them.
    """

    streams: Streams
    unit_norm: Norm
    state_gain: Tensor  # [1, hidden]: the weight of the norm that `unit_norm` began
    from_state: object
    token_norm: Norm
    from_token: object

    @staticmethod
    def buffers(streams: Streams) -> Buffers:
        return named(previous_streams=streams.width)

    def previous(self, x: Activations) -> Tensor:
        """The buffer that must hold the previous tokens' streams when a pass starts."""
        previous: Tensor = x.view(self.buffers(self.streams)).previous_streams
        return previous

    def hand_over(self, k: Kernels[Any, Any], x: Activations) -> Tensor:
        """After a pass of the model or its MTP layer, returns the streams as `run` takes them."""
        b, hidden = x.view(self.streams.buffers), self.streams.hidden
        unit: Tensor = b.unit_streams
        k.norm(unit.view(-1, hidden), b.streams.view(-1, hidden), None, self.unit_norm)
        return unit

    def run(self, k: Kernels[Any, Any], x: Activations) -> None:
        previous = self.previous(x).view(-1, self.streams.hidden)
        k.gate(previous, previous, self.state_gain, "identity")
        k.linear(x.view(self.streams.buffers).streams.view_as(previous), previous, self.from_state)
        k.norm(x.normed, x.residual, None, self.token_norm)
        k.linear(x.delta, x.normed, self.from_token)
        for stream in self.streams.each(x):
            k.add(stream, stream, x.delta)
