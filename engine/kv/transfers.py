"""The blocks that a transfer touches, on either side. The scheduler stays their only owner."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from tailrace.engine.kv.blocks import BlockTable
from tailrace.engine.plan import Score
from tailrace.telemetry.timeline import Timeline


@dataclass(slots=True)
class Lease:
    """Once its request has finished, it keeps the blocks until that request is cancelled."""

    table: BlockTable = field(default_factory=BlockTable)


@dataclass(frozen=True, slots=True)
class TransferResult:
    """Every block has arrived, and the sender has confirmed it."""

    cached: int = 0  # Tokens that the sender had no need to compute.
    drafted: int = 0  # Slots that its draft model has filled.
    scores: list[Score] = field(default_factory=list)  # The prompt's, if they were asked for.


class RevokedError(Exception):
    """The request was cancelled, paused or preempted, and its blocks may be another's by now."""


@dataclass(slots=True, eq=False)
class PendingTransfer:
    """Blocks that wait for another worker's keys and values. No step touches them meanwhile."""

    request_id: str
    tokens: tuple[int, ...]
    top: int | None  # Asks for the prompt's scores, with this many alternatives.
    first: int  # The earlier blocks came from the prefix cache.
    blocks: list[int]  # From `first` on.
    timeline: Timeline
    on_close: Callable[[], object] = lambda: None
    closed: bool = False
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """For any thread. The blocks stay this request's until it leaves."""
        with self._lock:
            if self.closed:
                raise RevokedError
            yield

    def close(self) -> None:
        """Waits for a write that is under way, which is at most one parcel."""
        with self._lock:
            self.closed = True
        self.on_close()


class RemotePrefill(Protocol):
    """Other workers that can compute a prompt. The choices of one prompt share it."""

    @property
    def busy(self) -> bool:
        """While it is, the other choices wait, and then find the blocks in the prefix cache."""

    def fetch(self, transfer: PendingTransfer) -> bool:
        """Starts a transfer, which ends in `finish_transfer`. False if no worker is left to ask."""
