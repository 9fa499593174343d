"""Point-to-point messages with a deadline: gloo for host memory, and NCCL for a GPU's."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from tailrace.engine.errors import StartupError
from tailrace.engine.parallel.rendezvous import LOOPBACK, START_SECONDS, Rendezvous, best_effort

_UNUSED_TAG = 1
_NEVER = timedelta(days=2)  # Longer than any of Tailrace's own time limits.
_SPIN_SECONDS, _POLL_SECONDS = 0.01, 0.001


class PeerTimeoutError(Exception):
    """A transfer timed out. `sending_to` is the peer, if it was a send that did not finish."""

    def __init__(self, sending_to: int | None = None) -> None:
        self.sending_to = sending_to


class PeerClosedError(Exception):
    """A connection closed during a transfer. `peer` is its other end, if that is known."""

    def __init__(self, peer: int | None = None) -> None:
        self.peer = peer


class Transport(Protocol):
    """Sends and receives tensors between ranks, for a `Channel`."""

    device: torch.device

    def transfer(
        self, sent: Mapping[int, Tensor], received: Mapping[int, Tensor], limit: float
    ) -> None:
        """Sends and receives these buffers, keyed by peer, within `limit` seconds.

        Returns when all are done, or raises PeerTimeoutError or PeerClosedError.
        """

    def peek(self, buffer: Tensor) -> Tensor:
        """Copies `buffer` to the host, even while a transfer hangs."""

    def close(self) -> None:
        """Closes the connections, which also fails a transfer that another thread waits for."""


@contextlib.contextmanager
def _batch_scheduled_threads() -> Iterator[None]:
    """Threads started in this block inherit SCHED_BATCH, so they don't preempt on waking.

    gloo's thread spins while a sender holds its lock, so it must not take that sender's core.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):  # The policy is optional.
            before = os.sched_getscheduler(0), os.sched_getparam(0)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            stack.callback(os.sched_setscheduler, 0, *before)
        yield


class GlooTransport:
    """A private gloo group. torch's global one belongs to any program that embeds the engine."""

    device = torch.device("cpu")

    def __init__(self, store: Any, rank: int, size: int, address: str | None, limit: float) -> None:
        """Listens on `address`, or without one on the interface in GLOO_SOCKET_IFNAME."""
        gloo: Any = dist.ProcessGroupGloo
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        place = {"hostname": address} if address else {"interface": interface}
        options = gloo._Options()
        with _batch_scheduled_threads():
            options._devices, options._threads = [gloo.create_device(**place)], 1
        options._timeout = timedelta(seconds=limit)
        self._group = gloo(store, rank, size, options)
        self._peers = [peer for peer in range(size) if peer != rank]

    def transfer(
        self, sent: Mapping[int, Tensor], received: Mapping[int, Tensor], limit: float
    ) -> None:
        deadline, works, peer, sending = time.monotonic() + limit, [], None, False
        try:
            for peer, buffer in received.items():
                works.append((peer, False, self._group.recv([buffer], peer, 0)))
            for peer, buffer in sent.items():
                works.append((peer, True, self._group.send([buffer], peer, 0)))
            for peer, sending, work in works:  # noqa: B007 (the handler reads them)
                # gloo counts whole milliseconds, and takes zero for no deadline.
                work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0) + 0.002))
        except RuntimeError:
            late = time.monotonic() >= deadline
            raise (
                PeerTimeoutError(peer if sending else None) if late else PeerClosedError(peer)
            ) from None

    def peek(self, buffer: Tensor) -> Tensor:
        return buffer.clone()

    def close(self) -> None:
        """gloo closes its connections when a timed wait expires, and offers no other way."""
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):
                self._group.recv([torch.zeros(1)], peer, _UNUSED_TAG).wait(timedelta(seconds=0.002))


def wait_for_gpu(done: Callable[[], bool], limit: float, peer_failed: Callable[[], object]) -> None:
    """Polls `done` for up to `limit` seconds, since a GPU would wait for a peer for ever.

    NCCL does not report a peer that has exited, so `peer_failed` is checked once a second.
    """
    start, asked = time.monotonic(), 0
    while not done():
        if (waited := time.monotonic() - start) > limit:
            raise PeerTimeoutError
        if int(waited) > asked:
            asked = int(waited)
            if peer_failed():
                raise PeerClosedError
        time.sleep(_POLL_SECONDS if waited > _SPIN_SECONDS else 0)


class NcclTransport:
    """Moves tensors between GPUs, on torch's default process group."""

    def __init__(self, store: Any, rendezvous: Rendezvous, device: torch.device) -> None:
        if dist.is_initialized():
            raise StartupError("ranks on GPUs need torch's default process group, which is in use")
        # torch's own watchdog would abort the process without saying what was missing.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        if rendezvous.address == LOOPBACK:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        ours: dict[str, Any] = {
            "rank": rendezvous.rank,
            "world_size": rendezvous.size,
            "device_id": device,
        }
        torch.cuda.set_device(device)  # Each thread has a current device of its own.
        dist.init_process_group("nccl", store=store, timeout=_NEVER, **ours)
        self.device, self._rendezvous, self._closed = device, rendezvous, False
        self._peek_stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._done = torch.cuda.Event()  # type: ignore[no-untyped-call]
        # A pair's first message blocks the host while NCCL connects them.
        peers = [peer for peer in range(rendezvous.size) if peer != rendezvous.rank]
        sent, received = ({p: torch.zeros(1, device=device) for p in peers} for _ in range(2))
        self.transfer(sent, received, START_SECONDS)

    def transfer(
        self, sent: Mapping[int, Tensor], received: Mapping[int, Tensor], limit: float
    ) -> None:
        messages = [dist.P2POp(dist.irecv, buffer, peer) for peer, buffer in received.items()]
        messages += [dist.P2POp(dist.isend, buffer, peer) for peer, buffer in sent.items()]
        try:
            for work in dist.batch_isend_irecv(messages):
                work.wait()  # This blocks the CUDA stream, not the host.
        except RuntimeError:
            raise PeerClosedError from None
        self._done.record()
        wait_for_gpu(self._done.query, limit, lambda: self._closed or self._rendezvous.reported(0))
        if self._closed:  # Aborting ends the wait too, with nothing received.
            raise PeerClosedError

    def peek(self, buffer: Tensor) -> Tensor:
        with torch.cuda.stream(self._peek_stream):
            return buffer.cpu()

    def close(self) -> None:
        """Aborts the group, since a kernel still waiting for a peer would block the exit."""

        def abort() -> None:
            if group := dist.group.WORLD:
                group.abort()
                dist.destroy_process_group()

        if not self._closed:
            self._closed = True
            best_effort(abort)
