"""The HTTP application of a server that has a model."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Scope, Send, StatelessLifespan

from tailrace.service.generation.dialect import Endpoint
from tailrace.service.http import openapi
from tailrace.service.http.asgi import GenerationRoute, answer_query, decode_body, json_response
from tailrace.service.http.endpoints import ENDPOINTS
from tailrace.service.http.middleware import with_middleware
from tailrace.service.http.routes import QUERIES, Operation
from tailrace.service.http.state import ServerState
from tailrace.service.http.streaming import ReplyResponse


def create_app(
    state: ServerState,
    extra_routes: Sequence[Route] = (),
    lifespan: StatelessLifespan[Starlette] | None = None,
) -> ASGIApp:
    """Builds the ASGI app.

    A prefill or decode worker passes its internal route, and the lifespan of its RPC client.
    """

    async def complete(endpoint: Endpoint[Any], data: bytes, scope: Scope, send: Send) -> None:
        ctx, offload = scope["request_context"], state.work.for_input(len(data))
        body = await decode_body(data, endpoint.parse, offload)
        model = await state.loaded()
        prepared = await model.prepare(endpoint, body, ctx, offload=offload, whole=not body.stream)
        response = ReplyResponse(endpoint, body, model.start(prepared, ctx), ctx, model)
        await response.send(send, state.whole_replies)

    async def query(operation: Operation, request: Request) -> Response:
        async def answer(data: bytes) -> Response:
            model, arguments = await state.loaded(), request.path_params.values()
            return json_response(await operation.run(model, state.work, data, *arguments))

        # Without a body there is no work to drop if the client leaves, and watching for that would
        # double the cost of a burst of such requests, which a probe must wait behind.
        return await (answer_query(state, request, answer) if operation.body else answer(b""))

    async def describe(_: Request) -> Response:
        return json_response(openapi.document(guarded=bool(state.settings.api_key)))

    routes = [
        *(
            Route(path, GenerationRoute(state, partial(complete, endpoint)), methods=["POST"])
            for path, endpoint in ENDPOINTS.items()
        ),
        *(Route(o.path, partial(query, o), methods=["POST" if o.body else "GET"]) for o in QUERIES),
        Route("/openapi.json", describe),
    ]
    return with_middleware(state, [*routes, *extra_routes], lifespan)
