"""What a request demands of its reply's form, written as a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from tailrace.engine.errors import RequestError
from tailrace.service.calls import END_THINK, THINK, CallFormat
from tailrace.service.documents import load_json
from tailrace.service.schemas import Body, ChatRequest, Function, Schema, StructuredOutputs, Tool
from tailrace.service.template import Thinking

MAX_GRAMMAR_CHARACTERS = 1 << 20
_MOST_OBJECTS = 20_000
_LONGEST_REGEX = 32_768
# Each, and in a whole schema. Compiling takes time that grows faster than they do.
_LONGEST = {
    "properties": (1000, 10_000),
    "required": (1000, 10_000),
    "prefixItems": (1000, 10_000),
    "patternProperties": (64, 256),
    "pattern": (_LONGEST_REGEX, 8 * _LONGEST_REGEX),
}

_SPACE = r"[\x20\x0A\x0D\x09]{1,16}"  # Bounded, or a model could pad its JSON for ever.


@dataclass(frozen=True, slots=True)
class Answer:
    param: str  # The field that asked for it.
    rule: str


@dataclass(frozen=True, slots=True)
class Calling:
    format: CallFormat
    functions: Sequence[Function]
    required: bool
    several: bool


def answer_of(body: Body) -> Answer | None:
    outputs = body.structured_outputs or StructuredOutputs()
    schema: Schema | None = None
    if (form := body.response_format) and form.type != "text":
        schema = {"type": "object"}
        if form.type == "json_schema":
            if not form.json_schema or form.json_schema.schema is None:
                raise RequestError("`json_schema.schema` is missing", "response_format")
            schema = form.json_schema.schema
    asked: list[tuple[str, Any, Callable[[Any, str], str]]] = [
        ("response_format", schema, _json),
        ("structured_outputs", outputs.json, _json),
        ("structured_outputs", {"type": "object"} if outputs.json_object else None, _json),
        ("structured_outputs", outputs.regex, _regex),
        ("structured_outputs", outputs.choice, _choice),
        ("guided_json", body.guided_json, _json),
        ("guided_regex", body.guided_regex, _regex),
        ("guided_choice", body.guided_choice, _choice),
        ("regex", body.regex, _regex),
    ]
    answers = [Answer(name, rule(value, name)) for name, value, rule in asked if value is not None]
    if len(answers) > 1:
        names = " and ".join(f"`{answer.param}`" for answer in answers)
        raise RequestError(
            f"a reply can have one constraint, but {names} set one", answers[1].param
        )
    return answers[0] if answers else None


def calling_of(chat: ChatRequest, call_format: CallFormat) -> Calling | None:
    functions, choice = [tool.function for tool in chat.tools or ()], chat.tool_choice or "auto"
    if len({function.name for function in functions}) < len(functions):
        raise RequestError("two of the `tools` have the same name", "tools")
    if isinstance(choice, Tool):
        if not (named := [f for f in functions if f.name == choice.function.name]):
            raise RequestError(f"`tools` has no {choice.function.name!r}", "tool_choice")
        return Calling(call_format, named, required=True, several=False)
    if choice == "required" and not functions:
        raise RequestError("`tool_choice` is required, but there are no `tools`", "tool_choice")
    if choice == "none" or not functions:
        return None
    return Calling(
        call_format, functions, choice == "required", chat.parallel_tool_calls is not False
    )


def is_constrained(answer: Answer | None, calling: Calling | None) -> bool:
    strict = calling and (calling.required or any(f.strict for f in calling.functions))
    return bool(answer or strict)


class GrammarWriter:
    def __init__(self, special_token: Callable[[str], int | None]) -> None:
        """`special_token` finds the id of a marker that a grammar can't spell as text."""
        self._special_token = special_token
        self._rules = ["TEXT: /(?s:.*)/", f"SPACE: /{_SPACE}/"]

    def write(self, answer: Answer | None, calling: Calling | None, thinking: Thinking) -> str:
        options = []
        if calling:
            marker, calls = calling.format.markers[0], self._calls(calling)
            free = not (answer or calling.required)
            options.append(f"{self._up_to(marker) if free else self._literal(marker)} {calls}")
            options += ["TEXT"] * free
        if answer and not (calling and calling.required):
            options.append(self._rule(answer.rule))
        thought = ""
        if thinking != "never":
            thought = f"{self._up_to(END_THINK)} SPACE?"
            if thinking == "may":
                thought = f"({self._literal(THINK)} {thought})?"
        return "\n".join([f"start: {thought} ({' | '.join(options)})", *self._rules])

    def _calls(self, calling: Calling) -> str:
        """All that follows the first marker."""
        form, marker = calling.format, calling.format.markers[0]
        before, after = form.head.split("NAME")
        named = self._rule(
            " | ".join(
                f"{self._literal(f.name + after, form)} {self._rule(_arguments(f))}"
                for f in calling.functions
            )
        )
        call = f"{named} {self._literal(form.tail, form)}"
        first = self._literal((form.opening + before).removeprefix(marker), form)
        more = f"({self._literal(form.between + before, form)} {call})*"
        several = calling.several and not form.bare
        return f"{first} {call} {more if several else ''} {self._literal(form.closing, form)}"

    def _rule(self, body: str, attributes: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def _up_to(self, marker: str) -> str:
        if self._special_token(marker) is not None:
            return f"TEXT? {self._literal(marker)}"
        return self._rule(f"TEXT {self._literal(marker)}", "[lazy]")

    def _literal(self, text: str, form: CallFormat | None = None) -> str:
        markers = form.markers if form else (text,)
        pieces = filter(None, re.split(f"({'|'.join(map(re.escape, markers))})", text))
        tokens = (
            (piece, self._special_token(piece) if piece in markers else None) for piece in pieces
        )
        return " ".join(_quoted(p) if token is None else f"<[{token}]>" for p, token in tokens)


def _arguments(function: Function) -> str:
    schema = {"type": "object", "properties": {}} | (function.parameters or {})
    if schema.keys() <= {"type", "properties", "required", "title", "description", "$defs"}:
        schema["additionalProperties"] = False  # A function takes only what it names.
    if schema["type"] != "object":
        raise RequestError(f"the parameters of {function.name!r} must be an object", "tools")
    return _json(schema, "tools", lenient=not function.strict)


def _json(schema: Schema | str, param: str, lenient: bool = False) -> str:
    loaded = (
        load_json(schema.encode(errors="replace"), param) if isinstance(schema, str) else schema
    )
    if not isinstance(loaded, dict):
        raise RequestError(f"`{param}` must be a JSON schema, which is an object", param)
    _check_size(loaded, param)
    options = {"whitespace_pattern": _SPACE, "lenient": lenient, "coerce_one_of": lenient}
    return f"%json {_quoted(loaded | {'x-guidance': options})}"


def _check_size(schema: Schema, param: str) -> None:
    left: list[object] = [schema]
    objects, totals = 0, dict.fromkeys(_LONGEST, 0)
    while left:
        if isinstance(node := left.pop(), list):
            left += node
        if not isinstance(node, dict):
            continue
        left += node.values()
        if (objects := objects + 1) > _MOST_OBJECTS:
            raise RequestError(f"the schema has over {_MOST_OBJECTS} objects", param)
        for key, (each, in_all) in _LONGEST.items():
            length = len(value) if isinstance(value := node.get(key), Sized) else 0
            totals[key] += length
            if length > each or totals[key] > in_all:
                message = f"a `{key}` is too long: the limit is {each}, and {in_all} in all"
                raise RequestError(message, param)


def _regex(pattern: str, param: str) -> str:
    if len(pattern) > _LONGEST_REGEX:
        raise RequestError(f"the regex has over {_LONGEST_REGEX} characters", param)
    try:
        return f"/{regex_to_lark(pattern)}/" if pattern else '""'
    except UnicodeError:
        raise RequestError(f"`{param}` is not valid Unicode text", param) from None


def _choice(choices: list[str], _: str) -> str:
    return " | ".join(map(_quoted, choices))


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
