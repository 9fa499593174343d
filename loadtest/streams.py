"""Reads a chat's server-sent events from any OpenAI-style server, and notes when each came."""

import contextlib
import http.client
import json
import math
import time
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

Message = dict[str, str]

_SHOWN = 200  # The bytes of a server's error that a message quotes.


class StreamError(Exception):
    """The server answered, but not with a whole reply."""


@dataclass(frozen=True)
class Patience:
    """When a client disconnects: after `chunks` chunks of text, or `seconds` without the first."""

    chunks: float = math.inf
    seconds: float = math.inf


@dataclass
class Reply:
    """One streamed reply as the client saw it, with times from `time.perf_counter`."""

    sent: float
    ended: float = 0
    arrivals: list[float] = field(default_factory=list)  # One for each chunk that held text.
    text: str = ""
    tokens: int = 0  # From the usage. Without usage, each chunk counts as one token.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    hung_up: bool = False
    failure: str | None = None

    def add(self, chunk: Any) -> None:
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            if any(delta.get(key) for key in ("content", "reasoning_content", "reasoning")):
                self.arrivals.append(time.perf_counter())
                self.text += delta.get("content") or ""
                self.tokens += 1
        if usage := chunk.get("usage"):
            self.tokens, self.prompt_tokens = usage["completion_tokens"], usage["prompt_tokens"]
            details = usage.get("prompt_tokens_details") or {}
            self.cached_tokens = details.get("cached_tokens") or 0


@dataclass(frozen=True)
class Endpoint:
    """A client for one OpenAI-style server."""

    url: str  # Without /v1.
    key: str | None
    timeout: float  # For a whole reply.

    def models(self) -> list[str]:
        with contextlib.closing(self._connection()) as connection:
            self._send(connection, "/v1/models", None)
            with _accepted(connection) as response:
                return [model["id"] for model in json.load(response)["data"]]

    def chat(self, model: str, messages: list[Message], tokens: int, patience: Patience) -> Reply:
        """Streams one chat reply. A server's failure is recorded in `Reply.failure`, not raised."""
        body = {
            "model": model,
            "messages": messages,
            "max_tokens": tokens,
            "ignore_eos": True,
            "temperature": 0.7,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        reply = Reply(sent=time.perf_counter())
        try:
            with contextlib.closing(self._connection()) as connection:
                self._send(connection, "/v1/chat/completions", json.dumps(body))
                self._read(connection, reply, patience)
        except StreamError as error:
            reply.failure = str(error)
        except TimeoutError:
            reply.failure = f"no [DONE] within the timeout of {self.timeout:g} s"
        except (OSError, http.client.HTTPException) as error:
            reply.failure = f"the connection failed before [DONE]: {error!r}"
        reply.ended = time.perf_counter()
        return reply

    def _connection(self) -> http.client.HTTPConnection:
        url = urlsplit(self.url)
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        return kind(url.netloc, timeout=self.timeout)

    def _send(self, connection: http.client.HTTPConnection, route: str, body: str | None) -> None:
        headers = {"Content-Type": "application/json"}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        connection.request(
            "POST" if body else "GET", urlsplit(self.url).path + route, body, headers
        )

    def _read(
        self, connection: http.client.HTTPConnection, reply: Reply, patience: Patience
    ) -> None:
        socket = connection.sock  # http.client drops this attribute if the server means to close.

        def limit() -> float:
            return self.timeout if reply.arrivals else min(self.timeout, patience.seconds)

        def set_deadline() -> None:
            if (left := reply.sent + limit() - time.perf_counter()) <= 0:
                raise TimeoutError
            socket.settimeout(left)

        try:
            set_deadline()
            with _accepted(connection) as response:
                while len(reply.arrivals) < patience.chunks:
                    set_deadline()
                    if _parse_line(response.readline(), reply):
                        return
        except TimeoutError:
            if limit() == self.timeout:
                raise
        reply.hung_up = True


def _accepted(connection: http.client.HTTPConnection) -> http.client.HTTPResponse:
    response = connection.getresponse()
    if response.status != 200:
        with response:
            raise StreamError(f"HTTP {response.status}: {_excerpt(response.read(_SHOWN))}")
    return response


def _parse_line(line: bytes, reply: Reply) -> bool:
    """Adds one line of the stream to `reply`. Returns whether the line ends the stream."""
    if not line:
        raise StreamError("the stream ended without [DONE]")
    name, _, value = (part.strip() for part in line.partition(b":"))
    if name == b"error" or (name, value) == (b"event", b"error"):
        raise StreamError(f"an error event: {_excerpt(line)}")
    if name != b"data":
        return False
    if value == b"[DONE]":
        return True
    try:
        if (chunk := json.loads(value)).get("error"):
            raise StreamError(f"an error event: {_excerpt(value)}")
        reply.add(chunk)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise StreamError(f"an event that is not a chat chunk: {_excerpt(value)}") from None
    return False


def _excerpt(data: bytes) -> str:
    return " ".join(data[:_SHOWN].decode(errors="replace").split())
