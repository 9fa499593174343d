"""What rank 0 tells the others to do, and what they tell it meanwhile."""

import io
import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tailrace.engine import plan
from tailrace.engine.parallel.group import Group
from tailrace.engine.plan import DraftPlan, Move, StepPlan
from tailrace.engine.sampling.params import Sampling
from tailrace.telemetry.records import SpanIds

_FIRST, _PIECE = 2048, 1 << 20  # Bytes in an order's first message, and in each later one.
_LENGTH = 8

Work = StepPlan | DraftPlan | Move


@dataclass(frozen=True, slots=True)
class Command:
    """Without work, it only shows that rank 0 is there."""

    number: int
    work: Work | None = None
    graph: str | None = None  # That rank 0 replays for the step.
    parent: SpanIds | None = None  # Of the work's spans.
    kept: int | None = None  # The latest step that gets spans.
    stop: bool = False


class Status(NamedTuple):
    expects: int  # The order's number.
    sampled: int  # A checksum of the latest step's tokens.
    wants_to_stop: int


_KINDS = (
    Command,
    SpanIds,
    Sampling,
    StepPlan,
    DraftPlan,
    Move,
    plan.Feed,
    plan.Entry,
    plan.Targets,
)
_KNOWN = {(k.__module__, k.__name__): k for k in (*_KINDS, plan.Admission, plan.Grant, plan.Mask)}


class _PlainData(pickle.Unpickler):
    """The ranks' ports take no key, so an order must not be able to name any other code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _KNOWN:
            raise pickle.UnpicklingError(f"an order can't hold a {module}.{name}")
        return _KNOWN[module, name]


def decode(content: bytes) -> Command:
    command: Command = _PlainData(io.BytesIO(content)).load()
    return command


class CommandChannel:
    def __init__(self, group: Group) -> None:
        self._channel, self._peers = group.commands, group.peers
        self._channel.reserve(_PIECE)

    def give(self, command: Command) -> dict[int, Status]:
        content = pickle.dumps(command, pickle.HIGHEST_PROTOCOL)
        framed = (len(content).to_bytes(_LENGTH, "little") + content).ljust(_FIRST, b"\0")
        whole = torch.frombuffer(bytearray(framed), dtype=torch.uint8)
        shapes = dict.fromkeys(self._peers, (8 * len(Status._fields),))
        replies = self._channel.exchange("step", torch.uint8, self._to_all(whole[:_FIRST]), shapes)
        statuses = {peer: Status(*r.view(torch.int64).tolist()) for peer, r in replies.items()}
        for start in range(_FIRST, len(whole), _PIECE):
            self._channel.exchange("step", torch.uint8, self._to_all(whole[start:][:_PIECE]), {})
        return statuses

    def take(self, status: Status, grace: float) -> Command:
        sent = {0: torch.tensor(status).view(torch.uint8)}
        first = self._channel.exchange("step", torch.uint8, sent, {0: (_FIRST,)}, grace=grace)[0]
        framed = bytearray(first.numpy())
        end = _LENGTH + int.from_bytes(framed[:_LENGTH], "little")
        while (left := end - len(framed)) > 0:
            piece = self._channel.exchange("step", torch.uint8, {}, {0: (min(left, _PIECE),)})[0]
            framed.extend(piece.numpy().data)
        return decode(bytes(framed[_LENGTH:end]))

    def _to_all(self, message: Tensor) -> dict[int, Tensor]:
        return dict.fromkeys(self._peers, message)
