"""The decode worker's side of a KV transfer: pulls a prompt's blocks from a prefill worker."""

import asyncio
import logging
import time
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from tailrace.engine.errors import EngineError
from tailrace.engine.kv.transfers import PendingTransfer, RevokedError, TransferResult
from tailrace.engine.transfer.progress import Progress
from tailrace.service.cluster.messages import (
    Computed,
    Peer,
    Prefill,
    PrefillImage,
    PrefillTerms,
    TraceContext,
)
from tailrace.service.cluster.pairing import Pairings
from tailrace.service.cluster.role import Role
from tailrace.service.cluster.rpc import RpcClient
from tailrace.service.generation.thread_client import ThreadClient
from tailrace.telemetry.records import Attributes

_log = logging.getLogger(__name__)


class KvReceiver:
    """Runs a decode worker's transfers, and reports each result to the engine."""

    def __init__(self, role: Role, engine_client: ThreadClient, rpc: RpcClient, port: int) -> None:
        self.pairings = Pairings(role, rpc, port)
        self._role, self._engine_client, self._rpc = role, engine_client, rpc

    async def pull(
        self,
        transfer: PendingTransfer,
        peers: list[Peer],
        trace: TraceContext,
        images: list[PrefillImage],
        terms: PrefillTerms,
    ) -> None:
        """Tries `peers` in order until one delivers. Peers that fail are removed from the list."""
        result = None
        try:
            given = trace, images, terms
            while peers and not (result := await self._try(transfer, peers[0], *given)):
                del peers[0]
        except (RevokedError, EngineError):
            pass  # The request or the engine has ended.
        except Exception:
            _log.exception("a transfer failed")
        finally:
            self._engine_client.finish_transfer(transfer, result)

    async def _try(
        self,
        transfer: PendingTransfer,
        peer: Peer,
        trace: TraceContext,
        images: list[PrefillImage],
        terms: PrefillTerms,
    ) -> TransferResult | None:
        role, buffers, first = self._role, self._role.buffers, transfer.first
        wanted = range(first, first + len(transfer.blocks))
        progress = Progress(transfer.request_id, peer.url, wanted, role.limit)
        noted: Attributes = {"kv.peer": peer.url}
        response, began = None, time.monotonic()

        def write(blocks: Sequence[int], payload: Tensor) -> None:
            with transfer.held():
                buffers.unpack(blocks, payload)
            progress.arrived += len(blocks)
            noted["kv.blocks"] = progress.arrived
            noted["kv.bytes"] = progress.arrived * buffers.block_bytes

        with transfer.held():
            transfer.timeline.enter("prefill.remote", noted)
        try:
            with role.counting_transfer():
                link = await self.pairings.link_to(peer)
                name = progress.transceiver = link.transceiver.name
                tokens, top = list(transfer.tokens), transfer.top
                prompt = tokens, first, top, trace, images, terms
                call = Prefill(link.peer.instance, name, transfer.request_id, *prompt)
                async with self._rpc.call(peer.url, call, role.limit) as response:
                    computed = await response.next(Computed)
                    noted["others_prefill_seconds"] = computed.waited_seconds
                    noted = {"kv.peer": peer.url, "kv.transceiver": name, "kv.first_block": first}
                    with transfer.held():
                        transfer.timeline.enter("kv.transfer", noted)
                    parts = buffers.divide(transfer.blocks)
                    sinks = ((len(p) * buffers.block_bytes, partial(write, p)) for p in parts)
                    await link.receive(response, sinks, role.limit)
        except OSError as error:
            silence = time.monotonic() - (response.last_frame_at if response else began)
            message, facts = progress.describe_failure(error, silence)
            noted |= {"error": message, **{f"wait.{name}": fact for name, fact in facts.items()}}
            _log.warning("%s", message, extra={"fields": facts})
            if "kv.transceiver" in noted:  # The transceiver's connection may be broken for good.
                self.pairings.invalidate(peer)
            return None
        role.transfers.update(blocks=len(wanted), bytes=len(wanted) * buffers.block_bytes)
        return TransferResult(computed.cached, computed.drafted, computed.scores)


class PrefillPeers:
    """The engine's `RemotePrefill` for one prompt. Create it on the event loop."""

    def __init__(
        self,
        receiver: KvReceiver,
        peers: Sequence[Peer],
        trace: TraceContext,
        images: list[PrefillImage],
        terms: PrefillTerms,
    ) -> None:
        self._receiver, self._peers, self._trace = receiver, list(peers), trace
        self._images, self._terms, self._loop = images, terms, asyncio.get_running_loop()
        self._transfer: PendingTransfer | None = None

    @property
    def busy(self) -> bool:
        return self._transfer is not None and not self._transfer.closed

    def fetch(self, transfer: PendingTransfer) -> bool:
        if not self._peers or self._loop.is_closed():
            return False
        pulling = self._receiver.pull(transfer, self._peers, self._trace, self._images, self._terms)
        transfer.on_close = asyncio.run_coroutine_threadsafe(pulling, self._loop).cancel
        self._transfer = transfer
        return True
