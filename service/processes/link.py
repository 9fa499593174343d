"""One end of the socket between a front end and the engine's process."""

import contextlib
import itertools
import logging
import pickle
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from functools import partial
from typing import Any

import msgspec

from tailrace.engine.errors import BusyError, EngineError, RequestError, StartupError, one_line
from tailrace.service.processes.messages import Step

_log = logging.getLogger(__name__)
_HEADER = struct.Struct("=BQQ")  # The kind, the number of a call, and the payload's bytes.
_STEP, _TELL, _CALL, _CANCEL, _RESULT, _ERROR = range(6)
_STEPS = msgspec.msgpack.Decoder(Step)
_FLUSH_SECONDS = 2


class Link:
    """Sends messages and calls, in order. Any thread may use it, and sending never blocks.

    `handle` gets each of the peer's messages on the link's thread, and returns the answer or a
    future of it. `on_close` is called there last, and returns why calls can't be answered.
    """

    def __init__(
        self, own: socket.socket, handle: Callable[[Any], object], on_close: Callable[[], str]
    ) -> None:
        self._socket, self._handle, self._on_close = own, handle, on_close
        self._numbers = itertools.count(1)
        self._calls: dict[int, Future[Any]] = {}  # Ours, until they are answered.
        self._answering: dict[int, Future[Any]] = {}  # The peer's.
        self._backlog: deque[memoryview] = deque()  # What the socket had no room for.
        self._sending = threading.Condition()
        self._closed: str | None = None

    def start(self) -> None:
        for work in (self._read, self._write_backlog):
            threading.Thread(target=work, name="tailrace-link", daemon=True).start()

    def tell(self, message: object) -> None:
        if isinstance(message, Step):
            # An error may quote a path that is not Unicode, which only pickle can carry.
            with contextlib.suppress(UnicodeEncodeError):
                return self._send(_STEP, 0, msgspec.msgpack.encode(message))
        return self._send(_TELL, 0, _pickled(message))

    def call(self, message: object) -> Future[Any]:
        """Cancelling or failing the future cancels the peer's work."""
        number, payload = next(self._numbers), _pickled(message)
        self._calls[number] = answer = Future[Any]()
        answer.add_done_callback(partial(self._abandon, number))
        self._send(_CALL, number, payload)
        if self._closed:
            self.fail_calls(self._closed)
        return answer

    def fail_calls(self, reason: str) -> None:
        for answer in list(self._calls.values()):
            fail(answer, EngineError(reason))

    def close(self) -> None:
        """The peer first gets what has been sent, unless it is stuck."""
        with self._sending:
            self._sending.wait_for(lambda: not self._backlog, _FLUSH_SECONDS)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _abandon(self, number: int, _: object) -> None:
        if self._calls.pop(number, None):
            self._send(_CANCEL, number, b"")

    def _send(self, kind: int, number: int, payload: bytes) -> None:
        frame = memoryview(_HEADER.pack(kind, number, len(payload)) + payload)
        with self._sending:
            try:
                sent = 0 if self._backlog else self._socket.send(frame, socket.MSG_DONTWAIT)
            except BlockingIOError:
                sent = 0
            except OSError:
                return  # The reading thread reports that the peer has gone.
            if sent < len(frame):
                self._backlog.append(frame[sent:])
                self._sending.notify_all()

    def _write_backlog(self) -> None:
        while True:
            with self._sending:
                self._sending.wait_for(lambda: self._backlog or self._closed)
                if not self._backlog:
                    return
            with contextlib.suppress(OSError):
                self._socket.sendall(self._backlog[0])
            with self._sending:
                self._backlog.popleft()
                self._sending.notify_all()

    def _read(self) -> None:
        try:
            with contextlib.suppress(ConnectionError), self._socket.makefile("rb", 1 << 16) as file:
                while len(header := file.read(_HEADER.size)) == _HEADER.size:
                    kind, number, size = _HEADER.unpack(header)
                    if len(payload := file.read(size)) == size:
                        self._take(kind, number, payload)
                    del payload  # An idle link must not hold the last request's images.
        except Exception:
            _log.exception("a message between the server's processes could not be handled")
            self.close()
        for work in list(self._answering.values()):
            work.cancel()
        reason = self._on_close()
        with self._sending:
            self._closed = reason
            self._sending.notify_all()
        self.fail_calls(reason)

    def _take(self, kind: int, number: int, payload: bytes) -> None:
        if kind == _STEP:
            self._handle(_STEPS.decode(payload))
        elif kind == _CANCEL:
            if work := self._answering.get(number):
                work.cancel()
        elif kind in (_TELL, _CALL):
            if isinstance(result := self._handle(pickle.loads(payload)), Future):
                if number:
                    self._answering[number] = result
                result.add_done_callback(partial(self._answer, number))
            elif number:
                self._send(_RESULT, number, _pickled(result))
        elif answer := self._calls.pop(number, None):
            with contextlib.suppress(InvalidStateError):
                settle = answer.set_result if kind == _RESULT else answer.set_exception
                settle(pickle.loads(payload))

    def _answer(self, number: int, work: Future[Any]) -> None:
        self._answering.pop(number, None)
        if work.cancelled():
            return
        try:
            kind, payload = _RESULT, _pickled(work.result())
        except Exception as error:
            kind, payload = _ERROR, _pickled(portable(error))
        if number:
            self._send(kind, number, payload)


def fail(answer: Future[Any], error: Exception) -> None:
    with contextlib.suppress(InvalidStateError):  # It has just been answered.
        answer.set_exception(error)


def portable(error: Exception) -> Exception:
    """The error as one of our public kinds, which can be pickled. Any other is logged here."""
    if isinstance(error, RequestError):
        return RequestError(str(error), error.param, error.code)
    for kind in (BusyError, EngineError, StartupError):
        if isinstance(error, kind):
            return kind(str(error))
    _log.error("a call between the server's processes failed", exc_info=error)
    return RuntimeError(one_line(error))


def _pickled(message: object) -> bytes:
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
