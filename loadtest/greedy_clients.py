"""Clients that each ask for far more than their share, and what that costs a short chat."""

import contextlib
import http.client
import json
import random
import resource
import socket
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from loadtest.client import get, sent, verdict
from loadtest.servers import tailrace
from loadtest.watchdog import Watched, watching

_CHAT, _TEXT = "/v1/chat/completions", "/v1/completions"
_HELLO: dict[str, Any] = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
_MIB = 1 << 20
_MAX_CONNECTIONS = 1500
_PROMPT_SECONDS = 2  # For an answer that should wait for nothing.
_BESIDE_BATCH_SECONDS = 5  # For a chat that waits for a few of a batch's full steps.

Check = tuple[str, bool]  # What was measured, and whether it met its target.


def _post(port: int, path: str, body: object) -> tuple[int, float]:
    """Returns the status, and the seconds until the whole reply had come."""
    started = time.perf_counter()
    with sent(port, path, body) as connection, connection.getresponse() as response:
        response.read()
    return response.status, time.perf_counter() - started


def _chat(port: int) -> float:
    status, seconds = _post(port, _CHAT, _HELLO)
    if status != 200:
        raise RuntimeError(f"a short chat was answered {status}")
    return seconds


def _status(client: socket.socket) -> int:
    """Zero if the connection closed with no reply."""
    with contextlib.suppress(ConnectionError), http.client.HTTPResponse(client) as response:
        response.begin()
        response.read()
        return response.status
    return 0


def _prose(size: int, seed: int = 0) -> str:
    words = ["river", "mill", "turns", "the", "stone,", "and", "slowly."]
    return " ".join(random.Random(seed).choices(words, k=size // 4))[:size]


def _wait_until_running(port: int) -> None:
    deadline = time.monotonic() + 60
    while not get(port, "/v1/runtime")["requests"]["running"]:
        if time.monotonic() > deadline:
            raise RuntimeError("a request did not start within 60 s")
        time.sleep(0.05)


def _batches(port: int) -> Iterator[Check]:
    long = {"max_tokens": 200, "ignore_eos": True}
    for name, path, body in (
        ("128 prompts", _TEXT, {"prompt": [_prose(300, seed) for seed in range(128)]}),
        ("a chat with n: 32", _CHAT, _HELLO | {"n": 32}),
    ):
        with sent(port, path, body | long):
            _wait_until_running(port)
            seconds = max(_chat(port) for _ in range(3))
        line = f"beside {name}, a chat takes {seconds:.2f} s, limit {_BESIDE_BATCH_SECONDS}"
        yield line, seconds < _BESIDE_BATCH_SECONDS


def _large_inputs(port: int) -> Iterator[Check]:
    digits, prose = "1234567," * (9 * _MIB // 8), _prose(3 * _MIB)
    for name, path, body, count, status in (
        ("9 MiB of digits", "/tokenize", {"prompt": digits}, 1, 400),
        ("six times 3 MiB of prose", "/tokenize", {"prompt": prose}, 6, 200),
        ("six times 9 MiB of digits", _TEXT, {"prompt": digits}, 6, 400),
        ("six times a million ids", "/detokenize", {"tokens": [500] * 10**6}, 6, 200),
    ):
        data = json.dumps(body).encode()
        with ThreadPoolExecutor(count) as pool:
            calls = [pool.submit(_post, port, path, data) for _ in range(count)]
            seconds = _chat(port)
            while not all(call.done() for call in calls):
                seconds = max(seconds, _chat(port))
        statuses = {call.result()[0] for call in calls}
        line = f"{path} on {name}: {statuses}, and a chat takes {seconds:.2f} s"
        yield f"{line}, limit {_PROMPT_SECONDS}", statuses == {status} and seconds < _PROMPT_SECONDS


def _abandoned(port: int) -> Iterator[Check]:
    data = json.dumps({"prompt": _prose(_MIB)}).encode()
    alone = _post(port, "/tokenize", data)[1]
    with contextlib.ExitStack() as clients:
        for _ in range(24):
            clients.enter_context(sent(port, "/tokenize", data))
        time.sleep(0.2)
    chat, after = _chat(port), _post(port, "/tokenize", data)[1]
    line = (
        f"after 24 abandoned calls of 1 MiB, a chat takes {chat:.2f} s, limit {_PROMPT_SECONDS}, "
        f"and another such call {after / alone:.1f} times its time alone, limit 5"
    )
    yield line, chat < _PROMPT_SECONDS and after < 5 * alone


def _large_heads(port: int) -> Iterator[Check]:
    for name, start, expected in (
        ("header", b"GET /health HTTP/1.1\r\nX: ", 431),
        ("request line", b"GET /", 414),
    ):
        with socket.create_connection(("127.0.0.1", port), 60) as client:
            client.sendall(start + b"a" * (64 * _MIB))
            status = _status(client)
        yield f"a {name} of 64 MiB: {status}", status == expected


def _large_requests(port: int) -> Iterator[Check]:
    scored = {"n": 128, "max_tokens": 8000, "logprobs": True, "top_logprobs": 20}
    results = [{"role": "tool", "tool_call_id": "a", "content": "1"}] * 9999
    for name, body in (
        ("n: 128, 8,000 tokens and 20 logprobs, not streamed", _HELLO | scored),
        ("9,999 tool messages, which pass the context", {"messages": _HELLO["messages"] + results}),
    ):
        status, seconds = _post(port, _CHAT, body)
        line = f"{name}: {status} after {seconds:.2f} s, limit {_PROMPT_SECONDS}"
        yield line, status == 400 and seconds < _PROMPT_SECONDS


def _many_connections(server: Watched) -> Iterator[Check]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * _MAX_CONNECTIONS), hard))
    with contextlib.ExitStack() as stack:

        def open_more(count: int) -> Counter[int]:
            address = "127.0.0.1", server.port
            new = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(count)]
            for client in new:
                client.sendall(b"GET /v1/models HTTP/1.1\r\nHost: x\r\n\r\n")
            return Counter(map(_status, new))

        statuses = open_more(1300)
        line = f"1,300 connections, with a soft file limit of 1,024: {dict(statuses)}"
        yield line, statuses == {200: 1300}
        statuses = open_more(700)
        time.sleep(1)  # The watchdog's probes now find the server full.
        logged = server.log.read_text().count("status=503")
        line = f"700 more, past --max-connections {_MAX_CONNECTIONS}: {dict(statuses)}"
        yield f"{line}, {logged} logged", set(statuses) == {200, 503} and logged >= statuses[503]


def _cut_off(server: Watched) -> bool:
    with sent(server.port, _CHAT, _HELLO | {"max_tokens": 4000, "ignore_eos": True}) as connection:
        _wait_until_running(server.port)
        server.stop()
        status = connection.getresponse().status
    return verdict(f"a whole reply cut off by the drain's deadline: {status}", status == 503)


def run(model: str) -> bool:
    """Returns whether every target was met."""
    flags = "--threads=1", "--kv-cache-tokens=16384", "--drain-timeout=1"
    with watching(tailrace(model, *flags, f"--max-connections={_MAX_CONNECTIONS}")) as server:
        port = server.port
        met = [server.verdict(f"a chat alone takes {min(_chat(port), _chat(port)):.2f} s", True)]
        for checks in (
            _batches(port),
            _large_inputs(port),
            _abandoned(port),
            _large_heads(port),
            _large_requests(port),
            _many_connections(server),
        ):
            met += [server.verdict(*check) for check in checks]
        met.append(_cut_off(server))
        met.append(verdict("no traceback in the log", "Traceback" not in server.log.read_text()))
    return all(met)
