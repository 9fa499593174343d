"""The bounds on work and memory for requests' inputs and replies, and the log of refusals."""

import contextlib
import gc
import http.client
import json
import logging
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from tailrace.service.generation import reply_size, work_pool
from tailrace.service.generation.reply_size import LOGPROB_BYTES, TOKEN_BYTES
from tailrace.service.http import asgi, body_budget
from tailrace.service.http.state import SHUTTING_DOWN
from tailrace.service.logs import LineFormatter
from tests.support.apps import Gate, hosting
from tests.support.servers import events, wait_for

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
SMALL = {
    TEXT: {"prompt": "a", "max_tokens": 1},
    CHAT: HELLO,
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [5]},
}
MIB = 1 << 20


@pytest.fixture(scope="module")
def hosted(tiny):
    with hosting(tiny(), max_num_seqs=4) as running:
        yield running


@pytest.fixture
def state(hosted):
    return hosted[0]


@pytest.fixture
def server(hosted):
    state, server = hosted
    wait_for(lambda: not state.request_log.open)
    yield server
    server.assert_unharmed()
    wait_for(lambda: not (state.bodies.held or state.work.jobs or state.whole_replies.total))


class HeldDecoder:
    """Notes the `name` of each body that reaches a thread, and keeps it there until `go` is set."""

    def __init__(self):
        self.names, self.go, self._load = [], threading.Event(), asgi.load_json

    def __call__(self, data):
        if "name" in (fields := self._load(data)):
            self.names.append(fields["name"])
            assert self.go.wait(60)
        return fields


@pytest.fixture
def held(server, monkeypatch):
    monkeypatch.setattr(asgi, "load_json", decoder := HeldDecoder())
    yield decoder
    decoder.go.set()


@pytest.fixture
def send(server):
    """Sends a valid request, padded to a size, and returns its connection."""
    with contextlib.ExitStack() as stack:

        def padded(route, size, **more):
            body = SMALL[route] | {"padding": "a" * size} | more
            return stack.enter_context(server.connect(route, body))

        yield padded


def answer(client):
    with http.client.HTTPResponse(client) as response:
        response.begin()
        return response.status, json.load(response)


def test_large_inputs_take_turns_smallest_first_and_smaller_ones_pass(state, server, held, send):
    clients = [send("/tokenize", 3 * MIB, name="first")]
    wait_for(lambda: held.names)
    clients += [send(route, 2 * MIB - 999 * i, name=route) for i, route in enumerate(SMALL)]
    wait_for(lambda: state.work.jobs == 5)
    for route in SMALL:
        assert [answer(send(route, size))[0] for size in (0, MIB // 2)] == [200, 200]
    assert held.names == ["first"]
    held.go.set()
    assert [answer(client)[0] for client in clients] == [200] * 5
    assert held.names == ["first", *reversed(SMALL)]


def test_a_chat_passes_any_number_of_middling_inputs(state, server, held, send):
    for number in range(24):
        send("/tokenize", 100_000, name=number)
    wait_for(lambda: state.work.jobs == 24 and len(held.names) == 2)
    assert server.http.post(CHAT, json=HELLO).status_code == 200
    assert len(held.names) == 2


@pytest.mark.parametrize("route", SMALL)
def test_work_whose_client_has_left_is_dropped(state, held, send, route):
    first = send(route, MIB, name="first")
    wait_for(lambda: held.names)
    leaving = [send(route, MIB, name="left") for _ in range(5)]
    wait_for(lambda: state.work.jobs == 6)
    for client in leaving:
        client.close()
    wait_for(lambda: state.work.jobs == 1 and state.bodies.held < 2 * MIB)
    held.go.set()
    assert [answer(first)[0], answer(send(route, 2 * MIB))[0]] == [200, 200]
    assert held.names == ["first"]


def test_waiting_for_a_thread_has_a_deadline_but_running_has_none(held, send, monkeypatch):
    first = send(TEXT, MIB, name="first")
    wait_for(lambda: held.names)
    with monkeypatch.context() as patch:
        patch.setattr(work_pool, "WAIT_SECONDS", 0.05)
        status, body = answer(send("/tokenize", MIB))
    assert (status, "waited 0.05 s" in body["error"]["message"]) == (429, True)
    held.go.set()
    assert answer(first)[0] == 200


def test_bodies_have_a_budget_of_which_large_ones_get_half(state, server, held, send, monkeypatch):
    monkeypatch.setattr(body_budget, "BUDGET_BYTES", 5 * MIB)
    declaring = http.client.HTTPConnection("127.0.0.1", server.http.base_url.port)
    with contextlib.closing(declaring):
        declaring.request("POST", TEXT, b"{", {"content-length": str(16 * MIB)})
        send(TEXT, 2 * MIB, name="large")
        wait_for(lambda: state.work.jobs == 1)
    for route in SMALL:
        status, body = answer(send(route, MIB))
        assert (status, "try again later" in body["error"]["message"]) == (429, True)
    for _ in range(3):
        send(CHAT, MIB - 1000, name="middling")
    wait_for(lambda: state.work.jobs == 4)
    assert [answer(send(CHAT, size))[0] for size in (100_000, 60_000)] == [429, 200]


@pytest.mark.parametrize("route", SMALL)
@pytest.mark.parametrize("fault", [{}, {"model": 5}, {"model": "another"}])
def test_a_body_is_freed_when_its_request_ends_without_a_garbage_collection(send, route, fault):
    gc.disable()
    tracemalloc.start()
    try:
        assert (answer(send(route, 4 * MIB, **fault))[0] == 200) == (not fault)
        wait_for(lambda: tracemalloc.get_traced_memory()[0] < 2 * MIB, 10)
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, {"n": 128, "max_tokens": 8000, "logprobs": True, "top_logprobs": 20}),
        (TEXT, {"n": 128, "max_tokens": 8000, "logprobs": 20}),
        (TEXT, {"prompt": ["a"] * 2048, "max_tokens": 8000}),
        (CHAT, {"n": 128, "max_tokens": None, "min_tokens": 8000, "top_logprobs": 20}),
        (CHAT, {"n": 128, "max_tokens": None, "ignore_eos": True, "top_logprobs": 20}),
    ],
)
def test_a_whole_reply_that_is_stated_too_large_is_refused_before_any_step(server, route, fields):
    steps, scored = server.steps(), {"logprobs": True} if route == CHAT else {}
    response = server.http.post(route, json=SMALL[route] | scored | fields)
    assert (response.status_code, server.steps()) == (400, steps)
    assert response.json()["error"]["code"] == "reply_too_large"
    assert "1024 MiB; set `stream`" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 128, "max_tokens": None, "logprobs": True, "top_logprobs": 20},
        {"n": 128, "max_tokens": 16000},  # Nearly four times four contexts of 128k.
        {"n": 128, "max_tokens": 8000, "logprobs": True, "top_logprobs": 20, "stream": True},
    ],
)
def test_a_default_length_or_a_stream_is_not_refused_for_its_size(server, fields):
    ends_at_once = {"logit_bias": {"1": 100}}
    assert server.http.post(CHAT, json=HELLO | ends_at_once | fields).status_code == 200


def test_a_whole_reply_that_grows_too_large_is_ended(server, monkeypatch):
    monkeypatch.setattr(reply_size, "MAX_BYTES", 20 * (TOKEN_BYTES + 3 * LOGPROB_BYTES))
    body = HELLO | {"logit_bias": {"1": -100}, "logprobs": True, "top_logprobs": 2, "n": 2}
    assert server.http.post(CHAT, json=body | {"max_tokens": 10}).status_code == 200
    for length in (11, None):
        response = server.http.post(CHAT, json=body | {"max_tokens": length})
        assert (response.status_code, response.json()["error"]["code"]) == (400, "reply_too_large")
    streamed = server.http.post(CHAT, json=body | {"max_tokens": 11, "stream": True})
    assert events(streamed)[-1] == "[DONE]"


def test_of_whole_replies_that_are_too_large_together_the_largest_fails(tiny, monkeypatch):
    monkeypatch.setattr(reply_size, "MAX_BYTES", 100 * TOKEN_BYTES)
    body = {"prompt": "a", "ignore_eos": True}
    with hosting(tiny(), max_num_seqs=2) as (state, server), ThreadPoolExecutor() as pool:
        (gate := Gate(state)).permits.release(60)
        largest = pool.submit(server.http.post, TEXT, json=body | {"max_tokens": 100})
        wait_for(lambda: state.whole_replies.total >= 58 * TOKEN_BYTES)
        other = pool.submit(server.http.post, TEXT, json=body | {"max_tokens": 50})
        wait_for(lambda: sum(bool(ctx.reply) for ctx in list(state.request_log.open)) == 2)
        gate.open()
        assert (largest.result().status_code, other.result().status_code) == (429, 200)
        assert largest.result().headers["retry-after"] == "1"


def test_requests_that_the_drains_deadline_cuts_off_get_503(tiny, monkeypatch):
    monkeypatch.setattr(asgi, "load_json", held := HeldDecoder())
    with hosting(tiny(), max_num_seqs=1) as (state, server), ThreadPoolExecutor(4) as pool:
        gate, waiting = Gate(state), SMALL[TEXT] | {"name": "a" * MIB}
        cut = [pool.submit(server.http.post, TEXT, json=b) for b in (SMALL[TEXT], *[waiting] * 2)]
        wait_for(lambda: gate.steps and state.work.jobs == 2)
        pool.submit(state.model.close, SHUTTING_DOWN)
        state.work.close(SHUTTING_DOWN)
        responses = [request.result() for request in cut]
        gate.open()
        held.go.set()
    for response in responses:
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert response.json()["error"]["message"] == SHUTTING_DOWN


@pytest.fixture
def logged(server, caplog):
    """Sends a request, and returns its one line of the log."""
    caplog.set_level(logging.INFO, "tailrace")

    def line_of(method, route, body=None, request_id=b"mine"):
        caplog.clear()
        server.http.request(method, route, json=body, headers={"x-request-id": request_id})
        (record,) = wait_for(lambda: [r for r in caplog.records if r.msg == "request %s"])
        return record

    return line_of


@pytest.mark.parametrize(
    ("method", "route", "body", "status", "param"),
    [
        ("POST", TEXT, {"prompt": "secret", "top_p": 7}, 400, "top_p"),
        ("POST", TEXT, {"prompt": "secret", "best_of": 3}, 400, "best_of"),
        ("POST", TEXT, {"prompt": "secret" * 3000}, 400, "prompt"),
        ("POST", TEXT, {"prompt": "secret", "model": "another"}, 404, "model"),
        ("POST", "/detokenize", {"tokens": ["secret"]}, 400, "tokens"),
        ("GET", "/v1/models/another", None, 404, "model"),
        ("POST", "/chat/completions?key=secret", {}, 404, None),
        ("GET", TEXT, None, 405, None),
    ],
)
def test_every_refusal_is_logged_with_its_field(logged, method, route, body, status, param):
    record = logged(method, route, body)
    assert record.getMessage() == "request rejected"
    assert [record.fields[name] for name in ("status", "param")] == [status, param]
    assert record.fields["client_request_id"] == "mine"
    assert record.fields.get("path", TEXT) == route.partition("?")[0]
    assert "secret" not in str(record.fields)


def test_a_requests_line_has_the_time_to_its_first_token(logged):
    fields = logged("POST", TEXT, {"prompt": "a", "max_tokens": 200, "ignore_eos": True}).fields
    assert 0 <= fields["first_token_seconds"] < fields["seconds"]
    assert logged("POST", TEXT, {}).fields["first_token_seconds"] is None


@pytest.mark.parametrize("route", [CHAT, "/%0A%1B[2J" + "a" * 5000], ids=["chat", "absent"])
def test_what_the_log_quotes_is_bounded_and_escaped(logged, route):
    record = logged("POST", route, HELLO, b'" status=1\t\x85\x9b' + b"a" * 5000)
    assert record.fields["client_request_id"] == '" status=1\t\x85\x9b'.ljust(200, "a")
    for as_json in (False, True):
        line = LineFormatter(as_json).format(record)
        assert (line.isascii(), line.isprintable(), len(line) < 1000) == (True, True, True)
