"""A worker's internal route, which takes the cluster's secret and no other key."""

import contextlib
from collections.abc import AsyncIterator

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tailrace.engine.errors import EngineError, RequestError
from tailrace.engine.targets import torch_pool_idle
from tailrace.service import openapi
from tailrace.service.access import Key
from tailrace.service.asgi import INTERNAL, receive_body, while_connected
from tailrace.service.cluster import messages
from tailrace.service.cluster.calls import Caller
from tailrace.service.cluster.decode import Puller
from tailrace.service.cluster.messages import Call, Chunk, Frame, Probe, Query, Refusal, Standing
from tailrace.service.cluster.prefill import Emit, Prefiller
from tailrace.service.cluster.relay import generate
from tailrace.service.routes import QUERIES
from tailrace.service.site import Site

_CALLS = msgspec.msgpack.Decoder(Call)
_MAX_CALL_BYTES = 128 << 20
_HEADERS = [(b"content-type", b"application/octet-stream"), (b"x-accel-buffering", b"no")]


class Member:
    def __init__(self, site: Site) -> None:
        self.route = Route(INTERNAL, self, methods=["POST"])
        self._site, self._secret = site, site.settings.cluster_secret or ""
        self._key = Key(self._secret)
        self._side: Prefiller | Puller | None = None  # Once the model is loaded.

    @contextlib.asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        async with contextlib.aclosing(Caller(self._secret)) as self._caller:
            with torch_pool_idle():  # Parcels are copied by torch.
                yield

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._key.opens(scope):
            raise HTTPException(401, "the cluster's secret is missing or wrong")
        try:
            call = _CALLS.decode(await receive_body(Request(scope, receive), _MAX_CALL_BYTES))
        except msgspec.DecodeError as error:
            raise HTTPException(422, f"this version of Tailrace can't read it: {error}") from None
        begun = False

        async def emit(frame: Frame) -> None:
            nonlocal begun
            if not begun:
                begun = True
                await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            msgspec.msgpack.Encoder().encode_into(frame, data := bytearray(), messages.LENGTH_BYTES)
            size = len(data) - messages.LENGTH_BYTES
            data[: messages.LENGTH_BYTES] = size.to_bytes(messages.LENGTH_BYTES, "little")
            await send({"type": "http.response.body", "body": data, "more_body": True})

        async def answer() -> None:
            try:
                await self._answer(call, emit, scope["server"][1])
            except (EngineError, RequestError) as error:
                if not begun:
                    raise
                await emit(Refusal(str(error)))
            await send({"type": "http.response.body"})

        await while_connected(receive, answer())

    async def _answer(self, call: Call, emit: Emit, port: int) -> None:
        site = self._site
        if (model := site.model) and model.role and not self._side:
            self._side = (
                Prefiller(site, model, model.role)
                if model.role.name == "prefill"
                else Puller(model.role, model.front, self._caller, port)
            )
        match call, self._side:
            case Probe(), _:
                await emit(self._standing(call))
            case _, None:
                site.check_ready()
            case Query(), _:
                await emit(Chunk(msgspec.json.encode(await self._query(call))))
            case messages.Generate(), Puller() as puller:
                await generate(site, puller, call, emit)
            case messages.Offer(), Prefiller() as prefiller:
                await prefiller.pair(call, emit)
            case messages.Prefill(), Prefiller() as prefiller:
                await prefiller.prefill(call, emit)
            case messages.Receipt(), Prefiller() as prefiller:
                await prefiller.receipt(call, emit)
            case _:
                raise EngineError(f"it is a {site.settings.role} worker")

    def _standing(self, probe: Probe) -> Standing:
        site, model = self._site, self._site.model
        if not (model and (role := model.role)):
            return Standing(str(site.settings.role), "", "loading")
        standing = Standing(role.name, role.instance, "draining" if site.draining else "ready")
        standing.transceiver, standing.pairs = role.setting, list(role.pairs.values())
        standing.name, standing.kernels = model.name, model.engine.kernels
        standing.model, standing.counts = role.replies, model.engine.counts()
        try:
            site.check_live()
        except EngineError as error:
            standing.state, standing.reason = "failed", str(error)
        if isinstance(self._side, Puller):
            self._side.links.hear(probe)
        return standing

    async def _query(self, query: Query) -> object:
        for operation in QUERIES:
            if operation.path == query.path:
                return await operation.run(await self._site.loaded(), query.body, *query.arguments)
        return openapi.document(guarded="guarded" in query.arguments)
