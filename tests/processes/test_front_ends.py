"""A client can't tell which of two front ends has answered."""

import contextlib
import re
import signal

import psutil
import pytest

from tailrace.engine.models.adapters import MOST_ADAPTERS
from tests.service.test_admin import SMALL, admin, asking, bits
from tests.support.adapters import shared_adapter
from tests.support.apps import hosting
from tests.support.checkpoints import copy_of, randomize, tiny_model
from tests.support.clusters import reading
from tests.support.faults import FAULTY, arm, disarm
from tests.support.processes import engine_of, front_ends_of, serving_apart, through
from tests.support.ranks import assert_gone
from tests.support.servers import at_startup, wait_for

TEXT, RESPONSES = "/v1/completions", "/v1/responses"
LONG = {"prompt": [5], "max_tokens": 4000, "ignore_eos": True, "seed": 1}
FLAGS = "--api-server-count=2", "--max-num-seqs=1", "--max-queue=2", "--admin-key=admin"
LOW_LIMITS = """
import resource, socket
from tailrace.service.generation import engine_client
engine_client.MAX_UNREAD_OUTPUTS = 64
resource.setrlimit(resource.RLIMIT_NOFILE, (512, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
def create_server(*given, right=socket.create_server, **named):
    (listener := right(*given, **named)).setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
    return listener
socket.create_server = create_server
"""


@pytest.fixture(scope="module")
def running(tiny, tmp_path_factory):
    env = at_startup(tmp_path_factory.mktemp("site"), LOW_LIMITS)
    with serving_apart(tiny(), *FLAGS, "--metrics-names=vllm", program=FAULTY, env=env) as server:
        yield server


@pytest.fixture
def pair(running):
    with through(running, 0) as first, through(running, 1) as second:
        yield first, second
    disarm(running, "launch")
    running.wait_until_idle()
    running.assert_unharmed()


def finished(server):
    """By /metrics under both names, and by /v1/runtime."""
    text = server.http.get("/metrics").text
    series = (
        r'gen_ai_server_request_duration_seconds_count\S*"finished"',
        "vllm:request_success_total",
    )
    counts = (re.findall(rf"(?m)^{name}\S* (\S+)", text) for name in series)
    return [*(sum(map(float, each)) for each in counts), server.runtime()["requests"]["finished"]]


def test_metrics_and_the_runtime_count_the_requests_of_both(pair):
    before = finished(pair[0])
    for server in (*pair, pair[1]):
        assert asking(server).status_code == 200
    wait_for(lambda: finished(pair[0]) == finished(pair[1]) == [count + 3 for count in before])
    settings = pair[1].runtime()["settings"]
    assert (settings["engine_process"]["value"], settings["api_workers"]["value"]) == (True, 2)


def test_the_engines_process_may_open_as_many_files_as_a_front_end(running):
    every = *front_ends_of(running), engine_of(running)
    [soft] = {process.rlimit(psutil.RLIMIT_NOFILE)[0] for process in every}
    assert soft > 512


def test_the_queues_limit_holds_for_both_together(running, pair):
    held = arm(running, "launch", "hold")
    with contextlib.ExitStack() as stack:
        for number in (0, 1, 0):  # The first has the only row.
            stack.enter_context(reading(stack.enter_context(through(running, number)), LONG))
            wait_for(held)
        for server in pair:
            refused = server.http.post(TEXT, json=LONG | {"stream": True})
            assert (refused.status_code, refused.json()["error"]["code"]) == (429, "queue_full")
        # Tokenizing would find that this is too long.
        wait_for(lambda: pair[1].http.post(TEXT, json={"prompt": "a" * 20_000}).status_code == 429)


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_that_one_stored_is_continued_read_and_deleted_by_the_other(pair, stream):
    first, second = pair
    body = {"input": "Hi", "max_output_tokens": 16}
    made = first.http.post(RESPONSES, json=body | {"stream": stream}).headers["x-request-id"]
    stored = second.http.get(f"{RESPONSES}/{made}").json()
    continued = second.http.post(RESPONSES, json=body | {"previous_response_id": made}).json()
    assert continued["usage"]["input_tokens"] > 2 * stored["usage"]["input_tokens"]
    assert second.http.delete(f"{RESPONSES}/{made}").status_code == 200
    assert first.http.get(f"{RESPONSES}/{made}").status_code == 404


def test_an_adapter_that_one_loads_is_served_by_the_other(pair, tiny, shared_folders):
    first, second = pair
    path = str(shared_adapter(shared_folders, tiny(), 0, r=4))
    with hosting(tiny(), lora={"a": path}, **SMALL) as (_, thread):
        expected = bits(thread, model="a")
    admin(first, "/v1/load_lora_adapter", lora_name="a", lora_path=path)
    assert [card["id"] for card in second.http.get("/v1/models").json()["data"]] == ["tiny", "a"]
    assert bits(second, model="a") == expected != bits(second)
    assert "loaded already" in admin(
        second, "/v1/load_lora_adapter", 400, lora_name="a", lora_path=path
    )
    admin(second, "/v1/unload_lora_adapter", lora_name="a")
    assert asking(first, model="a").status_code == 404
    for _ in range(MOST_ADAPTERS + 1):  # Each leaves its slot once its request has ended.
        admin(first, "/v1/load_lora_adapter", lora_name="b", lora_path=path, load_inplace=True)
        assert asking(second, model="b", max_tokens=1).status_code == 200


def test_sleep_and_new_weights_are_known_to_both_at_once(pair, tiny, tmp_path):
    first, second = pair
    randomize(tiny_model("llama"), seed=9).save_pretrained(other := copy_of(tiny(), tmp_path))
    with hosting(other, **SMALL) as (_, thread):
        expected = bits(thread)
    admin(first, "/sleep")
    assert "asleep" in second.http.get("/ready").text
    assert (asking(second).status_code, second.runtime()["asleep"]) == (503, True)
    admin(second, "/wake_up")
    assert first.http.get("/ready").status_code == 200
    admin(first, "/update_weights", model_path=str(other), weight_version="new")
    assert (bits(second), asking(second).json()["weight_version"]) == (expected, "new")


def test_a_stalled_reader_is_paused_and_later_gets_every_token(running, pair):
    with reading(pair[1], LONG | {"logprobs": 20}) as stream:
        wait_for(lambda: pair[0].runtime()["requests"]["paused"])
        assert asking(pair[0]).status_code == 200  # In its only row.
        assert len(list(stream)) == 4001


def test_a_client_that_leaves_is_cancelled(running, pair):
    held, steps = arm(running, "launch", "hold", after=3), running.steps()
    cancelled = running.runtime()["requests"]["cancelled"]
    with reading(pair[1], LONG):
        wait_for(held)
    wait_for(lambda: running.runtime()["requests"]["cancelled"] > cancelled)
    disarm(running, "launch")
    running.wait_until_idle()
    assert running.steps() == steps + 4


@pytest.mark.parametrize("signalled", ["second", "engine", "all"])
def test_a_signal_to_any_process_drains_the_server(tiny, signalled):
    with (
        serving_apart(tiny(), *FLAGS, "--drain-timeout=600", program=FAULTY) as server,
        through(server, 0) as first,
        through(server, 1) as second,
        through(server, 1) as streaming,
    ):
        every = [*front_ends_of(server), engine_of(server)]
        held = arm(server, "launch", "hold")
        with reading(streaming, LONG | {"max_tokens": 30}) as stream:
            wait_for(held)
            for name, process in zip(("first", "second", "engine"), every, strict=True):
                if signalled in (name, "all"):
                    process.send_signal(signal.SIGINT if signalled == "all" else signal.SIGTERM)
            wait_for(lambda: first.http.get("/ready").status_code == 503)
            assert [second.http.get(r).status_code for r in ("/ready", "/health")] == [503, 200]
            assert asking(first).status_code == asking(second).status_code == 503
            disarm(server, "launch")
            assert len(list(stream)) == 31
        assert server.process.wait(60) == 0
        assert_gone(every, 0)
        assert "Traceback" not in server.log.read_text()
