"""A worker's calls that concern its KV cache, which are answered in the engine's process."""

import contextlib
from collections.abc import AsyncIterator
from functools import partial
from typing import cast

import msgspec

from tailrace.engine.devices import torch_pool_idle
from tailrace.engine.errors import EngineError
from tailrace.service.cluster import messages
from tailrace.service.cluster.kv_receiver import KvReceiver
from tailrace.service.cluster.messages import Call, Frame, Probe, WorkerStatus
from tailrace.service.cluster.prefill_worker import Emit, PrefillWorker
from tailrace.service.cluster.role import Role
from tailrace.service.cluster.rpc import RpcClient
from tailrace.service.generation.model import LocalModel
from tailrace.service.http.state import ServerState
from tailrace.service.models import ServedModels, Write


async def emit_to(write: Write, frame: Frame) -> None:
    msgspec.msgpack.Encoder().encode_into(frame, data := bytearray(), messages.LENGTH_BYTES)
    size = len(data) - messages.LENGTH_BYTES
    data[: messages.LENGTH_BYTES] = size.to_bytes(messages.LENGTH_BYTES, "little")
    await write(cast(bytes, data))  # A copy of a payload would hold up the event loop.


async def answer_kv_call(call: Call, port: int, models: ServedModels, write: Write) -> None:
    await KvCalls.of(models.local_generator()).answer(call, partial(emit_to, write), port)


class KvCalls(Role):
    """A worker's role, with the handlers of its probes, pairings and transfers."""

    def __init__(self, state: ServerState) -> None:
        super().__init__(state.settings)
        self._state = state
        self._receiver: KvReceiver | None = None

    @staticmethod
    def of(model: LocalModel) -> "KvCalls":
        assert isinstance(model.role, KvCalls)
        return model.role

    def after_load(self, model: LocalModel) -> None:
        super().after_load(model)
        self._model, self._prefill_worker = model, PrefillWorker(self._state, model, self)

    @contextlib.asynccontextmanager
    async def lifespan(self, _: object = None) -> AsyncIterator[None]:
        """Surrounds the life of the event loop that answers the calls."""
        secret = self._state.settings.cluster_secret or ""
        async with contextlib.aclosing(RpcClient(secret)) as self._rpc:
            with torch_pool_idle():  # Blocks are copied to and from transfer buffers by torch ops.
                yield

    def receiver(self, port: int) -> KvReceiver:
        """A decode worker's. `port` is the one that it listens on."""
        if not self._receiver:
            self._receiver = KvReceiver(self, self._model.engine_client, self._rpc, port)
        return self._receiver

    async def answer(self, call: Call, emit: Emit, port: int) -> None:
        match call, self.name:
            case Probe(), _:
                if self.name == "decode":
                    self.receiver(port).pairings.update_peers(call)
                await emit(self._status())
            case messages.PairingOffer(), "prefill":
                await self._prefill_worker.pair(call, emit)
            case messages.Prefill(), "prefill":
                await self._prefill_worker.prefill(call, emit)
            case messages.Ack(), "prefill":
                await self._prefill_worker.ack(call, emit)
            case _:
                raise EngineError(f"it is a {self.name} worker")

    def _status(self) -> WorkerStatus:
        state, model = self._state, self._model
        status = WorkerStatus(self.name, self.instance, "draining" if state.draining else "ready")
        status.transceiver, status.pairs = self.setting, list(self.pairs.values())
        status.name, status.kernels = model.name, model.engine.kernels
        status.model, status.counts = self.reply_identity, model.engine.counts()
        try:
            state.check_live()
        except EngineError as error:
            status.state, status.reason = "failed", str(error)
        return status
