"""A worker's internal route, which takes the cluster's secret and no other key."""

from functools import partial

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tailrace.engine.errors import EngineError, RequestError
from tailrace.service.cluster.decode_worker import generate
from tailrace.service.cluster.kv_calls import answer_kv_call, emit_to
from tailrace.service.cluster.messages import (
    Call,
    Chunk,
    Generate,
    Probe,
    Query,
    Refusal,
    WorkerStatus,
)
from tailrace.service.http import openapi
from tailrace.service.http.asgi import INTERNAL, receive_body, while_connected
from tailrace.service.http.auth import ApiKey
from tailrace.service.http.routes import QUERIES
from tailrace.service.http.state import ServerState
from tailrace.service.models import Models, Write

_CALLS = msgspec.msgpack.Decoder(Call)
_MAX_CALL_BYTES = 128 << 20
_HEADERS = [(b"content-type", b"application/octet-stream"), (b"x-accel-buffering", b"no")]


class WorkerRoute:
    """The ASGI endpoint that decodes each cluster call and passes it to its handler."""

    def __init__(self, state: ServerState) -> None:
        self.route = Route(INTERNAL, self, methods=["POST"])
        self._state, self._key = state, ApiKey(state.settings.cluster_secret or "")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._key.authorizes(scope):
            raise HTTPException(401, "the cluster's secret is missing or wrong")
        try:
            # The router has counted a client's body against its own budget.
            call = _CALLS.decode(await receive_body(Request(scope, receive), None, _MAX_CALL_BYTES))
        except msgspec.DecodeError as error:
            raise HTTPException(422, f"this version of Tailrace can't read it: {error}") from None
        begun = False

        async def write(data: bytes) -> None:
            nonlocal begun
            if not begun:
                begun = True
                await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            await send({"type": "http.response.body", "body": data, "more_body": True})

        async def answer() -> None:
            try:
                await self._answer(call, write, scope["server"][1])
            except (EngineError, RequestError) as error:
                if not begun:
                    raise
                await emit_to(write, Refusal(str(error)))
            await send({"type": "http.response.body"})

        await while_connected(receive, answer())

    async def _answer(self, call: Call, write: Write, port: int) -> None:
        state, emit = self._state, partial(emit_to, write)
        role = state.settings.role or ""
        match call, state.models:
            case Probe(), None:
                await emit(WorkerStatus(role, "", "loading"))
            case _, None:
                state.check_ready()
            case Query(), _:
                await emit(Chunk(msgspec.json.encode(await self._query(call))))
            case Generate(), _ if role == "decode":
                await generate(state, call, emit, port)
            case _, Models() as models:
                await models.relay(partial(answer_kv_call, call, port), write)

    async def _query(self, query: Query) -> object:
        for operation in QUERIES:
            if operation.route.path == query.path:
                models, work = await self._state.loaded(), self._state.work
                return await operation.run(models, work, query.body, *query.arguments)
        return openapi.document(guarded="guarded" in query.arguments)
