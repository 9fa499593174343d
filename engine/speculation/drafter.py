"""What every drafter does. Drafts decide only how fast a reply comes, never what it says."""

from typing import Protocol

from tailrace.engine.plan import Drafts, StepPlan
from tailrace.engine.sequence import Sequence
from tailrace.engine.step import DraftOffer


class Drafter(Protocol):
    name: str
    share: float  # A first guess at a pass's cost, over that of the target's.

    def offer(self, sequence: Sequence) -> DraftOffer | None:
        """Computes nothing on the device."""

    def draft(self, step: StepPlan, depths: dict[Sequence, int]) -> Drafts:
        """Guesses each sequence's next tokens, before the step is launched."""

    def fill(self, sequence: Sequence) -> None:
        """Catches up with the prompt's tokens that have been launched, if it has a cache."""
