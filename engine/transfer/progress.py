"""A decode worker's error message for a failed transfer, in the format of a rank's timeout."""

import traceback
from dataclasses import dataclass

from tailrace.engine.errors import one_line
from tailrace.engine.parallel.timeouts import VERDICTS
from tailrace.telemetry.records import Attributes


@dataclass(slots=True)
class Progress:
    """Tracks how much of one transfer has arrived.

    Blocks are numbered by their place in the prompt, and arrive in order.
    """

    request: str
    peer: str
    wanted: range
    limit: float
    arrived: int = 0
    transceiver: str | None = None  # Set once the two workers have paired.

    def describe_failure(self, error: Exception, seconds: float) -> tuple[str, Attributes]:
        """Returns the message and its log fields. The peer has been silent for `seconds`."""
        missing, late = self.wanted[self.arrived :], isinstance(error, TimeoutError)
        blocks = [f"blocks {missing[0]} to {missing[-1]}"] if len(missing) > 1 else []
        blocks = blocks or [f"block {index}" for index in missing]
        source, verdict = _source(error), "partial" if self.arrived else "nothing"
        message = (
            f"Tailrace {'timeout' if late else 'failure'} (transfer): {source} waited "
            f"{seconds:.1f} s (limit {self.limit:g} s) on request {self.request}, "
            f"peer {self.peer}, transceiver {self.transceiver or 'none'}. "
            f"Never arrived: {'; '.join([*blocks, 'the confirmation'])}. "
        )
        message += f"Verdict: {VERDICTS[verdict]}." if late else f"Cause: {one_line(error)}"
        facts: Attributes = {
            "operation": "transfer",
            "source": source,
            "seconds": round(seconds, 3),
            "limit": self.limit,
            "request": self.request,
            "peer": self.peer,
            "first_missing_block": missing[0] if missing else None,
            "missing_blocks": len(missing),
            "verdict": verdict if late else "failed",
        }
        return message, facts


def _source(error: Exception) -> str:
    places = [
        f"{module.replace('.', '/')}.py:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if (module := frame.f_globals["__name__"]).startswith("tailrace.")
    ]
    return places[-1]
