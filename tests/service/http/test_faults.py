"""What clients see when the engine is slow, stuck, full or failing, and when they are."""

import contextlib
import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tailrace.service.generation import engine_client
from tailrace.service.http import asgi
from tailrace.service.models import ServedModels
from tailrace.service.structured import grammars
from tests.support.apps import Gate, hosting
from tests.support.checkpoints import byte_tokenizer
from tests.support.collectors import attributes
from tests.support.servers import events, wait_for

TEXT = "/v1/completions"
LONG = {"prompt": [5], "max_tokens": 16000, "ignore_eos": True}


@pytest.fixture
def gated(tiny):
    with contextlib.ExitStack() as stack:

        def start(**settings):
            state, server = stack.enter_context(hosting(tiny(), max_num_seqs=1, **settings))
            stack.callback((gate := Gate(state)).open)
            return state, server, gate

        yield start


def response_of(connection):
    (response := http.client.HTTPResponse(connection)).begin()
    return response


def test_a_fault_after_three_tokens_fails_that_request_and_serving_goes_on(gated):
    _, server, gate = gated()
    gate.fails = lambda plan: plan.number in (3, 5)
    gate.open()
    stream = server.openai.completions.create(model="tiny", prompt=[5] * 40, seed=1, stream=True)
    assert len([next(stream) for _ in range(3)]) == 3
    with pytest.raises(openai.APIError, match="a step failed: the device fell off"):
        next(stream)
    assert server.http.post(TEXT, json=LONG).status_code == 500
    wait_for(lambda: server.runtime()["requests"]["failed"] == 2)  # It's counted after it's sent.
    server.assert_unharmed()


def test_an_engine_that_cannot_go_on_admits_nothing_and_is_not_live(gated):
    state, server, gate = gated()
    gate.fails = lambda plan: True
    gate.open()
    assert (
        "fell off"
        in events(server.http.post(TEXT, json=LONG | {"stream": True}))[0]["error"]["message"]
    )
    wait_for(lambda: state.model.engine_client.error)
    assert server.http.post(TEXT, json=LONG | {"stream": True}).status_code == 503
    assert server.http.get("/health").status_code == 503


def test_health_fails_only_while_there_is_work_and_no_progress(gated):
    state, server, gate = gated(stall_timeout=0.2)
    with server.connect(TEXT, LONG):
        wait_for(lambda: server.http.get("/health").status_code == 503)
        assert "finished no step" in server.http.get("/ready").json()["error"]["message"]
    gate.open()
    wait_for(lambda: state.model.engine_client.stalled_seconds == 0)
    assert server.http.get("/health").status_code == 200


def test_while_loading_it_is_live_but_not_ready_and_requests_wait(tiny):
    with hosting(tiny(), load=False) as (state, server), ThreadPoolExecutor() as pool:
        early = pool.submit(server.http.post, TEXT, json={"prompt": "a"})
        assert [server.http.get(r).status_code for r in ("/health", "/ready")] == [200, 503]
        state.models = ServedModels(state.settings, state.request_log)
        assert (early.result().status_code, server.http.get("/ready").status_code) == (200, 200)


def test_a_full_queue_answers_429_at_once(gated):
    _, server, gate = gated(max_queue=4)
    with contextlib.ExitStack() as stack:
        body = LONG | {"stream": True}
        connections = [stack.enter_context(server.connect(TEXT, body))]
        wait_for(lambda: gate.steps)  # The first has the only row, and is not counted as waiting.
        connections += [stack.enter_context(server.connect(TEXT, body)) for _ in range(19)]
        replies = [stack.enter_context(response_of(connection)) for connection in connections]
        refused = [reply for reply in replies if reply.status != 200]
        assert [(r.status, r.headers["retry-after"]) for r in refused] == [(429, "1")] * 15
        assert json.load(refused[0])["error"]["code"] == "queue_full"
    gate.open()
    server.wait_until_idle()
    server.assert_unharmed()


@pytest.mark.parametrize("seconds", [0.02, 0])
def test_comments_keep_a_silent_stream_alive_unless_turned_off(gated, seconds):
    _, server, gate = gated(sse_keepalive=seconds)
    with server.http.stream("POST", TEXT, json={"prompt": "a", "stream": True}) as response:
        lines = filter(None, response.iter_lines())
        if seconds:
            assert [next(lines), next(lines)] == [": keep-alive"] * 2
        gate.open()
        assert {line[:5] for line in lines} <= ({"data:", ": kee"} if seconds else {"data:"})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queue", "prefill", "decode"])
def test_a_client_that_leaves_is_cancelled_within_two_steps(tiny, collector, stage, stream):
    settings = {"max_num_seqs": 1, "max_num_batched_tokens": 8, "api_key": "k"}
    with hosting(tiny(), **settings) as (state, server), contextlib.ExitStack() as clients:
        gate, request_log = Gate(state), state.model.request_log
        body = LONG | {"prompt": [5] * (200 if stage == "prefill" else 1), "stream": stream}
        gate.permits.release(3)
        clients.enter_context(server.connect(TEXT, body))
        wait_for(lambda: gate.steps == 4)
        if stage == "queue":
            clients.enter_context(server.connect(TEXT, body))
            wait_for(lambda: sum(bool(ctx.reply) for ctx in list(request_log.open)) == 2)
        clients.close()
        wait_for(lambda: not request_log.open)
        gate.open()
        server.wait_until_idle()
        assert gate.steps == 4
        assert server.runtime()["requests"]["cancelled"] == 1 + (stage == "queue")
    assert attributes(last := collector.requests[-1])["tailrace.outcome"] == "cancelled"
    assert collector.children(last)[-1].name == stage


def test_a_stalled_reader_is_paused_and_later_gets_every_token(gated, monkeypatch):
    monkeypatch.setattr(engine_client, "MAX_UNREAD_OUTPUTS", 64)
    state, server, gate = gated()
    gate.open()
    body = LONG | {"max_tokens": 4000, "seed": 1, "logprobs": 20}
    with server.connect(TEXT, body | {"stream": True}) as connection:
        wait_for(lambda: server.runtime()["requests"]["paused"])
        expected = server.http.post(TEXT, json=body).json()["choices"][0]  # In its only row.
        wait_for(lambda: len(state.request_log.open) == 1)  # It's closed after it's sent.
        (ctx,) = state.model.request_log.open
        assert ctx.reply.completion_tokens < 4000
        with response_of(connection) as response:
            lines = [line[6:] for line in response if line.startswith(b"data: {")]
    assert "".join(json.loads(line)["choices"][0]["text"] for line in lines) == expected["text"]
    assert len(lines) == 4000


def test_a_reader_or_a_sender_that_never_goes_on_is_dropped(gated, monkeypatch):
    _, server, gate = gated(send_timeout=0.2)
    gate.open()
    with server.connect(TEXT, LONG | {"logprobs": 20, "stream": True}):
        wait_for(lambda: server.runtime()["requests"]["failed"])
        server.assert_unharmed()
    monkeypatch.setattr(asgi, "BODY_SECONDS", 0.2)
    sender = http.client.HTTPConnection("127.0.0.1", server.http.base_url.port, timeout=60)
    with contextlib.closing(sender):
        sender.request("POST", TEXT, b"{", {"content-length": "9"})
        assert sender.getresponse().status == 408


@pytest.mark.parametrize("preempted", [False, True])
def test_a_slow_mask_holds_up_only_its_own_request(tiny, monkeypatch, preempted):
    follow, go = grammars.Matcher._follow, threading.Event()
    slow_token = byte_tokenizer().convert_tokens_to_ids("a")

    def slowly(matcher, token):
        assert token != slow_token or go.wait(60)
        return follow(matcher, token)

    monkeypatch.setattr(grammars.Matcher, "_follow", slowly)
    settings = {"kv_cache_tokens": 64} if preempted else {}
    with hosting(tiny(), **settings) as (state, server), ThreadPoolExecutor() as pool:
        gate = Gate(state)
        elder = pool.submit(server.http.post, TEXT, json=LONG | {"max_tokens": 60})
        wait_for(lambda: gate.steps)
        body = {"prompt": "x", "regex": "abc", "n": 1 if preempted else 20}
        slow = pool.submit(server.http.post, TEXT, json=body)
        wait_for(lambda: sum(bool(ctx.reply) for ctx in list(state.request_log.open)) == 2)
        gate.open()
        assert elder.result().status_code == 200
        other = server.http.post(TEXT, json={"prompt": "x", "regex": "xyz"})
        assert (other.json()["choices"][0]["text"], slow.done()) == ("xyz", False)
        assert server.runtime()["requests"]["preemptions"] == preempted
        go.set()
        assert slow.result().json()["choices"][0]["text"] == "abc"


def test_waiting_for_a_compiler_is_bounded_and_ends_with_the_client_or_the_server(
    tiny, monkeypatch
):
    go, body = threading.Event(), {"prompt": "a", "regex": "abc"}
    monkeypatch.setattr(grammars.Grammars, "_compile", lambda *_: go.wait(60))
    with hosting(tiny(), max_queue=3) as (state, server), contextlib.ExitStack() as stack:
        stack.callback(go.set)
        leaves, stays, _ = (stack.enter_context(server.connect(TEXT, body)) for _ in range(3))
        wait_for(lambda: len(state.model.compiler.compiling) == 3)
        assert server.http.post(TEXT, json=body).status_code == 429
        leaves.close()
        wait_for(lambda: server.runtime()["requests"]["cancelled"])
        state.model.engine_client.close()
        assert stack.enter_context(response_of(stays)).status == 503
