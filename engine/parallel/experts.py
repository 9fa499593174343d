"""Takes each of a token's choices to the rank that owns the expert, and brings the result back."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.engine.models.shard import scaled, spans
from tailrace.engine.parallel.channel import Count
from tailrace.engine.parallel.group import Group
from tailrace.engine.parallel.timeouts import MISSING, Counters, Operation
from tailrace.kernels.interface import ExpertShape


class ReceivedTokens(NamedTuple):
    """A row for each choice that has come to this rank, as `Kernels.mix` takes them."""

    out: Tensor  # [rows, hidden]
    x: Tensor  # [rows, hidden]
    choices: Tensor  # [rows, 1]: among the local experts
    weights: Tensor  # [rows, 1]: ones
    in_prompt: Tensor | None  # [rows]


def announcements(own: Sequence[int], peers: Sequence[int], got: Mapping[int, Tensor]) -> Counters:
    """No expert's count is known until every peer has announced its own."""
    totals = {peer: int(got[peer].sum()) if peer in got else MISSING for peer in peers}
    if len(got) < len(peers):
        return Counters(MISSING, totals, [MISSING] * len(own))
    experts = (torch.tensor(own) + sum(got.values())).tolist()
    return Counters(sum(experts), totals, experts)


def deliveries(rank: int, table: Sequence[Sequence[int]], got: Mapping[int, Tensor]) -> Counters:
    """`table` is what each rank announced. An expert is missing while any of its tokens are."""
    peers = {peer: sum(counts) for peer, counts in enumerate(table) if peer != rank}
    late = {peer: count for peer, count in peers.items() if peer not in got}
    experts = [
        MISSING if any(counts[peer] for peer in late) else sum(counts)
        for counts in zip(*table, strict=True)
    ]
    total = MISSING if late else sum(experts)
    return Counters(total, peers | dict.fromkeys(late, MISSING), experts, late)


class Dispatcher:
    """For all the layers of a model."""

    def __init__(self, group: Group, shape: ExpertShape) -> None:
        self._group, self._shape = group, shape
        self._owned = spans(shape.count, group.size)
        self.fan_out = min(shape.active, len(self._owned[0]))  # One token's most rows on a rank.
        group.position.local_experts = len(self._owned[group.rank])

    def reserve(self, tokens: int, like: Tensor) -> None:
        group, rows, hidden = self._group, tokens * self.fan_out, self._shape.hidden
        most = -(-tokens // group.size) * self.fan_out * hidden * like.itemsize
        group.data.reserve(max(most, 4 * self._shape.count))
        integers = partial(like.new_zeros, dtype=torch.int32)
        self._buffers = ReceivedTokens(
            like.new_zeros(rows, hidden),
            like.new_zeros(rows, hidden),
            integers(rows, 1),
            like.new_ones(rows, 1, dtype=torch.float32),
            integers(rows),
        )

    def received_tokens(self, rows: int, marked: bool) -> ReceivedTokens:
        out, x, choices, weights, marks = (buffer[:rows] for buffer in self._buffers)  # type: ignore[index]
        return ReceivedTokens(out, x, choices, weights, marks if marked else None)

    def run(
        self,
        x: Tensor,
        choices: Tensor,
        in_prompt: Tensor | None,
        mix: Callable[[ReceivedTokens], None],
    ) -> Tensor:
        """For this rank's tokens, each chosen expert's result. [tokens, active, hidden]"""
        group, (_, active), hidden = self._group, choices.shape, self._shape.hidden
        with group.phases("expert.dispatch", layer=group.position.layer, tokens=len(x)) as noted:
            command = choices.flatten().argsort(stable=True)
            sizes, table = self._announce(choices)
            noted["tokens_per_expert"] = [sum(counts) for counts in zip(*table, strict=True)]
            coming = [sum(counts) for counts in table]
            here = self.received_tokens(sum(coming), in_prompt is not None)
            tokens, count = command // active, partial(deliveries, group.rank, table)
            torch.cat(self._trade("dispatch", x[tokens], sizes, coming, count), out=here.x)
            if in_prompt is not None and here.in_prompt is not None:
                marks = self._trade("dispatch", in_prompt[tokens], sizes, coming, count)
                torch.cat(marks, out=here.in_prompt)
        if len(here.x):
            experts = [
                e for counts in table for e, count in enumerate(counts) for _ in range(count)
            ]
            here.choices.copy_(torch.tensor(experts, dtype=torch.int32)[:, None])
            mix(here)
        with group.phases("expert.combine", layer=group.position.layer):
            results = x.new_empty(len(command), hidden)
            results[command] = torch.cat(self._trade("combine", here.out, coming, sizes))
        return results.view(len(x), active, hidden)

    def _announce(self, choices: Tensor) -> tuple[list[int], list[list[int]]]:
        """The rows that go to each rank, and those that each has for each local expert."""
        group, owned = self._group, self._owned
        counts = torch.bincount(choices.flatten(), minlength=self._shape.count).int()
        listed = counts.tolist()
        by_rank = [listed[scaled(span)] for span in owned]
        own = by_rank[group.rank]
        sent = {peer: counts[scaled(owned[peer])] for peer in group.peers}
        shapes, count = (
            dict.fromkeys(group.peers, (len(own),)),
            partial(announcements, own, group.peers),
        )
        heard = group.data.exchange("dispatch", torch.int32, sent, shapes, count)
        table = [heard[rank].tolist() if rank in heard else own for rank in range(group.size)]
        return [sum(counts) for counts in by_rank], table

    def _trade(
        self,
        operation: Operation,
        rows: Tensor,
        going: list[int],
        coming: list[int],
        count: Count | None = None,
    ) -> list[Tensor]:
        """Gives each rank its number of `rows`, and returns those from each."""
        group, parts = self._group, torch.split(rows, going)
        sent = {peer: parts[peer] for peer in group.peers}
        shapes = {peer: (coming[peer], *rows.shape[1:]) for peer in group.peers}
        got = group.data.exchange(operation, rows.dtype, sent, shapes, count)
        got[group.rank] = parts[group.rank]
        return [got[rank] for rank in range(group.size)]
