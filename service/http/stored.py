"""The store of replies, which lives in the process that clients call: a server or the router."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tailrace.service.generation.dialect import Endpoint, StoreEndpoint
from tailrace.service.generation.work_pool import Offload
from tailrace.service.http.asgi import body_limit, decode_body, json_response
from tailrace.service.http.endpoints import STORED
from tailrace.service.http.state import AppState

T = TypeVar("T")


async def decode_with_history(
    state: AppState, endpoint: Endpoint[Any], data: bytes, parse: Callable[[object], T]
) -> tuple[T, bytes, Offload]:
    """Parses a body, with any stored replies that it refers to written out.

    Also returns the bytes of that whole body, and the runner for the rest of the work on it.
    """

    def parse_or_recall(fields: object) -> T | bytes:
        return (endpoint.recall and endpoint.recall(fields, state.store)) or parse(fields)

    offload = state.work.for_input(len(data))
    if not isinstance(result := await decode_body(data, parse_or_recall, offload), bytes):
        return result, data, offload
    if len(result) > (limit := body_limit(state)):
        message = f"with the earlier turns, the body is above the limit of {limit} bytes"
        raise HTTPException(413, message)
    offload = state.work.for_input(len(result))
    return await decode_body(result, parse, offload), result, offload


def stored_routes(state: AppState) -> list[Route]:
    async def answer(endpoint: StoreEndpoint, request: Request) -> Response:
        reply_id, query = request.path_params["id"], request.query_params
        # The store may be in another process.
        offload = state.work.for_input(await asyncio.to_thread(state.store.size_of, reply_id))
        return await offload(lambda: json_response(endpoint.answer(state.store, reply_id, query)))

    return [Route(each.path, partial(answer, each), methods=[each.method]) for each in STORED]
