"""Parcels by one-sided reads, through NVIDIA's NIXL. Only `open_agent` imports the library."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator
from typing import Any

import torch
from torch import Tensor

from tailrace.engine.errors import StartupError, one_line
from tailrace.engine.transfer.transceivers import Ticket

_BUFFERS = 8  # Transfers that a sender has under way.
_POLL_SECONDS = 0.001


def open_agent() -> Any:
    """Raises StartupError with the obstacle."""
    try:
        import nixl

        (log := logging.getLogger("nixl")).handlers.clear()  # It brings one of its own.
        log.propagate = True
        log.setLevel(logging.WARNING)
        # Its own progress thread would spin on a core, even when idle.
        strict = nixl.nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT
        config = nixl.nixl_agent_config(enable_prog_thread=False, sync_mode=strict)
        agent = nixl.nixl_agent(f"tailrace-{secrets.token_hex(8)}", config)
    except ModuleNotFoundError:
        raise StartupError("NIXL is not installed (it is the extra `nixl`)") from None
    except Exception as error:  # The bindings have a class for each status.
        raise StartupError(f"NIXL can't start: {one_line(error)}") from None
    if "UCX" not in agent.backends:
        raise StartupError("NIXL has no UCX plugin")
    return agent


class Nixl:
    name = "nixl"

    def __init__(self, agent: Any, largest: int, device: torch.device, sends: bool) -> None:
        """A card lists the sender's buffers, so they are all made here."""
        self._agent, self._largest, self._device = agent, largest, device
        try:
            self._free = [self._buffer() for _ in range(_BUFFERS if sends else 1)]
            self.card: bytes = agent.get_agent_metadata()
        except Exception as error:
            raise StartupError(f"NIXL can't use {device.type} memory: {one_line(error)}") from None
        self._room = asyncio.Semaphore(_BUFFERS)
        self._late: list[tuple[Any, Tensor]] = []

    def _buffer(self) -> Tensor:
        buffer = torch.empty(self._largest, dtype=torch.uint8, device=self._device)
        self._agent.register_memory(buffer)
        return buffer

    @contextlib.asynccontextmanager
    async def lend(self) -> AsyncIterator[Tensor]:
        async def serve_reads() -> None:
            while True:  # Over TCP, a read needs the sender's help.
                self._agent.get_new_notifs()
                await asyncio.sleep(_POLL_SECONDS)

        async with self._room:
            buffer, serving = self._free.pop(), asyncio.create_task(serve_reads())
            try:
                yield buffer
            finally:
                serving.cancel()
                self._free.append(buffer)

    def ticket(self, payload: Tensor) -> Ticket:
        return f"{payload.data_ptr()} {max(0, payload.get_device())}".encode()

    def meet(self, card: bytes) -> str:
        try:
            return bytes(self._agent.add_remote_agent(card)).decode()
        except Exception as error:
            raise ConnectionError(f"NIXL can't connect: {one_line(error)}") from None

    def forget(self, sender: str) -> None:
        with contextlib.suppress(Exception):  # It drops one by itself on finding it gone.
            self._agent.remove_remote_agent(sender)

    @contextlib.asynccontextmanager
    async def redeem(self, sender: str, ticket: Ticket, size: int) -> AsyncIterator[Tensor]:
        self._reclaim()
        agent, handle = self._agent, None
        buffer = self._free.pop() if self._free else self._buffer()
        try:
            try:
                address, device = map(int, bytes(ticket).split())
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
            self._late.append((handle, buffer))
            self._reclaim()

    def _reclaim(self) -> None:
        """A read can't be called off: it writes to its buffer whenever the sender wakes."""
        late, self._late = self._late, []
        for handle, buffer in late:
            with contextlib.suppress(Exception):  # A read that has failed raises.
                if handle and self._agent.check_xfer_state(handle) == "PROC":
                    self._late.append((handle, buffer))
                    continue
            self._free.append(buffer)
