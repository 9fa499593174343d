"""Writes the events of one stream, with keep-alives and a deadline for a client that is stuck."""

import asyncio
import time
from typing import Any, Self

from starlette.types import Send

from tailrace.service.wire.events import KEEP_ALIVE, count_events


class EventWriter:
    """Ends its block with TimeoutError once writing has been held up for `seconds`.

    One timer watches for that, since a timeout around each write would cost more than the write.
    """

    __slots__ = (
        "_seconds",
        "_send",
        "_since",
        "_timeout",
        "_timer",
        "_writes",
        "_written",
        "events",
    )

    def __init__(self, send: Send, seconds: float, events: int) -> None:
        self.events = events  # How many the client has had.
        self._send, self._seconds, self._timeout = send, seconds, asyncio.timeout(None)
        self._writes = 0  # Those under way, of which the first began at `_since`.
        self._since = self._written = time.monotonic()

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        self._check()
        return self

    async def __aexit__(self, *raised: Any) -> None:
        self._timer.cancel()
        await self._timeout.__aexit__(*raised)

    async def write(self, data: bytes, more: bool = True) -> None:
        now = time.monotonic()
        if data:  # A token may add no event.
            self._written = now
            self.events += count_events(data)
        if not self._writes:
            self._since = now
        self._writes += 1
        try:
            await self._send({"type": "http.response.body", "body": data, "more_body": more})
        finally:
            self._writes -= 1

    async def keep_alive(self, seconds: float) -> None:
        """Writes a comment whenever nothing has been written for so long, unless that is 0."""
        while seconds:
            if (left := self._written + seconds - time.monotonic()) > 0:
                await asyncio.sleep(left)
            else:
                await self.write(KEEP_ALIVE)

    def _check(self) -> None:
        loop, waited = (
            asyncio.get_running_loop(),
            time.monotonic() - self._since if self._writes else 0,
        )
        if waited < self._seconds:
            self._timer = loop.call_later(self._seconds - waited, self._check)
        else:
            self._timeout.reschedule(loop.time())
