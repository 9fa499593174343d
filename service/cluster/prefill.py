"""A prefill worker's side: it pairs, computes a prompt, and lends its blocks parcel by parcel.

The blocks are leased to the call that asked for them, so no message names another request's.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from tailrace.engine.errors import EngineError, RequestError, StartupError
from tailrace.engine.request import Request
from tailrace.engine.transfer.holds import Lease
from tailrace.engine.transfer.transceivers import Side, Transceiver
from tailrace.service.cluster.messages import (
    Computed,
    Confirmation,
    Frame,
    Offer,
    Pair,
    Parcel,
    Prefill,
    Pulse,
    Receipt,
    Terms,
    difference,
)
from tailrace.service.cluster.role import Role
from tailrace.service.ledger import Visit
from tailrace.service.reply import Choice
from tailrace.service.served import ServedModel
from tailrace.service.site import Site
from tailrace.service.text import Detokenizer, StopFilter

Emit = Callable[[Frame], Awaitable[None]]

_PULSE_SECONDS = 0.25


class Prefiller:
    def __init__(self, site: Site, model: ServedModel, role: Role) -> None:
        self._site, self._model, self._role = site, model, role
        self._receipts: dict[str, asyncio.Event] = {}  # By lease.

    async def pair(self, offer: Offer, emit: Emit) -> None:
        role, theirs = self._role, Side("decode", offer.transceiver, offer.obstacle)
        try:
            if differs := difference(role.blocks, offer.facts, "the decode worker"):
                raise StartupError(f"the prefill worker differs: {differs}")
            chosen = role.choose(await asyncio.to_thread(role.side, theirs), theirs)
        except StartupError as error:
            role.pairs[offer.peer.url] = Pair(offer.peer, None, str(error))
            return await emit(Terms(None, str(error)))
        transceiver, trial = role.transceivers[str(chosen.value)], secrets.token_bytes(64)
        role.pairs[offer.peer.url] = Pair(offer.peer, transceiver.name, chosen.reason)
        await emit(Terms(transceiver.name, chosen.reason, transceiver.card, trial))
        content = torch.frombuffer(bytearray(trial), dtype=torch.uint8)
        return await self._lend(transceiver, [lambda to: to[: len(trial)].copy_(content)], emit)

    async def prefill(self, call: Prefill, emit: Emit) -> None:
        model, role = self._model, self._role
        with model.ledger.visit(Prefill, {}, call.trace, call.request_id) as visit:
            self._check(call)
            name, lease = secrets.token_hex(16), Lease()
            request = Request(name, tuple(call.tokens), 1, prompt_logprobs=call.top, lease=lease)
            try:
                with role.counted():
                    await emit(await self._compute(request, visit, emit))
                    blocks, parcels = lease.table.blocks[call.first :], role.parcels
                    packs = (partial(parcels.pack, part) for part in parcels.divide(blocks))
                    await self._lend(role.transceivers[call.transceiver], packs, emit)
                role.transfers.update(blocks=len(blocks), bytes=len(blocks) * parcels.block_bytes)
            except EngineError as error:
                if visit.reply:
                    visit.reply.error = error
                raise
            finally:
                model.front.end_lease(name)

    async def receipt(self, call: Receipt, emit: Emit) -> None:
        if call.lease not in self._receipts:
            raise EngineError("the lease has ended")
        self._receipts[call.lease].set()
        await emit(Pulse())

    def _check(self, call: Prefill) -> None:
        limits = self._model.engine.limits
        self._site.check_ready()
        if call.instance != self._role.instance or call.transceiver not in self._role.transceivers:
            raise EngineError("the prefill worker has restarted since the two paired")
        if len(call.tokens) > limits.context:
            message = f"the prompt has {len(call.tokens)} tokens, and it takes {limits.context}"
            raise RequestError(message, code="context_length_exceeded")
        if (call.top or 0) > limits.logprobs:
            raise RequestError(f"its --max-logprobs is {limits.logprobs}, below {call.top}")
        self._model.intake.check_ids(call.tokens, "prompt")

    async def _compute(self, request: Request, visit: Visit, emit: Emit) -> Computed:
        choice = Choice(0, request, Detokenizer(lambda _: ""), StopFilter(()), scores_only=True)
        async with self._pulsing(emit):
            scores = (await anext(self._model.start([choice], visit))).output.prompt_scores
        _, seconds = visit.account(time.time_ns())
        assert request.lease
        waited = seconds["queued"] + seconds["others_prefill"]
        cached, drafted = request.timeline.cached_tokens, request.lease.table.drafted
        return Computed(cached, drafted, scores or [], waited)

    @contextlib.asynccontextmanager
    async def _pulsing(self, emit: Emit) -> AsyncIterator[None]:
        """The pulses stop if the engine stalls, so that the caller's own limit ends the wait."""

        async def pulse() -> None:
            while True:
                await asyncio.sleep(_PULSE_SECONDS)
                with contextlib.suppress(EngineError):
                    self._site.check_live()
                    await emit(Pulse())

        pulses = asyncio.create_task(pulse())
        try:
            yield
        finally:
            pulses.cancel()

    async def _lend(
        self, transceiver: Transceiver, packs: Iterable[Callable[[Tensor], Tensor]], emit: Emit
    ) -> None:
        lease, limit = secrets.token_hex(16), self._role.limit
        receipt = self._receipts[lease] = asyncio.Event()
        try:
            async with contextlib.AsyncExitStack() as stack:
                async with self._pulsing(emit):  # Other leases end within their limit.
                    buffer = await stack.enter_async_context(transceiver.lend())
                for pack in packs:
                    parcel = await _to_the_end(partial(pack, buffer))
                    receipt.clear()
                    async with asyncio.timeout(limit):
                        await emit(Parcel(lease, memoryview(transceiver.ticket(parcel))))
                        await receipt.wait()
        except TimeoutError:
            raise EngineError(
                f"the lease expired: a parcel had no receipt for {limit:g} s"
            ) from None
        finally:
            del self._receipts[lease]
        await emit(Confirmation())


async def _to_the_end(work: Callable[[], Tensor]) -> Tensor:
    """On a thread. A cancellation waits for it, since its blocks and buffer are released next."""
    working = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        return await asyncio.shield(working)
    finally:
        with contextlib.suppress(Exception):
            await asyncio.shield(working)
