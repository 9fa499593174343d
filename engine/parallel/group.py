"""The ranks that run one model, and the collectives between them.

Each is made of messages between pairs, so that a rank can say whose is missing. Sums go in order of
rank, so every rank gets the same bits, whatever the size of the batch.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from tailrace.engine.models.shard import spans
from tailrace.engine.parallel.channel import Channel, Position
from tailrace.engine.parallel.rendezvous import Rendezvous
from tailrace.engine.parallel.timeouts import Operation
from tailrace.engine.parallel.transport import GlooTransport, NcclTransport, Transport
from tailrace.telemetry.records import Phases

_CONNECT_SECONDS = 120
_ONE_ROUND_BYTES = 1 << 16  # Up to here, a second round would cost more than the bytes it saves.


class Group:
    def __init__(self, rendezvous: Rendezvous, device: torch.device) -> None:
        self.rendezvous, self.rank, self.size = rendezvous, rendezvous.rank, rendezvous.size
        self.peers = [peer for peer in range(self.size) if peer != self.rank]
        self.position = Position()
        self.phases = Phases()  # Of the current step.
        ours = self.rank, self.size
        host_store, device_store = (dist.PrefixStore(name, rendezvous.store) for name in "hd")
        host = GlooTransport(host_store, *ours, rendezvous.address, _CONNECT_SECONDS)
        on_gpu = device.type == "cuda"
        transport: Transport = NcclTransport(device_store, rendezvous, device) if on_gpu else host
        self.commands = Channel(host, rendezvous, self.position)
        self.data = Channel(transport, rendezvous, self.position)

    def close(self) -> None:
        """Peers that wait on the host for this rank fail at once."""
        for transport in {self.commands.transport, self.data.transport}:
            transport.close()

    def reserve(self, rows: int, row_bytes: int) -> None:
        """For sums and gatherings of up to this size."""
        share = rows if self.size == 2 else -(-rows // self.size)
        self.data.reserve(max(share * row_bytes, _ONE_ROUND_BYTES))

    def all_reduce(self, x: Tensor) -> None:
        """Sums x [T, width] in place. With many ranks and bytes, each sums a share of the rows."""
        if self.size == 2 or x.nbytes <= _ONE_ROUND_BYTES:
            return self._sum([x] * self.size)
        self._sum(parts := x.split([len(span) for span in spans(len(x), self.size)]))  # type: ignore[no-untyped-call]
        return self.gather("all-reduce", parts[self.rank], parts)

    def gather(self, operation: Operation, own: Tensor, parts: Sequence[Tensor]) -> None:
        """Fills each rank's part with that rank's `own`, which may overlap any of them."""
        sent, shapes = dict.fromkeys(self.peers, own), {p: parts[p].shape for p in self.peers}
        received = self.data.exchange(operation, own.dtype, sent, shapes)
        if own is not parts[self.rank]:
            parts[self.rank].copy_(own.clone())
        for peer, part in received.items():
            parts[peer].copy_(part)

    def _sum(self, parts: Sequence[Tensor]) -> None:
        """This rank's part becomes the sum of all ranks' parts for it."""
        own = parts[self.rank]
        sent, shapes = {p: parts[p] for p in self.peers}, dict.fromkeys(self.peers, own.shape)
        terms = self.data.exchange("all-reduce", own.dtype, sent, shapes) | {self.rank: own}
        total = terms[0].float()
        for rank in range(1, self.size):
            total += terms[rank]
        if total is not own:
            own.copy_(total)
