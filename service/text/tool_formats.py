"""The ways in which models write tool calls."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from tailrace.service.text.think_tags import THINK, ThinkTags

RESPONSE, END_RESPONSE = "<response>", "</response>"  # Granite 3.3 wraps its answer in these.


@dataclass(frozen=True, slots=True, kw_only=True)
class Tags:
    """The tags around a function's name and each argument's key and value, in XML-like formats."""

    name: str
    after_name: str = ""
    key: str
    after_key: str
    value: str = ""
    after_value: str
    ends: tuple[str, ...]  # Any of these ends the arguments.
    padded: bool = False  # A value has a line break on either side.


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolFormat:
    """One model family's syntax for calls and thoughts, used to parse, constrain and render them.

    A turn's calls are written as `opening`, then `head` + arguments + `tail` for each call with
    `between` as the separator, then `closing`.
    """

    name: str
    # The first marker starts the calls. A model may have a special token for each marker.
    markers: tuple[str, ...]
    start_count: int = 1  # How many of the leading `markers` can start the calls.
    opening: str = ""
    head: str  # NAME is a placeholder for the function's name.
    tail: str
    between: str
    closing: str = ""
    punctuation: str = ""  # What a model may put around its calls, besides markers and spaces.
    bare: bool = False  # The model makes one call at most, and may leave out the marker.
    # Set if the model writes arguments in tags. Under a grammar it writes JSON instead.
    tags: Tags | None = None
    thoughts: ThinkTags = THINK

    @property
    def starts(self) -> tuple[str, ...]:
        return self.markers[: self.start_count]

    @property
    def inner_starts(self) -> tuple[str, ...]:
        """A tag that also starts the calls, if the model leaves out the marker around it."""
        return (self.tags.name,) if self.tags and self.tags.name not in self.starts else ()

    @property
    def ending(self) -> str:
        """The last markup of a turn's calls, if any follows their JSON."""
        return (self.closing or self.tail).rpartition("\n")[2].lstrip("}")

    @property
    def is_json(self) -> bool:
        return "{" in self.head

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """Renders calls, each given as a function's name and its arguments as JSON."""
        texts = (self.head.replace("NAME", name) + given + self.tail for name, given in calls)
        return self.opening + self.between.join(texts) + self.closing


HERMES = ToolFormat(
    name="hermes",
    markers=("<tool_call>", "</tool_call>"),
    head='<tool_call>\n{"name": "NAME", "arguments": ',
    tail="}\n</tool_call>",
    between="\n",
)
LLAMA = ToolFormat(
    name="llama3",
    markers=("<|python_tag|>",),
    opening="<|python_tag|>",
    head='{"name": "NAME", "parameters": ',
    tail="}",
    between="; ",
    punctuation=";",
    bare=True,
)
GRANITE = ToolFormat(
    name="granite",
    markers=("<|tool_call|>", "<tool_call>"),
    start_count=2,  # Granite 3.1 writes the second, though its template asks for the first.
    opening="<|tool_call|>[",
    head='{"name": "NAME", "arguments": ',
    tail="}",
    between=", ",
    closing="]",
    punctuation="[,]",
)

_CALLS, _END_CALLS, _CALL, _END_CALL, SEPARATOR = _DEEPSEEK_MARKERS = tuple(
    f"<\uff5ctool▁{words}\uff5c>"  # Full-width bars.
    for words in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)
DEEPSEEK_V3 = ToolFormat(
    name="deepseek-v3",
    markers=_DEEPSEEK_MARKERS,
    opening=_CALLS,
    head=f"{_CALL}function{SEPARATOR}NAME\n```json\n",
    tail=f"\n```{_END_CALL}",
    between="\n",
    closing=_END_CALLS,
    punctuation="`",
)
DEEPSEEK_V31 = ToolFormat(
    name="deepseek-v3.1",
    markers=_DEEPSEEK_MARKERS,
    opening=_CALLS,
    head=f"{_CALL}NAME{SEPARATOR}",
    tail=_END_CALL,
    between="",
    closing=_END_CALLS,
)
GLM_45 = ToolFormat(
    name="glm-4.5",
    markers=(*HERMES.markers, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    head="<tool_call>NAME\n",
    tail="\n</tool_call>",
    between="\n",
    tags=Tags(
        name="<tool_call>",
        key="<arg_key>",
        after_key="</arg_key>",
        value="<arg_value>",
        after_value="</arg_value>",
        ends=("</tool_call>",),
    ),
)
GLM_47 = replace(GLM_45, name="glm-4.7", tail="</tool_call>", between="")
QWEN3_CODER = ToolFormat(
    name="qwen3-coder",
    markers=(*HERMES.markers, "<function=", "</function>"),
    head="<tool_call>\n<function=NAME>\n",
    tail="\n</function>\n</tool_call>",
    between="\n",
    tags=Tags(
        name="<function=",
        after_name=">",
        key="<parameter=",
        after_key=">",
        after_value="</parameter>",
        ends=("</function>", "</tool_call>"),
        padded=True,
    ),
)

DSML = "\uff5cDSML\uff5c"
"""A special token inside DeepSeek-V3.2's tags, which neither parser nor grammar supports."""
UNSUPPORTED = replace(HERMES, name="unsupported")


def format_of(template: str) -> ToolFormat | None:
    """Detects the tool format from the markers in a chat template's source."""
    if _CALLS in template:
        return DEEPSEEK_V3 if "```json" in template else DEEPSEEK_V31
    if "<|tool_call|>" in template:
        return GRANITE
    if "<tool_call>" in template:
        if "<arg_key>" in template:
            return GLM_47 if "</arg_key><arg_value>" in template else GLM_45
        return QWEN3_CODER if "<function=" in template else HERMES
    if "<|python_tag|>" in template or "ipython" in template:
        return LLAMA
    return None
