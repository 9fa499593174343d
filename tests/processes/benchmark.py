"""Measures what a streamed token costs a front end and the engine's process.

`python -m tests.processes.benchmark` runs the real command over loopback, with SmolLM2's tokenizer
and template. The scheduler, the runner and the GPU back end are real, and the device runs no
kernel. It samples the tokens of Python's manual in turn, so that the text is ordinary.

Without a limit on its pace the engine runs ahead of a front end, which then sends several tokens
in a write. So a second pass makes each step last longer than a front end needs for its tokens.
"""

import argparse
import contextlib
import json
import shutil
import socket
import sys
import tempfile
import time
from pathlib import Path

import numpy

from tests.support.processes import engine_of, front_ends_of
from tests.support.servers import serving

STREAMS, TOKENS = 256, 512
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Files in the server's working folder. While the second exists, no step begins, so that all the
# streams run together.
PACE, HOLD, THREAD = "step-seconds", "hold", "engine-thread"
CHAT = {"messages": [{"role": "user", "content": "Tell me a story."}]}
TOOL = {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}
ROUTES = {
    "completions": ("/v1/completions", {"prompt": "Once upon a time", "max_tokens": TOKENS}),
    "chat": ("/v1/chat/completions", CHAT | {"max_tokens": TOKENS}),
    "tools": ("/v1/chat/completions", CHAT | {"max_tokens": TOKENS, "tools": [TOOL], "stop": "##"}),
    "messages": ("/v1/messages", CHAT | {"max_tokens": TOKENS}),
    "responses": ("/v1/responses", {"input": "Tell me a story.", "max_output_tokens": TOKENS}),
}


def serve():
    """`tailrace`, on a device that takes no time."""
    import itertools
    import sysconfig
    import threading

    import tokenizers

    from tailrace.engine import devices
    from tailrace.engine.core import EngineCore
    from tailrace.service.cli.main import main
    from tailrace.service.generation import model
    from tests.support.instant import InstantDevice, unchecked

    def load(checkpoint, *given, right=model.load):
        with unchecked():
            runner = (engine := right(checkpoint, *given)).runner
        tokenizer = tokenizers.Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
        text = Path(sysconfig.get_path("stdlib"), "pydoc_data", "topics.py").read_text()[:100_000]
        tokens = numpy.array(tokenizer.encode(" ".join(text.split())).ids)
        samples, launch = runner._samples.numpy(), runner.launch
        starts, due, pace = itertools.cycle(range(len(tokens) - len(samples))), 0, 0

        def paced(plan):
            nonlocal due, pace
            if plan.admissions:
                while Path(HOLD).exists():
                    time.sleep(0.02)
                pace = float(Path(PACE).read_text())
            if pace:
                time.sleep(max(0, due - time.monotonic()))
                due = time.monotonic() + pace
            samples[:] = tokens[(start := next(starts)) : start + len(samples)]
            return launch(plan)

        runner.launch = paced
        return engine

    def run(core, right=EngineCore._run):
        Path(THREAD).write_text(str(threading.get_native_id()))
        right(core)

    EngineCore._run = run
    devices._open_gpu, model.load = lambda *_: InstantDevice(), load
    main(sys.argv[2:])


def save_model(folder):
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(MODEL, name), folder)
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
    config |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))


def open_streams(stack, server, path, body):
    """Returns once the engine has admitted every request."""
    clients = []
    for _ in range(STREAMS):
        data = json.dumps(body | {"model": "m", "stream": True})
        head = (
            f"POST {path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: {len(data)}"
        )
        address = "127.0.0.1", server.http.base_url.port
        clients.append(stack.enter_context(socket.create_connection(address, 120)))
        clients[-1].sendall(f"{head}\r\n\r\n{data}".encode())
    for client in clients:
        assert client.recv(12) == b"HTTP/1.1 200"
        client.setblocking(False)
    return clients


def count_events(clients):
    """Reads to the end, and only every 50 ms, so that it costs little."""
    read = {client: [] for client in clients}
    while waiting := [client for client, parts in read.items() if parts[-1:] != [b""]]:
        time.sleep(0.05)
        for client in waiting:
            with contextlib.suppress(BlockingIOError):
                read[client].append(client.recv(1 << 16))
    replies = [b"".join(parts) for parts in read.values()]
    assert not any(b'"error":{' in reply for reply in replies), replies[0][-500:]
    return sum(reply.count(b"data: {") for reply in replies)


def measure(server, folder, route):
    """The seconds that opening the streams takes, and then their tokens.

    Each is the CPU time of the front ends, of the engine's process and of its thread that runs the
    steps, and then the time on the clock.
    """

    def seconds():
        used = [sum(sum(p.cpu_times()[:2]) for p in kind) for kind in (front_ends, [engine])]
        [steps] = (sum(thread[1:]) for thread in engine.threads() if thread.id == stepping)
        return numpy.array([*used, steps, time.perf_counter()])

    front_ends, engine = front_ends_of(server), engine_of(server)
    stepping = int((folder / THREAD).read_text())
    generated, started = server.runtime()["tokens"]["generated"], seconds()
    (folder / HOLD).touch()
    with contextlib.ExitStack() as stack:
        clients, opened = open_streams(stack, server, *ROUTES[route]), seconds()
        (folder / HOLD).unlink()
        events, ended = count_events(clients), seconds()
    assert server.runtime()["tokens"]["generated"] - generated == STREAMS * TOKENS
    assert events > 0.9 * STREAMS * TOKENS, events
    return opened - started, ended - opened


def report(name, turns):
    opening, (front, back, steps, wall) = numpy.median(turns, axis=0)
    tokens = STREAMS * TOKENS
    print(
        f"{name}: {tokens / front:,.0f} tokens for each CPU second of front end "
        f"({1e6 * front / tokens:.1f} µs), and {tokens / wall:,.0f} tokens/s. A step takes the "
        f"engine {1e3 * steps / TOKENS:.2f} ms, and its whole process {1e3 * back / TOKENS:.2f}. "
        f"Opening a stream takes {1e3 * opening[0] / STREAMS:.1f} ms of front end.",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=["completions", "chat"])
    parser.add_argument("--step-ms", nargs="+", type=float, default=[0, 10])
    parser.add_argument("--turns", type=int, default=3)
    options, more = parser.parse_known_args()
    flags = "--device=cuda", "--load-format=random", "--served-model-name=m", "--max-model-len=1024"
    program = sys.executable, "-m", __spec__.name, "run"
    env = {"PYTHONPATH": str(Path(__file__).parents[2]), "TRITON_INTERPRET": "1"}
    with tempfile.TemporaryDirectory() as name:
        save_model(folder := Path(name))
        with serving(folder, *flags, *more, program=program, cwd=folder, env=env) as server:
            for step_ms in options.step_ms:
                (folder / PACE).write_text(str(step_ms / 1e3))
                for route in options.routes:
                    turns = [measure(server, folder, route) for _ in range(options.turns)]
                    report(f"{route}, steps of {step_ms:g} ms", turns)


if __name__ == "__main__":
    serve() if sys.argv[1:2] == ["run"] else main()
