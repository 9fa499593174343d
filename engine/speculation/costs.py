"""What steps and drafts cost on this machine and at this load, learned from their times."""

import statistics
from collections import deque
from collections.abc import Iterable

_SAMPLES = 15  # Medians of this many, since another thread may hold up any one step.
_GUESSES = 3  # Samples that a first guess counts for, since one slow step spoils two slopes.


def _per_token(samples: Iterable[tuple[int, float]]) -> float:
    counts, times = zip(*samples, strict=True)
    return float(sum(times) / sum(counts))


class Costs:
    """In seconds. A decode step costs `base`, and `slope` for each of its tokens."""

    def __init__(self, share: float) -> None:
        self.base = self.slope = 0.0
        self.share = share  # A drafter's time, over what the target would take for its passes.
        self._bases: deque[float] = deque(maxlen=5)
        self._slopes: deque[float] = deque(maxlen=_SAMPLES)
        self._shares = deque([share] * _GUESSES, maxlen=_SAMPLES)
        self._prompts: deque[tuple[int, float]] = deque(maxlen=_SAMPLES)
        self._backlogs: deque[tuple[int, float]] = deque(maxlen=_SAMPLES)
        self._last: tuple[int, float] | None = None
        self._prompt_token = self._backlog_token = 0.0

    def backlog(self, tokens: int) -> float:
        """For the drafter to catch up. Until it has done so, the target's prompts are the guide."""
        return tokens * (self._backlog_token or self.share * self._prompt_token)

    def step(self, tokens: int) -> float:
        return self.base + self.slope * tokens

    def saw_decode(self, tokens: int, seconds: float) -> None:
        """The slope comes from neighbouring steps, so that growing contexts don't tilt it."""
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
        """`passes` has the tokens of each."""
        if target := sum(map(self.step, passes)):
            self._shares.append(seconds / target)
            self.share = statistics.median(self._shares)
