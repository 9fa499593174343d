"""The programs that Tailrace is measured against. The project holds none of their code."""

import contextlib
import json
import os
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

from loadtest.servers import running
from loadtest.workloads import SAMPLING, Engine, Timing, over_http


def llama_server(program: Path, gguf: Path, threads: str) -> list[str]:
    options = f"-t {threads} -np 16 -c 32768 -fa on --cache-ram 0".split()
    return [str(program), "-m", str(gguf), *options]


@contextlib.contextmanager
def ik_llama(program: Path, gguf: Path, threads: str) -> Iterator[Engine]:
    """Starts ik_llama.cpp twice. Its slots share one cache, so idle ones slow a single stream."""

    def server(slots: str) -> list[str]:
        options = f"-t {threads} -fa on -rtr -thp --cache-ram 0 --log-disable {slots}".split()
        return [str(program), "-m", str(gguf), *options]

    with (
        running(server("-np 1 -c 2048"), "/health") as one,
        running(server("-np 16 -c 4608"), "/health") as many,
    ):

        def run(prompts: list[list[int]], output: int) -> list[Timing]:
            return over_http((many if len(prompts) > 1 else one).port)(prompts, output)

        yield run


@contextlib.contextmanager
def openvino(
    python: Path, gguf: Path, threads: str, variables: Mapping[str, str]
) -> Iterator[Engine]:
    """Starts OpenVINO GenAI. It has no HTTP or detokenization to pay for, which favours it."""
    command = [python, "-P", Path(__file__).with_name("openvino_peer.py"), gguf, threads]
    pipe, environment = subprocess.PIPE, {**os.environ, **variables}
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as process:  # type: ignore[arg-type]
        assert process.stdout
        lines = process.stdout

        def answer(start: str) -> str:
            for line in lines:
                if line.startswith(start):
                    return str(line)
            raise RuntimeError(f"OpenVINO GenAI ended with status {process.wait()}")

        def run(prompts: list[list[int]], output: int) -> list[Timing]:
            asked = {
                name: SAMPLING[name] for name in ("ignore_eos", "temperature", "top_k", "top_p")
            }
            asked |= {"prompts": prompts, "max_new_tokens": output}
            print(json.dumps(asked), file=process.stdin, flush=True)
            first, last, counts = json.loads(answer("["))
            if counts != [output] * len(prompts):
                raise RuntimeError(f"asked for {output} tokens each, but it made {counts}")
            return [Timing(0, first, last)] * len(prompts)

        try:
            answer("ready")
            yield run
        finally:
            process.kill()
