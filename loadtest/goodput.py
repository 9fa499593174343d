"""Turns replies into figures: latency, throughput, goodput and the saturation point."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from loadtest.streams import Reply

_LEAST_MET = 0.9
_LEAST_GROWTH = 1.05


@dataclass(frozen=True)
class Objectives:
    """The latency objectives (SLOs) that a reply must meet to count towards goodput."""

    first_token_ms: float
    gap_ms: float

    def __str__(self) -> str:
        return (
            f"a first token within {self.first_token_ms:g} ms, "
            f"and a mean gap between tokens of at most {self.gap_ms:g} ms"
        )

    def met_by(self, reply: Reply) -> bool:
        if reply.failure or reply.hung_up or not reply.arrivals:
            return False
        writing_ms = 1000 * (reply.arrivals[-1] - reply.arrivals[0])
        steady = writing_ms <= self.gap_ms * (reply.tokens - 1)
        return steady and first_token_ms(reply) <= self.first_token_ms


@dataclass(frozen=True)
class Figures:
    """The results for one kind of user in one stage. A figure with no samples is NaN."""

    kind: str
    users: int
    replies: int
    failed: int
    hung_up: int
    first_token_ms: tuple[float, float]  # The median, and the 99th percentile.
    gap_ms: tuple[float, float]
    throughput: float  # Tokens/s.
    goodput: float  # Tokens/s in the replies that met the objectives.
    met: float  # The fraction of replies that met the objectives, not counting hang-ups.
    cached: float  # The fraction of prompt tokens that hit the prefix cache.


def first_token_ms(reply: Reply) -> float:
    return 1000 * (reply.arrivals[0] - reply.sent)


def gaps_ms(reply: Reply) -> list[float]:
    return [1000 * (later - earlier) for earlier, later in itertools.pairwise(reply.arrivals)]


def _percentiles(values: list[float]) -> tuple[float, float]:
    ranked = sorted(values) or [math.nan]
    median, tail = (ranked[math.ceil(percent * len(ranked) / 100) - 1] for percent in (50, 99))
    return median, tail


def _share(part: int, whole: int) -> float:
    return part / whole if whole else math.nan


@dataclass(frozen=True)
class Stage:
    """A period of steady load. Replies that are still open when it ends are read to completion."""

    began: float
    seconds: float

    def figures(
        self, kind: str, users: int, replies: Sequence[Reply], objectives: Objectives
    ) -> Figures:
        good = [reply for reply in replies if objectives.met_by(reply)]
        hung_up = sum(reply.hung_up for reply in replies)
        prompt_tokens = sum(reply.prompt_tokens for reply in replies)
        return Figures(
            kind,
            users,
            replies=len(replies),
            failed=sum(bool(reply.failure) for reply in replies),
            hung_up=hung_up,
            first_token_ms=_percentiles([first_token_ms(r) for r in replies if r.arrivals]),
            gap_ms=_percentiles([gap for reply in replies for gap in gaps_ms(reply)]),
            throughput=self._rate(replies),
            goodput=self._rate(good),
            met=_share(len(good), len(replies) - hung_up),
            cached=_share(sum(reply.cached_tokens for reply in replies), prompt_tokens),
        )

    def _rate(self, replies: Sequence[Reply]) -> float:
        """Tokens/s, ignoring tokens that came after the stage ended, when the load was falling."""
        end = self.began + self.seconds
        tokens = (r.tokens / len(r.arrivals) for r in replies for at in r.arrivals if at <= end)
        return sum(tokens) / self.seconds


def overload(ramp: Sequence[Figures]) -> str | None:
    """Returns why a ramp's last stage is past the saturation point, or None if it is not."""
    last = ramp[-1]
    if not last.met >= _LEAST_MET:
        return f"fewer than {_LEAST_MET:.0%} of the replies met the objectives"
    if len(ramp) > 1 and last.goodput < _LEAST_GROWTH * ramp[-2].goodput:
        return f"goodput grew by less than {_LEAST_GROWTH - 1:.0%}"
    return None


def saturation(ramp: Sequence[Figures]) -> str:
    last = ramp[-1]
    if not (reason := overload(ramp)):
        return f"Not saturated at {last.users} users; raise --max-users."
    if len(ramp) == 1:
        return f"Saturated from the start: with one user, {reason}."
    return (
        f"Saturation point: {ramp[-2].users} at once, with a goodput of {ramp[-2].goodput:.1f} "
        f"tokens/s. With {last.users}, {reason}."
    )
