"""Moves KV blocks by one-sided reads, through NVIDIA's NIXL. Only `open_agent` imports it."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator
from typing import Any

import torch
from torch import Tensor

from tailrace.engine.errors import StartupError, one_line
from tailrace.engine.transfer.transceivers import Descriptor

_BUFFERS = 8  # The most transfers that a sender can have under way.
_POLL_SECONDS = 0.001


def open_agent() -> Any:
    """Starts a NIXL agent, or raises StartupError with the reason that it can't."""
    try:
        import nixl

        (log := logging.getLogger("nixl")).handlers.clear()  # NIXL installs its own handler.
        log.propagate = True
        log.setLevel(logging.WARNING)
        # NIXL's progress thread would spin on a core, even when idle.
        strict = nixl.nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT
        config = nixl.nixl_agent_config(enable_prog_thread=False, sync_mode=strict)
        agent = nixl.nixl_agent(f"tailrace-{secrets.token_hex(8)}", config)
    except ModuleNotFoundError:
        raise StartupError("NIXL is not installed (it is the extra `nixl`)") from None
    except Exception as error:  # The bindings have an exception class for each status.
        raise StartupError(f"NIXL can't start: {one_line(error)}") from None
    if "UCX" not in agent.backends:
        raise StartupError("NIXL has no UCX plugin")
    return agent


class Nixl:
    """A `Transceiver` whose descriptor is an address, which the receiver reads remotely."""

    name = "nixl"

    def __init__(self, agent: Any, largest: int, device: torch.device, sends: bool) -> None:
        """A sender allocates all its buffers here, since `metadata` must list them."""
        self._agent, self._largest, self._device = agent, largest, device
        try:
            self._free = [self._buffer() for _ in range(_BUFFERS if sends else 1)]
            self.metadata: bytes = agent.get_agent_metadata()
        except Exception as error:
            raise StartupError(f"NIXL can't use {device.type} memory: {one_line(error)}") from None
        self._free_count = asyncio.Semaphore(_BUFFERS)
        self._unfinished: list[tuple[Any, Tensor]] = []

    def _buffer(self) -> Tensor:
        buffer = torch.empty(self._largest, dtype=torch.uint8, device=self._device)
        self._agent.register_memory(buffer)
        return buffer

    @contextlib.asynccontextmanager
    async def send_buffer(self) -> AsyncIterator[Tensor]:
        async def serve_reads() -> None:
            while True:  # Over TCP, a read advances only while the sender polls.
                self._agent.get_new_notifs()
                await asyncio.sleep(_POLL_SECONDS)

        async with self._free_count:
            buffer, serving = self._free.pop(), asyncio.create_task(serve_reads())
            try:
                yield buffer
            finally:
                serving.cancel()
                self._free.append(buffer)

    def describe(self, payload: Tensor) -> Descriptor:
        return f"{payload.data_ptr()} {max(0, payload.get_device())}".encode()

    def connect(self, metadata: bytes) -> str:
        try:
            return bytes(self._agent.add_remote_agent(metadata)).decode()
        except Exception as error:
            raise ConnectionError(f"NIXL can't connect: {one_line(error)}") from None

    def disconnect(self, sender: str) -> None:
        with contextlib.suppress(Exception):  # NIXL itself removes an agent that it finds gone.
            self._agent.remove_remote_agent(sender)

    @contextlib.asynccontextmanager
    async def receive(
        self, sender: str, descriptor: Descriptor, size: int
    ) -> AsyncIterator[Tensor]:
        self._reclaim()
        agent, handle = self._agent, None
        buffer = self._free.pop() if self._free else self._buffer()
        try:
            try:
                address, device = map(int, bytes(descriptor).split())
                kind = "VRAM" if buffer.is_cuda else "DRAM"
                theirs = agent.get_xfer_descs([(address, size, device)], kind)
                ours = agent.get_xfer_descs(buffer[:size])
                handle = agent.initialize_xfer("READ", ours, theirs, sender)
                state = agent.transfer(handle)
                while state == "PROC":
                    await asyncio.sleep(_POLL_SECONDS)
                    state = agent.check_xfer_state(handle)
            except Exception as error:
                state = one_line(error)
            if state != "DONE":
                raise ConnectionError(f"NIXL's read failed: {state}")
            yield buffer[:size]
        finally:
            self._unfinished.append((handle, buffer))
            self._reclaim()

    def _reclaim(self) -> None:
        """Frees the buffers whose reads have ended.

        A read can't be cancelled: it writes to its buffer whenever a stalled sender resumes.
        """
        unfinished, self._unfinished = self._unfinished, []
        for handle, buffer in unfinished:
            with contextlib.suppress(Exception):  # A read that has failed raises.
                if handle and self._agent.check_xfer_state(handle) == "PROC":
                    self._unfinished.append((handle, buffer))
                    continue
            self._free.append(buffer)
