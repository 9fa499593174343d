"""Sends a reply in its endpoint's dialect, whole or as server-sent events."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, Self, TypeVar

from starlette.responses import Response
from starlette.types import Message, Send

from tailrace.engine.errors import BusyError, EngineError, RequestError
from tailrace.service.generation.dialect import Body, BrokenStream, Described, Endpoint, ReplySource
from tailrace.service.generation.output import Delta, Reply
from tailrace.service.generation.reply_size import WholeReplies
from tailrace.service.generation.request_log import RequestContext
from tailrace.service.generation.served_model import ServedModel
from tailrace.service.http.asgi import json_response
from tailrace.service.http.state import SHUTTING_DOWN
from tailrace.service.wire.events import KEEP_ALIVE, count_events
from tailrace.telemetry.timeline import Cause

T = TypeVar("T")

_RETRY = (429, 503)
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def _failure(route: Described, error: EngineError | RequestError) -> tuple[object, int]:
    status, param, code = 503 if str(error) == SHUTTING_DOWN else 500, None, None
    if isinstance(error, RequestError):
        status, param, code = 400, error.param, error.code
    elif isinstance(error, BusyError):
        status, code = 429, "queue_full"
    return route.error_body(status, str(error), param, code), status


def failure_response(route: Described, error: EngineError | RequestError) -> Response:
    """The response to a request that failed after it was admitted."""
    body, status = _failure(route, error)
    return json_response(body, status, {"retry-after": "1"} if status in _RETRY else {})


async def send_whole(send: Send, response: Response) -> None:
    head = {"status": response.status_code, "headers": response.raw_headers}
    await send({"type": "http.response.start", **head})
    await send({"type": "http.response.body", "body": response.body})


class _TimedSend:
    """Ends its block with TimeoutError once sending has been held up for `seconds`.

    A timeout around each send would cost more than all else that is done for a token.
    """

    def __init__(self, send: Send, seconds: float) -> None:
        self._send, self._seconds = send, seconds
        self._loop, self._timeout = asyncio.get_running_loop(), asyncio.timeout(None)
        self._sends, self._since = 0, 0.0  # The sends under way, and when the first began.

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        self._timer = self._loop.call_later(self._seconds, self._check)
        return self

    async def __aexit__(self, *raised: Any) -> None:
        self._timer.cancel()
        await self._timeout.__aexit__(*raised)

    async def send(self, message: Message) -> None:
        if not self._sends:
            self._since = time.monotonic()
        self._sends += 1
        try:
            await self._send(message)
        finally:
            self._sends -= 1

    def _check(self) -> None:
        waited = time.monotonic() - self._since if self._sends else 0
        if waited >= self._seconds:
            self._timeout.reschedule(self._loop.time())
        else:
            self._timer = self._loop.call_later(self._seconds - waited, self._check)


class ReplyResponse:
    """Sends an admitted request's response, with keep-alives and a send deadline if it streams."""

    # A reader that has fallen behind the engine catches up with writes of about this many bytes.
    _write_bytes = 16 << 10

    def __init__(
        self,
        endpoint: Endpoint[Body],
        body: Body,
        reply: Reply,
        ctx: RequestContext,
        model: ServedModel,
        keep: Callable[[str, bytes], None],
        lost_seconds: float = 0,
    ) -> None:
        """`keep` is given the reply's id and any record of it, before the client has the end.

        `lost_seconds` were spent on other workers, before this one took the request over.
        """

        def latency() -> dict[Cause, float]:
            seconds = ctx.latency_breakdown(time.time_ns())[1]
            seconds["preempted"] += lost_seconds
            return seconds

        self._latency = latency
        source = ReplySource(ctx.reply_id, ctx.created, ctx.model, model.tokenizer, reply, latency)
        self._encoder = endpoint.encoder(body, source)
        self._endpoint, self._keep = endpoint, keep
        self._reply, self._ctx, self._streamed = reply, ctx, body.stream
        self._keepalive = model.settings.sse_keepalive
        self._send_timeout = model.settings.send_timeout
        self._written, self._events = time.monotonic(), 0

    async def send(self, send: Send, whole_replies: WholeReplies) -> None:
        try:
            if self._streamed:
                async with _TimedSend(send, self._send_timeout) as timed:
                    await self._stream(timed.send)
            else:
                await self._whole(send, whole_replies)
        except TimeoutError:
            self._reply.error = TimeoutError(
                f"the client read nothing for {self._send_timeout:g} s"
            )

    async def _whole(self, send: Send, whole_replies: WholeReplies) -> None:
        try:
            with whole_replies.collecting() as count:
                async for delta in self._reply:
                    count(delta)
                    await self._encode(self._encoder.collect, delta)
                response = await asyncio.to_thread(self._collected)
        except (EngineError, RequestError) as error:
            # Its traceback would hold what was collected until the next full garbage collection.
            self._reply.error = error.with_traceback(None)
            response = failure_response(self._endpoint, error)
        await send_whole(send, response)

    def _collected(self) -> Response:
        response = json_response(self._encoder.whole())
        self._keep_record()
        return response

    def _keep_record(self) -> None:
        if (record := self._encoder.record()) is not None:
            self._keep(self._ctx.id, record)

    async def _stream(self, send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            self._events += count_events(data)
            if data:  # A token may add no event.
                self._written = time.monotonic()
            await send({"type": "http.response.body", "body": data, "more_body": more})

        async def keep_alive() -> None:
            while self._keepalive:
                if (left := self._written + self._keepalive - time.monotonic()) > 0:
                    await asyncio.sleep(left)
                else:
                    await write(KEEP_ALIVE)

        async def report_progress(seconds: float) -> None:
            while True:
                await asyncio.sleep(seconds)
                await write(self._encoder.progress())

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        if opening := await self._opening():
            await write(opening)
        timers = [asyncio.create_task(keep_alive())]
        if seconds := self._encoder.progress_seconds:
            timers.append(asyncio.create_task(report_progress(seconds)))
        reply, encode = self._reply, self._encoder.event
        try:
            async for delta in reply:
                data = await self._encode(encode, delta)
                while len(data) < self._write_bytes and (later := reply.poll()):
                    data += await self._encode(encode, later)
                await write(data)
            last = self._encoder.closing()
            if self._endpoint.recall:  # Its record holds a whole chat, which is slow to encode.
                await asyncio.to_thread(self._keep_record)
        except (EngineError, RequestError) as error:
            # Closing the stream without an error event would look like success.
            ctx, endpoint = self._ctx, self._endpoint
            broken = BrokenStream(ctx.reply_id, ctx.created, ctx.model, self._events)
            last = endpoint.error_event(_failure(endpoint, error)[0], broken)
        finally:
            for timer in timers:
                timer.cancel()
        await write(last, more=False)

    async def _opening(self) -> bytes:
        return self._encoder.opening()

    async def _encode(self, encode: Callable[[Delta], T], delta: Delta) -> T:
        if self._encoder.is_slow(delta):
            return await asyncio.to_thread(encode, delta)
        return encode(delta)
