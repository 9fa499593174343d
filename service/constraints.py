"""What a request demands of its reply's form, written as a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from tailrace.engine.errors import RequestError
from tailrace.service.calls import END_THINK, THINK, CallFormat
from tailrace.service.documents import load_json
from tailrace.service.json_schemas import LONGEST_REGEX, SPACE, arguments_of, prepared
from tailrace.service.schemas import Body, ChatRequest, Function, Schema, StructuredOutputs, Tool
from tailrace.service.template import Thinking

MAX_GRAMMAR_CHARACTERS = 1 << 20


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
        self._rules = ["TEXT: /(?s:.*)/", f"SPACE: /{SPACE}/"]

    def write(self, answer: Answer | None, calling: Calling | None, thinking: Thinking) -> str:
        options = []
        if calling:
            options = self._calls_or_words(calling, free=not (answer or calling.required))
        if answer and not (calling and calling.required):
            options.append(self._rule(answer.rule))
        thought = ""
        if thinking != "never":
            thought = f"{self._up_to(END_THINK)} SPACE?"
            if thinking == "may":
                thought = f"({self._literal(THINK)} {thought})?"
        # Forced text is tokenized as a prompt would be, where it may spell a special token.
        head = '%llguidance {"no_forcing": true}'
        return "\n".join([head, f"start: {thought} ({' | '.join(options)})", *self._rules])

    def _calls_or_words(self, calling: Calling, free: bool) -> list[str]:
        form, marker = calling.format, calling.format.markers[0]
        if not form.bare:
            opening = " | ".join(map(self._up_to if free else self._literal, form.starts))
            return [f"({opening}) {self._calls(calling)}", *["TEXT"] * free]
        # A lexeme never gives back what it has read. So beside JSON a call is cut as JSON is, and
        # beside words its head is one lexeme, with which the words may not begin.
        heads, calls = [], []
        for function in calling.functions:
            head = " SPACE? ".join(map(_quoted, ("{", '"name"', ":", _quoted(function.name))))
            if free:
                heads.append(f"SPACE? {_quoted(marker)}? {head}")
                head = self._lexeme(heads[-1])
            arguments = self._rule(_arguments(function))
            calls.append(f'{head} {_quoted(", " + form.head.rpartition(", ")[2])} {arguments} "}}"')
        call = self._rule(" | ".join(calls))
        tag = self._literal(marker)
        if not free:
            return [f"({tag})? {call}"]
        words = self._lexeme(f"TEXT & ~(({' | '.join(heads)} | TEXT {_quoted(marker)}) TEXT)")
        return [f"({words}? {tag})? {call}" if self._special_token(marker) else call, words]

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
        return (
            f"{first} {call} {more if calling.several else ''} {self._literal(form.closing, form)}"
        )

    def _rule(self, body: str, attributes: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def _lexeme(self, body: str) -> str:
        name = f"LEXEME_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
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
    return f"%json {_quoted(arguments_of(function))}"


def _json(schema: Schema | str, param: str) -> str:
    given = load_json(schema.encode(errors="replace"), param) if isinstance(schema, str) else schema
    if not isinstance(given, dict):
        raise RequestError(f"`{param}` must be a JSON schema, which is an object", param)
    return f"%json {_quoted(prepared(given, param))}"


def _regex(pattern: str, param: str) -> str:
    if len(pattern) > LONGEST_REGEX:
        raise RequestError(f"the regex has over {LONGEST_REGEX} characters", param)
    try:
        return f"/{regex_to_lark(pattern)}/" if pattern else '""'
    except UnicodeError:
        raise RequestError(f"`{param}` is not valid Unicode text", param) from None


def _choice(choices: list[str], _: str) -> str:
    return " | ".join(map(_quoted, choices))


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
