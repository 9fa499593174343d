"""Bounds what a connection can hold: its request's head, its time, and its unread reply.

uvicorn's httptools protocol limits none of these, and its `limit_concurrency` refuses probes too.
"""

import asyncio
import contextlib
import fcntl
import logging
import resource
import socket
import struct
import termios
import time
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from tailrace.service.http.asgi import HEALTH, INTERNAL, READY
from tailrace.service.http.endpoints import error_body_for
from tailrace.service.http.state import AppState

_log = logging.getLogger(__name__)

MAX_HEAD_BYTES = 64 << 10  # The request line and the headers together.
MAX_HEADERS = 256
HEAD_SECONDS = 30
MAX_PIPELINED = 64
MAX_UNREAD_BYTES = 256 << 20
# Replaces --send-timeout while the server drains, is full, or holds too many unread bytes.
PRESSED_SEND_SECONDS = 5
# Connections that are kept beyond the limit, until their requests show whether they are probes.
SURPLUS = 128
CHECK_SECONDS = 1.0
_SPARE_FILES = SURPLUS + 128  # Also for the model's files, ranks and exporters.
# Closing a socket with unread input resets it, and the client might never see its refusal. So input
# is discarded for this long first.
_LINGER_SECONDS = 5
_ALWAYS_SERVED = {path.encode() for path in (HEALTH, READY, INTERNAL)}


def raise_file_limit(sockets: int) -> int:
    """Raises the soft limit on open files to fit so many, if it can, and returns that limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return soft
    # Twice the need, since a worker also takes its cluster's calls, and makes calls of its own.
    raised = 2 * sockets + _SPARE_FILES
    raised = max(soft, raised if hard == resource.RLIM_INFINITY else min(raised, hard))
    with contextlib.suppress(ValueError, OSError):  # A system's ceiling may be below `hard`.
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    return soft


def room_for_connections(wanted: int, files_each: int) -> int:
    """Raises the soft limit on open files, and returns how many of `wanted` connections fit."""
    if (soft := raise_file_limit(wanted * files_each)) == resource.RLIM_INFINITY:
        return wanted
    if (room := max(soft - _SPARE_FILES, soft // 4) // files_each) < wanted:
        message = "only %d files may be open, so %d connections are served, not %d; raise ulimit -n"
        _log.warning(message, soft, room, wanted)
    return min(room, wanted)


@dataclass(slots=True)
class Connections:
    """What the connections of one server share."""

    state: AppState
    limit: int
    served: set["BoundedProtocol"] = field(default_factory=set)
    surplus: dict["BoundedProtocol", None] = field(default_factory=dict)  # Oldest first.
    unread_bytes: int = 0

    @property
    def full(self) -> bool:
        return len(self.served) >= self.limit

    @property
    def send_seconds(self) -> float:
        pressed = self.state.draining or self.full or self.unread_bytes > MAX_UNREAD_BYTES
        seconds = self.state.settings.send_timeout
        return min(seconds, PRESSED_SEND_SECONDS) if pressed else seconds


class BoundedProtocol(HttpToolsProtocol):
    """One connection. It refuses a request that passes a limit before the application sees it."""

    def __init__(self, shared: Connections, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._shared, self.url = shared, b""
        self._open: list[RequestResponseCycle] = []  # Several, if the client pipelines requests.
        self._head_bytes = 0  # Bytes since the last whole head or part of a body.
        self._in_head = self._discarding = False
        self._deadline: float | None = time.monotonic() + HEAD_SECONDS
        self._unread = self._unsent = 0
        self._last_read = time.monotonic()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(CHECK_SECONDS, self._check)
        surplus = self._shared.surplus
        if not self._take_place():
            surplus[self] = None
        if len(surplus) > SURPLUS:
            del surplus[oldest := next(iter(surplus))]
            oldest._refuse_as_surplus()
            oldest.transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._shared.served.discard(self)
        self._shared.surplus.pop(self, None)
        self._shared.unread_bytes -= self._unread
        self._disconnect_requests()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # The parser buffers a header until its end, so it gets no more than the limit has room for.
        # This bounds the trailers of a chunked body too.
        while data and not self._discarding:
            room = MAX_HEAD_BYTES - self._head_bytes
            piece, data = data[:room], data[room:]
            self._head_bytes += len(piece)
            super().data_received(piece)
            if self._head_bytes >= MAX_HEAD_BYTES:
                status = 414 if self._in_head and len(self.url) > MAX_HEAD_BYTES // 2 else 431
                self._refuse(status, f"the request line and headers pass {MAX_HEAD_BYTES} bytes")
        # Any input stops uvicorn's idle timer, even a blank line or the rest of a refused body.
        if self._deadline is None and not self._answering:
            self._deadline = time.monotonic() + HEAD_SECONDS

    def on_message_begin(self) -> None:
        if not self._discarding:
            super().on_message_begin()
            self._in_head = True

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= MAX_HEADERS:
            self._refuse(431, f"the request has more than {MAX_HEADERS} headers")
        if not self._discarding:
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if not (placed := self._take_place()) and self._path not in _ALWAYS_SERVED:
            self._refuse_as_surplus()
        if self._discarding:
            return
        self._shared.surplus.pop(self, None)
        self._head_bytes, self._in_head, self._deadline = 0, False, None
        super().on_headers_complete()
        self._open = [*(cycle for cycle in self._open if not cycle.response_complete), self.cycle]
        if not placed or len(self._open) >= MAX_PIPELINED:
            self.cycle.keep_alive = False

    def on_body(self, body: bytes) -> None:
        if not self._discarding:
            self._head_bytes = 0
            super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._discarding:
            self._head_bytes = 0
            super().on_message_complete()
            self._discarding = not self.cycle.keep_alive

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "the request is not valid HTTP")

    @property
    def _answering(self) -> bool:
        return bool(self._open) and not self._open[-1].response_complete

    @property
    def _path(self) -> bytes:
        return self.url.partition(b"?")[0]

    def _take_place(self) -> bool:
        """Counts this connection as served if there is room, and returns whether it is."""
        if not self._shared.full:
            self._shared.served.add(self)
        return self in self._shared.served

    def _disconnect_requests(self) -> None:
        for cycle in self._open:  # uvicorn tells only the last of pipelined requests.
            cycle.disconnected = not cycle.response_complete
            cycle.message_event.set()

    def _refuse_as_surplus(self) -> None:
        limit = self._shared.limit
        self._refuse(503, f"the server has its limit of {limit} connections; try again later")

    def _refuse(self, status: int, message: str) -> None:
        if self._discarding or self.transport.is_closing():
            return
        self._discarding, self._deadline = True, time.monotonic() + _LINGER_SECONDS
        self._log("request rejected", status, message)
        if self._answering:
            if (
                self._open != [self.cycle]
                or self.cycle.response_started
                or not self.cycle.more_body
            ):
                self.transport.close()  # A refusal would be taken for another request's response.
                return
            self._disconnect_requests()  # The fault is in this request's own body.
        body = msgspec.json.encode(error_body_for(self._path.decode("latin-1"), status, message))
        retry = "retry-after: 1\r\n" if status == 503 else ""
        head = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
            f"content-length: {len(body)}\r\nconnection: close\r\n{retry}\r\n"
        )
        self.transport.write(head.encode() + body)
        if self.transport.can_write_eof():  # TLS can't close one direction.
            self.transport.write_eof()

    def _check(self) -> None:
        self._timer, now = self.loop.call_later(CHECK_SECONDS, self._check), time.monotonic()
        if self._has_read():
            self._last_read = now
        if now - self._last_read >= (seconds := self._shared.send_seconds):
            self._log("connection aborted", None, f"the client read nothing for {seconds:g} s")
            # A plain close would wait for the client, and so would the kernel's own buffer.
            with contextlib.suppress(OSError):
                self.transport.get_extra_info("socket").setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
            self.transport.abort()
        elif self._deadline is not None and now >= self._deadline:
            if self._in_head and not self._discarding:
                self._refuse(408, f"the request's headers did not arrive within {HEAD_SECONDS} s")
            self.transport.close()

    def _has_read(self) -> bool:
        """Whether the client has taken any bytes since the last check, or has none to take."""
        unread = unsent = self.transport.get_write_buffer_size()
        self._shared.unread_bytes += unread - self._unread
        if unread:
            # The kernel takes more from us only in large steps, which would hide a slow reader.
            with contextlib.suppress(OSError, ValueError):
                queued = fcntl.ioctl(
                    self.transport.get_extra_info("socket"), termios.TIOCOUTQ, bytes(4)
                )
                unsent += struct.unpack("i", queued)[0]
        moved, self._unread, self._unsent = unsent != self._unsent, unread, unsent
        return moved or not unread

    def _log(self, event: str, status: int | None, reason: str) -> None:
        path = self._path[:200].decode("latin-1") or None
        client = self.client[0] if self.client else None
        fields = {"status": status, "path": path, "client": client, "reason": reason}
        _log.log(
            logging.WARNING if status == 503 else logging.INFO, event, extra={"fields": fields}
        )
