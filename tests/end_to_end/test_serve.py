"""The command, as a user runs it."""

import json
import re
import shlex
import subprocess

import openai
import pytest

from tests.conftest import SMOLLM
from tests.support.checkpoints import copy_of
from tests.support.servers import TAILRACE, serving, wait_for


def test_the_openai_client_streams_from_a_real_model_through_replayed_graphs(real_model, tmp_path):
    flags = ["--device", "cpu"]
    if real_model != SMOLLM:
        (template := tmp_path / "plain.jinja").write_text("{{ messages[0].content }}")
        flags += ["--chat-template", template]
    with serving(real_model, *flags) as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        stream = server.openai.chat.completions.create(
            model=real_model, messages=question, temperature=0, max_tokens=30, stream=True
        )
        pieces = [chunk.choices[0].delta.content for chunk in stream]
        assert len(pieces) > 3
        if real_model == SMOLLM:
            assert "".join(pieces) == "The capital of France is Paris."
        runtime = server.runtime()
        assert runtime["kernels"].startswith("cpu-")
        assert sum(graph["replays"] for graph in runtime["graphs"]) == len(pieces) - 2


def test_the_summary_has_a_request_that_works(server):
    summary = server.log.read_text()
    assert re.findall(r"^  (model|kernels|KV cache|graphs|try) ", summary, re.M) == [
        *("model", "kernels", "KV cache", "graphs", "try")
    ]
    _, url, *_, body = shlex.split(re.search("curl .*", summary)[0])
    assert server.http.post(url, json=json.loads(body)).json()["usage"]["completion_tokens"] > 0


def test_an_unknown_architecture_fails_in_one_line(tiny, tmp_path):
    folder = copy_of(tiny(), tmp_path, model_type="mamba")
    done = subprocess.run(
        [TAILRACE, "serve", folder, "--port", "0"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(r"Error: architecture 'mamba' .* is not supported; .*\n", done.stderr)


def test_sigterm_lets_open_streams_finish_until_the_deadline_and_exits_0(tiny):
    with serving(tiny(), "--max-num-seqs", "1", "--graphs", "off") as server:
        short, *endless = (
            server.openai.completions.create(
                model=str(tiny()),
                prompt=[5],
                max_tokens=length,
                stream=True,
                extra_body={"ignore_eos": True},
            )
            for length in (300, *[16000] * 30)
        )
        wait_for(lambda: server.runtime()["requests"]["waiting"] > 20)
        server.process.terminate()
        assert list(short)[-1].choices[0].finish_reason == "length"
        with pytest.raises(openai.APIError, match="the engine is closed"):
            list(endless[-1])
        for stream in endless:
            stream.close()
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log.read_text()
