"""Servers whose engine has a process of its own."""

import contextlib
import re
import sys

import httpx
import psutil

from tests.support.servers import Server, serving, wait_for

FLAGS = "--engine-process", "--served-model-name", "tiny", "--threads", "1"


def program(*sources):
    """`tailrace`, after this code. Its children are forked after the imports, which saves time."""
    imports = """
from tailrace.engine.loading.imports import quick_imports
with quick_imports():
    from tailrace.service.processes import connection, engine_process
"""
    main = "from tailrace.service.cli.main import main; main()"
    return sys.executable, "-c", "\n".join([imports, *sources, main])


def serving_apart(model, *flags, **more):
    return serving(model, *FLAGS, *flags, **{"program": program()} | more)


def engine_of(server):
    return psutil.Process(int(re.search(r"engine +process (\d+)", server.log.read_text())[1]))


def front_ends_of(server):
    first, engine = psutil.Process(server.process.pid), engine_of(server)
    return [first, *(child for child in first.children() if child != engine)]


@contextlib.contextmanager
def stopped(*processes):
    try:
        for process in processes:
            process.suspend()
        wait_for(lambda: all(each.status() == psutil.STATUS_STOPPED for each in processes))
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


@contextlib.contextmanager
def through(server, number):
    """A `Server` with one connection, which that front end has accepted."""
    others, limits = front_ends_of(server), httpx.Limits(max_connections=1, keepalive_expiry=None)
    del others[number]
    with httpx.Client(base_url=server.url, timeout=120, trust_env=False, limits=limits) as http:
        with stopped(*others):
            assert http.get("/health").status_code == 200
        yield Server(server.url, http, None, server.process, server.log)
