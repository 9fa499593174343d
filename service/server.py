"""The server's life: loading, serving and draining. HTTP runs beside it on a thread of its own."""

import contextlib
import gc
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable

import uvicorn

from tailrace.engine.errors import EngineError
from tailrace.service.app import create_app
from tailrace.service.ledger import Ledger
from tailrace.service.logs import logging_to_stderr
from tailrace.service.processes import launched_rank, on_signals
from tailrace.service.runtime import summary
from tailrace.service.served import ServedModel
from tailrace.service.settings import Settings
from tailrace.service.site import SHUTTING_DOWN, Site

_log = logging.getLogger(__name__)
_LAST_WORDS_SECONDS = 2  # For the errors of requests that were cut off to reach their clients.
_IDLE_CONNECTION_SECONDS = 75  # Longer than clients and proxies keep theirs, or they race with us.


def run(settings: Settings, listener: socket.socket) -> None:
    """Serves until a signal. Raises EngineError if the engine fails first."""
    status = 1
    try:
        with (
            logging_to_stderr(settings.log_format, settings.log_level),
            contextlib.closing(Ledger(settings.name)) as ledger,
        ):
            _host(Site(settings, ledger), listener)
        status = 0
    except SystemExit:  # A signal while loading.
        status = 0
        raise
    finally:
        # Python would wait for a thread that is still compiling an abandoned grammar.
        (overdue := threading.Timer(_LAST_WORDS_SECONDS, os._exit, [status])).daemon = True
        overdue.start()


def _host(site: Site, listener: socket.socket) -> None:
    settings = site.settings
    config = uvicorn.Config(
        create_app(site),
        loop="uvloop",
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
    )
    http = uvicorn.Server(config)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    url = f"http://{host}:{listener.getsockname()[1]}"
    # A copy, since the caller closes its own whether or not this thread has ended.
    web = threading.Thread(
        target=http.run, args=[[listener.dup()]], name="tailrace-http", daemon=True
    )
    web.start()
    try:
        with contextlib.closing(
            ServedModel(settings, site.ledger, launched_rank(settings) == 0)
        ) as model:
            _serve(site, model, url, http, web)
    finally:
        site.draining = http.should_exit = True
        web.join(_LAST_WORDS_SECONDS)


def _serve(
    site: Site, model: ServedModel, url: str, http: uvicorn.Server, web: threading.Thread
) -> None:
    # A full collection would walk all of torch and transformers, and stall every stream.
    gc.freeze()
    # By default a thread may wait 5 ms for the GIL, and a step needs it several times.
    sys.setswitchinterval(1e-4)
    signals: list[int] = []
    on_signals(lambda number, _: signals.append(number))
    site.model = model
    if site.settings.log_format == "json":
        _log.info(summary(model, url), extra={"fields": {"url": url}})
    else:
        print(summary(model, url), flush=True)

    leader = model.engine.leader
    _wait(
        lambda: (
            signals or (leader and leader.asked_to_stop) or model.front.error or not web.is_alive()
        )
    )
    site.draining = True
    deadline = time.monotonic() + site.settings.drain_timeout
    _log.info("draining", extra={"fields": {"open_requests": len(model.ledger.open)}})

    def must_end() -> object:
        return len(signals) > 1 or time.monotonic() > deadline or model.front.error

    _wait(lambda: not model.ledger.open or must_end())
    served = web.is_alive()
    http.should_exit = True
    _wait(lambda: not web.is_alive() or must_end())  # Slow clients may still be reading.
    on_signals(lambda *_: os._exit(0))
    if model.front.error or not served:
        raise model.front.error or EngineError("the HTTP server stopped by itself")
    model.close(SHUTTING_DOWN)


def _wait(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(0.05)
