"""The hooks through which speculative decoding plugs into the scheduler."""

from collections.abc import Iterable

from tailrace.engine.plan import StepResult
from tailrace.engine.sequence import Sequence
from tailrace.engine.step import Step


class DraftStrategy:
    """The scheduler's speculation hooks. This base class is plain decoding, and does nothing."""

    drafts = False

    def needs_commit(self, newest: Step, running: Iterable[Sequence]) -> bool:
        """Whether the steps in flight must end before another is planned."""
        return False

    def extend(self, step: Step) -> None:
        """Adds drafts to a planned step, before it is launched."""

    def launched(self, step: Step) -> None:
        """Called after a step is launched, before its result is awaited."""

    def learn(self, step: Step, result: StepResult, seconds: float) -> None:
        """Called before the sequences take the result. `seconds` includes the step's drafting."""

    def ended(self, sequence: Sequence) -> None:
        """Called when a sequence ends, whether it finished, failed or was cancelled."""
