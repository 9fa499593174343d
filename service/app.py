"""The HTTP application: it reads bodies, runs the routes and answers errors."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tailrace.engine.errors import BusyError, EngineError, RequestError
from tailrace.service import openapi
from tailrace.service.access import guards
from tailrace.service.documents import load_json
from tailrace.service.responses import ReplyResponse, json_response
from tailrace.service.routes import CHAT, HEALTH, QUERIES, READY, TEXT, Operation
from tailrace.service.schemas import Body, ChatRequest, CompletionRequest, parse
from tailrace.service.site import SHUTTING_DOWN, Site
from tailrace.service.wire import Status, error_body

T = TypeVar("T")

MAX_BODY_BYTES = 16 << 20
BODY_SECONDS = 120


def create_app(site: Site) -> Starlette:
    async def query(operation: Operation, request: Request) -> Response:
        assert operation.answer
        answer = partial(operation.answer, await site.loaded(), *request.path_params.values())
        if operation.body:
            return json_response(
                await asyncio.to_thread(answer, await _read(request, operation.body))
            )
        return json_response(answer())

    async def probe(check: Callable[[], None], _: Request) -> Response:
        check()
        return json_response(Status())

    async def describe(_: Request) -> Response:
        return json_response(openapi.document(guarded=bool(site.settings.api_key)))

    routes = [
        Route(CHAT.path, _Completions(site, ChatRequest), methods=["POST"]),
        Route(TEXT.path, _Completions(site, CompletionRequest), methods=["POST"]),
        *(Route(o.path, partial(query, o), methods=["POST" if o.body else "GET"]) for o in QUERIES),
        Route(HEALTH.path, partial(probe, site.check_live)),
        Route(READY.path, partial(probe, site.check_ready)),
        Route("/openapi.json", describe),
    ]
    # Starlette logs an error that only the `Exception` handler catches.
    expected = (RequestError, EngineError, HTTPException, ClientDisconnect)
    handlers = dict.fromkeys((*expected, Exception), _error_response)
    return Starlette(routes=routes, middleware=guards(site.settings), exception_handlers=handlers)


@dataclass(frozen=True, slots=True)
class _Completions:
    site: Site
    kind: type[Body]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        model = await self.site.loaded()
        with model.ledger.visit(self.kind) as visit:
            scope["request_id"] = visit.id
            if self.site.draining:
                raise EngineError(SHUTTING_DOWN)
            try:
                body = await _read(Request(scope, receive), self.kind)
            except ClientDisconnect:
                return
            reply = await model.admit(body, visit)
            await ReplyResponse(reply, body, visit.id, model)(scope, receive, send)


async def _read(request: Request, kind: type[T]) -> T:
    size, parts = 0, []
    declared = int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(BODY_SECONDS):
            if declared <= MAX_BODY_BYTES:
                async for part in request.stream():
                    parts.append(part)
                    if (size := size + len(part)) > MAX_BODY_BYTES:
                        break
    except TimeoutError:
        message = f"the body did not arrive within {BODY_SECONDS} s"
        raise HTTPException(408, message, {"connection": "close"}) from None
    if max(size, declared) > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is above the limit of {MAX_BODY_BYTES} bytes")
    return await asyncio.to_thread(lambda: parse(load_json(b"".join(parts)), kind))


async def _error_response(request: Request, error: Exception) -> Response:
    status, message, param, code = 500, str(error), None, None
    headers = {"x-request-id": request.scope["request_id"]} if "request_id" in request.scope else {}
    match error:
        case RequestError():
            param, code = error.param, error.code
            status = 404 if code == "model_not_found" else 400
        case HTTPException(status_code=status):
            message = f"{request.method} {request.scope['path']}: {error.detail}"
            headers |= error.headers or {}
        case EngineError():
            status, code = (429, "queue_full") if isinstance(error, BusyError) else (503, None)
            headers["retry-after"] = "1"
        case ClientDisconnect():
            status, message = 400, "the body was cut short"
        case _:
            message = "an internal error; the server's log has it"
    return json_response(error_body(status, message, param, code), status, headers)
