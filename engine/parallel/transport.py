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
from tailrace.engine.parallel.rendezvous import LOOPBACK, START_SECONDS, Rendezvous, briefly

_UNUSED_TAG = 1
_NEVER = timedelta(days=2)  # Beyond any limit of ours.
_SPIN_SECONDS, _POLL_SECONDS = 0.01, 0.001


class LateError(Exception):
    def __init__(self, sending_to: int | None = None) -> None:
        self.sending_to = sending_to


class ClosedError(Exception):
    def __init__(self, peer: int | None = None) -> None:
        self.peer = peer


class Transport(Protocol):
    device: torch.device

    def transfer(
        self, sent: Mapping[int, Tensor], received: Mapping[int, Tensor], limit: float
    ) -> None:
        """Both are by peer. Returns when all is done, or raises LateError or ClosedError."""

    def peek(self, buffer: Tensor) -> Tensor:
        """A copy on the host, even while a transfer hangs."""

    def close(self) -> None:
        """Also fails a transfer that another thread waits for."""


@contextlib.contextmanager
def _threads_that_wait_their_turn() -> Iterator[None]:
    """gloo's thread spins while a sender holds its lock, so it must not take that sender's core.

    Threads inherit the policy of the one that starts them.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):  # It is only a request.
            before = os.sched_getscheduler(0), os.sched_getparam(0)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            stack.callback(os.sched_setscheduler, 0, *before)
        yield


class GlooTransport:
    """Not torch's global group, which belongs to a program that embeds the engine."""

    device = torch.device("cpu")

    def __init__(self, store: Any, rank: int, size: int, address: str | None, limit: float) -> None:
        """Without an `address` to listen on, it takes that of GLOO_SOCKET_IFNAME."""
        gloo: Any = dist.ProcessGroupGloo
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        place = {"hostname": address} if address else {"interface": interface}
        options = gloo._Options()
        with _threads_that_wait_their_turn():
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
            raise LateError(peer if sending else None) if late else ClosedError(peer) from None

    def peek(self, buffer: Tensor) -> Tensor:
        return buffer.clone()

    def close(self) -> None:
        """gloo closes its connections when a timed wait expires, and offers no other way."""
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):
                self._group.recv([torch.zeros(1)], peer, _UNUSED_TAG).wait(timedelta(seconds=0.002))


def watch(passed: Callable[[], bool], limit: float, given_up: Callable[[], object]) -> None:
    """A GPU that waits for a peer would wait for ever, so the host keeps the time.

    NCCL tells nothing of a peer that has ended, so `given_up` is asked each second.
    """
    start, asked = time.monotonic(), 0
    while not passed():
        if (waited := time.monotonic() - start) > limit:
            raise LateError
        if int(waited) > asked:
            asked = int(waited)
            if given_up():
                raise ClosedError
        time.sleep(_POLL_SECONDS if waited > _SPIN_SECONDS else 0)


class NcclTransport:
    def __init__(self, store: Any, rendezvous: Rendezvous, device: torch.device) -> None:
        if dist.is_initialized():
            raise StartupError("ranks on GPUs need torch's default process group, which is in use")
        # torch's own watchdog would abort the process, with no word of what was missing.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        if rendezvous.address == LOOPBACK:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        ours: dict[str, Any] = {
            "rank": rendezvous.rank,
            "world_size": rendezvous.size,
            "device_id": device,
        }
        dist.init_process_group("nccl", store=store, timeout=_NEVER, **ours)
        self.device, self._rendezvous, self._closed = device, rendezvous, False
        self._aside = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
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
                work.wait()  # Only the stream does.
        except RuntimeError:
            raise ClosedError from None
        self._done.record()
        watch(self._done.query, limit, lambda: self._closed or self._rendezvous.reported(0))
        if self._closed:  # Aborting ends the wait too, with nothing received.
            raise ClosedError

    def peek(self, buffer: Tensor) -> Tensor:
        with torch.cuda.stream(self._aside):
            return buffer.cpu()

    def close(self) -> None:
        """A kernel that still waited for a peer would keep the process from exiting."""

        def abort() -> None:
            if group := dist.group.WORLD:
                group.abort()
                dist.destroy_process_group()

        if not self._closed:
            self._closed = True
            briefly(abort)
