"""The ranks that run one model, and the collectives between them.

Ranks that can map each other's memory run their collectives as kernels (`mapped.py`). The ones here
serve all others. Each is built from point-to-point messages, so that a timeout can name the rank
whose message is missing. Sums are taken in rank order, so every rank gets the same bits,
whatever the size of the batch.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from tailrace.engine.devices import ComputeDevice
from tailrace.engine.errors import RankError, StartupError
from tailrace.engine.models.shard import spans
from tailrace.engine.parallel.channel import Channel, Position
from tailrace.engine.parallel.expert_spans import ExpertSpans
from tailrace.engine.parallel.local import LocalTransport
from tailrace.engine.parallel.mapped import MappedCollectives, map_peers
from tailrace.engine.parallel.rendezvous import Rendezvous, UnavailableError
from tailrace.engine.parallel.timeouts import Operation
from tailrace.engine.parallel.transport import GlooTransport, NcclTransport, Transport
from tailrace.engine.settings import Resolved
from tailrace.telemetry.records import Phases

_CONNECT_SECONDS = 120
# Up to this size, an all-reduce's second round would cost more than the bytes it saves.
_ONE_ROUND_BYTES = 1 << 16


class Group:
    """This rank's process group: a channel for commands, one for tensors, and the collectives."""

    def __init__(self, rendezvous: Rendezvous, device: torch.device) -> None:
        self.rendezvous, self.rank, self.size = rendezvous, rendezvous.rank, rendezvous.size
        self.peers = [peer for peer in range(self.size) if peer != self.rank]
        self.position = Position()
        self.phases = Phases()  # The timed phases of the current step.
        ours = self.rank, self.size
        host_store, device_store = (dist.PrefixStore(name, rendezvous.store) for name in "hd")
        host = GlooTransport(host_store, *ours, rendezvous.address, _CONNECT_SECONDS)
        on_gpu = device.type == "cuda"
        transport: Transport = NcclTransport(device_store, rendezvous, device) if on_gpu else host
        self.commands = Channel(host, rendezvous, self.position)
        self.data = Channel(transport, rendezvous, self.position)
        self._transports = {host, transport}
        self.mapped: MappedCollectives | None = None
        self.expert_spans: ExpertSpans | None = None  # Only if collectives are `mapped`.
        self.path = Resolved("nccl" if on_gpu else "gloo", "no memory has been shared")

    def share_memory(self, device: ComputeDevice) -> None:
        """Takes the faster paths of one host, as far as every rank can. All must call it."""
        try:
            local = LocalTransport.connect(self.rendezvous)
            self._transports.add(local)
            self.commands = Channel(local, self.rendezvous, self.position)
            kernels = map_peers(self.rendezvous, local, device)
        except UnavailableError as error:
            self.path = Resolved(self.path.value, str(error))
            return
        self.mapped = MappedCollectives(kernels, self.rendezvous, self.position)
        local.on_close(self.mapped.close)
        name = "peer-memory" if device.gpu else "shared-memory"
        self.path = Resolved(name, "every rank maps the others' memory")

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Raises RankError if a kernel that ended in the block had given up on a peer.

        That error takes the place of any other, which the kernel's missing result will have caused.
        """
        if self.mapped:
            self.mapped.apply_limit()
        try:
            yield
        finally:
            if self.mapped and (error := self.mapped.failure()):
                raise error from None

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Like `watching`, for the steps that a GPU runs at startup. It raises StartupError."""
        try:
            with self.watching():
                yield
        except RankError as error:
            raise StartupError(str(error)) from None

    def close(self) -> None:
        """Closes the connections. Peers that wait for this rank then fail at once."""
        if self.mapped:
            self.mapped.close()
        for transport in self._transports:
            transport.close()

    def reserve(self, rows: int, row_bytes: int) -> None:
        """Makes room for all-reduces and all-gathers of up to this size."""
        message_rows = rows if self.size == 2 else -(-rows // self.size)
        self.data.reserve(max(message_rows * row_bytes, _ONE_ROUND_BYTES))

    def all_reduce(self, x: Tensor) -> None:
        """Sums x [T, width] over the ranks, in place.

        With more than two ranks and a large x, it is a reduce-scatter and then an all-gather.
        """
        if self.size == 2 or x.nbytes <= _ONE_ROUND_BYTES:
            return self._sum([x] * self.size)
        self._sum(parts := x.split([len(span) for span in spans(len(x), self.size)]))  # type: ignore[no-untyped-call]
        return self.gather("all-reduce", parts[self.rank], parts)

    def gather(self, operation: Operation, own: Tensor, parts: Sequence[Tensor]) -> None:
        """All-gather: fills `parts[r]` with rank r's `own`, which may overlap any of the parts."""
        sent, shapes = dict.fromkeys(self.peers, own), {p: parts[p].shape for p in self.peers}
        received = self.data.exchange(operation, own.dtype, sent, shapes)
        if own is not parts[self.rank]:
            parts[self.rank].copy_(own.clone())
        for peer, part in received.items():
            parts[peer].copy_(part)

    def _sum(self, parts: Sequence[Tensor]) -> None:
        """Reduce-scatter: `parts[self.rank]` becomes the sum of that part over all ranks."""
        own = parts[self.rank]
        sent, shapes = {p: parts[p] for p in self.peers}, dict.fromkeys(self.peers, own.shape)
        terms = self.data.exchange("all-reduce", own.dtype, sent, shapes) | {self.rank: own}
        total = terms[0].float()
        for rank in range(1, self.size):
            total += terms[rank]
        if total is not own:
            own.copy_(total)
