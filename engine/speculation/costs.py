"""What steps and drafts cost on this machine and at this load, learned from their times."""

import statistics
from collections import deque

_SAMPLES = 15  # Medians of this many, since another thread may hold up any one step.


class Costs:
    """In seconds. A decode step costs `base`, and `slope` for each of its tokens."""

    def __init__(self, share: float) -> None:
        self.base = self.slope = self.prompt_token = 0.0
        self.share = share  # A drafter's time, over what the target would take for its passes.
        self._bases: deque[float] = deque(maxlen=5)
        self._slopes: deque[float] = deque(maxlen=_SAMPLES)
        self._shares = deque([share], maxlen=_SAMPLES)
        self._prompts: deque[tuple[int, float]] = deque(maxlen=_SAMPLES)
        self._last: tuple[int, float] | None = None

    def step(self, tokens: int) -> float:
        return self.base + self.slope * tokens

    def saw_decode(self, tokens: int, seconds: float) -> None:
        """The slope comes from neighbouring steps, so that growing contexts don't tilt it."""
        if not self._slopes:
            self._slopes.append(seconds / (10 + tokens))
        if self._last and (more := tokens - self._last[0]):
            self._slopes.append((seconds - self._last[1]) / more)
        self._last = tokens, seconds
        self.slope = min(max(statistics.median(self._slopes), seconds / 500), seconds / tokens)
        self._bases.append(seconds - self.slope * tokens)
        self.base = statistics.median(self._bases)

    def saw_prompt(self, tokens: int, seconds: float) -> None:
        self._prompts.append((tokens, seconds))
        counts, times = zip(*self._prompts, strict=True)
        self.prompt_token, self._last = sum(times) / sum(counts), None

    def saw_drafts(self, passes: list[int], seconds: float) -> None:
        """`passes` has the tokens of each."""
        if target := sum(map(self.step, passes)):
            self._shares.append(seconds / target)
            self.share = statistics.median(self._shares)
