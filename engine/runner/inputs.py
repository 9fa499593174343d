"""The static buffers through which a step plan reaches the device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace.engine.models.rope import RopeTables
from tailrace.engine.plan import Admission, Feed, Mask, StepPlan
from tailrace.engine.runner.block_tables import BlockTables
from tailrace.kernels import expanded
from tailrace.kernels.interface import (
    BIASED,
    BLOCK_SIZE,
    LAST_TOKEN,
    PADDING_ROW,
    PENALIZED,
    Batch,
    Chunk,
    Kernels,
    Rows,
    Tables,
)


@dataclass(slots=True)
class Shape:
    """The sizes of a staged step, padding included. Picks are the tokens sampled after."""

    entries: int
    tokens: int
    picks: int
    tentative: bool = False  # A draft pass or verify step, whose samples may be dropped.
    prompts_marked: bool = False  # The step's prompt tokens are flagged in `Batch.in_prompt`.
    chunks: tuple[Chunk, ...] = ()


@cache
def _decode_fields(size: int) -> NDArray[numpy.int32]:
    """The tokens, rows, starts and picks of a decode step in which every entry is padding."""
    fields = [LAST_TOKEN] * size + [PADDING_ROW] * size + [*range(size + 1), *range(size)]
    return numpy.array(fields, numpy.int32)


def long_chunks(plan: StepPlan) -> tuple[Chunk, ...]:
    """The `Batch.chunks` of a step without drafts, whose entries have their positions."""
    chunks, first = [], 0
    for entry in plan.entries:
        if (length := len(entry.tokens) if entry.tokens else 1) >= expanded.SHORTEST_CHUNK:
            chunks.append(Chunk(first, length, entry.position))
        first += length
    return tuple(chunks)


class Inputs:
    """Holds the rows' state on the device, and stages each step into fixed buffers."""

    def __init__(
        self,
        kernels: Kernels[Any, Any],
        rows: int,
        tokens: int,
        blocks: int,
        vocab: int,
        drafts: int = 0,
        tables: int = 1,
        ropes: Sequence[RopeTables] = (),
    ) -> None:
        """Room for `rows` requests with `tables` of `blocks` each, and steps of up to `tokens`.

        The `ropes` are kept valid for every position that a row has been granted a block for.
        """

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=kernels.device)

        count = rows + 1  # With the padding row.
        self._block_tables = BlockTables(kernels, tables, count, blocks)
        self.state = Rows(
            lengths=zeros(count),
            last_tokens=zeros(count),
            block_table=self._block_tables.tables[0],
            temperatures=zeros(count, dtype=torch.float32),
            top_ks=zeros(count),
            top_ps=zeros(count, dtype=torch.float32),
            min_ps=zeros(count, dtype=torch.float32),
            streams=zeros(count, dtype=torch.int64),
            adjustments=zeros(count),
            penalties=zeros(count, 3, dtype=torch.float32),
            masked_until=zeros(count),
        )
        # The tables are never zeroed, so on a CPU they take no memory until a request uses them.
        empty = partial(torch.empty, dtype=torch.int32, device=kernels.device)
        self.tables = Tables(
            empty(count, vocab),
            empty(count, vocab, dtype=torch.float32),
            empty((1 + drafts) * count, -(-vocab // 32)),
        )
        self._vocab, self._drafts, self._ropes = vocab, drafts, ropes
        self._kernels = kernels
        # A batch's host-filled fields, end to end, so that one copy brings a whole step.
        self._staged = zeros(max(tokens + 3 * count, 5 * tokens + 1))
        self._derived = zeros(3, tokens)
        self._in_prompt = zeros(tokens)
        self._counting = torch.arange(tokens + 1, dtype=torch.int32, device=kernels.device)

    def clear(self) -> None:
        for name in Rows.__slots__:
            getattr(self.state, name).zero_()
        self._block_tables.clear()
        self._staged.zero_()
        self._derived.zero_()

    def stage(self, plan: StepPlan, padding: int = 0, sampled: bool = True) -> Shape:
        """Uploads the plan and `padding` more tokens.

        If `sampled`, each padding token is an entry of its own. Otherwise they share one entry.
        """
        self.update_rows(plan)
        decodes = [entry.row for entry in plan.entries if not (entry.tokens or entry.drafts)]
        if sampled and len(decodes) == len(plan.entries):
            return self._stage_decodes(decodes, padding)
        if plan.verifies:
            feeds = [
                Feed(e.row, 0, [*(e.tokens or (LAST_TOKEN,)), *e.drafts]) for e in plan.entries
            ]
            return self.stage_feeds(feeds, plan.tokens + padding, verify=True)
        rows, starts, picks = [], [0], []
        tokens: list[int] = []
        for entry in plan.entries:
            rows.append(entry.row)
            tokens += entry.tokens or (LAST_TOKEN,)
            starts.append(len(tokens))
            if entry.samples:
                picks.append(len(tokens) - 1)
        first = len(tokens)
        tokens += [0] * padding
        if sampled:
            rows += [PADDING_ROW] * padding
            starts += range(first + 1, len(tokens) + 1)
            picks += range(first, len(tokens))
        elif padding:
            rows.append(PADDING_ROW)
            starts.append(len(tokens))
        self._kernels.upload(self._staged, 0, tokens + rows + starts + picks)
        return Shape(len(rows), len(tokens), len(picks))

    def _stage_decodes(self, rows: list[int], padding: int) -> Shape:
        size = len(rows) + padding
        fields = _decode_fields(size).copy()
        fields[size : size + len(rows)] = rows
        self._kernels.upload(self._staged, 0, fields)
        return Shape(size, size, size)

    def mark_prompts(self, plan: StepPlan, shape: Shape) -> Shape:
        marks = [int(bool(entry.tokens)) for entry in plan.entries for _ in range(entry.length)]
        self._kernels.upload(self._in_prompt, 0, marks + [0] * (shape.tokens - len(marks)))
        return replace(shape, prompts_marked=True)

    def stage_feeds(self, feeds: list[Feed], size: int, verify: bool = False) -> Shape:
        """Stages a draft pass, which samples after each feed, or a verify step, after each token.

        Every field is padded to `size`, so that one graph serves feeds of any lengths.
        """
        rows, starts, depths = [feed.row for feed in feeds], [0], [0] * size
        tokens: list[int] = []
        for feed in feeds:
            if verify:
                depths[len(tokens) : len(tokens) + len(feed.tokens)] = range(len(feed.tokens))
            tokens += feed.tokens
            starts.append(len(tokens))
        # The first spare entry takes the padding, and the others are empty.
        tokens += [0] * (size - len(tokens))
        rows += [PADDING_ROW] * (size - len(feeds))
        starts += [size] * (size - len(feeds))
        picks = range(size) if verify else (end - 1 for end in starts[1:])
        self._kernels.upload(self._staged, 0, [*tokens, *rows, *starts, *picks, *depths])
        return Shape(size, size, size, tentative=True)

    def batch(self, shape: Shape) -> Batch:
        """Returns views of the staged step. Per-token fields keep their addresses in any shape."""
        sizes = [shape.tokens, shape.entries, shape.entries + 1, shape.picks]
        sizes.append(shape.picks * shape.tentative)
        tokens, entry_rows, starts, picks, depths = torch.split(self._staged[: sum(sizes)], sizes)
        rows, positions, slots = self._derived[:, : shape.tokens].unbind()
        return Batch(
            entry_rows,
            starts,
            tokens,
            picks,
            rows,
            positions,
            slots,
            self.state,
            self.tables,
            depths if shape.tentative else None,
            in_prompt=self._in_prompt[: shape.tokens] if shape.prompts_marked else None,
            block_tables=self._block_tables.tables,
            chunks=shape.chunks,
        )

    def entry_per_token(self, batch: Batch) -> Batch:
        """Makes each token its own entry, so that attention's grid depends only on their number."""
        starts = self._counting[: len(batch.tokens) + 1]
        return replace(batch, entry_rows=batch.rows, starts=starts, picks=starts[:-1])

    def update_rows(self, plan: StepPlan) -> None:
        state, upload = self.state, self._kernels.upload
        for admission in plan.admissions:
            row, sampling = admission.row, admission.sampling
            upload(state.lengths, row, [admission.length])
            upload(state.temperatures, row, [sampling.temperature])
            upload(state.top_ks, row, [sampling.top_k])
            upload(state.top_ps, row, [sampling.top_p])
            upload(state.min_ps, row, [sampling.min_p])
            upload(state.streams, row, [sampling.stream])
            upload(state.masked_until, row, [0])
            self._upload_adjustments(admission)
        self.upload_masks(plan.masks)
        if plan.grants:
            self._block_tables.update(plan.grants)
            blocks = max(grant.first + len(grant.blocks) for grant in plan.grants)
            for ropes in self._ropes:
                ropes.reach(blocks * BLOCK_SIZE)

    def upload_masks(self, masks: list[Mask]) -> None:
        for mask in masks:
            self._upload_mask(mask)

    def _upload_adjustments(self, admission: Admission) -> None:
        row, sampling, upload = admission.row, admission.sampling, self._kernels.upload
        applies = PENALIZED * sampling.penalized | BIASED * bool(sampling.logit_bias)
        upload(self.state.adjustments, row, [applies])
        if sampling.penalized:
            penalties = [sampling.frequency_penalty, sampling.presence_penalty]
            upload(self.state.penalties[row], 0, [sampling.repetition_penalty, *penalties])
            counts = 2 * numpy.bincount(numpy.array(admission.reply, int), minlength=self._vocab)
            prompt = numpy.array(admission.prompt, int)
            counts[prompt[prompt < self._vocab]] |= 1
            upload(self.tables.counts[row], 0, counts)
        if sampling.logit_bias:
            ids, values = zip(*sampling.logit_bias, strict=True)
            biases = numpy.bincount(ids, values, self._vocab)
            upload(self.tables.biases[row], 0, biases[: self._vocab])

    def _upload_mask(self, mask: Mask) -> None:
        masks, count = self.tables.masks, len(self.state.lengths)
        allowed = (1 << self._vocab) - 1
        if mask.allowed is not None:
            allowed &= int.from_bytes(mask.allowed, "little")
        banned = sum(1 << token for token in mask.banned if 0 <= token < self._vocab)
        bits = (allowed & ~banned or allowed).to_bytes(4 * masks.shape[1], "little")
        for depth in range(1 + self._drafts) if mask.allowed is None else (mask.depth,):
            self._kernels.upload(masks[depth * count + mask.row], 0, numpy.frombuffer(bits, "<i4"))
        self._kernels.upload(self.state.masked_until, mask.row, [mask.until])
