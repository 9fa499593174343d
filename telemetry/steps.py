"""Chooses which steps get a span, on the engine thread, once for each step."""

_SLOW = 4  # A step is slow if it takes more than this many times the recent mean.
_SMOOTHING = 0.02
_SAMPLE_NANOSECONDS = 10**9
# A step's span has a link for each of its requests, so the rate limit counts links.
_LINKS_PER_SECOND = 200
_MOST_LINKS = 2000


class StepSample:
    """Keeps slow steps, steps with a first token, and otherwise one step a second.

    A token bucket of links limits all three.
    """

    def __init__(self) -> None:
        self._mean = 0.0
        self._allowance = float(_MOST_LINKS)
        self._last_step = self._last_kept = 0

    def reason(self, start: int, end: int, requests: int, has_first_token: bool) -> str | None:
        """Why the step is kept, or None."""
        earned = (end - self._last_step) / 1e9 * _LINKS_PER_SECOND
        self._allowance, self._last_step = min(_MOST_LINKS, self._allowance + earned), end
        slow = 0 < _SLOW * self._mean < end - start
        self._mean += (_SMOOTHING if self._mean else 1) * (end - start - self._mean)
        due = has_first_token or end - self._last_kept > _SAMPLE_NANOSECONDS
        # Half of the allowance is kept back for slow steps.
        if not (self._allowance > 0 if slow else due and self._allowance > _MOST_LINKS / 2):
            return None
        self._allowance -= requests
        self._last_kept = end
        return "slow" if slow else "first token" if has_first_token else "sample"
