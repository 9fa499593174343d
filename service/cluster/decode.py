"""A decode worker's side: it pulls a prompt's blocks from the first prefill worker that can."""

import asyncio
import logging
import time
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from tailrace.engine.errors import EngineError
from tailrace.engine.transfer.faults import Progress
from tailrace.engine.transfer.holds import Delivery, Landing, RevokedError
from tailrace.service.cluster.calls import Caller
from tailrace.service.cluster.links import Links
from tailrace.service.cluster.messages import (
    Computed,
    Facts,
    Peer,
    Prefill,
)
from tailrace.service.cluster.role import Role
from tailrace.service.front import Front
from tailrace.telemetry.records import Attributes

_log = logging.getLogger(__name__)


class Puller:
    def __init__(self, role: Role, front: Front, caller: Caller, port: int) -> None:
        self.links = Links(role, caller, port)
        self._role, self._front, self._caller = role, front, caller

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
                link = await self.links.to(peer)
                name = progress.transceiver = link.transceiver.name
                tokens, top = list(landing.tokens), landing.top
                call = Prefill(
                    link.peer.instance, name, landing.request_id, tokens, first, top, trace
                )
                async with self._caller.call(peer.url, call, role.limit) as answer:
                    computed = await answer.next(Computed)
                    noted["others_prefill_seconds"] = computed.waited_seconds
                    noted = {"kv.peer": peer.url, "kv.transceiver": name, "kv.first_block": first}
                    with landing.held():
                        landing.timeline.enter("kv.transfer", noted)
                    parts = parcels.divide(landing.blocks)
                    sinks = ((len(p) * parcels.block_bytes, partial(write, p)) for p in parts)
                    await link.receive(answer, sinks, role.limit)
        except OSError as error:
            silence = time.monotonic() - (answer.heard if answer else began)
            message, facts = progress.fault(error, silence)
            noted |= {"error": message, **{f"wait.{name}": fact for name, fact in facts.items()}}
            _log.warning("%s", message, extra={"fields": facts})
            if "kv.transceiver" in noted:  # Its connection may be broken for good.
                self.links.doubt(peer)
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
