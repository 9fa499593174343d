"""The prefill worker's side of a KV transfer: pairs, computes a prompt and sends its blocks.

The blocks are leased to the call that asked for them, so no message can name another request's
blocks. Closing the connection cancels the prefill and frees its blocks.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tailrace.engine.errors import EngineError, RequestError, StartupError
from tailrace.engine.kv.transfers import Lease
from tailrace.engine.request import PromptImage, Request
from tailrace.engine.transfer.transceivers import Transceiver, TransceiverConfig
from tailrace.service.cluster.messages import (
    Ack,
    BlockPayload,
    Computed,
    Confirmation,
    Frame,
    Heartbeat,
    Pair,
    PairingOffer,
    PairingTerms,
    Prefill,
    difference,
)
from tailrace.service.cluster.role import Role
from tailrace.service.generation.model import LocalModel
from tailrace.service.generation.output import Choice
from tailrace.service.generation.preprocess import Prepared
from tailrace.service.generation.request_log import RequestContext
from tailrace.service.http.state import ServerState
from tailrace.service.text.detokenizer import Detokenizer, StopFilter

Emit = Callable[[Frame], Awaitable[None]]

_HEARTBEAT_SECONDS = 0.25


class PrefillWorker:
    """Handles the calls that decode workers make: `PairingOffer`, `Prefill` and `Ack`."""

    def __init__(self, state: ServerState, model: LocalModel, role: Role) -> None:
        self._state, self._model, self._role = state, model, role
        self._acks: dict[str, asyncio.Event] = {}  # By lease.

    async def pair(self, offer: PairingOffer, emit: Emit) -> None:
        role, theirs = self._role, TransceiverConfig("decode", offer.transceiver, offer.nixl_error)
        try:
            if differs := difference(role.kv_identity, offer.identity, "the decode worker"):
                raise StartupError(f"the prefill worker differs: {differs}")
            chosen = role.choose(await asyncio.to_thread(role.transceiver_config, theirs), theirs)
        except StartupError as error:
            role.pairs[offer.peer.url] = Pair(offer.peer, None, str(error))
            return await emit(PairingTerms(None, str(error)))
        transceiver, trial = role.transceivers[str(chosen.value)], secrets.token_bytes(64)
        role.pairs[offer.peer.url] = Pair(offer.peer, transceiver.name, chosen.reason)
        await emit(PairingTerms(transceiver.name, chosen.reason, transceiver.metadata, trial))
        content = torch.frombuffer(bytearray(trial), dtype=torch.uint8)
        return await self._send_payloads(
            transceiver, [lambda to: to[: len(trial)].copy_(content)], emit
        )

    async def prefill(self, call: Prefill, emit: Emit) -> None:
        model, role = self._model, self._role
        with model.request_log.track(Prefill, {}, call.trace, call.request_id) as ctx:
            self._check(call)
            name, lease = secrets.token_hex(16), Lease()
            tokens, images = tuple(call.tokens), await self._images(call, ctx, emit)
            request = Request(name, tokens, 1, prompt_logprobs=call.top, lease=lease, images=images)
            terms, adapter = call.terms, self._adapter(call, ctx)
            request = replace(request, adapter=adapter, salt=terms.salt, priority=terms.priority)
            try:
                with role.counting_transfer():
                    await emit(await self._compute(request, ctx, emit))
                    blocks, buffers = lease.table.transferred(call.first), role.buffers
                    packs = (partial(buffers.pack, part) for part in buffers.divide(blocks))
                    await self._send_payloads(role.transceivers[call.transceiver], packs, emit)
                role.transfers.update(blocks=len(blocks), bytes=len(blocks) * buffers.block_bytes)
            except EngineError as error:
                if ctx.reply:
                    ctx.reply.error = error
                raise
            finally:
                model.engine_client.end_lease(name)

    async def ack(self, call: Ack, emit: Emit) -> None:
        if call.lease not in self._acks:
            raise EngineError("the lease has ended")
        self._acks[call.lease].set()
        await emit(Heartbeat())

    def _check(self, call: Prefill) -> None:
        limits = self._model.engine.limits
        self._state.check_ready()
        if call.instance != self._role.instance or call.transceiver not in self._role.transceivers:
            raise EngineError("the prefill worker has restarted since the two paired")
        if len(call.tokens) > limits.context:
            message = f"the prompt has {len(call.tokens)} tokens, and it takes {limits.context}"
            raise RequestError(message, code="context_length_exceeded")
        if (call.top or 0) > limits.logprobs:
            raise RequestError(f"its --max-logprobs is {limits.logprobs}, below {call.top}")
        self._model.prompts.check_ids(call.tokens, "prompt")

    def _adapter(self, call: Prefill, ctx: RequestContext) -> int:
        """Serial numbers are each worker's own, so an adapter travels as its name and digest."""
        if not call.terms.adapter:
            return 0
        name, digest = call.terms.adapter
        if not (own := self._model.adapters.by_name.get(name)) or own.digest != digest:
            raise RequestError(
                f"the prefill worker has no adapter {name!r} with the digest {digest}"
            )
        ctx.serve_with(name)
        return own.serial

    async def _images(
        self, call: Prefill, ctx: RequestContext, emit: Emit
    ) -> tuple[PromptImage, ...]:
        if not call.images:
            return ()
        if not (taker := self._model.images):
            raise RequestError("the prefill worker takes no images")
        from tailrace.service.images.files import EncodedImage

        def read() -> list[EncodedImage]:
            return [EncodedImage.of(f"images[{n}]", i.file) for n, i in enumerate(call.images)]

        async with self._sending_heartbeats(emit):
            reading = partial(asyncio.to_thread, read)
            _, prepared = await taker.loader.prepare(reading, ctx.phases, ctx.held)
        images, previous_end = [], 0
        for sent, own in zip(call.images, prepared, strict=True):
            if tuple(end - start for start, end in sent.runs) != own.layout.runs:
                raise RequestError("the prefill worker makes other tokens of an image")
            for start, end in sent.runs:
                if not previous_end <= start < end < len(call.tokens):
                    raise RequestError("the images' places are not in order within the prompt")
                previous_end = end
            images.append(PromptImage(own.digest, sent.runs, own.inputs))
        return tuple(images)

    async def _compute(self, request: Request, ctx: RequestContext, emit: Emit) -> Computed:
        choice = Choice(0, request, Detokenizer(lambda _: ""), StopFilter(()), scores_only=True)
        async with self._sending_heartbeats(emit):
            scores = (
                await anext(await self._model.start(Prepared([choice]), ctx))
            ).output.prompt_scores
        _, seconds = ctx.latency_breakdown(time.time_ns())
        assert request.lease
        waited = seconds["queued"] + seconds["others_prefill"]
        cached, drafted = request.timeline.cached_tokens, request.lease.table.drafted
        return Computed(cached, drafted, scores or [], waited)

    @contextlib.asynccontextmanager
    async def _sending_heartbeats(self, emit: Emit) -> AsyncIterator[None]:
        """Heartbeats stop if the engine stalls, so that the caller's timeout ends the wait."""

        async def beat() -> None:
            while True:
                await asyncio.sleep(_HEARTBEAT_SECONDS)
                with contextlib.suppress(EngineError):
                    self._state.check_live()
                    await emit(Heartbeat())

        heartbeats = asyncio.create_task(beat())
        try:
            yield
        finally:
            heartbeats.cancel()

    async def _send_payloads(
        self, transceiver: Transceiver, packs: Iterable[Callable[[Tensor], Tensor]], emit: Emit
    ) -> None:
        """Each of `packs` fills the send buffer with one payload, which must be acknowledged."""
        lease, limit = secrets.token_hex(16), self._role.limit
        ack = self._acks[lease] = asyncio.Event()
        try:
            async with contextlib.AsyncExitStack() as stack:
                # This wait is bounded, since the leases that hold the buffers expire.
                async with self._sending_heartbeats(emit):
                    buffer = await stack.enter_async_context(transceiver.send_buffer())
                for pack in packs:
                    payload = await _run_to_completion(partial(pack, buffer))
                    ack.clear()
                    async with asyncio.timeout(limit):
                        await emit(BlockPayload(lease, memoryview(transceiver.describe(payload))))
                        await ack.wait()
        except TimeoutError:
            raise EngineError(f"the lease expired: a payload had no ack for {limit:g} s") from None
        finally:
            del self._acks[lease]
        await emit(Confirmation())


async def _run_to_completion(work: Callable[[], Tensor]) -> Tensor:
    """Runs `work` on a thread, and waits for it even if cancelled.

    The caller releases the blocks and the buffer next, so `work` must have finished with them.
    """
    working = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        return await asyncio.shield(working)
    finally:
        with contextlib.suppress(Exception):
            await asyncio.shield(working)
