"""The store of replies, which lives in the process that clients call: a server or the router."""

import asyncio
from functools import partial
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tailrace.service.generation.dialect import Endpoint, StoreEndpoint
from tailrace.service.http.asgi import body_limit, json_response
from tailrace.service.http.endpoints import STORED
from tailrace.service.http.state import AppState


async def recalled(state: AppState, endpoint: Endpoint[Any], data: bytes) -> bytes:
    """The body with any stored replies that it refers to written out."""
    if not endpoint.recall:
        return data
    whole = await state.work.for_input(len(data))(partial(endpoint.recall, data, state.store))
    if len(whole) > (limit := body_limit(state)):
        message = f"with the earlier turns, the body is above the limit of {limit} bytes"
        raise HTTPException(413, message)
    return whole


def stored_routes(state: AppState) -> list[Route]:
    async def answer(endpoint: StoreEndpoint, request: Request) -> Response:
        reply_id, query = request.path_params["id"], request.query_params
        # The store may be in another process.
        offload = state.work.for_input(await asyncio.to_thread(state.store.size_of, reply_id))
        return await offload(lambda: json_response(endpoint.answer(state.store, reply_id, query)))

    return [Route(each.path, partial(answer, each), methods=[each.method]) for each in STORED]
