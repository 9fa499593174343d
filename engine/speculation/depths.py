"""Chooses how many tokens to draft for each request, to maximize the batch's tokens per second."""

import math
import statistics
from collections import defaultdict, deque
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from tailrace.engine.sequence import Sequence
from tailrace.engine.speculation.costs import Costs
from tailrace.engine.step import DraftOffer

_LATER = -1  # The offer kind under which every draft after an accepted one is tallied.
_MARGIN = 1.03  # Drafting must beat plain decoding by this factor, as estimates are rough.
# The fraction of draftless time spent on probes: trial drafts that test whether drafting pays.
_PROBE_FRACTION = 0.015
_HORIZON = 128  # Steps over which catching up has to pay for itself.
_OPTIMISM = 1.5  # Standard errors added to the estimated acceptance rate.
_PRIOR_ROUNDS = 4  # The weight of a prior, in rounds of drafting.
# Decay factors: a request's tally decays with each token, and the shared one with each round.
_OWN_DECAY, _SHARED_DECAY = 0.97, 0.995


@dataclass(slots=True)
class _Tally:
    """Decayed counts of accepted and tried drafts. `at` is the sequence's length when updated."""

    accepted: float = 0
    tried: float = 0
    at: int = 0

    def chance(self, prior: float, now: int) -> float:
        """The acceptance rate, which starts at the prior and decays back to it as rounds age."""
        kept = _OWN_DECAY ** (now - self.at)
        return (kept * self.accepted + _PRIOR_ROUNDS * prior) / (kept * self.tried + _PRIOR_ROUNDS)

    def add(self, accepted: int, tried: int, kept: float, now: int = 0) -> None:
        self.accepted, self.tried = kept * self.accepted + accepted, kept * self.tried + tried
        self.at = now


class Depths:
    """Tracks acceptance rates, and chooses each request's depth: its number of drafts in a step."""

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._shared: defaultdict[int, _Tally] = defaultdict(_Tally)  # A new request's prior.
        self._own: WeakKeyDictionary[Sequence, defaultdict[int, _Tally]] = WeakKeyDictionary()
        # Recent reply lengths, starting with a guess.
        self._replies = deque([2 * _HORIZON], maxlen=15)
        # The time budget for probes, in seconds. A probe may cost at most a quarter of it, and each
        # round halves it, so a costly probe leaves enough for more.
        self._probe_budget = 0.0

    def choose(
        self, offers: dict[Sequence, DraftOffer], batch: int, room: int
    ) -> dict[Sequence, int]:
        """Chooses depths for a step of `batch` requests and at most `room` drafts in all.

        It has no side effects.
        """
        if not (offers and self._costs.step(batch)):
            return {}
        return self._best(offers, batch, room) or self._probe(offers)

    def saw_plain(self, seconds: float) -> None:
        """Adds to the probe budget after a step that could have drafted, but did not."""
        self._probe_budget += _PROBE_FRACTION * seconds

    def saw_backlog(self, tokens: int) -> None:
        self._probe_budget -= self._costs.backlog(tokens)

    def saw_end(self, sequence: Sequence) -> None:
        self._replies.append(sequence.generated)

    def saw_round(self, sequence: Sequence, kind: int, drafted: int, accepted: int) -> None:
        self._probe_budget, now = self._probe_budget / 2, len(sequence.tokens)
        tried = min(drafted, accepted + 1)  # Drafts after a rejected one were never tested.
        self._shared[kind].add(accepted > 0, 1, _SHARED_DECAY)
        for key, hits, tries in ((kind, accepted > 0, 1), (_LATER, accepted - 1, tried - 1)):
            if tries:
                tally = self._tallies(sequence)[key]
                tally.add(hits, tries, _OWN_DECAY ** (now - tally.at), now)

    def _tallies(self, sequence: Sequence) -> defaultdict[int, _Tally]:
        return self._own.setdefault(sequence, defaultdict(_Tally))

    def _chances(self, sequence: Sequence, kind: int, batch: int) -> tuple[float, float]:
        """Returns P(the first draft is accepted), and P(a later one is, given those before it)."""
        tallies, now = self._tallies(sequence), len(sequence.tokens)
        # The prior is optimistic, or a run of bad luck would stop the rounds that could correct it.
        # It is less so in a large batch, where every request would pay for the same exploration.
        shared = self._shared[kind]
        prior = shared.chance(0.5, 0)
        error = math.sqrt(prior * (1 - prior) / (shared.tried + _PRIOR_ROUNDS))
        first = tallies[kind].chance(min(prior + _OPTIMISM * error / math.sqrt(batch), 1), now)
        return first, tallies[_LATER].chance(tallies[kind].chance(prior, now), now)

    def _steps_left(self, sequence: Sequence) -> int:
        """Estimates the steps left in a reply, from recent replies that were longer than it is.

        The reply is assumed to go on for at least as many tokens as it already has.
        """
        made = sequence.generated
        left = statistics.median_low([n - made for n in self._replies if n > made] or [0])
        return min(_HORIZON, 1 + min(max(left, made), sequence.remaining) // 2)

    def _best(
        self, offers: dict[Sequence, DraftOffer], batch: int, room: int
    ) -> dict[Sequence, int]:
        costs = self._costs
        seconds = costs.step(batch)
        token_seconds, each = seconds / batch, costs.slope * (1 + costs.cost_ratio)
        drafts = []  # (chance, depth, cost, sequence) for each draft that could pay.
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
            seconds += cost + costs.cost_ratio * costs.base * (depth > passes)
            passes = max(passes, depth)
            if tokens / seconds > best:
                best, taken = tokens / seconds, count
        return {sequence: depth for _, depth, _, sequence in drafts[:taken]}

    def _probe(self, offers: dict[Sequence, DraftOffer]) -> dict[Sequence, int]:
        costs = self._costs
        sequence = min(offers, key=lambda s: (offers[s].backlog, -offers[s].kind))
        spare = self._probe_budget - costs.backlog(offers[sequence].backlog)
        return {sequence: 1} if costs.slope + costs.cost_ratio * costs.step(1) <= spare / 4 else {}
