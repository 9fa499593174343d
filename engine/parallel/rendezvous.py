"""How ranks find each other, exchange values while they start, and report failures."""

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch.distributed as dist

from tailrace.engine.errors import StartupError, one_line, printable

START_SECONDS = 1800
"""How long a rank waits for another at startup. Each downloads, loads and compiles by itself."""
LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.02
_REPORT_SECONDS = 0.5

T = TypeVar("T")


class UnavailableError(Exception):
    """Some rank could not take a step of setting up a faster path, so every rank does without."""


def best_effort(work: Callable[[], None]) -> None:
    """Runs `work` on a thread, ignores its RuntimeError, and waits only briefly for it.

    This is for work that may need the very connection that has failed.
    """

    def quietly() -> None:
        with contextlib.suppress(RuntimeError):
            work()

    (thread := threading.Thread(target=quietly, daemon=True)).start()
    thread.join(2 * _REPORT_SECONDS)


class Rendezvous:
    """A key-value store that all ranks share, used at startup and for failure reports."""

    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        local: int,
        address: str | None = LOOPBACK,
        local_rank: int | None = None,
    ) -> None:
        """This rank is `local_rank` of the `local` on this host, and listens on `address`."""
        self.store, self.rank, self.size, self.local = store, rank, size, local
        self.address, self.local_rank = address, rank % local if local_rank is None else local_rank
        # Describes each of this rank's child processes that has exited.
        self.exits: Callable[[], list[str]] = list
        self._rounds = 0

    @classmethod
    def on_this_host(cls, path: str, rank: int, size: int) -> Self:
        """Uses a file store, since torch's TCP store would listen on every address."""
        return cls(dist.FileStore(path), rank, size, size)

    @classmethod
    def under_torchrun(cls) -> Self:
        host, port = os.environ["MASTER_ADDR"], os.environ.get("MASTER_PORT")
        try:
            timeout = timedelta(seconds=START_SECONDS)
            store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
            address = None if os.environ.get("GLOO_SOCKET_IFNAME") else _address_towards(host)
        except (RuntimeError, ValueError, OSError) as error:
            raise StartupError(f"no ranks met at {host} port {port}: {one_line(error)}") from None
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        local = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        store = dist.PrefixStore(f"tailrace/{attempt}", store)
        return cls(store, rank, size, local, address, int(os.environ.get("LOCAL_RANK", "0")))

    def all_gather(self, what: str, own: Any) -> list[Any]:
        """Waits for every rank's value, and returns them all.

        `what` names the awaited stage in the timeout's message.
        """
        self._rounds += 1
        keys = [f"round {self._rounds} {rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], json.dumps(own))
        deadline, pause = time.monotonic() + START_SECONDS, _POLL_SECONDS / 32
        while not self.store.check(keys):
            self._check_others()
            if time.monotonic() > deadline:
                late = [str(rank) for rank, key in enumerate(keys) if not self.store.check([key])]
                raise StartupError(
                    f"Tailrace timeout (start): rank {self.rank} waited {START_SECONDS} s for "
                    f"rank {', '.join(late)} to {what}"
                )
            time.sleep(pause := min(2 * pause, _POLL_SECONDS))
        return [json.loads(self.store.get(key)) for key in keys]

    def attempt(self, what: str, work: Callable[[], T]) -> list[T]:
        """Gathers the results of `work`. Any rank's OSError is an UnavailableError on all."""
        try:
            own: dict[str, Any] = {"result": work()}
        except OSError as error:
            own = {"error": one_line(error)}
        ranks = self.all_gather(what, own)
        for rank, each in enumerate(ranks):
            if "error" in each:
                raise UnavailableError(f"rank {rank} could not {what}: {printable(each['error'])}")
        return [each["result"] for each in ranks]

    def run_watching_peers(self, work: Callable[[], T]) -> T:
        """Runs `work` on a thread, and raises StartupError as soon as another rank fails.

        This is for work that blocks on the other ranks, and that would notice nothing before its
        own deadline.
        """
        result: Future[T] = Future()

        def run() -> None:
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

        (thread := threading.Thread(target=run, name="tailrace-connect", daemon=True)).start()
        while not result.done():
            self._check_others()
            thread.join(_POLL_SECONDS)
        return result.result()

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Reports a failure to start to the other ranks, unless it came from one of them."""
        try:
            yield
        except StartupError as error:
            self.report(str(error))
            raise
        except SystemExit:
            self.report("it was stopped by a signal")
            raise

    def report(self, failure: str) -> None:
        """Publishes this rank's failure, unless it only repeats another rank's."""

        def post() -> None:
            if not any(failure.endswith(other) for other in self._failures()):
                self.store.set(f"failure {self.rank}", failure.encode(errors="replace"))

        best_effort(post)

    def reported(self, patience: float = _REPORT_SECONDS) -> list[str]:
        """Returns the other ranks' failures, waiting up to `patience` seconds for one.

        A process's connections may close before its report is visible.
        """
        found: list[str] = []

        def look() -> None:
            deadline = time.monotonic() + patience
            found.extend(self._failures())
            while not found and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                found.extend(self._failures())

        best_effort(look)
        return found

    def _check_others(self) -> None:
        exits = self.exits()  # Read first, since a rank reports its failure before it exits.
        for failure in self._failures() + [f"{text} before it was ready" for text in exits]:
            raise StartupError(failure)

    def _failures(self) -> list[str]:
        keys = {rank: f"failure {rank}" for rank in range(self.size) if rank != self.rank}
        return [
            f"rank {rank}: {printable(self.store.get(key).decode(errors='replace'))}"
            for rank, key in keys.items()
            if self.store.check([key])
        ]


def _address_towards(host: str) -> str:
    """This host's address on the route to `host`.

    gloo's default is the address of the host's own name, which is often loopback.
    """
    family, kind, _, _, place = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(place)  # Connecting a UDP socket sends nothing.
        return str(probe.getsockname()[0])
