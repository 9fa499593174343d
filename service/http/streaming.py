"""Sends a reply in its endpoint's dialect, whole or as server-sent events."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import TypeVar

from starlette.types import Message, Send

from tailrace.engine.errors import EngineError, RequestError
from tailrace.service.generation.dialect import Body, Endpoint, ReplySource
from tailrace.service.generation.model import ServedModel
from tailrace.service.generation.output import Delta, Reply
from tailrace.service.generation.request_log import RequestContext
from tailrace.service.http import asgi
from tailrace.service.http.asgi import json_response
from tailrace.telemetry.timeline import Cause

T = TypeVar("T")

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class ReplyResponse:
    """Sends an admitted request's response, with keep-alives and a send deadline if it streams."""

    def __init__(
        self,
        endpoint: Endpoint[Body],
        body: Body,
        reply: Reply,
        ctx: RequestContext,
        model: ServedModel,
        lost_seconds: float = 0,
    ) -> None:
        """`lost_seconds` were spent on other workers, before this one took the request over."""

        def latency() -> dict[Cause, float]:
            seconds = ctx.latency_breakdown(time.time_ns())[1]
            seconds["preempted"] += lost_seconds
            return seconds

        self._latency = latency
        source = ReplySource(ctx.id, ctx.created, model.name, model.tokenizer, reply, latency)
        self._encoder = endpoint.encoder(body, source)
        self._error_body, self._error_event = endpoint.error_body, endpoint.error_event
        self._reply, self._ctx, self._streamed = reply, ctx, body.stream
        self._keepalive = model.settings.sse_keepalive
        self._written, self._opened = time.monotonic(), False

    async def send(self, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(asgi.SEND_SECONDS):
                await send(message)
            self._written = time.monotonic()

        try:
            await (self._stream(send_in_time) if self._streamed else self._whole(send))
        except TimeoutError:
            self._reply.error = TimeoutError(f"the client read nothing for {asgi.SEND_SECONDS} s")

    async def _whole(self, send: Send) -> None:
        try:
            async for delta in self._reply:
                await self._encode(self._encoder.collect, delta)
        except (EngineError, RequestError) as error:
            response = json_response(*self._failure(error))
        else:
            response = await asyncio.to_thread(lambda: json_response(self._encoder.whole()))
        head = {"status": response.status_code, "headers": response.raw_headers}
        await send({"type": "http.response.start", **head})
        await send({"type": "http.response.body", "body": response.body})

    async def _stream(self, send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        async def keep_alive() -> None:
            # Sending the next event will time out too, and that reports the error.
            with contextlib.suppress(TimeoutError):
                while self._keepalive:
                    if (left := self._written + self._keepalive - time.monotonic()) > 0:
                        await asyncio.sleep(left)
                    else:
                        await write(asgi.KEEP_ALIVE)

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        if not self._opened and (opening := self._encoder.opening()):
            await write(opening)
        keep_alive_task = asyncio.create_task(keep_alive())
        try:
            async for delta in self._reply:
                await write(await self._encode(self._encoder.event, delta))
            last = self._encoder.closing()
        except (EngineError, RequestError) as error:
            # Closing the stream without an error event would look like success.
            last = self._error_event(self._failure(error)[0])
        finally:
            keep_alive_task.cancel()
        await write(last, more=False)

    async def _encode(self, encode: Callable[[Delta], T], delta: Delta) -> T:
        if self._encoder.is_slow(delta):
            return await asyncio.to_thread(encode, delta)
        return encode(delta)

    def _failure(self, error: EngineError | RequestError) -> tuple[object, int]:
        status, code = (400, error.code) if isinstance(error, RequestError) else (500, None)
        return self._error_body(status, str(error), None, code), status
