"""A decode worker answers a routed request, from its start or from where another worker left it."""

import asyncio
from dataclasses import replace

import msgspec
from starlette.types import Message

from tailrace.engine.errors import EngineError
from tailrace.engine.request import Output
from tailrace.service.asgi import decode_body
from tailrace.service.cluster.decode import Prefillers, Puller
from tailrace.service.cluster.messages import Admitted, Chunk, Generate, Probe, Start, Summary
from tailrace.service.cluster.prefill import Emit
from tailrace.service.grammars import Matcher
from tailrace.service.ledger import Visit
from tailrace.service.reply import Choice, Piece, Reply
from tailrace.service.responses import ReplyResponse
from tailrace.service.schemas import BODIES, Body
from tailrace.service.served import ServedModel
from tailrace.service.site import Site
from tailrace.service.wire import Completion
from tailrace.telemetry.timeline import Cause


async def generate(site: Site, puller: Puller, call: Generate, emit: Emit) -> None:
    puller.links.hear(Probe(call.prefill))  # One that has just come back is in no probe yet.
    model, kind = await site.loaded(), BODIES[call.path]
    with model.ledger.visit(kind, {}, call.trace, call.id) as visit:
        site.check_ready()
        visit.created, body = call.created, await decode_body(call.body, kind)
        if body.seed is None:
            body = msgspec.structs.replace(body, seed=call.seed)
        choices = await model.prepare(body, visit, bounded=not call.admitted)
        trace, n = model.ledger.tracing.carrier(visit.trace), body.n or 1
        for first in range(0, len(choices), n):
            source = Prefillers(puller, call.prefill, trace)
            for choice in choices[first : first + n]:
                choice.request = replace(choice.request, source=source)
        for choice, tokens in zip(choices, call.emitted, strict=False):
            await asyncio.to_thread(_replay, choice, tokens)
        reply = model.start(choices, visit, n, bounded=not call.admitted)
        await _Relay(reply, body, visit, model, call, emit).run()


def _replay(choice: Choice, tokens: list[int]) -> None:
    """The client has had these. They rebuild the text's state here, and penalties in the engine."""
    request = choice.request
    for count, token in enumerate(tokens, 1):
        choice.take(Output(request.id, token, request.finish_reason(token, count)))
    if tokens and not choice.finish_reason:
        choice.request = replace(request, reply=tuple(tokens))
        if isinstance(request.grammar, Matcher):
            request.grammar.advance(*tokens)


class _Relay(ReplyResponse):
    """Each event goes out in one frame with its token, so the router has both or neither."""

    def __init__(
        self, reply: Reply, body: Body, visit: Visit, model: ServedModel, call: Generate, emit: Emit
    ) -> None:
        super().__init__(reply, body, visit, model)
        self._keepalive, self._opened = call.keepalive, call.opened
        self._front, self._lost, self._emit = model.front, call.lost_seconds, emit
        self._token: tuple[int, int] | None = None

    async def run(self) -> None:
        await self._emit(Admitted(self._visit.trace_id))
        await self.send(self._frame)

    async def _chunk(self, piece: Piece) -> Completion:
        chunk = await super()._chunk(piece)
        first, self._token = not self._token, (piece.choice.index, piece.output.token)
        if first and not self._streamed:  # The router learns that the prefill is over.
            await self._emit(Chunk(token=self._token))
        return chunk

    def _seconds(self) -> dict[Cause, float]:
        seconds = super()._seconds()
        seconds["preempted"] += self._lost
        return seconds

    async def _frame(self, message: Message) -> None:
        reply, summary = self._reply, None
        if reply.error and self._front.error:  # The worker has failed, and not the request.
            raise reply.error
        if message["type"] == "http.response.start":
            return await self._emit(Start(message["status"], message["headers"]))
        if not message.get("more_body"):
            ours, error = isinstance(reply.error, EngineError), str(reply.error or "") or None
            counts = reply.prompt_tokens, reply.completion_tokens
            summary = Summary(self._seconds(), error, ours, *counts)
        token, self._token = self._token, None
        return await self._emit(Chunk(message["body"], token, summary))
