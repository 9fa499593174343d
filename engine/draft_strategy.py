"""Where speculation plugs into the scheduler."""

from collections.abc import Iterable

from tailrace.engine.plan import StepResult
from tailrace.engine.sequence import Sequence
from tailrace.engine.step import Step


class DraftStrategy:
    """Plain decoding, which adds nothing to a step."""

    drafts = False

    def needs_commit(self, newest: Step, running: Iterable[Sequence]) -> bool:
        """Whether the steps in flight must end before another is planned."""
        return False

    def extend(self, step: Step) -> None:
        """Before the step is launched."""

    def launched(self, step: Step) -> None:
        """Before its result is waited for."""

    def learn(self, step: Step, result: StepResult, seconds: float) -> None:
        """Before the sequences take the result. `seconds` are the step's, with its drafting."""

    def ended(self, sequence: Sequence) -> None:
        """However it ended."""
