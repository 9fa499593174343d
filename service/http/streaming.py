"""Sends a reply in its endpoint's dialect, whole or as server-sent events."""

import asyncio
import time
from collections.abc import Callable

from starlette.responses import Response
from starlette.types import Send

from tailrace.engine.errors import BusyError, EngineError, RequestError
from tailrace.service.generation.dialect import Body, BrokenStream, Described, Endpoint, ReplySource
from tailrace.service.generation.output import Delta, Reply
from tailrace.service.generation.reply_size import WholeReplies
from tailrace.service.generation.request_log import RequestContext
from tailrace.service.generation.served_model import ServedModel
from tailrace.service.http.asgi import json_response
from tailrace.service.http.event_writer import EventWriter
from tailrace.service.http.state import SHUTTING_DOWN
from tailrace.telemetry.timeline import Cause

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
        self._events = 0  # Those that the client has had from other workers.

    async def send(
        self, send: Send, whole_replies: WholeReplies, send_body: Send | None = None
    ) -> None:
        """`send_body` may be a shorter way than `send` for a stream's events."""
        try:
            if self._streamed:
                await send(
                    {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                )
                async with EventWriter(
                    send_body or send, self._send_timeout, self._events
                ) as writer:
                    await self._stream(writer)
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
                    await self._collect(delta)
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

    async def _stream(self, writer: EventWriter) -> None:
        async def report_progress(seconds: float) -> None:
            while True:
                await asyncio.sleep(seconds)
                await writer.write(self._encoder.progress())

        if opening := await self._opening():
            await writer.write(opening)
        timers = [asyncio.create_task(writer.keep_alive(self._keepalive))]
        if seconds := self._encoder.progress_seconds:
            timers.append(asyncio.create_task(report_progress(seconds)))
        reply, is_slow, encode = self._reply, self._encoder.is_slow, self._event_encoder()
        try:
            while not reply.finished:
                await reply.arrival()
                data, delta = b"", reply.poll() or await anext(reply, None)
                while delta:
                    data += (
                        await asyncio.to_thread(encode, delta) if is_slow(delta) else encode(delta)
                    )
                    delta = reply.poll() if len(data) < self._write_bytes else None
                await writer.write(data)
            last = self._encoder.closing()
            if self._endpoint.recall:  # Its record holds a whole chat, which is slow to encode.
                await asyncio.to_thread(self._keep_record)
        except (EngineError, RequestError) as error:
            # Closing the stream without an error event would look like success.
            ctx, endpoint = self._ctx, self._endpoint
            broken = BrokenStream(ctx.reply_id, ctx.created, ctx.model, writer.events)
            last = endpoint.error_event(_failure(endpoint, error)[0], broken)
        finally:
            for timer in timers:
                timer.cancel()
        await writer.write(last, more=False)

    async def _opening(self) -> bytes:
        return self._encoder.opening()

    def _event_encoder(self) -> Callable[[Delta], bytes]:
        return self._encoder.event

    async def _collect(self, delta: Delta) -> None:
        if self._encoder.is_slow(delta):
            await asyncio.to_thread(self._encoder.collect, delta)
        else:
            self._encoder.collect(delta)
