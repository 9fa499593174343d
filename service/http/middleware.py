"""Adds what servers and routers share to their routes: probes, metrics, the page and middleware."""

from collections.abc import Callable, Sequence
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, StatelessLifespan

from tailrace.engine.errors import EngineError, RequestError
from tailrace.service.http.asgi import HEALTH, READY, error_response, json_response
from tailrace.service.http.auth import auth_middleware
from tailrace.service.http.page.routes import page_routes
from tailrace.service.http.request_ids import RequestIdMiddleware
from tailrace.service.http.state import AppState
from tailrace.service.openai.replies import Status

_PROMETHEUS = "text/plain; version=0.0.4"


def with_middleware(
    state: AppState, routes: Sequence[Route], lifespan: StatelessLifespan[Starlette] | None = None
) -> ASGIApp:
    """Builds the ASGI app from `routes`, shared routes, auth, error handlers and request ids."""

    async def probe(check: Callable[[], None], _: Request) -> Response:
        check()
        return json_response(Status())

    def metrics(_: Request) -> Response:
        return Response(state.request_log.prometheus_text(), media_type=_PROMETHEUS)

    own = [
        Route(HEALTH, partial(probe, state.check_live)),
        Route(READY, partial(probe, state.check_ready)),
        Route("/metrics", metrics),
        *page_routes(state),
    ]
    # Expected errors are listed by type, since Starlette logs any error that only the `Exception`
    # handler catches.
    expected = (RequestError, EngineError, HTTPException, ClientDisconnect)
    app = Starlette(
        routes=[*routes, *own],
        middleware=auth_middleware(state.settings),
        exception_handlers=dict.fromkeys((*expected, Exception), error_response),
        lifespan=lifespan,
    )
    # This middleware is outermost, so that it also sees the 500 for an unexpected error.
    return RequestIdMiddleware(app, state.request_log)
