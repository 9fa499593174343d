"""Serves a routed request on a decode worker, from its start or from where another worker left."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from starlette.types import Message

from tailrace.engine.errors import EngineError
from tailrace.engine.request import Output, Request
from tailrace.service.cluster.kv_calls import KvCalls
from tailrace.service.cluster.kv_receiver import PrefillPeers
from tailrace.service.cluster.messages import (
    Admitted,
    Chunk,
    Generate,
    Peer,
    PrefillImage,
    PrefillTerms,
    Probe,
    Start,
    Summary,
    TraceContext,
)
from tailrace.service.cluster.prefill_worker import Emit
from tailrace.service.generation.dialect import Body, Endpoint
from tailrace.service.generation.model import LocalModel
from tailrace.service.generation.output import Choice, Delta, Reply
from tailrace.service.generation.request_log import RequestContext
from tailrace.service.generation.served_model import ServedModel
from tailrace.service.http.asgi import decode_body
from tailrace.service.http.endpoints import ENDPOINTS
from tailrace.service.http.pooled import pooled_response
from tailrace.service.http.state import ServerState
from tailrace.service.http.streaming import ReplyResponse
from tailrace.service.pooling.request import PoolingEndpoint


async def generate(state: ServerState, call: Generate, emit: Emit, port: int) -> None:
    """Handles a `Generate` call, and emits the reply as frames."""
    models, endpoint = await state.loaded(), ENDPOINTS[call.path]
    with state.request_log.track(endpoint, {}, call.trace, call.id) as ctx:
        state.check_ready()
        ctx.created = call.created
        if isinstance(endpoint, PoolingEndpoint):
            await _relay_pooled(state, endpoint, ctx, call, emit)
            return
        offload = state.work.for_input(len(call.body))
        body = await decode_body(call.body, endpoint.parse, offload)
        ctx.take_request_id(endpoint, body.request_id)
        model, bounded = models.generator(body.model), not call.admitted
        prepared = await model.prepare(
            endpoint,
            body,
            ctx,
            offload=offload,
            whole=not body.stream,
            default_seed=call.seed,
            bounded=bounded,
        )
        trace = model.request_log.tracing.carrier(ctx.trace)
        choices = prepared.choices
        placed = zip(prepared.image_files, choices[0].request.images, strict=True)
        images = [PrefillImage(file, image.runs) for file, image in placed]
        routing = partial(_with_prefill_peers, call.prefill, trace, images, port)
        sent: list[Delta] = []
        for choice, tokens in zip(choices, call.emitted, strict=False):
            sent += await offload(partial(_replay, choice, tokens))
        reply = await model.start(prepared, ctx, bounded, routing)
        await _Relay(endpoint, body, reply, ctx, model, call, emit).run(state, sent)


def _with_prefill_peers(
    peers: list[Peer],
    trace: TraceContext,
    images: list[PrefillImage],
    port: int,
    model: LocalModel,
    requests: Sequence[Request],
) -> list[Request]:
    """A submission's `Routing`. The choices of one prompt share their source."""
    receiver, sources = KvCalls.of(model).receiver(port), dict[int, PrefillPeers]()
    # A prefill worker that has just come back may not have been in a probe yet.
    receiver.pairings.update_peers(Probe(peers))
    adapters = {each.serial: (name, each.digest) for name, each in model.adapters.by_name.items()}
    for request in requests:
        if id(request.prompt) not in sources:
            terms = PrefillTerms(adapters.get(request.adapter), request.salt, request.priority)
            sources[id(request.prompt)] = PrefillPeers(receiver, peers, trace, images, terms)
    return [replace(request, source=sources[id(request.prompt)]) for request in requests]


async def _relay_pooled(
    state: ServerState, endpoint: PoolingEndpoint, ctx: RequestContext, call: Generate, emit: Emit
) -> None:
    """Nothing is sent before the reply is whole, so another worker can always start it again."""
    response = await pooled_response(state, endpoint, call.body, ctx)
    assert ctx.job
    if error := ctx.job.error:
        state.check_live()  # Raises if the worker has failed, and not just the request.
    seconds = ctx.latency_breakdown(time.time_ns())[1]
    summary = Summary(seconds, str(error) if error else None, bool(error), ctx.job.tokens, None)
    await emit(Admitted(ctx.trace_id, ctx.model))
    await emit(Start(response.status_code, response.raw_headers))
    ctx.status = response.status_code
    await emit(Chunk(bytes(response.body), summary=summary))


def _replay(choice: Choice, tokens: list[int]) -> list[Delta]:
    """Replays the tokens that the client already has from another worker.

    They rebuild the state of the text here, and of the grammar and penalties in the engine.
    """
    request, deltas = choice.request, []
    for count, token in enumerate(tokens, 1):
        output = Output(request.id, token, request.finish_reason(token, count))
        deltas.append(Delta(choice, output, choice.characters, choice.take(output)))
    if tokens and not choice.finish_reason:
        choice.request = replace(request, reply=tuple(tokens))
    return deltas


class _Relay(ReplyResponse):
    """Sends a reply to the router.

    Each event shares a frame with its token, so the router gets both or neither.
    """

    _write_bytes = 0

    def __init__(
        self,
        endpoint: Endpoint[Body],
        body: Body,
        reply: Reply,
        ctx: RequestContext,
        model: ServedModel,
        call: Generate,
        emit: Emit,
    ) -> None:
        super().__init__(endpoint, body, reply, ctx, model, self._hold, call.lost_seconds)
        self._keepalive, self._opened, self._events = call.keepalive, call.opened, call.events
        self._emit = emit
        self._token: tuple[int, int] | None = None
        self._record: bytes | None = None

    async def run(self, state: ServerState, sent: list[Delta]) -> None:
        """`sent` are the deltas that the client has from other workers."""
        self._state, self._sent = state, sent
        await self._emit(Admitted(self._ctx.trace_id, self._ctx.model))
        await self.send(self._frame, state.whole_replies)

    def _hold(self, _: str, record: bytes) -> None:
        """The router has the store, and gets the record with the last chunk."""
        self._record = record

    async def _opening(self) -> bytes:
        opening = self._encoder.opening()
        if self._sent:
            await asyncio.to_thread(self._encoder.resume, self._sent)
        return b"" if self._opened else opening

    def _event_encoder(self) -> Callable[[Delta], bytes]:
        def encode(delta: Delta) -> bytes:
            event = self._encoder.event(delta)
            self._token = delta.choice.index, delta.output.token
            return event

        return encode

    async def _collect(self, delta: Delta) -> None:
        await super()._collect(delta)
        first, self._token = not self._token, (delta.choice.index, delta.output.token)
        if first:  # Tells the router that the prefill is over.
            await self._emit(Chunk(token=self._token))

    async def _frame(self, message: Message) -> None:
        reply, summary = self._reply, None
        if reply.error:
            self._state.check_live()  # Raises if the worker has failed, and not just the request.
        if message["type"] == "http.response.start":
            return await self._emit(Start(message["status"], message["headers"]))
        if not message.get("more_body"):
            server_fault, error = (
                isinstance(reply.error, EngineError),
                str(reply.error or "") or None,
            )
            counts = reply.prompt_tokens, reply.completion_tokens
            summary = Summary(self._latency(), error, server_fault, *counts, self._record)
        token, self._token = self._token, None
        return await self._emit(Chunk(message["body"], token, summary))
