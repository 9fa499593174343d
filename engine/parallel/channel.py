"""Messages between this rank and each peer, in buffers that are allocated once.

A message ends in a flag, which the receiver sets to MISSING beforehand and the message overwrites.
So when a wait fails, the buffers themselves show whose messages arrived whole.
"""

import functools
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.engine.parallel.rendezvous import START_SECONDS, Rendezvous
from tailrace.engine.parallel.timeouts import (
    MISSING,
    Counters,
    Operation,
    Wait,
    connection_closed,
    timed_out,
)
from tailrace.engine.parallel.transport import PeerClosedError, PeerTimeoutError, Transport

Count = Callable[[Mapping[int, Tensor]], Counters]
"""Builds a timeout's counters from the messages that did arrive, keyed by peer."""

_FLAG = 4


@dataclass(slots=True)
class Position:
    """A rank's current step, layer and time limit, which its errors report."""

    limit: float = START_SECONDS
    step: int | None = None
    layer: int | None = None
    local_experts: int = 0


def source_line(frame: FrameType) -> str:
    return f"{frame.f_globals['__name__'].replace('.', '/')}.py:{frame.f_lineno}"


class _Slot(NamedTuple):
    message: Tensor
    payload: Tensor
    flag: Tensor


def _slot(buffers: Tensor, side: int, peer: int, shape: Sequence[int], dtype: torch.dtype) -> _Slot:
    size = math.prod(shape) * dtype.itemsize
    end = size + -size % _FLAG
    if end + _FLAG > buffers.shape[2]:
        raise ValueError(f"a message of {size} bytes is above the {buffers.shape[2]} reserved")
    message = buffers[side, peer, : end + _FLAG]
    return _Slot(message, message[:size].view(dtype).view(shape), message[end:].view(torch.int32))


class Channel:
    """Exchanges tensors with peers over one transport. A timeout names the peers that were late."""

    def __init__(self, transport: Transport, rendezvous: Rendezvous, position: Position) -> None:
        self.transport, self._rendezvous, self._position = transport, rendezvous, position
        self.capacity = 0

    def reserve(self, size: int) -> None:
        """Makes room for messages of up to `size` bytes."""
        if size > self.capacity:
            shape = 2, self._rendezvous.size, size + -size % 16 + 16
            buffers = torch.empty(shape, dtype=torch.uint8, device=self.transport.device)
            self._slot = functools.lru_cache(4096)(functools.partial(_slot, buffers))
            self.capacity = size

    def exchange(
        self,
        operation: Operation,
        dtype: torch.dtype,
        sent: Mapping[int, Tensor],
        shapes: Mapping[int, tuple[int, ...]],
        count: Count | None = None,
        grace: float = 0,
    ) -> dict[int, Tensor]:
        """Sends `sent` and receives tensors of `shapes`, both keyed by peer.

        The returned tensors are valid until the next exchange. `grace` seconds are added to the
        time limit.
        """
        outgoing = {}
        for peer, tensor in sent.items():
            outgoing[peer], payload, flag = self._slot(0, peer, tensor.shape, dtype)
            payload.copy_(tensor)
            flag.zero_()
        slots = {peer: self._slot(1, peer, shape, dtype) for peer, shape in shapes.items()}
        for slot in slots.values():
            slot.flag.fill_(MISSING)
        incoming = {peer: slot.message for peer, slot in slots.items()}
        start, at = time.monotonic(), self._position
        try:
            self.transport.transfer(outgoing, incoming, at.limit + grace)
        except (PeerTimeoutError, PeerClosedError) as failure:
            source, seconds = source_line(sys._getframe(1)), time.monotonic() - start
            where = self._rendezvous.rank, at.step, at.layer, at.local_experts
            wait = Wait(operation, source, round(seconds, 3), at.limit + grace, *where)
            if isinstance(failure, PeerClosedError):
                raise connection_closed(wait, failure.peer, self._rendezvous.reported()) from None
            raise timed_out(wait, self._read(slots, count), failure.sending_to) from None
        return {peer: slot.payload for peer, slot in slots.items()}

    def _read(self, slots: Mapping[int, _Slot], count: Count | None) -> Counters:
        """Counts what has arrived.

        Each flag is read once, and a payload no longer changes once its flag is set.
        """
        peek = self.transport.peek
        arrived = {p: peek(slot.payload) for p, slot in slots.items() if peek(slot.flag) != MISSING}
        if count:
            return count(arrived)
        peers = {peer: len(arrived[peer]) if peer in arrived else MISSING for peer in slots}
        return Counters(MISSING if MISSING in peers.values() else sum(peers.values()), peers)
