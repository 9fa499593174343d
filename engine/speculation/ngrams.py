"""Drafts by prompt lookup: it proposes what followed the last match of a sequence's suffix."""

from itertools import cycle, islice
from weakref import WeakKeyDictionary

from tailrace.engine.plan import Drafts, StepPlan
from tailrace.engine.sequence import Sequence
from tailrace.engine.step import DraftOffer

_LENGTHS = (1, 2, 4, 8)


class NgramDrafter:
    """A `Drafter` that needs no model, only the sequence's own tokens."""

    name = "ngram"
    cost_ratio = 0.0

    def __init__(self, most: int) -> None:
        self._most = most
        # Each token is one character, so that `str.rfind` does the search.
        self._texts: WeakKeyDictionary[Sequence, str] = WeakKeyDictionary()

    def offer(self, sequence: Sequence) -> DraftOffer | None:
        length, _ = self._match(sequence)
        return DraftOffer(self._most, length) if length else None

    def draft(self, step: StepPlan, depths: dict[Sequence, int]) -> Drafts:
        drafts = []
        for sequence, depth in depths.items():
            _, end = self._match(sequence)
            # A match near the end means that the text is looping, so the drafts repeat it.
            drafts.append(list(islice(cycle(sequence.tokens[end : end + depth]), depth)))
        return Drafts(drafts)

    def fill(self, sequence: Sequence) -> None:
        """Does nothing, since this drafter has no cache."""

    def _match(self, sequence: Sequence) -> tuple[int, int]:
        """Returns the length and the end of the suffix's longest match, the latest if several."""
        text = self._texts.get(sequence, "")
        text = self._texts[sequence] = text + "".join(map(chr, sequence.tokens[len(text) :]))
        matched, end = 0, len(text) - 1
        for length in _LENGTHS:
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            matched, end = length, start + length
        return matched, end
