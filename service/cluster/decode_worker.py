"""Serves a routed request on a decode worker, from its start or from where another worker left."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from starlette.types import Message

from tailrace.engine.errors import EngineError
from tailrace.engine.request import Output
from tailrace.service.cluster.kv_receiver import KvReceiver, PrefillPeers
from tailrace.service.cluster.messages import Admitted, Chunk, Generate, Probe, Start, Summary
from tailrace.service.cluster.prefill_worker import Emit
from tailrace.service.generation.dialect import Body, Endpoint
from tailrace.service.generation.model import ServedModel
from tailrace.service.generation.output import Choice, Delta, Reply
from tailrace.service.generation.reply_size import WholeReplies
from tailrace.service.generation.request_log import RequestContext
from tailrace.service.http.asgi import decode_body
from tailrace.service.http.endpoints import ENDPOINTS
from tailrace.service.http.state import ServerState
from tailrace.service.http.streaming import ReplyResponse
from tailrace.service.structured.grammars import Matcher

T = TypeVar("T")


async def generate(state: ServerState, receiver: KvReceiver, call: Generate, emit: Emit) -> None:
    """Handles a `Generate` call, and emits the reply as frames."""
    # A prefill worker that has just come back may not have been in a probe yet.
    receiver.pairings.update_peers(Probe(call.prefill))
    model, endpoint = await state.loaded(), ENDPOINTS[call.path]
    with model.request_log.track(endpoint, {}, call.trace, call.id) as ctx:
        state.check_ready()
        offload = state.work.for_input(len(call.body))
        ctx.created, body = call.created, await decode_body(call.body, endpoint.parse, offload)
        bounded = not call.admitted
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
        choices, n = prepared.choices, prepared.n
        for first in range(0, len(choices), n):
            source = PrefillPeers(receiver, call.prefill, trace)
            for choice in choices[first : first + n]:
                choice.request = replace(choice.request, source=source)
        for choice, tokens in zip(choices, call.emitted, strict=False):
            await offload(partial(_replay, choice, tokens))
        reply = model.start(prepared, ctx, bounded)
        await _Relay(endpoint, body, reply, ctx, model, call, emit).run(state.whole_replies)


def _replay(choice: Choice, tokens: list[int]) -> None:
    """Replays the tokens that the client already has from another worker.

    They rebuild the state of the text and the grammar here, and of the penalties in the engine.
    """
    request = choice.request
    for count, token in enumerate(tokens, 1):
        choice.take(Output(request.id, token, request.finish_reason(token, count)))
    if tokens and not choice.finish_reason:
        choice.request = replace(request, reply=tuple(tokens))
        if isinstance(request.grammar, Matcher):
            request.grammar.advance(*tokens)


class _Relay(ReplyResponse):
    """Sends a reply to the router.

    Each event shares a frame with its token, so the router gets both or neither.
    """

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
        super().__init__(endpoint, body, reply, ctx, model, call.lost_seconds)
        self._keepalive, self._opened = call.keepalive, call.opened
        self._engine_client, self._emit = model.engine_client, emit
        self._token: tuple[int, int] | None = None

    async def run(self, whole_replies: WholeReplies) -> None:
        await self._emit(Admitted(self._ctx.trace_id))
        await self.send(self._frame, whole_replies)

    async def _encode(self, encode: Callable[[Delta], T], delta: Delta) -> T:
        encoded = await super()._encode(encode, delta)
        first, self._token = not self._token, (delta.choice.index, delta.output.token)
        if first and not self._streamed:  # Tells the router that the prefill is over.
            await self._emit(Chunk(token=self._token))
        return encoded

    async def _frame(self, message: Message) -> None:
        reply, summary = self._reply, None
        if reply.error and self._engine_client.error:  # The worker has failed, not the request.
            raise reply.error
        if message["type"] == "http.response.start":
            return await self._emit(Start(message["status"], message["headers"]))
        if not message.get("more_body"):
            server_fault, error = (
                isinstance(reply.error, EngineError),
                str(reply.error or "") or None,
            )
            counts = reply.prompt_tokens, reply.completion_tokens
            summary = Summary(self._latency(), error, server_fault, *counts)
        token, self._token = self._token, None
        return await self._emit(Chunk(message["body"], token, summary))
