"""Runs the HTTP thread of a server or a router: listening, serving, then draining."""

import atexit
import contextlib
import gc
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import uvicorn
from starlette.types import ASGIApp

from tailrace.engine.errors import EngineError
from tailrace.service.http.connections import BoundedProtocol, Connections, room_for_connections
from tailrace.service.http.state import SHUTTING_DOWN, AppState
from tailrace.service.logs import logging_to_stderr
from tailrace.service.ranks.processes import on_signals
from tailrace.service.settings import HttpSettings

_log = logging.getLogger(__name__)
# At shutdown, requests that were cut off get this long for their errors to reach the clients.
_EXIT_GRACE_SECONDS = 2
# Longer than the idle timeouts of clients and proxies, or they might reuse a connection just as the
# server closes it.
_IDLE_CONNECTION_SECONDS = 75


@contextlib.contextmanager
def process_lifetime(settings: HttpSettings) -> Iterator[None]:
    """Sets up logging for the process, and afterwards forces an exit if a thread delays it."""
    status = 1
    try:
        with logging_to_stderr(settings.log_format, settings.log_level):
            yield
        status = 0
    except SystemExit:  # A signal arrived during startup.
        status = 0
        raise
    finally:
        # Python would wait for a thread that is still compiling an abandoned grammar.
        (overdue := threading.Timer(_EXIT_GRACE_SECONDS, os._exit, [status])).daemon = True
        overdue.start()


def tune_interpreter() -> None:
    """Call it once the models have loaded, in a process that is Tailrace's own."""
    # Otherwise a full garbage collection would walk every object of torch and transformers, and
    # stall all streams.
    gc.freeze()
    if "triton" in sys.modules:
        # Its bindings list any object that is left at exit as a leak. Other processes are spared
        # the time of that last collection.
        atexit.register(gc.unfreeze)
    gc.set_threshold(10_000)  # By default, one step's outputs would set off a collection.
    # By default a thread may wait 5 ms for the GIL, and a step needs it several times.
    sys.setswitchinterval(1e-4)


class Stop:
    """Says when a server is to drain: at a signal, or once it is `asked_otherwise`."""

    def __init__(self, asked_otherwise: Callable[[], object] = bool) -> None:
        self.signals, self._asked_otherwise = 0, asked_otherwise

    def take_signal(self, *_: object) -> None:
        self.signals += 1

    def take_late_signal(self, *_: object) -> None:
        """Takes one that comes once the server has drained, while it flushes and exits."""
        os._exit(0)

    @property
    def asked(self) -> bool:
        return bool(self.signals or self._asked_otherwise())

    @property
    def hurried(self) -> bool:
        """Whether open requests are no longer to be waited for."""
        return self.signals > 1

    @property
    def others_ended(self) -> bool:
        """Whether the other processes that this one must outlast have drained."""
        return True


@dataclass(frozen=True, slots=True)
class HttpServer:
    """A running uvicorn thread. The main thread calls `serve` to wait for shutdown."""

    state: AppState
    url: str
    _http: uvicorn.Server
    _thread: threading.Thread

    def serve(
        self,
        summary: str | None,
        failure: Callable[[], EngineError | None] = lambda: None,
        stop: Stop | None = None,
    ) -> None:
        """Prints `summary`, blocks until a signal, a stop request or a failure, then drains.

        Draining lasts until open requests have ended, --drain-timeout has passed or a second signal
        arrives. Raises EngineError if the engine or the HTTP thread failed.
        """
        state, alive, stop = self.state, self._thread.is_alive, stop or Stop()
        tune_interpreter()
        on_signals(stop.take_signal)
        if summary and state.settings.log_format == "json":
            _log.info(summary, extra={"fields": {"url": self.url}})
        elif summary:
            print(summary, flush=True)

        wait(lambda: stop.asked or failure() or not alive())
        state.draining = True
        deadline = time.monotonic() + state.settings.drain_timeout
        _log.info("draining", extra={"fields": {"open_requests": len(state.request_log.open)}})

        def must_end() -> object:
            return stop.hurried or time.monotonic() > deadline or failure()

        wait(lambda: (stop.others_ended and not state.request_log.open) or must_end())
        served = alive()
        self._http.should_exit = True
        wait(lambda: not alive() or must_end())  # Slow clients may still be reading.
        on_signals(stop.take_late_signal)
        if failure() or not served:
            raise failure() or EngineError("the HTTP server stopped by itself")


@contextlib.contextmanager
def listening(
    state: AppState, app: ASGIApp, listener: socket.socket, files_each: int = 1
) -> Iterator[HttpServer]:
    """Serves `app` on a background thread until the block exits.

    `files_each` is the number of file descriptors that a connection needs.
    """
    limit = room_for_connections(state.settings.max_connections, files_each)
    config = uvicorn.Config(
        app,
        loop="uvloop",
        http=partial(BoundedProtocol, Connections(state, limit)),  # type: ignore[arg-type]
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
        ssl_certfile=state.settings.ssl_certfile,
        ssl_keyfile=state.settings.ssl_keyfile,
    )
    scheme = "https" if config.is_ssl else "http"
    http, host = uvicorn.Server(config), state.settings.host
    url = f"{scheme}://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    # The thread gets a duplicate of the socket, since the caller closes the original whether or not
    # the thread has ended.
    thread = threading.Thread(
        target=http.run, args=[[listener.dup()]], name="tailrace-http", daemon=True
    )
    thread.start()
    try:
        yield HttpServer(state, url, http, thread)
    finally:
        state.draining = http.should_exit = True
        state.work.close(SHUTTING_DOWN)
        thread.join(_EXIT_GRACE_SECONDS)


def wait(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(0.05)
