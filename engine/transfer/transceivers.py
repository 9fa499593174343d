"""What carries a parcel between two workers, and how the two choose it."""

import contextlib
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tailrace.engine.errors import StartupError
from tailrace.engine.settings import Resolved

Ticket = bytes | memoryview


class Transceiver(Protocol):
    """The sender fills a buffer and sends a ticket over HTTP, which the receiver redeems."""

    name: str
    card: bytes  # What a receiver must know of this sender.

    def lend(self) -> AbstractAsyncContextManager[Tensor]:
        """A buffer for one parcel at a time, which a receiver can reach."""

    def ticket(self, payload: Tensor) -> Ticket: ...

    def meet(self, card: bytes) -> str:
        """The sender's name, for `redeem`."""

    def forget(self, sender: str) -> None: ...

    def redeem(self, sender: str, ticket: Ticket, size: int) -> AbstractAsyncContextManager[Tensor]:
        """The parcel. It has no deadline of its own, and raises ConnectionError."""


class Http:
    """The ticket is the parcel."""

    name, card = "http", b""

    def __init__(self, largest: int) -> None:
        self._largest = largest

    @contextlib.asynccontextmanager
    async def lend(self) -> AsyncIterator[Tensor]:
        yield torch.empty(self._largest, dtype=torch.uint8)

    def ticket(self, payload: Tensor) -> Ticket:
        return payload.numpy().data

    def meet(self, card: bytes) -> str:
        return ""

    def forget(self, sender: str) -> None:
        """It keeps nothing."""

    @contextlib.asynccontextmanager
    async def redeem(self, sender: str, ticket: Ticket, size: int) -> AsyncIterator[Tensor]:
        if len(ticket) != size:
            raise ConnectionError(f"a parcel has {len(ticket)} bytes, not {size}")
        yield torch.frombuffer(bytearray(ticket), dtype=torch.uint8)


class Side(NamedTuple):
    role: str
    setting: str  # Its --kv-transceiver.
    obstacle: str | None = None  # Why it can't use NIXL.


def choose(family: str, preferred: str | None, *sides: Side) -> Resolved:
    """Raises StartupError if an explicit value can't work."""
    explicit = {side.setting: side.role for side in sides if side.setting != "auto"}
    obstacle = next((f"on the {s.role} worker, {s.obstacle}" for s in sides if s.obstacle), None)
    if len(explicit) > 1:
        both = " but ".join(f"{name} on the {role} worker" for name, role in explicit.items())
        raise StartupError(f"--kv-transceiver is {both}")
    for name, role in explicit.items():
        if name == "nixl" and obstacle:
            raise StartupError(f"--kv-transceiver nixl can't work: {obstacle}")
        return Resolved(name, f"set on the {role} worker")
    if not preferred:
        return Resolved("http", f"the {family} family has no preference")
    if obstacle:
        return Resolved("http", f"the {family} family prefers {preferred}, but {obstacle}")
    return Resolved(preferred, f"the {family} family prefers it")
