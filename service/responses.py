"""Sends a reply, whole or as server-sent events."""

import asyncio
import contextlib
import time
from typing import Any

from starlette.responses import Response
from starlette.types import Message, Send

from tailrace.engine.errors import EngineError, RequestError
from tailrace.service import asgi
from tailrace.service.asgi import event, json_response
from tailrace.service.ledger import Visit
from tailrace.service.reply import Piece, Reply
from tailrace.service.schemas import Body, ChatRequest, StreamOptions
from tailrace.service.served import ServedModel
from tailrace.service.wire import (
    Completion,
    CompletionDetails,
    ErrorBody,
    PromptDetails,
    Timing,
    Usage,
    error_body,
)
from tailrace.service.writers import ChatWriter, TextWriter
from tailrace.telemetry.timeline import Cause, slowest

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def _failure(error: EngineError | RequestError) -> tuple[ErrorBody, int]:
    status, code = (400, error.code) if isinstance(error, RequestError) else (500, None)
    return error_body(status, str(error), code=code), status


class ReplyResponse:
    def __init__(self, reply: Reply, body: Body, visit: Visit, model: ServedModel) -> None:
        self._reply, self._visit, self._streamed = reply, visit, body.stream
        self._options = body.stream_options or StreamOptions()
        self._keepalive = model.settings.sse_keepalive
        self._writer = (
            ChatWriter(body, model.tokenizer, visit, model.name)
            if isinstance(body, ChatRequest)
            else TextWriter(body, model.tokenizer, visit, model.name)
        )
        self._written, self._opened = time.monotonic(), False

    async def send(self, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(asgi.READER_SECONDS):
                await send(message)
            self._written = time.monotonic()

        try:
            await (self._stream(send_in_time) if self._streamed else self._whole(send))
        except TimeoutError:
            self._reply.error = TimeoutError(f"the client read nothing for {asgi.READER_SECONDS} s")

    async def _whole(self, send: Send) -> None:
        streams: list[list[Any]] = [[] for _ in self._reply.choices]

        def join() -> Response:
            completion = self._writer.join(streams)
            completion.usage = self._usage()
            streams.clear()
            return json_response(completion)

        try:
            async for piece in self._reply:
                streams[piece.choice.index].append(await self._chunk(piece))
        except (EngineError, RequestError) as error:
            response = json_response(*_failure(error))
        else:
            response = await asyncio.to_thread(join)
        head = {"status": response.status_code, "headers": response.raw_headers}
        await send({"type": "http.response.start", **head})
        await send({"type": "http.response.body", "body": response.body})

    async def _stream(self, send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        async def keep_alive() -> None:
            with contextlib.suppress(TimeoutError):  # The next event runs into it too.
                while self._keepalive:
                    if (left := self._written + self._keepalive - time.monotonic()) > 0:
                        await asyncio.sleep(left)
                    else:
                        await write(asgi.KEEP_ALIVE)

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        if not self._opened and (opening := self._writer.opening(self._reply.choices)):
            await write(b"".join(map(self._counted_event, opening)))
        comments = asyncio.create_task(keep_alive())
        try:
            async for piece in self._reply:
                await write(self._counted_event(await self._chunk(piece)))
            last = b"data: [DONE]\n\n"
            if self._options.include_usage or self._options.include_timing:
                last = self._counted_event(self._closing(), always=True) + last
        except (EngineError, RequestError) as error:
            last = event(_failure(error)[0])  # A bare close would look like success.
        finally:
            comments.cancel()
        await write(last, more=False)

    async def _chunk(self, piece: Piece) -> Completion:
        if self._writer.is_slow(piece):
            return await asyncio.to_thread(self._writer.chunk, piece)
        return self._writer.chunk(piece)

    def _closing(self) -> Completion:
        chunk = self._writer.empty()
        if self._options.include_timing:
            chunk.timing = Timing(seconds := self._seconds(), slowest(seconds))
        return chunk

    def _seconds(self) -> dict[Cause, float]:
        return self._visit.account(time.time_ns())[1]

    def _counted_event(self, chunk: Completion, always: bool = False) -> bytes:
        if self._options.include_usage:
            chunk.usage = self._usage() if always or self._options.continuous_usage_stats else None
        return event(chunk)

    def _usage(self) -> Usage:
        reply = self._reply
        prompt, completion = reply.prompt_tokens, reply.completion_tokens
        usage = Usage(prompt, completion, prompt + completion, PromptDetails(reply.cached_tokens))
        if reply.speculative:
            usage.completion_tokens_details = CompletionDetails(reply.accepted, reply.rejected)
        return usage
