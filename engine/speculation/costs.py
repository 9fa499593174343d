"""Estimates what steps and drafts cost on this machine and at this load, from measured times."""

import statistics
from collections import deque
from collections.abc import Iterable

_SAMPLES = 15  # The window for medians, used because another thread may delay any one step.
_GUESSES = 3  # An initial guess counts as this many samples, since one slow step spoils two slopes.


def _per_token(samples: Iterable[tuple[int, float]]) -> float:
    counts, times = zip(*samples, strict=True)
    return float(sum(times) / sum(counts))


class Costs:
    """A cost model in seconds. A decode step costs `base`, plus `slope` for each of its tokens."""

    def __init__(self, cost_ratio: float) -> None:
        self.base = self.slope = 0.0
        # A draft pass's time, relative to a target model's step of the same size.
        self.cost_ratio = cost_ratio
        self._bases: deque[float] = deque(maxlen=5)
        self._slopes: deque[float] = deque(maxlen=_SAMPLES)
        self._cost_ratios = deque([cost_ratio] * _GUESSES, maxlen=_SAMPLES)
        self._prompts: deque[tuple[int, float]] = deque(maxlen=_SAMPLES)
        self._backlogs: deque[tuple[int, float]] = deque(maxlen=_SAMPLES)
        self._last: tuple[int, float] | None = None
        self._prompt_token = self._backlog_token = 0.0

    def backlog(self, tokens: int) -> float:
        """The time for the drafter to catch up on `tokens`.

        Until a catch-up has been measured, this is estimated from the target model's prefill rate.
        """
        return tokens * (self._backlog_token or self.cost_ratio * self._prompt_token)

    def step(self, tokens: int) -> float:
        return self.base + self.slope * tokens

    def saw_decode(self, tokens: int, seconds: float) -> None:
        """Learns from a decode step.

        The slope comes from consecutive steps, so that growing contexts don't bias it.
        """
        if not self._slopes:
            self._slopes.extend([seconds / (10 + tokens)] * _GUESSES)
        if self._last and (more := tokens - self._last[0]):
            self._slopes.append((seconds - self._last[1]) / more)
        self._last = tokens, seconds
        self.slope = min(max(statistics.median(self._slopes), seconds / 500), seconds / tokens)
        self._bases.append(seconds - self.slope * tokens)
        self.base = statistics.median(self._bases)

    def saw_prompt(self, tokens: int, seconds: float) -> None:
        self._prompts.append((tokens, seconds))
        self._prompt_token, self._last = _per_token(self._prompts), None

    def saw_backlog(self, tokens: int, seconds: float) -> None:
        self._backlogs.append((tokens, seconds))
        self._backlog_token = _per_token(self._backlogs)

    def saw_drafts(self, passes: list[int], seconds: float) -> None:
        """Learns from a round of draft passes. `passes` has the token count of each."""
        if target := sum(map(self.step, passes)):
            self._cost_ratios.append(seconds / target)
            self.cost_ratio = statistics.median(self._cost_ratios)
