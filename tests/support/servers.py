"""Real `tailrace serve` processes on loopback."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai

TAILRACE = Path(sys.executable).with_name("tailrace")


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def events(response):
    lines = (line.removeprefix("data: ") for line in response.text.split("\n\n") if line)
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    url: str
    http: httpx.Client
    openai: openai.OpenAI

    def runtime(self):
        return self.http.get("/v1/runtime").json()

    def steps(self):
        runtime = self.runtime()
        return runtime["eager_steps"] + sum(graph["replays"] for graph in runtime["graphs"])

    def wait_until_idle(self):
        def idle():
            runtime = self.runtime()
            requests = runtime["requests"]
            return not (
                requests["running"] or requests["waiting"] or runtime["kv_cache"]["active_blocks"]
            )

        wait_for(idle)


@contextlib.contextmanager
def serving(model, *flags, env=None, program=(TAILRACE,), cwd=None):
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        process = subprocess.Popen(
            [*program, "serve", model, "--port", "0", *flags],
            stdout=output,
            stderr=output,
            env=os.environ | (env or {}),
            cwd=cwd or folder,
        )

        def ready():
            assert process.poll() is None, log.read_text()
            return re.search(r"ready at (\S+)\n(?s:.*)curl .*\n", log.read_text())

        try:
            url = wait_for(ready, 240)[1]
            with (
                httpx.Client(base_url=url, timeout=120, trust_env=False) as http,
                openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client,
            ):
                yield Server(process, log, url, http, client)
        finally:
            process.kill()
            process.wait()
