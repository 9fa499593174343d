"""The command, as a user runs it."""

import json
import re
import shlex
import subprocess

from tests.conftest import SMOLLM
from tests.support.checkpoints import copy_of
from tests.support.servers import TAILRACE


def test_the_openai_client_streams_from_a_real_model_through_replayed_graphs(
    real_model, real_server
):
    def replays():
        return sum(graph["replays"] for graph in real_server.runtime()["graphs"])

    before, question = replays(), [{"role": "user", "content": "What is the capital of France?"}]
    stream = real_server.openai.chat.completions.create(
        model="real", messages=question, temperature=0, max_tokens=30, stream=True
    )
    pieces = [chunk.choices[0].delta.content for chunk in stream]
    assert len(pieces) > 3
    if real_model == SMOLLM:
        assert "".join(pieces) == "The capital of France is Paris."
    assert real_server.runtime()["kernels"].startswith("cpu-")
    assert replays() - before == len(pieces) - 2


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
    progress, error = done.stderr.splitlines()
    assert re.fullmatch(r"\S+ INFO importing torch and transformers", progress)
    assert re.fullmatch(r"Error: architecture 'mamba' .* is not supported; .*", error)
