"""A server's or a router's life: listening, serving and draining. HTTP has a thread of its own."""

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

import uvicorn
from starlette.types import ASGIApp

from tailrace.engine.errors import EngineError
from tailrace.service.http.state import AppState
from tailrace.service.logs import logging_to_stderr
from tailrace.service.ranks.processes import on_signals
from tailrace.service.settings import HttpSettings

_log = logging.getLogger(__name__)
_LAST_WORDS_SECONDS = 2  # For the errors of requests that were cut off to reach their clients.
_IDLE_CONNECTION_SECONDS = 75  # Longer than clients and proxies keep theirs, or they race with us.


@contextlib.contextmanager
def process_lifetime(settings: HttpSettings) -> Iterator[None]:
    """With a log, and an exit that nothing holds up."""
    status = 1
    try:
        with logging_to_stderr(settings.log_format, settings.log_level):
            yield
        status = 0
    except SystemExit:  # A signal while starting.
        status = 0
        raise
    finally:
        # Python would wait for a thread that is still compiling an abandoned grammar.
        (overdue := threading.Timer(_LAST_WORDS_SECONDS, os._exit, [status])).daemon = True
        overdue.start()


@dataclass(frozen=True, slots=True)
class HttpServer:
    state: AppState
    url: str
    _http: uvicorn.Server
    _thread: threading.Thread

    def serve(
        self,
        summary: str,
        failure: Callable[[], EngineError | None] = lambda: None,
        asked_to_stop: Callable[[], object] = bool,
    ) -> None:
        """Until a signal, and then until open requests have ended or their time is up."""
        state, alive = self.state, self._thread.is_alive
        # A full collection would walk all of torch and transformers, and stall every stream.
        gc.freeze()
        # By default a thread may wait 5 ms for the GIL, and a step needs it several times.
        sys.setswitchinterval(1e-4)
        signals: list[int] = []
        on_signals(lambda number, _: signals.append(number))
        if state.settings.log_format == "json":
            _log.info(summary, extra={"fields": {"url": self.url}})
        else:
            print(summary, flush=True)

        wait(lambda: signals or asked_to_stop() or failure() or not alive())
        state.draining = True
        deadline = time.monotonic() + state.settings.drain_timeout
        _log.info("draining", extra={"fields": {"open_requests": len(state.request_log.open)}})

        def must_end() -> object:
            return len(signals) > 1 or time.monotonic() > deadline or failure()

        wait(lambda: not state.request_log.open or must_end())
        served = alive()
        self._http.should_exit = True
        wait(lambda: not alive() or must_end())  # Slow clients may still be reading.
        on_signals(lambda *_: os._exit(0))
        if failure() or not served:
            raise failure() or EngineError("the HTTP server stopped by itself")


@contextlib.contextmanager
def listening(state: AppState, app: ASGIApp, listener: socket.socket) -> Iterator[HttpServer]:
    config = uvicorn.Config(
        app,
        loop="uvloop",
        http="httptools",
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
    )
    http, host = uvicorn.Server(config), state.settings.host
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    # A copy, since the caller closes its own whether or not this thread has ended.
    thread = threading.Thread(
        target=http.run, args=[[listener.dup()]], name="tailrace-http", daemon=True
    )
    thread.start()
    try:
        yield HttpServer(state, url, http, thread)
    finally:
        state.draining = http.should_exit = True
        thread.join(_LAST_WORDS_SECONDS)


def wait(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(0.05)
