"""Importing locust patches the standard library, so it runs only in subprocesses."""

import contextlib
import http.server
import json
import math
import re
import subprocess
import sys
import threading
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from loadtest.goodput import Objectives, Stage, saturation
from loadtest.streams import Endpoint, Patience, Reply
from tests.support.servers import mocking

ROOT = Path(__file__).parents[2]
ROLE = 'data: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}\n\n'
TOKEN = 'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'
ERROR = 'data: {"error": {"message": "<b>fell off"}}\n\n'
DONE = "data: [DONE]\n\n"
OBJECTIVES = Objectives(first_token_ms=1000, gap_ms=500)
QUICK = ["--seconds", "0.2", "--users", "2", "--reply-tokens", "16", "--think-seconds", "0.01"]
LENIENT = ["--first-token-ms", "1e6", "--gap-ms", "1e6"]
# The command, but a stage lasts until some user of each kind has had two replies.
UNTIL_REPLIES = """
from loadtest import scenarios
import locust.runners, sys, time

def stop_users(runner, counts, stop=locust.runners.Runner.stop_users):
    while any(0 < users >= len(runner.environment.replies[kind]) for kind, users in counts.items()):
        time.sleep(0.01)
    stop(runner, counts)

locust.runners.Runner.stop_users = stop_users
sys.exit(scenarios.main())
"""


@dataclass
class Answer:
    body: str
    status: int = 200
    stalls: bool = False


@contextlib.contextmanager
def mock(*answers):
    """Gives these answers in turn, and then repeats the last. Yields its URL and what it heard."""
    heard, left, over = [], list(answers), threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(Answer('{"data": [{"id": "mock"}]}'))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            heard.append({"path": self.path, "key": self.headers["authorization"], **body})
            self.answer(left.pop(0) if left[1:] else left[0])

        def answer(self, answer):
            with contextlib.suppress(ConnectionError):
                self.send_response(answer.status)
                self.end_headers()
                self.wfile.write(answer.body.encode())
            if answer.stalls:
                over.wait()

        def log_message(self, *_):
            pass

    with mocking(Handler) as port:
        try:
            yield f"http://127.0.0.1:{port}", heard
        finally:
            over.set()


def read(answer, timeout=60, **patience):
    with mock(answer) as (url, _):
        return Endpoint(url, None, timeout).chat("mock", [], 8, Patience(**patience))


def loadtest(out, *flags, program=("-c", UNTIL_REPLIES)):
    command = [sys.executable, *program, "--out", out, *QUICK, *flags]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)


def rows(report):
    """The summary's table, as a dict by heading for each row."""
    table = re.search(r"<section id='goodput'>.*</section>", report.read_text())[0]
    lines = [re.findall(r"<t[hd]>(.*?)</t[hd]>", line) for line in table.split("<tr>")[1:]]
    return [dict(zip(lines[0], line, strict=True)) for line in lines[1:]]


def locusts(report):
    return json.loads(re.search(r"window\.templateArgs = (\{.*)", report.read_text())[1])


def test_only_chunks_with_text_are_timed_and_the_usage_counts_the_tokens():
    thought = TOKEN.replace("content", "reasoning_content")
    usage = {"completion_tokens": 5, "prompt_tokens": 9}
    usage["prompt_tokens_details"] = {"cached_tokens": 4}
    last = f"data:{json.dumps({'choices': [], 'usage': usage})}\r\n\r\n"
    reply = read(Answer(ROLE + ": keep-alive\n\n" + thought + TOKEN + last + DONE))
    assert (reply.failure, reply.hung_up, reply.text, len(reply.arrivals)) == (None, False, "a", 2)
    assert (reply.tokens, reply.prompt_tokens, reply.cached_tokens) == (5, 9, 4)


@pytest.mark.parametrize(
    ("answer", "failure"),
    [
        (Answer(TOKEN + ERROR + DONE), "an error event: .*fell off"),
        (Answer(TOKEN + "event: error\ndata: {}\n\n" + DONE), "an error event"),
        (Answer(TOKEN + "error: no slot\n\n" + DONE), "an error event: .*no slot"),
        (Answer(TOKEN), r"without \[DONE\]"),
        (Answer("data: {\n\n" + DONE), "not a chat chunk"),
        (Answer("data: []\n\n" + DONE), "not a chat chunk"),
        (Answer("queue is full", 429), "HTTP 429: queue is full"),
    ],
)
def test_a_broken_reply_is_a_failure(answer, failure):
    assert re.search(failure, read(answer).failure)


def test_a_stall_fails_a_patient_client_but_not_one_that_leaves():
    stall = Answer(ROLE, stalls=True)
    assert "timeout of 0.1 s" in read(stall, timeout=0.1).failure
    waiting, reading = read(stall, seconds=0.1), read(Answer(TOKEN * 5, stalls=True), chunks=2)
    assert (waiting.hung_up, waiting.failure, waiting.tokens) == (True, None, 0)
    assert (reading.hung_up, reading.failure, reading.tokens) == (True, None, 2)


def test_goodput_counts_only_whole_replies_that_met_both_objectives():
    good = Reply(0, arrivals=[1, 1.25, 2], tokens=3, prompt_tokens=8, cached_tokens=2)
    replies = [
        good,
        Reply(0, arrivals=[2, 2.25], tokens=2),  # Starts late.
        Reply(0, arrivals=[1, 2], tokens=2),  # Writes slowly.
        Reply(9, arrivals=[9.5, 10.5], tokens=4),  # Half of it comes after the stage.
        Reply(0, arrivals=[0.5], tokens=1, failure="an error event"),
        Reply(0, arrivals=[0.5], tokens=1, hung_up=True),
    ]
    figures = Stage(began=0, seconds=10).figures("Short", 2, replies, OBJECTIVES)
    assert (figures.replies, figures.failed, figures.hung_up) == (6, 1, 1)
    assert (figures.throughput, figures.goodput) == pytest.approx((1.1, 0.5))
    assert (figures.met, figures.cached) == (2 / 5, 2 / 8)
    assert (figures.first_token_ms, figures.gap_ms) == ((500, 2000), (750, 1000))


@pytest.mark.parametrize(
    ("stages", "verdict"),
    [
        ([(10, 1), (19, 1), (30, 0.8)], "point: 2 at once.* 19.0 tokens/s. With 4, fewer than 90%"),
        ([(10, 1), (10.4, 1)], "point: 1 at once.*With 2, goodput grew by less than 5%"),
        ([(10, 1), (11, 0.9)], "Not saturated at 2 users"),
        ([(0, math.nan)], "Saturated from the start"),
    ],
)
def test_saturation_is_the_last_stage_that_gained_and_kept_its_objectives(stages, verdict):
    empty = Stage(0, 1).figures("Eager", 1, [], OBJECTIVES)
    ramp = [replace(empty, users=2**n, goodput=g, met=met) for n, (g, met) in enumerate(stages)]
    assert re.search(verdict, saturation(ramp))


def test_every_scenario_runs_on_a_server_that_the_command_starts(tiny, tmp_path):
    sizes = ["--max-users", "2", "--long-words", "100"]
    run = loadtest(tmp_path, "--model", tiny(), *sizes, *LENIENT, "--", "--threads", "1")
    assert run.returncode == 0, run.stdout + run.stderr
    kinds = {
        "chat": ["Chat"],
        "long": ["Short", "Long"],
        "impatient": ["Short", "Impatient"],
        "ramp": ["Eager", "Eager"],
    }
    for scenario, expected in kinds.items():
        report = tmp_path / f"{scenario}.html"
        table, entries = rows(report), locusts(report)["requests_statistics"]
        assert [row["user"] for row in table] == expected
        assert table[0]["objectives met"] == "100%"
        assert re.search(" +".join(map(re.escape, table[0].values())), run.stdout)
        counts = {entry["name"]: entry["num_requests"] for entry in entries}
        assert counts["Aggregated"] == sum(int(row["replies"]) for row in table)
        assert counts[f"{expected[0]}: first token"]
        assert counts[f"{expected[0]}: gap between tokens"]
    assert re.search("Saturation point|Not saturated", run.stdout)


def test_failures_reach_the_report_and_the_exit_status(tmp_path):
    with mock(Answer(TOKEN + ERROR + DONE), Answer(TOKEN)) as (url, _):
        run = loadtest(tmp_path, "--url", url, "--scenario", "chat")
    assert run.returncode == 1
    assert "FAILED, 1 x an error event" in run.stdout
    assert "the stream ended without [DONE]" in run.stdout
    (row,) = rows(report := tmp_path / "chat.html")
    assert (row["failed"], row["goodput tokens/s"]) == (row["replies"], "0.0")
    assert len(locusts(report)["failures_statistics"]) == 2
    assert "<b>fell off" not in report.read_text()


def test_chats_share_their_prefixes_and_hanging_up_is_no_failure(tmp_path):
    with mock(Answer(TOKEN * 20 + DONE)) as (url, heard):
        flags = ["--url", f"{url}/proxy/v1", "--api-key", "sesame", *LENIENT]
        run = loadtest(tmp_path, *flags, "--scenario", "chat", "impatient")
    assert run.returncode == 0, run.stdout + run.stderr
    sent = {(request["path"], request["key"], request["model"]) for request in heard}
    assert sent == {("/proxy/v1/chat/completions", "Bearer sesame", "mock")}
    assert "sesame" not in (tmp_path / "chat.html").read_text()

    chats = [r["messages"] for r in heard if r["messages"][0]["role"] == "system"]
    later = [chat for chat in chats if len(chat) > 2]
    assert len({chat[0]["content"] for chat in chats}) == 1
    assert later
    assert all(chat[:-2] in chats and chat[-2]["content"] == "a" * 20 for chat in later)

    _, impatient = rows(tmp_path / "impatient.html")
    assert impatient["hung up"] == impatient["replies"] != "0"


def test_the_ramp_stops_at_the_first_stage_that_misses_the_objectives(tmp_path):
    with mock(Answer(TOKEN + DONE)) as (url, _):
        flags = "--url", url, "--scenario", "ramp", "--first-token-ms", "1e-9", "--seconds", "1"
        run = loadtest(tmp_path, *flags, program=("-m", "loadtest.scenarios"))
    assert run.returncode == 0
    assert [row["users"] for row in rows(tmp_path / "ramp.html")] == ["1"]
    assert "Saturated from the start" in run.stdout
