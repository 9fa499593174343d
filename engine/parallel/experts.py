"""Expert parallelism: dispatches tokens to their experts' ranks, and brings the results back."""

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
    """The arguments of `Kernels.mix`: a row for each (token, expert) pair sent to this rank."""

    out: Tensor  # [rows, hidden]
    x: Tensor  # [rows, hidden]
    choices: Tensor  # [rows, 1]: among the local experts
    weights: Tensor  # [rows, 1]: ones
    in_prompt: Tensor | None  # [rows]


def announcement_counters(
    own: Sequence[int], peers: Sequence[int], got: Mapping[int, Tensor]
) -> Counters:
    """Counters for a timeout while the ranks announce how many tokens they will send.

    No expert's total is known until every peer has announced its counts.
    """
    totals = {peer: int(got[peer].sum()) if peer in got else MISSING for peer in peers}
    if len(got) < len(peers):
        return Counters(MISSING, totals, [MISSING] * len(own))
    experts = (torch.tensor(own) + sum(got.values())).tolist()
    return Counters(sum(experts), totals, experts)


def delivery_counters(
    rank: int, table: Sequence[Sequence[int]], got: Mapping[int, Tensor]
) -> Counters:
    """Counters for a timeout while the announced tokens are being sent.

    `table` holds the announced counts, by rank and then by local expert. An expert is missing while
    any of its tokens are.
    """
    peers = {peer: sum(counts) for peer, counts in enumerate(table) if peer != rank}
    late = {peer: count for peer, count in peers.items() if peer not in got}
    experts = [
        MISSING if any(counts[peer] for peer in late) else sum(counts)
        for counts in zip(*table, strict=True)
    ]
    total = MISSING if late else sum(experts)
    return Counters(total, peers | dict.fromkeys(late, MISSING), experts, late)


class Dispatcher:
    """Runs the dispatch and combine of expert parallelism. All of a model's layers share one."""

    def __init__(self, group: Group, shape: ExpertShape) -> None:
        self._group, self._shape = group, shape
        self._owned = spans(shape.count, group.size)
        # The most rows that one token can send to one rank. A routing table may repeat an expert.
        self.fan_out = shape.active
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
        """Returns each chosen expert's output for this rank's tokens. [tokens, active, hidden]"""
        group, (_, active), hidden = self._group, choices.shape, self._shape.hidden
        with group.phases("expert.dispatch", layer=group.position.layer, tokens=len(x)) as noted:
            order = choices.flatten().argsort(stable=True)
            sizes, table = self._announce(choices)
            noted["tokens_per_expert"] = [sum(counts) for counts in zip(*table, strict=True)]
            recv_counts = [sum(counts) for counts in table]
            received = self.received_tokens(sum(recv_counts), in_prompt is not None)
            tokens, count = order // active, partial(delivery_counters, group.rank, table)
            torch.cat(
                self._all_to_all("dispatch", x[tokens], sizes, recv_counts, count), out=received.x
            )
            if in_prompt is not None and received.in_prompt is not None:
                marks = self._all_to_all("dispatch", in_prompt[tokens], sizes, recv_counts, count)
                torch.cat(marks, out=received.in_prompt)
        if len(received.x):
            experts = [
                e for counts in table for e, count in enumerate(counts) for _ in range(count)
            ]
            received.choices.copy_(torch.tensor(experts, dtype=torch.int32)[:, None])
            mix(received)
        with group.phases("expert.combine", layer=group.position.layer):
            results = x.new_empty(len(order), hidden)
            results[order] = torch.cat(
                self._all_to_all("combine", received.out, recv_counts, sizes)
            )
        return results.view(len(x), active, hidden)

    def _announce(self, choices: Tensor) -> tuple[list[int], list[list[int]]]:
        """Exchanges token counts with the peers.

        Returns how many rows this rank sends to each rank, and how many each rank sends to each of
        this rank's experts.
        """
        group, owned = self._group, self._owned
        counts = torch.bincount(choices.flatten(), minlength=self._shape.count).int()
        listed = counts.tolist()
        by_rank = [listed[scaled(span)] for span in owned]
        own = by_rank[group.rank]
        sent = {peer: counts[scaled(owned[peer])] for peer in group.peers}
        shapes = dict.fromkeys(group.peers, (len(own),))
        count = partial(announcement_counters, own, group.peers)
        announced = group.data.exchange("dispatch", torch.int32, sent, shapes, count)
        table = [
            announced[rank].tolist() if rank in announced else own for rank in range(group.size)
        ]
        return [sum(counts) for counts in by_rank], table

    def _all_to_all(
        self,
        operation: Operation,
        rows: Tensor,
        send_counts: list[int],
        recv_counts: list[int],
        count: Count | None = None,
    ) -> list[Tensor]:
        """Splits `rows` among the ranks, and returns the rows received from each rank."""
        group, parts = self._group, torch.split(rows, send_counts)
        sent = {peer: parts[peer] for peer in group.peers}
        shapes = {peer: (recv_counts[peer], *rows.shape[1:]) for peer in group.peers}
        got = group.data.exchange(operation, rows.dtype, sent, shapes, count)
        got[group.rank] = parts[group.rank]
        return [got[rank] for rank in range(group.size)]
