"""The ways in which models write tool calls and thoughts."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from tailrace.service.text.think_tags import THINK, ThinkTags

RESPONSE, END_RESPONSE = "<response>", "</response>"  # Granite 3.3 wraps its answer in these.
IS_STRING, IS_JSON = ' string="true">', ' string="false">'  # How DSML gives a value's type.

CallIds = Literal["any", "nine characters", "numbered"]
"""The form that the ids of calls must have. A numbered one is like `functions.weather:0`."""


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
    typed: bool = False  # The key's tag ends in `IS_STRING` or `IS_JSON`.


@dataclass(frozen=True, slots=True)
class Literals:
    """The punctuation of arguments that are written like a programming language's literals."""

    opening: str
    quotes: tuple[str, ...]  # Longest first. Between quotes that are markers, nothing is escaped.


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
    head: str  # NAME stands for the function's name, and INDEX for the call's number.
    # Where `head` is neither JSON nor tags, a regex for what may follow its marker. Its group is
    # the function's name.
    head_pattern: str = ""
    tail: str
    between: str
    closing: str = ""
    punctuation: str = ""  # What a model may put around its calls, besides markers and spaces.
    bare: bool = False  # The model makes one call at most, and may leave out the marker.
    # One of these is set if the model's arguments are not JSON. Under a grammar it writes JSON,
    # unless its tags are `typed`.
    tags: Tags | None = None
    literals: Literals | None = None
    thoughts: ThinkTags = THINK
    channels: bool = False  # A reply is a series of messages, as `harmony.py` describes.
    wraps_answer: bool = False  # Its template may ask for `<response>` tags.
    end_tokens: tuple[str, ...] = ()  # They end a reply that has calls.
    call_ids: CallIds = "any"
    result_role: str = "tool"  # The role that is tried first for a tool's result.
    inner_token: str = ""  # A token inside each marker, if the rest of the marker is plain text.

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
        last = (self.closing or self.tail).rpartition("\n")[2].lstrip("}")
        return next(filter(last.endswith, self.markers), last)

    @property
    def call_marker(self) -> str:
        """The marker with which each call starts, if there is one."""
        return next(filter(self.head.startswith, self.markers), "")

    @property
    def is_json(self) -> bool:
        return "{" in self.head

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """Renders calls, each given as a function's name and its arguments as JSON."""
        texts = (
            self.head.replace("INDEX", str(index)).replace("NAME", name) + given + self.tail
            for index, (name, given) in enumerate(calls)
        )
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
    end_tokens=("<|eom_id|>",),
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
    wraps_answer=True,
)


def _json_list(name: str, start: str, end: str = "") -> ToolFormat:
    """The format whose calls are one JSON array, after or between markers."""
    markers, closing = tuple(filter(None, (start, end))), f"]{end}"
    return ToolFormat(
        name=name,
        markers=markers,
        opening=f"{start}[",
        head=GRANITE.head,
        tail="}",
        between=", ",
        closing=closing,
        punctuation="[,]",
    )


NEMOTRON = _json_list("nemotron", "<TOOLCALL>", "</TOOLCALL>")
PHI4_MINI = replace(
    _json_list("phi-4-mini", "<|tool_call|>", "<|/tool_call|>"), result_role="tool_response"
)
MISTRAL_LIST = replace(_json_list("mistral-list", "[TOOL_CALLS]"), call_ids="nine characters")
MISTRAL = ToolFormat(
    name="mistral",
    markers=("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    head="[TOOL_CALLS]NAME[ARGS]",
    head_pattern=r"([^\s<>\[]+)(?:\[CALL_ID\][a-zA-Z0-9]*)?(?:\[ARGS\])?\s*",
    tail="",
    between="",
    thoughts=ThinkTags("[THINK]", "[/THINK]", ("[THINK]", "[/THINK]"), "[THINK]{}[/THINK]"),
    call_ids="nine characters",
)

_CALLS, _END_CALLS, _CALL, _END_CALL, _SEPARATOR = _DEEPSEEK_MARKERS = tuple(
    f"<\uff5ctool▁{words}\uff5c>"  # Full-width bars.
    for words in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)
_DEEPSEEK_HEAD = rf"(?:function{_SEPARATOR})?([^\s<>]+)(?:{_SEPARATOR})?\s*(?:```(?:json)?\s*)?"
DEEPSEEK_V3 = ToolFormat(
    name="deepseek-v3",
    markers=_DEEPSEEK_MARKERS,
    opening=_CALLS,
    head=f"{_CALL}function{_SEPARATOR}NAME\n```json\n",
    head_pattern=_DEEPSEEK_HEAD,
    tail=f"\n```{_END_CALL}",
    between="\n",
    closing=_END_CALLS,
    punctuation="`",
)
DEEPSEEK_V31 = ToolFormat(
    name="deepseek-v3.1",
    markers=_DEEPSEEK_MARKERS,
    opening=_CALLS,
    head=f"{_CALL}NAME{_SEPARATOR}",
    head_pattern=_DEEPSEEK_HEAD,
    tail=_END_CALL,
    between="",
    closing=_END_CALLS,
)
KIMI_K2 = ToolFormat(
    name="kimi-k2",
    markers=(
        *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        *("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
    ),
    opening="<|tool_calls_section_begin|>",
    head="<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>",
    head_pattern=r"(?:functions\.)?([^\s<>]+?)(?::[0-9]+)?\s*<\|tool_call_argument_begin\|>\s*",
    tail="<|tool_call_end|>",
    between="",
    closing="<|tool_calls_section_end|>",
    call_ids="numbered",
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
    end_tokens=("<|observation|>",),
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
MINIMAX_M2 = ToolFormat(
    name="minimax-m2",
    markers=("<minimax:tool_call>", "</minimax:tool_call>", '<invoke name="', "</invoke>"),
    opening="<minimax:tool_call>\n",
    head='<invoke name="NAME">\n',
    tail="\n</invoke>",
    between="\n",
    closing="\n</minimax:tool_call>",
    tags=Tags(
        name='<invoke name="',
        after_name='">',
        key='<parameter name="',
        after_key='">',
        after_value="</parameter>",
        ends=("</invoke>", "</minimax:tool_call>"),
    ),
)

PYTHON = Literals("(", ('"""', "'''", '"', "'"))
OLMO3 = ToolFormat(
    name="olmo3",
    markers=("<function_calls>", "</function_calls>"),
    opening="<function_calls>",
    head="NAME(**",
    head_pattern=r"([^\s<>]+)",
    tail=")",
    between="\n",
    closing="</function_calls>",
    punctuation="[,]",
    literals=PYTHON,
)
LFM2 = replace(
    OLMO3,
    name="lfm2",
    markers=("<|tool_call_start|>", "<|tool_call_end|>"),
    opening="<|tool_call_start|>[",
    between=", ",
    closing="]<|tool_call_end|>",
)
GEMMA4 = ToolFormat(
    name="gemma4",
    markers=("<|tool_call>", "<tool_call|>", '<|"|>'),
    head="<|tool_call>call:NAME",
    head_pattern=r"call:([^\s<>]+)",
    tail="<tool_call|>",
    between="",
    literals=Literals("{", ('<|"|>', '"', "'")),
    thoughts=ThinkTags(
        "<|channel>thought",
        "<channel|>",
        ("<|channel>", "<channel|>"),
        "<|channel>thought\n{}\n<channel|>",
    ),
    end_tokens=("<|tool_response>",),
)

CHANNEL, MESSAGE, CONSTRAIN, START, END = _HARMONY_MARKERS = tuple(
    f"<|{word}|>" for word in ("channel", "message", "constrain", "start", "end")
)
HARMONY = ToolFormat(
    name="harmony",
    markers=_HARMONY_MARKERS,
    head=f"{CHANNEL}commentary to=functions.NAME {CONSTRAIN}json{MESSAGE}",
    tail="",
    between=f"{END}{START}assistant",
    # Its template refuses a header in a message's text, so a thought there has no tags.
    thoughts=ThinkTags(f"{CHANNEL}analysis{MESSAGE}", END, _HARMONY_MARKERS, "{}\n\n"),
    channels=True,
    end_tokens=("<|call|>", "<|return|>"),
)

DSML = "\uff5cDSML\uff5c"
"""The token inside each tag of the calls of DeepSeek-V3.2 and later."""


def _dsml(name: str, block: str) -> ToolFormat:
    start, end = f"<{DSML}{block}>", f"</{DSML}{block}>"
    call, end_call = f'<{DSML}invoke name="', f"</{DSML}invoke>"
    return ToolFormat(
        name=name,
        markers=(start, end, call, end_call),
        opening=f"{start}\n",
        head=f'{call}NAME">\n',
        tail=f"\n{end_call}",
        between="\n",
        closing=f"\n{end}",
        tags=Tags(
            name=call,
            after_name='">',
            key=f'<{DSML}parameter name="',
            after_key='"',
            after_value=f"</{DSML}parameter>",
            ends=(end_call, end),
            typed=True,
        ),
        inner_token=DSML,
    )


DEEPSEEK_V32 = _dsml("deepseek-v3.2", "function_calls")
DEEPSEEK_V4 = _dsml("deepseek-v4", "tool_calls")
UNSUPPORTED = replace(HERMES, name="unsupported")  # DSML with other tags than these two have.


# The first entry whose texts are all in a template gives its format.
_SIGNS: list[tuple[tuple[str, ...], ToolFormat]] = [
    ((DSML, "function_calls>"), DEEPSEEK_V32),
    ((DSML, "tool_calls>"), DEEPSEEK_V4),
    ((_CALLS, "```json"), DEEPSEEK_V3),
    ((_CALLS,), DEEPSEEK_V31),
    ((START, CHANNEL, MESSAGE), HARMONY),
    (("<|tool_call>",), GEMMA4),
    (("<|tool_calls_section_begin|>",), KIMI_K2),
    (("<minimax:tool_call>",), MINIMAX_M2),
    (("[ARGS]", THINK.open), replace(MISTRAL, thoughts=THINK)),  # The first Magistral.
    (("[TOOL_CALLS]", "[ARGS]"), MISTRAL),
    (("[THINK]",), MISTRAL),
    (("[TOOL_CALLS]",), MISTRAL_LIST),
    (("<TOOLCALL>",), NEMOTRON),
    (("<function_calls>", "<functions>"), OLMO3),
    # LFM2's templates list the tools, but only the later ones write calls.
    (("<|tool_call_start|>",), LFM2),
    (("List of tools: ", "<|im_start|>"), LFM2),
    (("<|/tool|>",), PHI4_MINI),
    (("<|tool_call|>",), GRANITE),
    (("<tool_call>", "</arg_key><arg_value>"), GLM_47),
    (("<tool_call>", "<arg_key>"), GLM_45),
    (("<tool_call>", "<function="), QWEN3_CODER),
    (("<tool_call>",), HERMES),
    (("<|python_tag|>",), LLAMA),
    (("ipython",), LLAMA),
]


def format_of(template: str) -> ToolFormat | None:
    """Detects the format from the markers in a chat template's source."""
    return next((form for signs, form in _SIGNS if all(s in template for s in signs)), None)
