"""Pairs a decode worker with prefill workers, and receives payloads over the resulting links."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from torch import Tensor

from tailrace.engine.errors import one_line
from tailrace.engine.transfer.transceivers import Transceiver, TransceiverConfig
from tailrace.service.cluster.messages import (
    Ack,
    BlockPayload,
    Confirmation,
    Heartbeat,
    Pair,
    PairingOffer,
    PairingTerms,
    Peer,
    Probe,
    WorkerStatus,
)
from tailrace.service.cluster.role import Role
from tailrace.service.cluster.rpc import RpcClient, RpcResponse

_log = logging.getLogger(__name__)
_TRIAL_SECONDS = 5  # Less than the time that a router waits at startup.
_RETRIAL_SECONDS = 10  # The wait before a failed trial is repeated. It doubles each time.


class _TrialError(ConnectionError):
    """The two workers can talk over HTTP, but a trial transfer over their transceiver failed."""


@dataclass(frozen=True, slots=True)
class Link:
    """A working connection to one prefill worker, over the transceiver that the pair chose."""

    peer: Peer
    rpc: RpcClient
    transceiver: Transceiver
    sender: str

    async def receive(
        self,
        response: RpcResponse,
        sinks: Iterable[tuple[int, Callable[[Tensor], None]]],
        limit: float,
    ) -> None:
        """Receives a payload for each (size, sink), and calls the sink with it on a thread."""
        for size, sink in sinks:
            sent = await response.next(BlockPayload)
            async with contextlib.AsyncExitStack() as stack:
                async with asyncio.timeout(limit):
                    receiving = self.transceiver.receive(self.sender, sent.descriptor, size)
                    payload = await stack.enter_async_context(receiving)
                await asyncio.to_thread(sink, payload)
            await self.rpc.ask(self.peer.url, Ack(sent.lease), Heartbeat, limit)
        await response.next(Confirmation)


@dataclass(slots=True)
class _Pairing:
    """The state of pairing with one prefill worker."""

    peer: Peer
    attempt: asyncio.Task[None] | None = None
    link: Link | None = None
    settled: bool = False  # An attempt has ended, with or without a link.
    due: float = 0  # The monotonic time at which to pair again.
    backoff: float = field(default_factory=lambda: _RETRIAL_SECONDS)


class Pairings:
    """A decode worker's links to prefill workers.

    It pairs in the background, as it learns of them.
    """

    def __init__(self, role: Role, rpc: RpcClient, port: int) -> None:
        self._role, self._rpc = role, rpc
        self._self = Peer(f"{socket.gethostname()}:{port}", role.instance)
        self._pairings: dict[str, _Pairing] = {}
        self._dropped: set[str] = set()

    def update_peers(self, probe: Probe) -> None:
        """Starts to pair with the probe's prefill workers, and notes those that were dropped.

        A probe is more recent than the list of peers in a request that has waited in the queue.
        """
        self._dropped = (self._dropped | {*probe.dropped}) - {peer.url for peer in probe.prefill}
        for peer in probe.prefill:
            if (old := self._pairings.get(peer.url)) and old.peer != peer:
                del self._pairings[peer.url]
                if old.link:
                    old.link.transceiver.disconnect(old.link.sender)
            self._begin(peer)

    async def link_to(self, peer: Peer) -> Link:
        """Waits for the pairing with `peer`. Raises ConnectionError if there is no link."""
        if peer.url in self._dropped:
            raise ConnectionError("the router has dropped it")
        if not (pairing := self._begin(peer)).settled and pairing.attempt:
            await asyncio.shield(pairing.attempt)
        if not pairing.link:
            raise ConnectionError(self._role.pairs[peer.url].reason)
        return pairing.link

    def invalidate(self, peer: Peer) -> None:
        """Makes the two workers pair again before their next transfer."""
        if pairing := self._pairings.get(peer.url):
            pairing.settled, pairing.due = False, 0

    def _begin(self, peer: Peer) -> _Pairing:
        pairing = self._pairings.setdefault(peer.url, _Pairing(peer))
        if time.monotonic() >= pairing.due and (not pairing.attempt or pairing.attempt.done()):
            pairing.attempt = asyncio.create_task(self._pair(pairing))
            pairing.attempt.add_done_callback(lambda done: done.cancelled() or done.exception())
        return pairing

    async def _pair(self, pairing: _Pairing) -> None:
        role, url, due = self._role, pairing.peer.url, float("inf")
        status = await self._rpc.ask(url, Probe(), WorkerStatus, role.limit)
        peer = Peer(url, status.instance)
        config = await asyncio.to_thread(
            role.transceiver_config, TransceiverConfig("prefill", status.transceiver)
        )
        try:
            terms, link = await self._offer(peer, config)
        except _TrialError as error:
            terms, link = await self._offer(peer, config._replace(nixl_error=str(error)))
            due, pairing.backoff = time.monotonic() + pairing.backoff, 2 * pairing.backoff
        if (pair := Pair(peer, terms.transceiver, terms.reason)) != role.pairs.get(url):
            fields = {"peer": url, "transceiver": terms.transceiver, "reason": terms.reason}
            level, text = (logging.INFO, "paired") if link else (logging.WARNING, "can't pair")
            _log.log(level, text, extra={"fields": fields})
        role.pairs[url] = pair
        pairing.peer, pairing.link, pairing.settled, pairing.due = peer, link, True, due

    async def _offer(
        self, peer: Peer, config: TransceiverConfig
    ) -> tuple[PairingTerms, Link | None]:
        role, received = self._role, bytearray()
        offer = PairingOffer(self._self, role.kv_identity, config.setting, config.nixl_error)
        async with self._rpc.call(peer.url, offer, role.limit) as response:
            if not (terms := await response.next(PairingTerms)).transceiver:
                return terms, None
            transceiver = role.transceivers[terms.transceiver]
            try:
                link = Link(peer, self._rpc, transceiver, transceiver.connect(terms.metadata))
                sink = len(terms.trial), lambda payload: received.extend(payload.tolist())
                await link.receive(response, [sink], min(role.limit, _TRIAL_SECONDS))
                if received != terms.trial:
                    raise ConnectionError("other bytes arrived")
            except OSError as error:
                raise _TrialError(f"a trial transfer failed: {one_line(error)}") from None
        return terms, link
