"""The HTTP application: it reads bodies, runs the routes and answers errors."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tailrace.engine.errors import BusyError, EngineError, RequestError
from tailrace.service import openapi
from tailrace.service.access import guards
from tailrace.service.documents import load_json
from tailrace.service.ledger import Visit
from tailrace.service.page import page
from tailrace.service.responses import ReplyResponse, json_response
from tailrace.service.routes import CHAT, HEALTH, QUERIES, READY, TEXT, Operation
from tailrace.service.schemas import Body, ChatRequest, CompletionRequest, parse
from tailrace.service.site import SHUTTING_DOWN, Site
from tailrace.service.visits import Visits
from tailrace.service.wire import Status, error_body

T = TypeVar("T")

MAX_BODY_BYTES = 16 << 20
BODY_SECONDS = 120
_PROMETHEUS = "text/plain; version=0.0.4"


def create_app(site: Site) -> ASGIApp:
    async def query(operation: Operation, request: Request) -> Response:
        assert operation.answer
        answer = partial(operation.answer, await site.loaded(), *request.path_params.values())
        if operation.body:
            return json_response(
                await asyncio.to_thread(
                    answer, await _decode(await _receive(request), operation.body)
                )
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
        Route(
            "/metrics",
            lambda _: Response(site.ledger.metrics.prometheus_text(), media_type=_PROMETHEUS),
        ),
        Route("/", lambda _: page()),
    ]
    # Starlette logs an error that only the `Exception` handler catches.
    expected = (RequestError, EngineError, HTTPException, ClientDisconnect)
    handlers = dict.fromkeys((*expected, Exception), _error_response)
    app = Starlette(routes=routes, middleware=guards(site.settings), exception_handlers=handlers)
    return Visits(app, site.ledger)  # Outermost, so that it also sees an unexpected error's 500.


@dataclass(frozen=True, slots=True)
class _Completions:
    site: Site
    kind: type[Body]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit: Visit = scope["visit"]
        if self.site.draining:
            raise EngineError(SHUTTING_DOWN)
        try:
            parts = await _receive(Request(scope, receive))
        except ClientDisconnect:
            return
        finally:
            visit.upload = time.time_ns() - visit.arrived

        async def answer() -> None:
            body, model = await _decode(parts, self.kind), await self.site.loaded()
            reply = await model.admit(body, visit)
            await ReplyResponse(reply, body, visit, model)(scope, receive, send)

        # The body has been read, so `receive` returns once the client or the response is gone.
        answering, gone = asyncio.create_task(answer()), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            answering.cancel()
        await asyncio.wait([answering])
        if not answering.cancelled():
            answering.result()


async def _receive(request: Request) -> list[bytes]:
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
    return parts


async def _decode(parts: list[bytes], kind: type[T]) -> T:
    return await asyncio.to_thread(lambda: parse(load_json(b"".join(parts)), kind))


async def _error_response(request: Request, error: Exception) -> Response:
    status, message, param, code = 500, str(error), None, None
    headers: dict[str, str] = {}
    if "visit" in request.scope:
        request.scope["visit"].refuse(error)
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
