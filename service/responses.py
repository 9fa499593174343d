"""Writes replies and errors in OpenAI's wire format."""

import asyncio
import time
from collections.abc import Mapping

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tailrace.engine.errors import EngineError
from tailrace.service.reply import Reply
from tailrace.service.schemas import (
    AssistantMessage,
    ChatRequest,
    Choice,
    Completion,
    CompletionRequest,
    ErrorBody,
    ErrorDetail,
    PromptDetails,
    StreamOptions,
    Usage,
)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def error_body(
    status: int, message: str, param: str | None = None, code: str | None = None
) -> ErrorBody:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return ErrorBody(ErrorDetail(message, kind, param, code))


def _event(content: object) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


class ReplyResponse(Response):
    """Sends a reply, whole or streamed, and closes it as soon as the client leaves."""

    def __init__(self, reply: Reply, body: ChatRequest | CompletionRequest, model: str) -> None:
        self._reply, self._model = reply, model
        self._chat = isinstance(body, ChatRequest)
        self._streamed = bool(body.stream)
        self._options = body.stream_options or StreamOptions()
        self._created = int(time.time())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        write = self._stream(send) if self._streamed else self._whole(scope, receive, send)
        try:
            async with asyncio.TaskGroup() as tasks:
                writer = tasks.create_task(write)
                # The body has been read, so this waits until the client or the response is gone.
                while (await receive())["type"] != "http.disconnect":
                    pass
                writer.cancel()
        finally:
            self._reply.close()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            text = "".join([chunk.text async for chunk in self._reply])
        except EngineError as error:
            response = json_response(error_body(500, str(error)), 500)
        else:
            completion = self._completion([self._choice(text)])
            completion.usage = self._usage()
            response = json_response(completion, headers={"x-request-id": completion.id})
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        headers = [*_STREAM_HEADERS, (b"x-request-id", self._reply.request.id.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if self._chat:
            await write(self._chunk([Choice(delta=AssistantMessage("assistant", ""))]))
        try:
            async for chunk in self._reply:
                await write(self._chunk([self._choice(chunk.text)]))
        except EngineError as error:
            # An event, since a bare close would look like success.
            await write(_event(error_body(500, str(error))), more=False)
            return
        usage = self._chunk([]) if self._options.include_usage else b""
        await write(usage + b"data: [DONE]\n\n", more=False)

    def _chunk(self, choices: list[Choice]) -> bytes:
        completion = self._completion(choices)
        if self._options.include_usage:
            counted = not choices or self._options.continuous_usage_stats
            completion.usage = self._usage() if counted else None
        return _event(completion)

    def _completion(self, choices: list[Choice]) -> Completion:
        kind = "text_completion"
        if self._chat:
            kind = "chat.completion.chunk" if self._streamed else "chat.completion"
        return Completion(self._reply.request.id, kind, self._created, self._model, choices)

    def _choice(self, text: str) -> Choice:
        reason = self._reply.finish_reason
        if not self._chat:
            return Choice(text=text, finish_reason=reason)
        if self._streamed:
            return Choice(delta=AssistantMessage(content=text), finish_reason=reason)
        return Choice(message=AssistantMessage("assistant", text), finish_reason=reason)

    def _usage(self) -> Usage:
        request, completion = self._reply.request, self._reply.completion_tokens
        prompt, cached = len(request.prompt), PromptDetails(request.timeline.cached_tokens)
        return Usage(prompt, completion, prompt + completion, cached)
