"""The KV blocks that a transfer reads or writes. The scheduler remains their only owner."""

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
    """Keeps a finished prefill's blocks allocated for sending, until its request is cancelled."""

    table: BlockTable = field(default_factory=BlockTable)


@dataclass(frozen=True, slots=True)
class TransferResult:
    """A successful transfer: every block has arrived, and the sender has confirmed its lease."""

    cached: int = 0  # Tokens that the sender found in its prefix cache.
    drafted: int = 0  # KV slots that the sender's draft model has filled.
    scores: list[Score] = field(default_factory=list)  # Prompt logprobs, if they were asked for.


class RevokedError(Exception):
    """The request was cancelled, paused or preempted, so another request may own its blocks."""


@dataclass(slots=True, eq=False)
class PendingTransfer:
    """Blocks that wait for a prefill worker's keys and values. No step touches them until then."""

    request_id: str
    tokens: tuple[int, ...]
    top: int | None  # If set, asks for prompt logprobs with this many alternatives.
    first: int  # The index of the first block to fetch. Earlier ones came from the prefix cache.
    blocks: list[int]  # The blocks to fill, as `BlockTable.transferred` lists them.
    timeline: Timeline
    on_close: Callable[[], object] = lambda: None
    closed: bool = False
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keeps the blocks from being released inside the `with`. Any thread may use it."""
        with self._lock:
            if self.closed:
                raise RevokedError
            yield

    def close(self) -> None:
        """Revokes the blocks. It waits for a write under way, which is at most one payload."""
        with self._lock:
            self.closed = True
        self.on_close()


class RemotePrefill(Protocol):
    """The prefill workers that can compute one prompt. The prompt's `n` choices share it."""

    @property
    def busy(self) -> bool:
        """True during a transfer. Other choices wait for it, and then hit the prefix cache."""

    def fetch(self, transfer: PendingTransfer) -> bool:
        """Starts a transfer, which ends in `finish_transfer`. False if no worker is left to try."""
