"""The tags between which a model writes its reasoning."""

from dataclasses import dataclass
from typing import NamedTuple

from tailrace.service.text.scanner import SPACES


class SplitReply(NamedTuple):
    """A reply's text in four pieces, which are empty where it lacks them."""

    opening: str
    thought: str
    closing: str
    answer: str


@dataclass(frozen=True, slots=True)
class ThinkTags:
    """How one model family marks the thoughts with which a reply opens."""

    open: str
    close: str
    markers: tuple[str, ...]  # The pieces of the tags for which a model may have special tokens.
    layout: str  # A past thought before its answer, with `{}` for the thought.

    def appear_in(self, template: str) -> bool:
        return any(marker in template for marker in self.markers)

    def split(self, reply: str, already_open: bool = False) -> SplitReply:
        """Finds the thoughts at the start of `reply`. Any later tag is only part of the answer.

        If the prompt had them `already_open`, a closing tag alone shows that there were thoughts.
        """
        if reply.lstrip(SPACES).startswith(self.open):
            start = reply.index(self.open) + len(self.open)
        elif already_open and self.close in reply:
            start = 0
        else:
            return SplitReply("", "", "", reply)
        return SplitReply(reply[:start], *reply[start:].partition(self.close))


THINK = ThinkTags("<think>", "</think>", ("<think>", "</think>"), "<think>\n{}\n</think>\n\n")
