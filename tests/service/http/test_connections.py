"""The limits on a connection, on a server and a router that have no model behind them."""

import asyncio
import contextlib
import http.client
import json
import logging
import select
import socket
import sys
import time
from dataclasses import replace

import httpx
import pytest
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from tailrace.service.generation.request_log import RequestLog
from tailrace.service.http import connections
from tailrace.service.http.connections import (
    HEAD_SECONDS,
    MAX_HEAD_BYTES,
    MAX_HEADERS,
    MAX_PIPELINED,
)
from tailrace.service.http.endpoints import ENDPOINTS
from tailrace.service.http.lifecycle import listening
from tailrace.service.http.middleware import with_middleware
from tailrace.service.http.state import ServerState
from tailrace.service.openai.endpoints import CHAT
from tailrace.service.settings import Settings
from tests.support.clusters import ENV
from tests.support.servers import launching, wait_for

HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n"
LARGE = 8 << 20


class StubServer:
    """A listening server whose routes give replies of known sizes."""

    def __init__(self, stack, **settings):
        self.state = ServerState(Settings(model="none", **settings), RequestLog("none"))
        self.waiting, self._stack = 0, stack
        routes = [Route(f"/{name}", getattr(self, name)) for name in ("whole", "stream", "wait")]
        routes.append(Route("/length", self.length, methods=["POST"]))
        stack.callback(self.state.request_log.close)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
        stack.enter_context(listening(self.state, with_middleware(self.state, routes), listener))
        self.port = listener.getsockname()[1]

    async def whole(self, _):
        return Response(bytes(LARGE))

    async def stream(self, _):
        async def parts():
            while True:
                yield bytes(1 << 14)
                await asyncio.sleep(0)

        return StreamingResponse(parts())

    async def length(self, request):
        return Response(str(len(await request.body())))

    async def wait(self, request):
        self.waiting += 1
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.waiting -= 1
        return Response()

    def send(self, data=b""):
        client = self._stack.enter_context(socket.create_connection(("127.0.0.1", self.port), 60))
        client.sendall(data)
        return client

    def get(self, path):
        return self.send(f"GET {path} HTTP/1.1\r\n\r\n".encode())

    def catch_up(self):
        """Returns once the server has read what was sent to it before."""
        for _ in range(2):  # The first reply may come in the loop's turn that reads the others.
            assert answer(self.get("/health"))[0] == 200


class Clock:
    """The clock of the connections' deadlines. It stands still until the test sets `now`."""

    now = 0

    def monotonic(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(connections, "time", clock := Clock())
    return clock


@pytest.fixture
def start(monkeypatch, caplog):
    monkeypatch.setattr(connections, "CHECK_SECONDS", 0.01)
    caplog.set_level(logging.INFO, "tailrace")
    with contextlib.ExitStack() as stack:
        yield lambda **settings: StubServer(stack, **settings)
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


def answer(client):
    with http.client.HTTPResponse(client) as response:
        response.begin()
        return response.status, response.read()


def is_reset(client):
    """Looks without reading, since a read would show the server a live client."""
    (poll := select.poll()).register(client, select.POLLHUP)
    return bool(poll.poll(0))


def logged(caplog, name):
    return [r.fields[name] for r in caplog.records if r.name == connections.__name__]


@pytest.mark.usefixtures("clock")
def test_a_head_is_served_up_to_the_limit_and_refused_past_it_without_a_key(start, caplog):
    server = start(api_key="k")
    fits = (HEALTH + b"X: ").ljust(MAX_HEAD_BYTES - 4, b"a")
    client = server.send()
    for _ in range(3):  # Each request on a connection has the whole limit.
        client.sendall(fits + b"\r\n\r\n")
        assert answer(client)[0] == 200
    assert answer(server.send(HEALTH + b"a: b\r\n" * (MAX_HEADERS - 1) + b"\r\n"))[0] == 200
    heads = [
        (fits + b"a\r\n\r\n", 431),
        (fits + b"aaaa", 431),  # It is refused before its end.
        (HEALTH + b"X: " + b"a" * (64 << 20) + b"\r\n\r\n", 431),
        (HEALTH + b"a" * (1 << 20), 431),
        (HEALTH + b"a: b\r\n" * MAX_HEADERS + b"\r\n", 431),
        (b"\r\n" * MAX_HEAD_BYTES, 431),
        (b"GET /" + b"a" * (64 << 20) + b" HTTP/1.1\r\n\r\n", 414),
        (b"\x16\x03\x01", 400),
    ]
    for head, expected in heads:
        status, body = answer(client := server.send(head))
        assert (status, client.recv(1)) == (expected, b"")
        assert json.loads(body)["error"]["message"] == logged(caplog, "reason")[-1]
    assert logged(caplog, "status") == [status for _, status in heads]
    assert max(len(path or "") for path in logged(caplog, "path")) == 200


@pytest.mark.usefixtures("clock")
def test_a_body_does_not_count_as_head_but_its_trailers_do(start):
    server, head = start(), b"POST /length HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    chunks = b"1\r\na\r\n" * 50_000 + b"100000\r\n" + bytes(1 << 20) + b"\r\n0\r\n"
    assert answer(server.send(head + chunks + b"\r\n")) == (200, b"%d" % (50_000 + (1 << 20)))
    assert answer(server.send(head + b"0\r\nX: " + b"a" * (1 << 20)))[0] == 431
    assert answer(server.send(head + b"not a chunk"))[0] == 400


def test_a_connection_without_a_whole_head_is_closed_at_the_deadline(start, clock):
    server = start()
    running, idle, blank, refused = server.get("/wait"), *(server.get("/health") for _ in range(3))
    assert [answer(client)[0] for client in (idle, blank, refused)] == [200] * 3
    refused.sendall(b"POST /absent HTTP/1.1\r\nContent-Length: 9\r\n\r\n")
    assert answer(refused)[0] == 404
    blank.sendall(b"\r\n")
    refused.sendall(b"a")
    silent, half, dripping = server.send(), server.send(HEALTH + b"X"), server.send(HEALTH + b"X: ")
    server.catch_up()
    clock.now = HEAD_SECONDS - 1
    dripping.sendall(b"a")  # This does not put the deadline off.
    time.sleep(2 * connections.CHECK_SECONDS)
    server.catch_up()
    assert select.select([silent, half, dripping, blank, refused], [], [], 0)[0] == []
    clock.now = HEAD_SECONDS
    assert [answer(half)[0], answer(dripping)[0]] == [408, 408]
    assert [client.recv(1) for client in (silent, half, blank, refused)] == [b""] * 4
    assert select.select([running, idle], [], [], 0)[0] == []


@pytest.mark.usefixtures("clock")
def test_at_the_limit_requests_get_503_and_a_log_line_and_probes_pass(start, caplog, monkeypatch):
    monkeypatch.setattr(connections, "SURPLUS", 4)
    server = start(max_connections=2)
    served = [server.get("/wait") for _ in range(2)]
    wait_for(lambda: server.waiting == 2)
    silent = [server.send() for _ in range(10)]
    assert [answer(client)[0] for client in silent[:6]] == [503] * 6
    assert answer(probe := server.get("/health?from=kubelet"))[0] == 200
    assert probe.recv(1) == b""
    assert b"still loading" in answer(server.get("/ready"))[1]
    refused = httpx.post(
        f"http://127.0.0.1:{server.port}/length", content=bytes(LARGE), trust_env=False
    )
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert "limit of 2 connections" in refused.json()["error"]["message"]
    assert logged(caplog, "path")[-1] == "/length"
    assert logged(caplog, "status") == [503] * 8
    served[0].close()
    wait_for(lambda: server.waiting == 1)
    silent[-1].sendall(b"GET /whole HTTP/1.1\r\n\r\n")
    assert answer(silent[-1])[0] == 200


@pytest.mark.usefixtures("clock")
def test_a_refusal_has_the_body_of_its_routes_dialect_or_else_openais(start, monkeypatch):
    def stub_body(status, _message, _param, code):
        return {"stub": [status, code]}

    monkeypatch.setitem(ENDPOINTS, "/length", replace(CHAT, path="/length", error_body=stub_body))
    server, key = start(api_key="k"), "Authorization: Bearer k\r\n"
    refusals = [
        ("POST", "", 401, "invalid_api_key"),  # By the middleware.
        ("PUT", key, 405, None),  # By the exception handler.
        ("POST", "a: b\r\n" * (MAX_HEADERS + 1), 431, None),  # By the connection.
    ]
    for method, headers, status, code in refusals:
        stub, other = (
            answer(server.send(f"{method} {path}?a=b HTTP/1.1\r\n{headers}\r\n".encode()))
            for path in ("/length", "/whole")
        )
        assert (stub[0], json.loads(stub[1])) == (status, {"stub": [status, code]})
        assert (other[0], json.loads(other[1])["error"]["code"]) == (status, code)


def test_a_refusals_log_line_gives_the_reason(start, caplog):
    server, key = start(api_key="k"), b" HTTP/1.1\r\nAuthorization: Bearer k\r\n\r\n"
    for request in (b"GET /absent" + key, b"PUT /whole" + key, b"GET /whole HTTP/1.1\r\n\r\n"):
        answer(server.send(request))
    lines = [record.fields for record in caplog.records if record.msg == "request %s"]
    assert [(line["status"], line["reason"]) for line in lines] == [
        (404, "unknown_route"),
        (405, "method_not_allowed"),
        (401, "invalid_api_key"),
    ]


@pytest.mark.parametrize("path", ["/whole", "/stream"])
def test_a_reply_that_is_never_read_is_aborted_at_the_deadline(start, caplog, path):
    client = start(send_timeout=0.1).get(path)
    wait_for(lambda: is_reset(client))
    assert logged(caplog, "reason") == ["the client read nothing for 0.1 s"]


@pytest.mark.parametrize("pressure", ["draining", "connections", "bytes"])
def test_unread_replies_go_sooner_under_pressure(start, monkeypatch, pressure):
    monkeypatch.setattr(connections, "PRESSED_SEND_SECONDS", 0.02)
    monkeypatch.setattr(connections, "MAX_UNREAD_BYTES", LARGE)
    server = start(max_connections=3)
    waiting, client = server.get("/wait"), server.get("/whole")
    time.sleep(0.2)
    assert not is_reset(client)
    if pressure == "draining":
        server.state.draining = True
    else:
        server.get("/wait" if pressure == "connections" else "/whole")
    wait_for(lambda: is_reset(client))
    assert not is_reset(waiting)


def test_a_client_that_keeps_reading_is_not_aborted(start, clock):
    """The clock moves only when the client has read, by a twentieth of the deadline."""
    with http.client.HTTPResponse(start(send_timeout=20).get("/whole")) as response:
        response.begin()
        for _ in range(64):
            assert len(response.read(LARGE // 64)) == LARGE // 64
            clock.now += 1
            time.sleep(connections.CHECK_SECONDS)


def test_pipelined_requests_are_bounded_and_all_learn_that_their_client_left(start):
    server = start()
    with server.send((HEALTH + b"\r\n") * 1000).makefile("rb") as replies:
        assert replies.read().count(b"200 OK") == MAX_PIPELINED
    client = server.send(b"GET /wait HTTP/1.1\r\n\r\n" * 2)
    wait_for(lambda: server.waiting)
    client.close()
    wait_for(lambda: not server.waiting)


@pytest.mark.parametrize(("hard", "room"), [(2048, 896), (512, 128)])
def test_a_router_raises_its_file_limit_and_answers_every_connection(hard, room):
    served = min(room, 400)
    limited = (
        "import resource; from tailrace.service.cli.main import main; "
        f"resource.setrlimit(resource.RLIMIT_NOFILE, (256, {hard})); main()"
    )
    with contextlib.ExitStack() as stack:
        absent = stack.enter_context(socket.socket())  # It is bound, and takes no connections.
        absent.bind(("127.0.0.1", 0))
        worker = f"127.0.0.1:{absent.getsockname()[1]}"
        words = "route", "--prefill", worker, "--decode", worker, "--port", "0"
        router = stack.enter_context(
            launching([*words, "--worker-timeout=0.1"], ENV, (sys.executable, "-c", limited))
        )
        address = "127.0.0.1", router.http.base_url.port
        clients = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(400)]
        assert router.http.get("/health").status_code == 200
        for client in clients:
            client.sendall(b"GET /v1/runtime HTTP/1.1\r\n\r\n")
        assert [answer(c)[0] for c in clients] == [200] * served + [503] * (400 - served)
        wait_for(lambda: router.log.read_text().count("status=503") == 400 - served)
        assert f"so {room} connections are served" in router.log.read_text()
