"""The interface of a drafter. Drafts change only how fast a reply comes, never what it says."""

from typing import Protocol

from tailrace.engine.plan import Drafts, StepPlan
from tailrace.engine.sequence import Sequence
from tailrace.engine.step import DraftOffer


class Drafter(Protocol):
    """Proposes tokens for the target model to verify."""

    name: str
    cost_ratio: float  # An initial guess at a draft pass's cost, relative to a target model's step.

    def offer(self, sequence: Sequence) -> DraftOffer | None:
        """Says what could be drafted for the sequence, without any work on the device."""

    def draft(self, step: StepPlan, depths: dict[Sequence, int]) -> Drafts:
        """Guesses each sequence's next tokens, before the step is launched."""

    def fill(self, sequence: Sequence) -> None:
        """Fills the drafter's cache, if it has one, for the prompt tokens launched so far."""
