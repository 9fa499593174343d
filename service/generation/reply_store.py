"""Keeps finished replies in memory, for the dialects whose requests can refer to earlier ones."""

import threading
import time
from collections import OrderedDict
from typing import NamedTuple

_ENTRY_BYTES = 300  # What an entry takes besides its record.


class _Entry(NamedTuple):
    record: bytes
    expires: float


class ReplyStore:
    """Maps a reply's id to a record in its dialect's own format. Any thread may use it.

    A record is dropped once it is `seconds` old, or when it is the oldest and the store is full.
    """

    def __init__(self, capacity: int, seconds: float) -> None:
        self.capacity, self.seconds = capacity, seconds
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._size, self._lock = 0, threading.Lock()

    def keep(self, reply_id: str, record: bytes) -> None:
        """A record that is larger than the whole store is not kept, and displaces nothing."""
        if (size := len(record) + _ENTRY_BYTES) > self.capacity:
            return
        with self._lock:
            self._drop(reply_id)
            self._entries[reply_id] = _Entry(record, time.monotonic() + self.seconds)
            self._size += size
            self._trim()

    def get(self, reply_id: str) -> bytes | None:
        with self._lock:
            self._trim()
            return entry.record if (entry := self._entries.get(reply_id)) else None

    def size_of(self, reply_id: str) -> int:
        return len(self.get(reply_id) or b"")

    def delete(self, reply_id: str) -> bool:
        """Returns whether there was such a record."""
        with self._lock:
            self._trim()
            return self._drop(reply_id)

    def _trim(self) -> None:
        now = time.monotonic()
        while self._entries:
            oldest, entry = next(iter(self._entries.items()))
            if self._size <= self.capacity and entry.expires > now:
                return
            self._drop(oldest)

    def _drop(self, reply_id: str) -> bool:
        if entry := self._entries.pop(reply_id, None):
            self._size -= len(entry.record) + _ENTRY_BYTES
        return entry is not None
