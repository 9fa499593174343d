"""A minimal HTTP client, kept light because it shares the server's cores."""

import contextlib
import http.client
import json
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

_TIMEOUT = 600


@contextlib.contextmanager
def sent(
    port: int, path: str, body: object = None, headers: Mapping[str, str] | None = None
) -> Iterator[http.client.HTTPConnection]:
    """Sends a POST if there is a body, or else a GET. Leaving the block closes the connection."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=_TIMEOUT)
    with contextlib.closing(connection):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        method = "GET" if body is None else "POST"
        connection.request(
            method, path, data, {"Content-Type": "application/json", **(headers or {})}
        )
        yield connection


def get(port: int, path: str) -> Any:
    with sent(port, path) as connection, connection.getresponse() as response:
        if response.status != 200:
            raise ConnectionError(f"{path} answered {response.status}")
        return json.load(response)


def listen(port: int, body: object, times: list[float], done: threading.Event) -> None:
    """Streams a completion until `done` is set, and notes when each token arrives."""
    with sent(port, "/v1/completions", body) as connection, connection.getresponse() as response:
        for line in response:
            if line.startswith(b"data: {"):
                times.append(time.perf_counter())
            if done.is_set():
                return
    raise RuntimeError("a stream ended before the measurement did")


def verdict(line: str, met: bool) -> bool:
    """Prints whether a target was met, and returns `met`."""
    print(f"{line}: {'met' if met else 'MISSED'}", flush=True)
    return met
