"""Sets up the collectives that run as kernels, and turns their failed waits into errors."""

import os
import sys

import torch
from torch import Tensor

from tailrace.engine.devices import ComputeDevice
from tailrace.engine.errors import RankError
from tailrace.engine.parallel.channel import Position, source_line
from tailrace.engine.parallel.local import LocalTransport
from tailrace.engine.parallel.rendezvous import Rendezvous, UnavailableError
from tailrace.engine.parallel.timeouts import (
    MISSING,
    Counters,
    Operation,
    Wait,
    connection_closed,
    timed_out,
)
from tailrace.kernels.cpu.collectives import CpuCollectives
from tailrace.kernels.cpu.device import NativeDevice
from tailrace.kernels.gpu.device import Device, SharedMemory
from tailrace.kernels.peers import MOST_RANKS, PeerKernels, Status

_TRIAL_SECONDS = 10
_TRIAL_ROWS = 1, 65, 2  # The second is large enough to be split, and the third reuses a slot.


def map_peers(rendezvous: Rendezvous, local: LocalTransport, device: ComputeDevice) -> PeerKernels:
    """Raises UnavailableError on every rank, unless each can reach the others' memory."""
    if rendezvous.size > MOST_RANKS:
        raise UnavailableError(f"there are more than {MOST_RANKS} ranks")
    if device.gpu:
        return _map_gpus(rendezvous, device.gpu)
    kernels, made = device.kernels(torch.float32), []

    def attach() -> None:
        if not isinstance(kernels, NativeDevice):
            raise OSError(f"the {kernels.name} kernels have no collectives")
        file = local.share_zeros(CpuCollectives.shared_bytes(kernels, rendezvous.size))
        try:
            made.append(CpuCollectives(kernels, file, rendezvous.rank, rendezvous.size))
        finally:
            os.close(file)

    rendezvous.attempt("map the shared memory", attach)
    return made[0]


def _map_gpus(rendezvous: Rendezvous, gpu: Device) -> PeerKernels:
    from tailrace.kernels.gpu.collectives import GpuCollectives, shared_bytes

    rank, size = rendezvous.rank, rendezvous.size
    shared: list[SharedMemory] = []

    def allocate() -> str:
        if os.environ.get("NCCL_P2P_DISABLE") == "1":
            raise OSError("NCCL_P2P_DISABLE is set")
        shared.append(gpu.share_zeros(shared_bytes(size)))
        return shared[0].handle

    handles = rendezvous.attempt("share its GPU's memory", allocate)
    addresses = rendezvous.attempt("map the other GPUs", lambda: [*map(shared[0].open, handles)])
    kernels = GpuCollectives(gpu, shared[0].own, addresses[rank], rank)
    kernels.status[Status.LIMIT] = _TRIAL_SECONDS * 10**9

    def try_sums(*sizes: int) -> None:
        """A driver may map a peer whose stores then never arrive, as behind some IOMMUs."""
        for rows in sizes:
            terms = torch.arange(rows * 1024.0).view(rows, 1024) + rows
            kernels.all_reduce(x := (terms + rank).to(gpu.place), 0)
            gpu.wait(gpu.event())
            if kernels.status[Status.MISSING] or not x.cpu().equal(terms * size + sum(range(size))):
                raise OSError("a trial sum through the other GPUs' memory failed")

    # An empty sum waits for no one, so no rank's compiling counts against the limit.
    rendezvous.attempt("compile a sum", lambda: try_sums(0))
    rendezvous.attempt("try a sum", lambda: try_sums(*_TRIAL_ROWS))
    return kernels


class MappedCollectives:
    """Launches `PeerKernels`, and remembers each launch's place for the error of a failed wait."""

    def __init__(self, kernels: PeerKernels, rendezvous: Rendezvous, position: Position) -> None:
        self.kernels, self._rendezvous, self._position = kernels, rendezvous, position
        self._status = kernels.status.numpy()
        self._sites: dict[tuple[Operation, int | None, str], int] = {}
        self._closed_peer: int | None = None
        self.apply_limit()

    def all_reduce(
        self, operation: Operation, layer: int | None, x: Tensor, times: Tensor | None = None
    ) -> None:
        self.kernels.all_reduce(x, self._site(operation, layer), times)

    def all_gather(self, out: Tensor, own: Tensor) -> None:
        self.kernels.all_gather(out, own, self._site("all-reduce", None))

    def _site(self, operation: Operation, layer: int | None) -> int:
        place = operation, layer, source_line(sys._getframe(2))
        return self._sites.setdefault(place, len(self._sites))

    def apply_limit(self) -> None:
        self._status[Status.LIMIT] = min(self._position.limit * 1e9, 2**62)
        self.kernels.expect_waits(self._position.limit)

    def close(self, peer: int | None = None) -> None:
        """Ends every wait. Any thread may call it. `peer` is the rank whose connection closed."""
        if not self._status[Status.CLOSED]:
            self._closed_peer, self._status[Status.CLOSED] = peer, 1

    def failure(self) -> RankError | None:
        """The error for the first wait that failed, if any has."""
        if not (missing := int(self._status[Status.MISSING])):
            return None
        operation, layer, source = list(self._sites)[self._status[Status.SITE]]
        waited, at, rank = int(self._status[Status.WAITED]), self._position, self._rendezvous.rank
        where = rank, at.step, layer, at.local_experts
        wait = Wait(operation, source, round(waited / 1e9, 3), at.limit, *where)
        if self._status[Status.CLOSED] and waited < self._status[Status.LIMIT]:
            return connection_closed(wait, self._closed_peer, self._rendezvous.reported())
        peers = (peer for peer in range(self._rendezvous.size) if peer != rank)
        return timed_out(wait, Counters(MISSING, {p: MISSING * (missing >> p & 1) for p in peers}))
