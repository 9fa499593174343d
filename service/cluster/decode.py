"""A decode worker's side: it pairs with prefill workers, and pulls prompts' blocks from them."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from tailrace.engine.errors import EngineError, one_line
from tailrace.engine.transfer.faults import Progress
from tailrace.engine.transfer.holds import Delivery, Landing, RevokedError
from tailrace.engine.transfer.transceivers import Side, Transceiver
from tailrace.service.cluster.calls import Answer, Caller
from tailrace.service.cluster.messages import (
    Computed,
    Confirmation,
    Facts,
    Offer,
    Pair,
    Parcel,
    Peer,
    Prefill,
    Probe,
    Pulse,
    Receipt,
    Standing,
    Terms,
)
from tailrace.service.cluster.role import Role
from tailrace.service.front import Front
from tailrace.telemetry.records import Attributes

_log = logging.getLogger(__name__)


class _TrialError(ConnectionError):
    """The two can talk, but their transceiver moves nothing."""


@dataclass(frozen=True, slots=True)
class _Link:
    url: str
    transceiver: Transceiver
    sender: str


class Puller:
    def __init__(self, role: Role, front: Front, caller: Caller, port: int) -> None:
        self._role, self._front, self._caller = role, front, caller
        self._self = Peer(f"{socket.gethostname()}:{port}", role.instance)
        self._links: dict[str, tuple[Peer, asyncio.Task[_Link | None]]] = {}

    def link(self, peer: Peer) -> asyncio.Task[_Link | None]:
        """It gives None if the two can't pair. Once it has raised, the next call tries again."""
        known, task = self._links.get(peer.url, (None, None))
        if known != peer or not task or (task.done() and task.exception()):
            task = asyncio.create_task(self._pair(peer))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._links[peer.url] = peer, task
        return task

    async def _pair(self, peer: Peer) -> _Link | None:
        role = self._role
        standing = await self._caller.ask(peer.url, Probe(), Standing, role.limit)
        side = await asyncio.to_thread(role.side, Side("prefill", standing.transceiver))
        try:
            terms, link = await self._offer(peer, side)
        except _TrialError as error:
            terms, link = await self._offer(peer, side._replace(obstacle=str(error)))
        if (pair := Pair(peer, terms.transceiver, terms.reason)) != role.pairs.get(peer.url):
            fields = {"peer": peer.url, "transceiver": terms.transceiver, "reason": terms.reason}
            level, text = (logging.INFO, "paired") if link else (logging.WARNING, "can't pair")
            _log.log(level, text, extra={"fields": fields})
        role.pairs[peer.url] = pair
        return link

    async def _offer(self, peer: Peer, side: Side) -> tuple[Terms, _Link | None]:
        role, received = self._role, bytearray()
        offer = Offer(self._self, role.blocks, side.setting, side.obstacle)
        async with self._caller.call(peer.url, offer, role.limit) as answer:
            if not (terms := await answer.next(Terms)).transceiver:
                return terms, None
            transceiver = role.transceivers[terms.transceiver]
            try:
                link = _Link(peer.url, transceiver, transceiver.meet(terms.card))
                sink = len(terms.trial), lambda parcel: received.extend(parcel.tolist())
                await self._receive(answer, link, [sink])
                if received != terms.trial:
                    raise ConnectionError("other bytes arrived")
            except OSError as error:
                raise _TrialError(f"a trial transfer failed: {one_line(error)}") from None
        return terms, link

    async def _receive(
        self, answer: Answer, link: _Link, sinks: Iterable[tuple[int, Callable[[Tensor], None]]]
    ) -> None:
        """Each sink takes a parcel of its size, on a thread."""
        for size, sink in sinks:
            sent = await answer.next(Parcel)
            async with contextlib.AsyncExitStack() as stack:
                async with asyncio.timeout(self._role.limit):
                    redeeming = link.transceiver.redeem(link.sender, sent.ticket, size)
                    parcel = await stack.enter_async_context(redeeming)
                await asyncio.to_thread(sink, parcel)
            await self._caller.ask(link.url, Receipt(sent.lease), Pulse, self._role.limit)
        await answer.next(Confirmation)

    async def pull(self, landing: Landing, peers: list[Peer], trace: Facts) -> None:
        """From the first of `peers` that delivers. Those that fail are taken off the list."""
        delivery = None
        try:
            while peers and not (delivery := await self._try(landing, peers[0], trace)):
                del peers[0]
        except (RevokedError, EngineError):
            pass  # The request or the engine has ended.
        except Exception:
            _log.exception("a transfer failed")
        finally:
            self._front.land(landing, delivery)

    async def _try(self, landing: Landing, peer: Peer, trace: Facts) -> Delivery | None:
        role, parcels, first = self._role, self._role.parcels, landing.first
        wanted = range(first, first + len(landing.blocks))
        progress = Progress(landing.request_id, peer.url, wanted, role.limit)
        noted: Attributes = {"kv.peer": peer.url}
        answer, began = None, time.monotonic()

        def write(blocks: Sequence[int], parcel: Tensor) -> None:
            with landing.held():
                parcels.unpack(blocks, parcel)
            progress.arrived += len(blocks)
            noted["kv.blocks"] = progress.arrived
            noted["kv.bytes"] = progress.arrived * parcels.block_bytes

        with landing.held():
            landing.timeline.enter("prefill.remote", noted)
        try:
            with role.counted():
                if not (link := await asyncio.shield(self.link(peer))):
                    raise ConnectionError(role.pairs[peer.url].reason)
                name = progress.transceiver = link.transceiver.name
                tokens, top = list(landing.tokens), landing.top
                call = Prefill(peer.instance, name, landing.request_id, tokens, first, top, trace)
                async with self._caller.call(peer.url, call, role.limit) as answer:
                    computed = await answer.next(Computed)
                    noted["others_prefill_seconds"] = computed.waited_seconds
                    noted = {"kv.peer": peer.url, "kv.transceiver": name, "kv.first_block": first}
                    with landing.held():
                        landing.timeline.enter("kv.transfer", noted)
                    parts = parcels.divide(landing.blocks)
                    sinks = ((len(p) * parcels.block_bytes, partial(write, p)) for p in parts)
                    await self._receive(answer, link, sinks)
        except OSError as error:
            silence = time.monotonic() - (answer.heard if answer else began)
            message, facts = progress.fault(error, silence)
            noted |= {"error": message, **{f"wait.{name}": fact for name, fact in facts.items()}}
            _log.warning("%s", message, extra={"fields": facts})
            if "kv.transceiver" in noted:  # Its connection may be broken for good.
                self._links.pop(peer.url, None)
            return None
        role.transfers.update(blocks=len(wanted), bytes=len(wanted) * parcels.block_bytes)
        return Delivery(computed.cached, computed.drafted, computed.scores)


class Prefillers:
    """The engine's `Source` for one prompt. Make it on the event loop."""

    def __init__(self, puller: Puller, peers: Sequence[Peer], trace: Facts) -> None:
        self._puller, self._peers, self._trace = puller, list(peers), trace
        self._loop = asyncio.get_running_loop()
        self._landing: Landing | None = None

    @property
    def busy(self) -> bool:
        return self._landing is not None and not self._landing.closed

    def fetch(self, landing: Landing) -> bool:
        if not self._peers or self._loop.is_closed():
            return False
        pulling = self._puller.pull(landing, self._peers, self._trace)
        landing.on_close = asyncio.run_coroutine_threadsafe(pulling, self._loop).cancel
        self._landing = landing
        return True
