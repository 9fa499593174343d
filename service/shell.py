"""Around the routes of a server or a router: probes, metrics, the page, guards and accounts."""

from collections.abc import Callable, Sequence
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, StatelessLifespan

from tailrace.engine.errors import EngineError, RequestError
from tailrace.service.access import guards
from tailrace.service.asgi import HEALTH, READY, error_response, json_response
from tailrace.service.page import page
from tailrace.service.site import Post
from tailrace.service.visits import Visits
from tailrace.service.wire import Status

_PROMETHEUS = "text/plain; version=0.0.4"


def enclose(
    post: Post, routes: Sequence[Route], lifespan: StatelessLifespan[Starlette] | None = None
) -> ASGIApp:
    async def probe(check: Callable[[], None], _: Request) -> Response:
        check()
        return json_response(Status())

    def metrics(_: Request) -> Response:
        return Response(post.ledger.metrics.prometheus_text(), media_type=_PROMETHEUS)

    own = [
        Route(HEALTH, partial(probe, post.check_live)),
        Route(READY, partial(probe, post.check_ready)),
        Route("/metrics", metrics),
        Route("/", lambda _: page()),
    ]
    # Starlette logs an error that only the `Exception` handler catches.
    expected = (RequestError, EngineError, HTTPException, ClientDisconnect)
    app = Starlette(
        routes=[*routes, *own],
        middleware=guards(post.settings),
        exception_handlers=dict.fromkeys((*expected, Exception), error_response),
        lifespan=lifespan,
    )
    return Visits(app, post.ledger)  # Outermost, so that it also sees an unexpected error's 500.
