"""Chooses how many tokens to draft for each request: as many as raise the batch's rate."""

import math
import statistics
from collections import defaultdict, deque
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from tailrace.engine.sequence import Sequence
from tailrace.engine.speculation.costs import Costs
from tailrace.engine.step import DraftOffer

_LATER = -1  # The kind of every draft that follows an accepted one.
_MARGIN = 1.03  # Over the plain rate, since the estimates are rough.
_PROBE_SHARE = 0.015  # Of the time without drafts, to see whether they have begun to pay.
_HORIZON = 128  # Steps over which catching up has to pay for itself.
_OPTIMISM = 1.5  # Standard errors.
_PRIOR_ROUNDS = 4  # That a prior counts for.
_OWN_MEMORY, _SHARED_MEMORY = 0.97, 0.995  # What a tally keeps, for each token and for each round.


@dataclass(slots=True)
class _Tally:
    accepted: float = 0
    tried: float = 0
    at: int = 0

    def chance(self, prior: float, now: int) -> float:
        """It starts from the prior, and drifts back to it as its rounds grow old."""
        kept = _OWN_MEMORY ** (now - self.at)
        return (kept * self.accepted + _PRIOR_ROUNDS * prior) / (kept * self.tried + _PRIOR_ROUNDS)

    def add(self, accepted: int, tried: int, kept: float, now: int = 0) -> None:
        self.accepted, self.tried = kept * self.accepted + accepted, kept * self.tried + tried
        self.at = now


class Depths:
    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._shared: defaultdict[int, _Tally] = defaultdict(_Tally)  # A new request's prior.
        self._own: WeakKeyDictionary[Sequence, defaultdict[int, _Tally]] = WeakKeyDictionary()
        self._replies = deque([2 * _HORIZON], maxlen=15)  # The latest lengths, after a first guess.
        # Seconds for probes. A round needs a quarter and takes half, so a costly one brings more.
        self._credit = 0.0

    def choose(
        self, offers: dict[Sequence, DraftOffer], batch: int, room: int
    ) -> dict[Sequence, int]:
        """For a step of `batch` requests and at most `room` drafts. It changes nothing."""
        if not (offers and self._costs.step(batch)):
            return {}
        return self._best(offers, batch, room) or self._probe(offers)

    def saw_plain(self, seconds: float) -> None:
        """A step had offers, and took none."""
        self._credit += _PROBE_SHARE * seconds

    def saw_backlog(self, tokens: int) -> None:
        self._credit -= self._costs.backlog(tokens)

    def saw_end(self, sequence: Sequence) -> None:
        self._replies.append(sequence.generated)

    def saw_round(self, sequence: Sequence, kind: int, drafted: int, accepted: int) -> None:
        self._credit, now = self._credit / 2, len(sequence.tokens)
        tried = min(drafted, accepted + 1)  # Those after a rejected draft were never judged.
        self._shared[kind].add(accepted > 0, 1, _SHARED_MEMORY)
        for key, hits, tries in ((kind, accepted > 0, 1), (_LATER, accepted - 1, tried - 1)):
            if tries:
                tally = self._tallies(sequence)[key]
                tally.add(hits, tries, _OWN_MEMORY ** (now - tally.at), now)

    def _tallies(self, sequence: Sequence) -> defaultdict[int, _Tally]:
        return self._own.setdefault(sequence, defaultdict(_Tally))

    def _chances(self, sequence: Sequence, kind: int, batch: int) -> tuple[float, float]:
        """That the first draft is accepted, and that a later one is if those before it are."""
        tallies, now = self._tallies(sequence), len(sequence.tokens)
        # Too high on purpose, or a run of bad luck would stop the rounds that correct it. Less so
        # in a batch, where every request would pay for the same lesson.
        shared = self._shared[kind]
        prior = shared.chance(0.5, 0)
        error = math.sqrt(prior * (1 - prior) / (shared.tried + _PRIOR_ROUNDS))
        first = tallies[kind].chance(min(prior + _OPTIMISM * error / math.sqrt(batch), 1), now)
        return first, tallies[_LATER].chance(tallies[kind].chance(prior, now), now)

    def _steps_left(self, sequence: Sequence) -> int:
        """By the replies that went further than this one has, but as many tokens again at least."""
        made = sequence.generated
        left = statistics.median_low([n - made for n in self._replies if n > made] or [0])
        return min(_HORIZON, 1 + min(max(left, made), sequence.remaining) // 2)

    def _best(
        self, offers: dict[Sequence, DraftOffer], batch: int, room: int
    ) -> dict[Sequence, int]:
        costs = self._costs
        seconds = costs.step(batch)
        token_seconds, each = seconds / batch, costs.slope * (1 + costs.share)
        drafts = []  # The chance of each that could pay, its depth, and its cost.
        for sequence, offer in offers.items():
            chance, later = self._chances(sequence, offer.kind, batch)
            cost = each
            if offer.backlog and chance * token_seconds > cost:
                cost += costs.backlog(offer.backlog) / self._steps_left(sequence)
            for depth in range(1, offer.most + 1):
                if chance * token_seconds <= cost:
                    break
                drafts.append((chance, depth, cost, sequence))
                chance, cost = chance * later, each
        drafts.sort(key=lambda draft: -draft[0])

        tokens, passes, best, taken = float(batch), 0, _MARGIN / token_seconds, 0
        for count, (chance, depth, cost, _) in enumerate(drafts[:room], 1):
            tokens += chance
            seconds += cost + costs.share * costs.base * (depth > passes)
            passes = max(passes, depth)
            if tokens / seconds > best:
                best, taken = tokens / seconds, count
        return {sequence: depth for _, depth, _, sequence in drafts[:taken]}

    def _probe(self, offers: dict[Sequence, DraftOffer]) -> dict[Sequence, int]:
        costs = self._costs
        sequence = min(offers, key=lambda s: (offers[s].backlog, -offers[s].kind))
        spare = self._credit - costs.backlog(offers[sequence].backlog)
        return {sequence: 1} if costs.slope + costs.share * costs.step(1) <= spare / 4 else {}
