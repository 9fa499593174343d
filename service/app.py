"""The HTTP application of a server that has a model."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Scope, Send

from tailrace.service import openapi
from tailrace.service.asgi import Completions, decode_body, json_response, receive_body
from tailrace.service.responses import ReplyResponse
from tailrace.service.routes import QUERIES, Operation
from tailrace.service.schemas import BODIES, Body
from tailrace.service.shell import enclose
from tailrace.service.site import Site


def create_app(site: Site) -> ASGIApp:
    async def complete(kind: type[Body], data: bytes, scope: Scope, send: Send) -> None:
        body, model, visit = await decode_body(data, kind), await site.loaded(), scope["visit"]
        await ReplyResponse(await model.admit(body, visit), body, visit, model).send(send)

    async def query(operation: Operation, request: Request) -> Response:
        model, data = await site.loaded(), await receive_body(request) if operation.body else b""
        return json_response(await operation.run(model, data, *request.path_params.values()))

    async def describe(_: Request) -> Response:
        return json_response(openapi.document(guarded=bool(site.settings.api_key)))

    routes = [
        *(
            Route(path, Completions(site, partial(complete, kind)), methods=["POST"])
            for path, kind in BODIES.items()
        ),
        *(Route(o.path, partial(query, o), methods=["POST" if o.body else "GET"]) for o in QUERIES),
        Route("/openapi.json", describe),
    ]
    if not site.settings.role:
        return enclose(site, routes)
    from tailrace.service.cluster.member import Member

    member = Member(site)
    return enclose(site, [*routes, member.route], member.lifespan)
