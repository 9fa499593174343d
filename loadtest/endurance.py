"""Very many requests on a tiny model, beside clients that stop sending or reading."""

import contextlib
import http.client
import json
import select
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from loadtest.client import get, sent, verdict
from loadtest.servers import resident, tailrace
from loadtest.watchdog import Watched, watching

_CLIENTS = 16
_ROUNDS = 10  # Memory is measured after each.
_WARM_ROUNDS = 2
_GROWTH_MB = 10
_HEAD_SECONDS = 30  # The server's stated deadline.
_SEND_SECONDS = 20
_LATE_SECONDS = 5  # How long after its deadline a connection may close.
_STOP_SECONDS = 12
_CHAT, _TEXT = "/v1/chat/completions", "/v1/completions"
_CONFIG = {
    "model_type": "llama",
    "vocab_size": 257,
    "eos_token_id": 0,
    "bos_token_id": 0,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 2048,
}
# Its reply is about 10 MB, which is more than the kernel buffers.
_LARGE_REPLY = {
    "messages": [{"role": "user", "content": "a"}],
    "n": 16,
    "max_tokens": 500,
    "ignore_eos": True,
    "logprobs": True,
    "top_logprobs": 20,
}


def _save_tiny_model(folder: Path) -> None:
    """Writes all but the weights, which `--load-format random` makes up."""
    pieces = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    described = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "</s>",
        "chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(described))
    (folder / "config.json").write_text(json.dumps(_CONFIG))


def _request(number: int) -> tuple[str, dict[str, Any], int]:
    """A route, a body and the expected status. No two are alike, so a cache of any must grow."""
    text = f"{number} times the mill turns, and the river runs on"
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 2}
    plain = {"prompt": text, "max_tokens": 2}
    if number % 100 == 0:
        return _TEXT, plain | {"regex": f"[a-z]{{{1 + number // 100 % 20}}}"}, 200
    kinds: list[tuple[str, dict[str, Any], int]] = [
        (_CHAT, chat, 200),
        (_CHAT, chat | {"stream": True}, 200),
        (_CHAT, chat | {"logprobs": True, "top_logprobs": 2}, 200),
        (_TEXT, plain | {"n": 2, "seed": number}, 200),
        (_TEXT, plain | {"stream": True, "stop": str(number)}, 200),
        (_TEXT, plain | {f"unknown_{number}": 1}, 200),
        (_TEXT, plain | {"temperature": -1}, 400),
        ("/tokenize", {"prompt": text}, 200),
        (f"/absent/{number}", {}, 404),
    ]
    return kinds[number % len(kinds)]


def _send_all(port: int, numbers: range) -> None:
    """Uses a connection for 50 requests, and closes it without reading the last one's reply."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as client:
        for count, number in enumerate(numbers, 1):
            path, body, status = _request(number)
            client.request("POST", path, json.dumps(body).encode(), {"X-Request-Id": str(number)})
            if count % 50 == 0:
                client.close()
                continue
            with client.getresponse() as response:
                if (data := response.read()) and response.status != status:
                    raise RuntimeError(f"{body} was answered {response.status}: {data!r}")


def _many_requests(server: Watched, requests: int) -> bool:
    sizes, started, each = [], time.perf_counter(), requests // _ROUNDS
    with ThreadPoolExecutor(_CLIENTS) as pool:
        for first in range(0, each * _ROUNDS, each):
            shares = [range(first + i, first + each, _CLIENTS) for i in range(_CLIENTS)]
            list(pool.map(lambda numbers: _send_all(server.port, numbers), shares))
            sizes.append(resident(server.pid) / 1e6)
    growth = max(sizes[_WARM_ROUNDS:]) - sizes[_WARM_ROUNDS - 1]
    line = (
        f"{each * _ROUNDS} requests in {time.perf_counter() - started:.0f} s; anonymous MB after "
        f"each tenth {', '.join(f'{size:.0f}' for size in sizes)}; growth after the first fifth "
        f"{growth:.1f}, limit {_GROWTH_MB}"
    )
    return server.verdict(line, growth < _GROWTH_MB)


def _seconds_until(client: socket.socket, event: int, most: float) -> float:
    """Waits for an event without reading, since a read would show the server a live client."""
    (poll := select.poll()).register(client, event)
    started = time.perf_counter()
    poll.poll(1000 * most)
    return time.perf_counter() - started


def _stops_sending(port: int, data: bytes) -> float:
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(data)
        return _seconds_until(client, select.POLLRDHUP, 2 * _HEAD_SECONDS)


def _unread_replies(port: int, clients: contextlib.ExitStack) -> list[socket.socket]:
    """A streamed and a whole reply. The first has stalled by the time that the second arrives."""
    bodies = (_LARGE_REPLY | {"stream": stream} for stream in (True, False))
    unread = [clients.enter_context(sent(port, _CHAT, body)).sock for body in bodies]
    _seconds_until(unread[-1], select.POLLIN, 120)
    return unread


def run(requests: int) -> bool:
    """Returns whether every target was met."""
    with contextlib.ExitStack() as stack:
        _save_tiny_model(Path(folder := stack.enter_context(tempfile.TemporaryDirectory())))
        flags = "--load-format=random", "--threads=1", "--kv-cache-tokens=16384"
        command = tailrace(folder, *flags, f"--send-timeout={_SEND_SECONDS}")
        server = stack.enter_context(watching(command))
        port, pool = server.port, stack.enter_context(ThreadPoolExecutor(4))

        # These deadlines pass while the requests run.
        heads = b"", b"GET /health HTTP/1.1\r\nHo"
        silent = [pool.submit(_stops_sending, port, data) for data in heads]
        unread = [
            pool.submit(_seconds_until, client, select.POLLHUP, 3 * _SEND_SECONDS)
            for client in _unread_replies(port, stack)
        ]
        met = [_many_requests(server, requests)]
        for name, waits, deadline in (
            ("connections that send nothing, or half a header,", silent, _HEAD_SECONDS),
            ("a streamed and a whole reply that are never read", unread, _SEND_SECONDS),
        ):
            seconds = max(wait.result() for wait in waits)
            line = f"{name} are closed after {seconds:.0f} s, at a deadline of {deadline}"
            met.append(server.verdict(line, deadline - 1 < seconds < deadline + _LATE_SECONDS))
        active = get(port, "/v1/runtime")["kv_cache"]["active_blocks"]
        met.append(verdict(f"{active} blocks are still held", active == 0))

        _unread_replies(port, stack)
        seconds = server.stop()
        line = f"with two unread replies, SIGTERM takes {seconds:.1f} s, limit {_STOP_SECONDS}"
        met.append(verdict(line, seconds < _STOP_SECONDS))
        met.append(verdict("no traceback in the log", "Traceback" not in server.log.read_text()))
    return all(met)
