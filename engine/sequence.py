"""Tracks one request's progress, builds its entry in each step and takes the results."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tailrace.engine.kv.blocks import BlockPool, BlockTable
from tailrace.engine.kv.transfers import PendingTransfer, TransferResult
from tailrace.engine.plan import Admission, Entry, Grant, Grid, Mask, Save, Score, Targets
from tailrace.engine.request import Failure, Output, PromptImage, Request

# Builds an `Output` from all its fields, in two fifths of the constructor's time.
_output = partial(tuple.__new__, Output)


class Run(NamedTuple):
    """The placeholder tokens of one tile of an image."""

    start: int
    end: int
    grid: Grid
    offset: int  # The image's tokens before them.
    corner: int  # These two are as in `Splice`.
    lag: int


@dataclass(frozen=True, slots=True, eq=False)
class PlacedImage:
    """An image of a prompt, with the sizes that the scheduler plans by."""

    image: PromptImage
    index: int
    runs: tuple[Run, ...]
    tokens: int
    cost: int  # The number of prompt tokens that take as long as encoding it.

    @property
    def start(self) -> int:
        return self.runs[0].start

    @property
    def end(self) -> int:
        return self.runs[-1].end


@dataclass(slots=True, eq=False)
class SequenceGroup:
    """The choices of one client request, which take their turns as one."""

    priority: int = 0
    waiting: OrderedDict[str, "Sequence"] = field(default_factory=OrderedDict)
    running: dict[str, "Sequence"] = field(default_factory=dict)
    waiting_tokens: int = 0
    # By the identity of a prompt: the choice that is computing it, for the others to find cached.
    computing: dict[int, "Sequence"] = field(default_factory=dict)

    @property
    def single(self) -> bool:
        """Whether one waiting choice is all that is left of it."""
        return len(self.waiting) == 1 and not self.running

    @property
    def backlog(self) -> int:
        """About how many prompt tokens are left to compute here."""
        local = (s.backlog for s in self.running.values() if not s.transfer)
        return self.waiting_tokens + sum(tokens for tokens in local if tokens > 0)


@dataclass(slots=True, weakref_slot=True, eq=False)
class Sequence:
    """The scheduler's state for one request.

    Its methods follow the request's life: waiting, admission, a step's plan, and the step's result.
    """

    request: Request
    tokens: list[int]  # The prompt, then the committed samples.
    group: SequenceGroup = field(default_factory=SequenceGroup)
    prompt_scores: list[Score] = field(default_factory=list)
    paused: bool = False
    complete: bool = False  # It has given its last output.
    ended: bool = False
    admitted_before: bool = False
    likely_cached: int = 0  # While it waits, the tokens that were last seen in the prefix cache.
    images: tuple[PlacedImage, ...] = ()
    # Its tokens as the prefix cache keys them: an image's digest replaces its placeholders, and the
    # first key also holds the adapter and the salt. Without those, this is `tokens` itself.
    keys: list[int] = field(init=False)
    longest: int = field(init=False)  # The most tokens to compute. The last sample never is.
    masked: bool = field(init=False)  # It has a grammar or `min_tokens`.
    # The remaining fields are valid only while the sequence has a row.
    row: int = 0
    table: BlockTable = field(default_factory=BlockTable)
    prefill: int = 0  # Its length on admission. Later tokens are fed back on the device.
    planned: int = 0  # Tokens that are in the cache, or in a step in flight.
    # For each table, the blocks that the device has been sent. Empty before the first step.
    granted: list[int] = field(default_factory=list)
    room: int = 0  # The tokens that those blocks hold.
    held: bool = False  # Its last token is computed, and the sample after it waits for a mask.
    shares_until: int = 0  # Its sibling choices wait until this many of its blocks are cached.
    steps_in_flight: int = 0
    # Its decode steps share one entry, since building each would take a tenth of the host's time.
    # It never changes: drafts and images go into copies.
    decode: Entry = field(init=False)
    transfer: PendingTransfer | None = None  # While another worker computes its tokens.

    def __post_init__(self) -> None:
        request = self.request
        self.longest = len(request.prompt) + request.max_tokens - 1
        self.masked = bool(request.grammar or request.min_tokens)
        self.set_keys(self.tokens)

    def set_keys(self, keys: list[int]) -> None:
        if (scope := (self.request.adapter, self.request.salt)) != (0, None):
            keys = [int.from_bytes(ascii((*scope, keys[0])).encode()), *keys[1:]]
        self.keys = keys

    @property
    def fresh(self) -> bool:
        """Whether it has yet to generate a token on this worker.

        After that, recomputation counts in the stage that lost its blocks (preempted or paused).
        """
        return self.generated == len(self.request.reply)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def remaining(self) -> int:
        return self.request.max_tokens - self.generated

    @property
    def prefilling(self) -> bool:
        """Whether the sequence has committed no sample since it was last admitted."""
        return len(self.tokens) == self.prefill

    @property
    def unplanned(self) -> int:
        """Tokens of its prefill that are in no step yet. Below 1 once it decodes."""
        return self.prefill - self.planned if self.row else len(self.tokens) - self.likely_cached

    @property
    def backlog(self) -> int:
        """`unplanned`, and the cost of the images among those tokens."""
        if not self.images:
            return self.unplanned
        done = self.planned if self.row else self.likely_cached
        return self.unplanned + sum(image.cost for image in self.images if image.start >= done)

    @property
    def reusable(self) -> int:
        """Tokens whose logits nobody needs, so that they may come from the prefix cache."""
        if not (self.request.use_prefix_cache or self.admitted_before):
            return 0
        return len(self.prompt_scores) if self._scoring else len(self.tokens) - 1

    @property
    def awaits_mask(self) -> bool:
        return self.request.grammar is not None and not self.request.grammar.ready

    @property
    def _scoring(self) -> bool:
        return self.request.prompt_logprobs is not None and not self.generated

    @property
    def admissible(self) -> bool:
        """False while it waits for a mask, a busy source, or a sibling to cache their prompt."""
        if self.awaits_mask or (self.request.source and self.request.source.busy):
            return False
        first = self.group.computing.get(id(self.request.prompt))
        return not (
            first and first.row and first.table.known < first.shares_until and self.reusable
        )

    def is_about_to_cache(self, other: "Sequence", block_size: int) -> bool:
        """Whether the next block that it computes here is a block of `other`'s prompt too."""
        end = (self.table.known + 1) * block_size
        if self.transfer or not self.prefilling or end > min(other.reusable, self.prefill):
            return False
        return self.keys[end - 1] == other.keys[end - 1] and self.keys[:end] == other.keys[:end]

    def assign_row(self, row: int, table: BlockTable, pool: BlockPool) -> None:
        """Admits the sequence, which starts after the blocks that `table` found cached."""
        self.row, self.table, self.prefill = row, table, len(self.tokens)
        self.planned, self.held = table.known * pool.block_size, False
        self.granted, self.room = [], 0
        self.decode = Entry(row, None, True, top=self.request.logprobs)
        timeline = self.request.timeline
        if not self.admitted_before:
            self.admitted_before, timeline.cached_tokens = True, self.planned
        self._compute_for_siblings(pool)
        self._request_transfer(pool)
        if self.fresh and not (self.transfer or self.images):  # An image may have to come first.
            timeline.enter("prefill")

    def _compute_for_siblings(self, pool: BlockPool) -> None:
        """Has the waiting choices of its prompt wait until they can find that in the cache."""
        prompt = self.request.prompt
        shared = (len(prompt) - 1) // pool.block_size
        if pool.prefix_cache and self.group.waiting and self.table.known < shared:
            self.group.computing[id(prompt)], self.shares_until = self, shared

    def _request_transfer(self, pool: BlockPool) -> None:
        """Asks any `source` for a remote prefill, if more than a block of tokens is uncached."""
        request, table = self.request, self.table
        if not request.source or self.prefill - self.planned <= pool.block_size:
            return
        top = request.prompt_logprobs if self._scoring else None
        blocks = pool.expect_transfer(table, self.prefill)
        transfer = PendingTransfer(
            request.id, tuple(self.tokens), top, table.known, blocks, request.timeline
        )
        if request.source.fetch(transfer):
            self.transfer = transfer
        else:
            pool.abandon_transfer(table)

    def finish_transfer(self, result: TransferResult | None, pool: BlockPool) -> None:
        """Resumes after a KV transfer.

        The last token is still computed here, for its logits, and with per-row state so is the rest
        of its block. Without a `result`, the whole prefill runs here.
        """
        self.close_transfer()
        timeline, fresh = self.request.timeline, self.fresh
        timeline.enter("prefill" if fresh else "preempted")
        if not result:
            pool.abandon_transfer(self.table)
            return
        self.planned = pool.adopt_transfer(self.table, self.keys, result.drafted)
        self.prompt_scores = result.scores
        if fresh and not timeline.preemptions:
            timeline.cached_tokens = max(timeline.cached_tokens, result.cached)

    def close_transfer(self) -> None:
        if self.transfer:
            self.transfer.close()
            self.transfer = None

    def is_ready(self) -> bool:
        """Whether a running sequence can join the next step."""
        if self.paused or self.transfer:
            return False
        if not self.request.grammar:
            return self.planned < self.longest
        if self.held or self.planned < len(self.tokens):
            return not self.awaits_mask
        # Its last token is in flight. The forward pass can use that before the grammar sees it.
        return self.planned == len(self.tokens) and self.planned < self.longest

    def admission(self) -> Admission:
        """What the device needs to initialize its row, in its first step."""
        request, snapshot = self.request, tuple(self.table.snapshot)
        sampling = request.sampling
        prompt = request.prompt if sampling.penalized else ()
        reply = tuple(self.tokens[len(prompt) :]) if sampling.penalized else ()
        return Admission(self.row, self.planned, sampling, prompt, reply, snapshot, request.adapter)

    def next_entry(self, budget: int) -> Entry:
        """Plans its part of a step: up to `budget` tokens of its prefill, or else one decode."""
        self.steps_in_flight += 1
        if (start := self.planned) < self.prefill:
            return self._next_chunk(budget)
        if self.held:  # Its kept hidden state will take this padding token's place.
            return Entry(0, None, True, top=self.request.logprobs)
        self.planned = start + 1
        return self.decode

    def _next_chunk(self, budget: int) -> Entry:
        request, start = self.request, self.planned
        tokens = self.tokens[start : start + budget]
        self.planned += len(tokens)
        entry = Entry(self.row, tokens, self.planned >= self.prefill, start)
        if entry.samples:
            entry.top = request.logprobs
        if request.prompt_logprobs is not None and self._scoring:
            first = max(start, len(self.prompt_scores))
            if targets := self.tokens[first + 1 : self.planned + 1]:
                entry.targets = Targets(first - start, targets, request.prompt_logprobs)
        return entry

    def grants(self, block_size: int) -> list[Grant]:
        """Returns the blocks that the sequence has gained since the last call, if any."""
        tables, before = self.table.tables, self.granted
        if not before:  # A table's blocks up to its last 0 lie behind its window.
            before = [len(t) - t[::-1].index(0) if 0 in t else 0 for t in tables]
        self.granted = [*map(len, tables)]
        self.room = min(self.granted) * block_size
        return [
            Grant(self.row, first, blocks[first:], table)
            for table, (first, blocks) in enumerate(zip(before, tables, strict=True))
            if first < len(blocks)
        ]

    def save(self, pool: BlockPool) -> Save | None:
        """Asks for a snapshot after the entry just planned, if the pool wants one there."""
        blocks = pool.plan_snapshot(self.table, self.planned, self.planned >= self.prefill)
        return Save(self.row, tuple(blocks)) if blocks else None

    @property
    def defers(self) -> bool:
        """Whether the entry just planned gets its mask only after the forward pass is launched."""
        return self.held or (self.request.grammar is not None and self.planned > len(self.tokens))

    def mask(self) -> Mask | None:
        """The mask for the entry just planned. A `min_tokens` mask is sent once and expires."""
        request = self.request
        if self.planned < self.prefill:
            return None
        banned = self._banned(0)
        if request.grammar:
            return Mask(self.row, self.planned, request.grammar.allowed, banned)
        until = len(request.prompt) + request.min_tokens - 1
        return Mask(self.row, until, None, banned) if self.planned == self.prefill else None

    def add_drafts(self, entry: Entry, drafts: list[int]) -> list[Mask]:
        """Adds drafts to the entry, up to the first that ends the reply or breaks its grammar.

        Returns the grammar's masks for them.
        """
        grammar, ends = self.request.grammar, self.request.end_tokens
        entry.drafts = list(itertools.takewhile(lambda t: t >= 0 and t not in ends, drafts))
        if not (grammar and entry.drafts):
            return []
        masks = grammar.masks_after(entry.drafts)
        entry.drafts = entry.drafts[: len(masks)]
        return [
            Mask(self.row, self.planned + depth, allowed, self._banned(depth), depth)
            for depth, allowed in enumerate(masks, 1)
        ]

    def _banned(self, depth: int) -> frozenset[int]:
        early = self.generated + depth < self.request.min_tokens
        return self.request.end_tokens if early else frozenset()

    def take_all(
        self, entry: Entry, accepted: int, samples: Iterator[int], scores: Iterator[Score]
    ) -> list[Output | Failure]:
        """Consumes the samples and scores of a prompt chunk, or of an entry with drafts."""
        if entry.targets:
            self.prompt_scores += [next(scores) for _ in entry.targets.tokens]
        self.planned += accepted
        outputs = []
        for depth in range(entry.samples + accepted):
            token, score = next(samples), None if entry.top is None else next(scores)
            rejected = len(entry.drafts) - accepted if depth == accepted else 0
            if output := self.take(token, score, depth < accepted, rejected):
                outputs.append(output)
        return outputs

    def take(
        self, token: int, score: Score | None, drafted: bool = False, rejected: int = 0
    ) -> Output | Failure | None:
        """Appends one sample. It is dropped if the reply is over, or if the row did not sample.

        `drafted` says that it is an accepted draft, and `rejected` counts the drafts dropped here.
        """
        if self.ended or self.complete or self.held:
            return None
        request, tokens, prompt_scores = self.request, self.tokens, None
        # A plain decode skips these checks. A negative token stands for logits that are not finite.
        if token < 0 or request.grammar or len(tokens) == self.prefill:
            if failure := self._failure(token):
                self.complete = True
                return failure
            request.timeline.enter("decode")
            if self._scoring:
                prompt_scores, self.prompt_scores = self.prompt_scores, []
        tokens.append(token)
        if self.keys is not tokens:
            self.keys.append(token)
        reason = None
        if token in request.end_tokens or len(tokens) > self.longest:
            reason, self.complete = request.finish_reason(token, self.generated), True
            request.timeline.enter("send")
        elif request.grammar:
            request.grammar.advance(token)
        return _output((request.id, token, reason, score, prompt_scores, drafted, rejected))

    def _failure(self, token: int) -> Failure | None:
        request, scores = self.request, self.prompt_scores if self._scoring else ()
        if request.grammar and request.grammar.error:
            return Failure(request.id, request.grammar.error, by_grammar=True)
        broken = [at for at, score in enumerate(scores, 1) if not math.isfinite(score.logprob)]
        if broken or token < 0:
            position = broken[0] if broken else len(self.tokens)
            return Failure(request.id, f"the model's logits at position {position} are not finite")
        return None
