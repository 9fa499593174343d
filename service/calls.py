"""The ways in which models write tool calls."""

from collections.abc import Iterable
from dataclasses import dataclass

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True, slots=True, kw_only=True)
class CallFormat:
    """A turn's calls are: opening, head + arguments + tail with `between` them, closing."""

    name: str
    markers: tuple[str, ...]  # The first begins the calls. A model may have a token for each.
    opening: str = ""
    head: str  # NAME stands for the function's.
    tail: str
    between: str
    closing: str = ""
    punctuation: str = ""  # What a model may put around its calls, besides markers and spaces.
    bare: bool = False  # Its models make one call, and may leave out the marker.

    @property
    def is_json(self) -> bool:
        return "{" in self.head

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """From each function's name and its arguments as JSON."""
        texts = (self.head.replace("NAME", name) + given + self.tail for name, given in calls)
        return self.opening + self.between.join(texts) + self.closing


HERMES = CallFormat(
    name="hermes",
    markers=("<tool_call>", "</tool_call>"),
    head='<tool_call>\n{"name": "NAME", "arguments": ',
    tail="}\n</tool_call>",
    between="\n",
)
LLAMA = CallFormat(
    name="llama3",
    markers=("<|python_tag|>",),
    opening="<|python_tag|>",
    head='{"name": "NAME", "parameters": ',
    tail="}",
    between="; ",
    punctuation=";",
    bare=True,
)
GRANITE = CallFormat(
    name="granite",
    markers=("<|tool_call|>",),
    opening="<|tool_call|>[",
    head='{"name": "NAME", "arguments": ',
    tail="}",
    between=", ",
    closing="]",
    punctuation="[,]",
)

_CALLS, _END_CALLS, _CALL, _END_CALL, _SEPARATOR = _DEEPSEEK_MARKERS = tuple(
    f"<\uff5ctool▁{words}\uff5c>"  # Full-width bars.
    for words in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)
DEEPSEEK_V3 = CallFormat(
    name="deepseek-v3",
    markers=_DEEPSEEK_MARKERS,
    opening=_CALLS,
    head=f"{_CALL}function{_SEPARATOR}NAME\n```json\n",
    tail=f"\n```{_END_CALL}",
    between="\n",
    closing=_END_CALLS,
    punctuation="`",
)
DEEPSEEK_V31 = CallFormat(
    name="deepseek-v3.1",
    markers=_DEEPSEEK_MARKERS,
    opening=_CALLS,
    head=f"{_CALL}NAME{_SEPARATOR}",
    tail=_END_CALL,
    between="",
    closing=_END_CALLS,
)


def format_of(template: str) -> CallFormat | None:
    """The format that a chat template's own text speaks of."""
    if _CALLS in template:
        return DEEPSEEK_V3 if "```json" in template else DEEPSEEK_V31
    if "<|tool_call|>" in template:
        return GRANITE
    # Some templates put XML arguments between the same markers.
    if "<tool_call>" in template and "<function=" not in template and "<arg_key>" not in template:
        return HERMES
    if "<|python_tag|>" in template or "ipython" in template:
        return LLAMA
    return None
