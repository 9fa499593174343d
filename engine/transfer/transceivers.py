"""Transceivers, which carry KV blocks between two workers, and how a pair chooses one."""

import contextlib
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tailrace.engine.errors import StartupError
from tailrace.engine.settings import Resolved

Descriptor = bytes | memoryview  # What a receiver needs in order to get one payload.


class Transceiver(Protocol):
    """Moves payloads of packed KV blocks from a prefill worker to a decode worker.

    The sender fills a buffer and sends its descriptor over HTTP. The receiver passes that
    descriptor to `receive`.
    """

    name: str
    metadata: bytes  # What a receiver needs in order to connect to this sender.

    def send_buffer(self) -> AbstractAsyncContextManager[Tensor]:
        """Reserves a buffer that a receiver can reach. It holds one payload at a time."""

    def describe(self, payload: Tensor) -> Descriptor:
        """Returns the descriptor of a payload that lies in a send buffer."""

    def connect(self, metadata: bytes) -> str:
        """Connects to a sender, and returns its name for `receive` and `disconnect`."""

    def disconnect(self, sender: str) -> None: ...

    def receive(
        self, sender: str, descriptor: Descriptor, size: int
    ) -> AbstractAsyncContextManager[Tensor]:
        """Yields the payload, or raises ConnectionError. The caller must set the deadline."""


class Http:
    """A `Transceiver` whose descriptor is the payload itself, sent in the HTTP response."""

    name, metadata = "http", b""

    def __init__(self, largest: int) -> None:
        self._largest = largest

    @contextlib.asynccontextmanager
    async def send_buffer(self) -> AsyncIterator[Tensor]:
        yield torch.empty(self._largest, dtype=torch.uint8)

    def describe(self, payload: Tensor) -> Descriptor:
        return payload.numpy().data

    def connect(self, metadata: bytes) -> str:
        return ""

    def disconnect(self, sender: str) -> None:
        """There is no connection to close."""

    @contextlib.asynccontextmanager
    async def receive(
        self, sender: str, descriptor: Descriptor, size: int
    ) -> AsyncIterator[Tensor]:
        if len(descriptor) != size:
            raise ConnectionError(f"a payload has {len(descriptor)} bytes, not {size}")
        yield torch.frombuffer(bytearray(descriptor), dtype=torch.uint8)


class TransceiverConfig(NamedTuple):
    """One worker's input to the choice of a transceiver."""

    role: str
    setting: str  # The worker's --kv-transceiver.
    nixl_error: str | None = None  # Why the worker can't use NIXL, if it can't.


def choose(family: str, preferred: str | None, *configs: TransceiverConfig) -> Resolved:
    """Picks the workers' transceiver. Raises StartupError if an explicit setting can't work."""
    explicit = {config.setting: config.role for config in configs if config.setting != "auto"}
    nixl_error = next(
        (f"on the {s.role} worker, {s.nixl_error}" for s in configs if s.nixl_error), None
    )
    if len(explicit) > 1:
        both = " but ".join(f"{name} on the {role} worker" for name, role in explicit.items())
        raise StartupError(f"--kv-transceiver is {both}")
    for name, role in explicit.items():
        if name == "nixl" and nixl_error:
            raise StartupError(f"--kv-transceiver nixl can't work: {nixl_error}")
        return Resolved(name, f"set on the {role} worker")
    if not preferred:
        return Resolved("http", f"the {family} family has no preference")
    if nixl_error:
        return Resolved("http", f"the {family} family prefers {preferred}, but {nixl_error}")
    return Resolved(preferred, f"the {family} family prefers it")
