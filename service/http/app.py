"""The HTTP application of a server that has models."""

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
from tailrace.service.http.admin import admin_routes
from tailrace.service.http.asgi import ModelRoute, answer_query, json_response
from tailrace.service.http.endpoints import ENDPOINTS
from tailrace.service.http.middleware import with_middleware
from tailrace.service.http.pooled import pooled_response
from tailrace.service.http.routes import QUERIES, Operation
from tailrace.service.http.state import ServerState
from tailrace.service.http.stored import decode_with_history, stored_routes
from tailrace.service.http.streaming import ReplyResponse, send_whole
from tailrace.service.pooling.request import PoolingEndpoint


def create_app(
    state: ServerState,
    extra_routes: Sequence[Route] = (),
    lifespan: StatelessLifespan[Starlette] | None = None,
) -> ASGIApp:
    """Builds the ASGI app.

    A prefill or decode worker passes its internal route, and the lifespan of its RPC client.
    """

    async def complete(endpoint: Endpoint[Any], data: bytes, scope: Scope, send: Send) -> None:
        ctx = scope["request_context"]
        body, _, offload = await decode_with_history(state, endpoint, data, endpoint.parse)
        ctx.take_request_id(endpoint, body.request_id)
        model = (await state.loaded()).generator(body.model)
        prepared = await model.prepare(endpoint, body, ctx, offload=offload, whole=not body.stream)
        reply = await model.start(prepared, ctx)
        response = ReplyResponse(endpoint, body, reply, ctx, model, state.store.keep)
        await response.send(send, state.whole_replies, scope["send_body"])

    async def pool(endpoint: PoolingEndpoint, data: bytes, scope: Scope, send: Send) -> None:
        await send_whole(
            send, await pooled_response(state, endpoint, data, scope["request_context"])
        )

    def model_route(endpoint: Endpoint[Any] | PoolingEndpoint) -> Route:
        answer = (
            partial(complete, endpoint)
            if isinstance(endpoint, Endpoint)
            else partial(pool, endpoint)
        )
        return Route(endpoint.path, ModelRoute(state, answer), methods=["POST"])

    async def query(operation: Operation, request: Request) -> Response:
        async def answer(data: bytes) -> Response:
            models, arguments = await state.loaded(), request.path_params.values()
            return json_response(await operation.run(models, state.work, data, *arguments))

        # Without a body there is no work to drop if the client leaves, and watching for that would
        # double the cost of a burst of such requests, which a probe must wait behind.
        return await (answer_query(state, request, answer) if operation.parse else answer(b""))

    async def describe(_: Request) -> Response:
        settings = state.settings
        return json_response(openapi.document(bool(settings.api_key), bool(settings.admin_key)))

    routes = [
        *map(model_route, ENDPOINTS.values()),
        *(Route(o.route.path, partial(query, o), methods=[o.route.method]) for o in QUERIES),
        *stored_routes(state),
        *admin_routes(state),
        Route("/openapi.json", describe),
    ]
    return with_middleware(state, [*routes, *extra_routes], lifespan)
