"""The page's routes. They are not public API, and change with the page."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tailrace.service.http.asgi import json_response, receive_body
from tailrace.service.http.page import files
from tailrace.service.http.state import AppState

MAX_MARKDOWN_BYTES = 128 << 10


def _render(text: str) -> str:
    from tailrace.service.http.page import markdown  # Its libraries would slow every start.

    return markdown.render(text)


def page_routes(state: AppState) -> list[Route]:
    async def render(request: Request) -> Response:
        with state.bodies.holding() as grow:
            data = await receive_body(request, grow, MAX_MARKDOWN_BYTES)
            offload = state.work.for_input(len(data))
            html = await offload(partial(_render, data.decode(errors="replace")))
        return json_response({"html": html})

    return [
        Route("/", lambda _: files.document()),
        Route("/page/markdown", render, methods=["POST"]),
        *(Route(path, files.script) for path in files.SCRIPTS),
    ]
