"""`tailrace batch`: its results, its bad lines, and resuming."""

import codecs
import contextlib
import fcntl
import json
import signal
import subprocess

import pytest

from tailrace.engine.errors import EngineError, StartupError
from tailrace.service.batch import run as batch
from tailrace.service.settings import Settings
from tailrace.telemetry.records import Phases
from tests.support.servers import TAILRACE, at_startup


def line(name, url="/v1/completions", **fields):
    body = {"model": "tiny", "prompt": f"é {name}", "seed": 1, "max_tokens": 6} | fields
    return json.dumps(
        {"custom_id": name, "method": "POST", "url": url, "body": body}, ensure_ascii=False
    )


def results(path):
    return [json.loads(text) for text in path.read_bytes().splitlines()]


@pytest.fixture
def files(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


@pytest.fixture
def run(tiny, files, monkeypatch):
    monkeypatch.setattr(batch, "tune_interpreter", lambda: None)
    monkeypatch.setattr(batch, "quick_imports", contextlib.nullcontext)

    def run(name="tiny", out=files[1]):
        settings = Settings(model=str(tiny()), served_model_name=name, max_num_seqs=2, max_queue=1)
        return batch.run(settings, files[0], out, Phases())

    return run


def test_each_line_gets_the_servers_reply_or_an_error_in_order(run, files, server):
    chat = {"messages": [{"role": "user", "content": "hi"}]}
    good = [
        line("long", max_tokens=60, ignore_eos=True),
        line("chat", "/v1/chat/completions", **chat),
    ]
    good += [line(f"n{number}") for number in range(8)]
    bad = {
        '{"custom_id": "cut': "it is not valid JSON",
        "7": "Expected `object`",
        '{"url": "/v1/completions", "body": {}}': "missing required field `custom_id`",
        line("route", "/v1/images"): "`url` must be one of /v1/chat/completions",
        line("stream", stream=True): "can't `stream`",
        line("long"): "the same as on line 1",
        line("hot", temperature=-1): "temperature",
        line("other", model="gpt-4o"): "'tiny' is",
    }
    files[0].write_bytes(codecs.BOM_UTF8 + "\r\n".join([*good, " ", *bad]).encode())
    first, total = run().splitlines()
    assert first.startswith("The first error is on line 12: it is not valid JSON")
    assert total == f"{files[1]} has all 18 results, of which 8 are errors."
    found = results(files[1])
    for given, result in zip(map(json.loads, good), found, strict=False):
        alone = server.http.post(given["url"], json=given["body"]).json()
        assert (result["custom_id"], result["error"]) == (given["custom_id"], None)
        assert result["response"]["body"]["choices"] == alone["choices"]
    for number, (words, result) in enumerate(zip(bad.values(), found[10:], strict=True), 12):
        assert words in result["error"]["message"]
        assert result["error"]["line"] == number
    assert [r["response"]["status_code"] for r in found[-2:]] == [400, 404]


_KILLED_IN_A_WRITE = """
import os, signal
from tailrace.service.batch.output_file import OutputFile
def write(out, result, right=OutputFile.write):
    right(out, result)
    if len(out._places) == 7:
        os.truncate(out.path, os.path.getsize(out.path) - 40)
        os.kill(os.getpid(), signal.SIGKILL)
OutputFile.write = write
"""


def test_after_a_kill_no_line_is_lost_or_doubled(run, files, tiny, tmp_path):
    names = [f"n{number}" for number in range(20)]
    files[0].write_text("".join(f"{line(name)}\n" for name in names))
    command = [TAILRACE, "batch", tiny(), "-i", files[0], "-o", files[1], "-a", "tiny", "-np", "2"]
    killed = subprocess.run(command, env=at_startup(tmp_path, _KILLED_IN_A_WRITE), timeout=240)
    assert killed.returncode == -signal.SIGKILL
    *kept, cut = files[1].read_bytes().split(b"\n")
    assert (len(kept), bool(cut)) == (6, True)
    run()
    assert [result["custom_id"] for result in results(files[1])] == names
    assert set(kept) < set((whole := files[1].read_bytes()).splitlines())  # With their request ids.
    run()
    assert files[1].read_bytes() == whole


def test_ctrl_c_says_what_is_left_and_the_next_run_answers_that(run, files, monkeypatch, request):
    # As the command does, since a job in the background starts with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    files[0].write_text("\n".join(line(f"n{number}", "/completions") for number in range(12)))

    def write(out, result, right=batch.OutputFile.write):
        right(out, result)
        if len(out.remaining) == 9:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(batch.OutputFile, "write", write)
        with pytest.raises(EngineError) as stopped:
            run()
    left = 12 - len(results(files[1]))
    assert f"{left} of 12 lines unanswered; the same command resumes" in str(stopped.value)
    assert run().endswith("all 12 results, of which 0 are errors.")


def test_lines_added_to_the_input_are_the_only_ones_answered(run, files):
    files[0].write_text(line("b"))
    run()
    (first,) = results(files[1])
    files[0].write_text("\n".join(map(line, "abc")))
    run()
    assert [r["custom_id"] for r in results(files[1])] == ["a", "b", "c"]
    assert results(files[1])[1] == first
    with pytest.raises(StartupError, match=r"line 1 of .* is not a result of this input and model"):
        run(name="another")


def test_a_mended_line_takes_the_place_of_its_error(run, files):
    files[0].write_text(f"{line('a')}\n{line('b', temperature=-1)}")
    run()
    first, _ = results(files[1])
    files[0].write_text(f"{line('a')}\n{line('b')}")
    assert run() == f"{files[1]} has all 2 results, of which 0 are errors."
    kept, mended = results(files[1])
    assert (kept, mended["custom_id"], mended["error"]) == (first, "b", None)


@pytest.mark.parametrize("content", [b"my notes", b"my notes\n", b'{"id": 1}\n', b"\xff\n"])
def test_an_output_file_that_holds_something_else_is_left_alone(run, files, content):
    files[0].write_text(line("a"))
    files[1].write_bytes(content)
    with pytest.raises(StartupError, match="choose another -o"):
        run()
    assert files[1].read_bytes() == content


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (line("a").encode("utf-16"), "is UTF-16 text"),
        (f"[{line('a')}]".encode(), "is one JSON document"),
        (json.dumps(json.loads(line("a")), indent=2).encode(), "is one JSON document"),
        (None, "can't be read: No such file"),
    ],
)
def test_an_input_in_another_form_is_refused_by_name(run, files, content, words):
    if content:
        files[0].write_bytes(content)
    with pytest.raises(StartupError, match=words):
        run()
    assert not files[1].exists()


def test_the_output_is_neither_the_input_nor_another_runs(run, files):
    files[0].write_text(line("a"))
    with pytest.raises(StartupError, match="-i and -o are both"):
        run(out=files[0])
    with files[1].open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(StartupError, match="another `tailrace batch` is writing"):
            run()
