"""Mixed requests on an undersized KV cache, a fifth cancelled and a tenth invalid."""

import itertools
import json
import random
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import psutil

from loadtest.client import get, sent, verdict
from loadtest.servers import running, tailrace

_CLIENTS = 48
_KV_TOKENS = 1024
_KINDS = 120
_GROWTH_MB = 20
_SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
_TOOL = {"type": "function", "function": {"name": "count", "parameters": _SCHEMA}}
_FEATURES: list[dict[str, Any]] = [
    {},
    {"temperature": 0},
    {"n": 3},
    {"stop": ["e ", "."]},
    {"logprobs": True, "top_logprobs": 5},
    {"prompt_logprobs": 1},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "logit_bias": {"500": 3}},
    {"min_tokens": 4, "top_k": 20, "top_p": 0.9},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
    {"structured_outputs": {"regex": "[a-z ]{5,90}"}},
]
_FAULTS: list[dict[str, Any]] = [
    {"temperature": -1},
    {"max_tokens": 10**6},
    {"logit_bias": {"9999999": 1}},
    {"regex": "(", "tool_choice": "none"},
    {"best_of": 3},
]

Body = dict[str, Any]
Texts = dict[int, tuple[str, str, str | None]]  # By choice: content, arguments, finish reason.


@dataclass(frozen=True)
class Job:
    outcome: str  # The outcome that the server should count for this request.
    kind: int
    stream: bool
    chance: float


def _body(kind: int) -> Body:
    rng = random.Random(kind)
    words = " ".join(rng.choices(["river", "mill", "turns", "the", "stone"], k=rng.randint(1, 90)))
    body: Body = {"seed": kind, "max_tokens": rng.randint(4, 60)}
    if kind % 3:
        body["messages"] = [{"role": "user", "content": words}]
    else:
        body["prompt"] = [words, words[:20]] if kind % 2 else words
    if kind % 3 and kind % 20 == 0:
        return body | {"tools": [_TOOL], "tool_choice": "required"}
    return body | _FEATURES[kind % len(_FEATURES)]


def _path(body: Body) -> str:
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def _ask(port: int, body: Body) -> tuple[set[str], Texts]:
    """Sends a request, and returns the ids in the reply's chunks and the reply's choices."""
    with sent(port, _path(body), body) as connection, connection.getresponse() as response:
        data = response.read()
    if response.status != 200 or (body.get("stream") and not data.endswith(b"[DONE]\n\n")):
        raise RuntimeError(f"HTTP {response.status}, ending in {data[-300:]!r}")
    lines = [line[6:] for line in data.split(b"\n") if line.startswith(b"data: {")] or [data]
    chunks = list(map(json.loads, lines))
    texts: Texts = defaultdict(lambda: ("", "", None))
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        text, arguments, finished = texts[choice["index"]]
        if finished:
            raise RuntimeError(f"a choice went on after its end: {choice}")
        message = choice.get("message") or choice.get("delta") or {"content": choice["text"]}
        calls = (call["function"]["arguments"] for call in message.get("tool_calls", ()))
        text += message.get("content") or ""
        texts[choice["index"]] = text, arguments + "".join(calls), choice["finish_reason"]
    return {chunk["id"] for chunk in chunks}, dict(texts)


def _run_job(port: int, job: Job, expected: list[Texts]) -> str | None:
    """Runs one job, and raises if the reply is wrong. Returns the request id if it finished."""
    body = _body(job.kind) | {"stream": job.stream}
    if job.outcome == "finished":
        ids, texts = _ask(port, body)
        if texts != expected[job.kind] or len(ids) != 1:
            raise RuntimeError(f"{body} gave {texts} in {ids}, but alone {expected[job.kind]}")
        return ids.pop()
    if job.outcome == "rejected":
        body |= _FAULTS[int(job.chance * len(_FAULTS))]
        with sent(port, _path(body), body) as connection, connection.getresponse() as response:
            if response.status != 400:
                raise RuntimeError(f"{body} was answered {response.status}")
        return None
    body = {name: body[name] for name in ("prompt", "messages", "stream") if name in body}
    with sent(port, _path(body), body | {"max_tokens": 800, "ignore_eos": True}) as connection:
        # These are cancelled while decoding. The others are mostly cancelled while queued.
        if job.stream and job.chance < 0.7:
            with connection.getresponse() as response:
                list(itertools.islice(response, 4 + int(40 * job.chance)))
        else:
            time.sleep(job.chance / 2)
    return None


def _settled(port: int) -> Any:
    for _ in range(100):
        runtime = get(port, "/v1/runtime")
        if not any(runtime["requests"][state] for state in ("running", "waiting", "paused")):
            break
        time.sleep(0.1)
    return runtime


def run(model: str, requests: int) -> bool:
    """Returns whether nothing was lost, duplicated or leaked."""
    rng, tenths = random.Random(0), ["rejected"] + ["cancelled"] * 2 + ["finished"] * 7
    jobs = [
        Job(tenths[i % 10], rng.randrange(_KINDS), rng.random() < 0.6, rng.random())
        for i in range(requests)
    ]
    command = tailrace(model, "--weights", "int8", "--kv-cache-tokens", str(_KV_TOKENS))
    with running(command) as server, ThreadPoolExecutor(_CLIENTS) as clients:
        expected = [_ask(server.port, _body(kind))[1] for kind in range(_KINDS)]
        before, process = _settled(server.port)["requests"], psutil.Process(server.pid)
        ids, resident, started = [], [], time.perf_counter()
        for request_id in clients.map(lambda job: _run_job(server.port, job, expected), jobs):
            ids += [request_id] if request_id else []
            resident.append(process.memory_info().rss / 1e6)
        seconds, runtime = time.perf_counter() - started, _settled(server.port)

    counts = Counter(runtime["requests"]) - Counter(before)
    preemptions, active = counts.pop("preemptions", 0), runtime["kv_cache"]["active_blocks"]
    quarter = len(jobs) // 4
    peaks = [max(resident[start : start + quarter]) for start in range(0, 4 * quarter, quarter)]
    sizes = ", ".join(f"{peak:.0f}" for peak in peaks)
    print(f"{len(jobs)} requests from {_CLIENTS} clients in {seconds:.0f} s")
    checks = [
        verdict(
            f"{len(ids)} replies equal those given alone, ids unique", len(set(ids)) == len(ids)
        ),
        verdict(f"the server counted {dict(counts)}", counts == Counter(j.outcome for j in jobs)),
        verdict(f"{preemptions} preemptions, so the cache was too small", preemptions > 0),
        verdict(f"{active} blocks are still held", active == 0),
        verdict(
            f"peak resident MB by quarter {sizes}, growth under {_GROWTH_MB}",
            max(peaks) - peaks[0] < _GROWTH_MB,
        ),
    ]
    return all(checks)
