"""The HTTP routes."""

import asyncio
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from tailrace.engine.errors import EngineError, RequestError
from tailrace.service.responses import ReplyResponse, error_body, json_response
from tailrace.service.runtime import report
from tailrace.service.schemas import ChatRequest, CompletionRequest, decode
from tailrace.service.served import ServedModel

MAX_BODY_BYTES = 16 << 20


def create_app(model: ServedModel) -> Starlette:
    async def complete(kind: type[ChatRequest | CompletionRequest], request: Request) -> Response:
        body = await asyncio.to_thread(decode, await _read_body(request), kind)
        return ReplyResponse(await model.admit(body), body, model.name)

    async def models(_: Request) -> Response:
        card = {
            "id": model.name,
            "object": "model",
            "created": model.created,
            "owned_by": "tailrace",
            "max_model_len": model.engine.limits.context,
        }
        return json_response({"object": "list", "data": [card]})

    async def health(_: Request) -> Response:
        if model.front.error:
            raise EngineError(str(model.front.error))
        return json_response({"status": "ok"})

    async def runtime(_: Request) -> Response:
        return json_response(report(model))

    routes = [
        Route("/v1/chat/completions", partial(complete, ChatRequest), methods=["POST"]),
        Route("/v1/completions", partial(complete, CompletionRequest), methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/runtime", runtime),
        Route("/health", health),
    ]
    # Starlette logs an error that only the `Exception` handler catches.
    expected = (RequestError, EngineError, HTTPException, ClientDisconnect)
    handlers = dict.fromkeys((*expected, Exception), _error_response)
    return Starlette(routes=routes, exception_handlers=handlers)


async def _read_body(request: Request) -> bytes:
    size, parts = 0, []
    declared = int(request.headers.get("content-length", 0))
    if declared <= MAX_BODY_BYTES:
        async for part in request.stream():
            parts.append(part)
            if (size := size + len(part)) > MAX_BODY_BYTES:
                break
    if max(size, declared) > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is above the limit of {MAX_BODY_BYTES} bytes")
    return b"".join(parts)


async def _error_response(request: Request, error: Exception) -> Response:
    match error:
        case RequestError(param=param, code=code):
            status = 404 if code == "model_not_found" else 400
            return json_response(error_body(status, str(error), param, code), status)
        case HTTPException(status_code=status):
            message = f"{request.method} {request.scope['path']}: {error.detail}"
            return json_response(error_body(status, message), status, error.headers)
        case EngineError():
            return json_response(error_body(503, str(error)), 503)
        case ClientDisconnect():
            return json_response(error_body(400, "the body was cut short"), 400)
    return json_response(error_body(500, "an internal error; the server's log has it"), 500)
