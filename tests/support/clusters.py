"""Real workers and routers on loopback."""

import contextlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.support.servers import events, launching, serving, wait_for

SECRET = "only-for-these-tests"
ENV = {"TAILRACE_CLUSTER_SECRET": SECRET, "UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
TRANSCEIVERS = ["http", "nixl"]
PATIENT_ROUTER = "--worker-timeout=120"
# A healthy worker's trial transfer need not beat the usual few seconds.
_PATIENT_TRIALS = """
from tailrace.service.cli.main import main
from tailrace.service.cluster import pairing
pairing._TRIAL_SECONDS = 120
main()
"""
# A probe has the router's patient limit until its worker is stopped, and then a 120th of it.
_WATCHING_ROUTER = """
import asyncio, psutil
from tailrace.service.cli.main import main
from tailrace.service.cluster.messages import Probe
from tailrace.service.cluster.rpc import RpcClient

async def ask(rpc, url, call, kind, limit, right=RpcClient.ask):
    if not (isinstance(call, Probe) and url == {url!r}):
        return await right(rpc, url, call, kind, limit)
    asking = asyncio.create_task(right(rpc, url, call, kind, limit))
    try:
        while psutil.Process({pid}).status() != psutil.STATUS_STOPPED:
            if (await asyncio.wait([asking], timeout=0.05))[0]:
                return asking.result()
    except psutil.NoSuchProcess:
        return await asking
    finally:
        asking.cancel()
    return await right(rpc, url, call, kind, limit / 120)

RpcClient.ask = ask
main()
"""
TEXT = "".join(f"{n} bottles of beer, é; " for n in range(99, 89, -1))[:230]  # Eight blocks.


def server(model, *flags, env=None, **more):
    flags = "--served-model-name", "m", "--threads", "1", "--max-num-seqs", "8", *flags
    return serving(model, *flags, env=ENV | (env or {}), **more)


def worker(model, role, *flags, **more):
    if role == "decode":
        more.setdefault("program", (sys.executable, "-c", _PATIENT_TRIALS))
    return server(model, "--role", role, *flags, **more)


@contextlib.contextmanager
def together(*launches):
    """Starts the processes concurrently."""
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(3) as pool:
            started = [pool.submit(stack.enter_context, launch) for launch in launches]
        yield [future.result() for future in started]


def router(prefill, decode, *flags, env=None, **more):
    prefill, decode = ([getattr(w, "url", w) for w in kind] for kind in (prefill, decode))
    words = "route", "--prefill", *prefill, "--decode", *decode, "--port", "0"
    return launching([*words, PATIENT_ROUTER, *flags], env=ENV | (env or {}), **more)


def watching(stoppable):
    """The program of a router that finds this worker silent a second after it is stopped."""
    code = _WATCHING_ROUTER.format(url=stoppable.url, pid=stoppable.process.pid)
    return sys.executable, "-c", code


def transfers(process):
    return process.runtime()["cluster"]["transfers"]


def states(running_router):
    return [each["state"] for each in running_router.runtime()["cluster"]["workers"]]


def assert_no_leak(*processes):
    for process in processes:
        process.wait_until_idle()
        wait_for(lambda process=process: not transfers(process)["open"])
        assert "Traceback" not in process.log.read_text()


def route_of(body):
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def essence(chunks):
    """What each choice was sent, and the counts that are the same on any server."""
    choices, rest = {}, []
    for chunk in chunks:
        if chunk == "[DONE]" or "error" in chunk:
            rest.append(chunk)
            continue
        for choice in chunk["choices"]:
            for call in choice.get("delta", choice.get("message", {})).get("tool_calls", ()):
                call["id"] = "id" in call
            choices.setdefault(choice["index"], []).append((choice, chunk.get("prompt_logprobs")))
        if usage := chunk.get("usage"):
            rest.append((usage["prompt_tokens"], usage["completion_tokens"]))
    assert len({(c["id"], c["created"]) for c in chunks if "id" in c}) == 1
    return choices, rest


def answer(server, body):
    response = server.http.post(route_of(body), json=body)
    assert response.status_code == 200, response.text
    return essence(events(response) if body.get("stream") else [response.json()])


@contextlib.contextmanager
def reading(server, body):
    """Yields a stream's events as they come."""
    with server.http.stream("POST", route_of(body), json=body | {"stream": True}) as response:
        assert response.status_code == 200
        data = (line[6:] for line in response.iter_lines() if line.startswith("data: "))
        yield (line if line == "[DONE]" else json.loads(line) for line in data)
