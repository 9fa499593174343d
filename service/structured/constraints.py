"""Writes a request's output constraints as a grammar in llguidance's Lark syntax."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from llguidance import regex_to_lark

from tailrace.engine.errors import RequestError
from tailrace.service.bounded_json import load_json
from tailrace.service.structured.json_schemas import (
    MAX_REGEX_CHARACTERS,
    SPACE,
    arguments_schema,
    prepare_schema,
)
from tailrace.service.text.conversation import Schema, Thinking, Tool, ToolPolicy
from tailrace.service.text.tool_formats import END_THINK, THINK, ToolFormat

MAX_GRAMMAR_CHARACTERS = 1 << 20


@dataclass(frozen=True, slots=True)
class OutputFormat:
    """A constraint on the answer: a JSON schema, a regex or a list of choices."""

    param: str  # The request field that asked for it, which errors name.
    rule: str  # The right-hand side of a Lark rule.

    @classmethod
    def json(cls, schema: Schema | str, param: str, lenient: bool = False) -> Self:
        given = (
            load_json(schema.encode(errors="replace"), param) if isinstance(schema, str) else schema
        )
        if not isinstance(given, dict):
            raise RequestError(f"`{param}` must be a JSON schema, which is an object", param)
        return cls(param, f"%json {_quoted(prepare_schema(given, param, lenient))}")

    @classmethod
    def regex(cls, pattern: str, param: str) -> Self:
        if len(pattern) > MAX_REGEX_CHARACTERS:
            raise RequestError(f"the regex has over {MAX_REGEX_CHARACTERS} characters", param)
        try:
            return cls(param, f"/{regex_to_lark(pattern)}/" if pattern else '""')
        except UnicodeError:
            raise RequestError(f"`{param}` is not valid Unicode text", param) from None

    @classmethod
    def choice(cls, choices: Sequence[str], param: str) -> Self:
        return cls(param, " | ".join(map(_quoted, choices)))


def is_constrained(answer: OutputFormat | None, tool_policy: ToolPolicy | None) -> bool:
    """Whether the reply needs a grammar: for an output format, a required call or a strict tool."""
    strict = tool_policy and (tool_policy.required or any(f.strict for f in tool_policy.tools))
    return bool(answer or strict)


class GrammarWriter:
    """Builds one request's grammar: any reasoning, then tool calls or the answer."""

    def __init__(self, special_token: Callable[[str], int | None]) -> None:
        """`special_token` finds the id of a marker that a grammar can't spell as text."""
        self._special_token = special_token
        self._rules = ["TEXT: /(?s:.*)/", f"SPACE: /{SPACE}/"]

    def write(
        self, answer: OutputFormat | None, tool_policy: ToolPolicy | None, thinking: Thinking
    ) -> str:
        options = []
        if tool_policy:
            options = self._calls_or_text(tool_policy, free=not (answer or tool_policy.required))
        if answer and not (tool_policy and tool_policy.required):
            options.append(self._rule(answer.rule))
        thought = ""
        if thinking != "never":
            thought = f"{self._up_to(END_THINK)} SPACE?"
            if thinking == "may":
                thought = f"({self._literal(THINK)} {thought})?"
        # Forcing is off: llguidance tokenizes forced text like a prompt, so text that spells a
        # special token would become that token.
        head = '%llguidance {"no_forcing": true}'
        return "\n".join([head, f"start: {thought} ({' | '.join(options)})", *self._rules])

    def _calls_or_text(self, tool_policy: ToolPolicy, free: bool) -> list[str]:
        """Returns the alternatives for a reply with tools. `free` also allows plain text."""
        form, marker = tool_policy.format, tool_policy.format.markers[0]
        if not form.bare:
            opening = " | ".join(map(self._up_to if free else self._literal, form.starts))
            return [f"({opening}) {self._calls(tool_policy)}", *["TEXT"] * free]
        # The marker is optional in this format, and the lexer never backtracks. So if the
        # alternative is JSON, a call is split into the same lexemes as JSON. If the alternative is
        # plain text, a call's head is one lexeme, and the text may not begin with it.
        heads, calls = [], []
        for function in tool_policy.tools:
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

    def _calls(self, tool_policy: ToolPolicy) -> str:
        """The grammar for everything that follows the format's first marker."""
        form, marker = tool_policy.format, tool_policy.format.markers[0]
        before, after = form.head.split("NAME")
        named = self._rule(
            " | ".join(
                f"{self._literal(f.name + after, form)} {self._rule(_arguments(f))}"
                for f in tool_policy.tools
            )
        )
        call = f"{named} {self._literal(form.tail, form)}"
        first = self._literal((form.opening + before).removeprefix(marker), form)
        more = f"({self._literal(form.between + before, form)} {call})*"
        closing = self._literal(form.closing, form)
        return f"{first} {call} {more if tool_policy.parallel else ''} {closing}"

    def _rule(self, body: str, attributes: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def _lexeme(self, body: str) -> str:
        name = f"LEXEME_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def _up_to(self, marker: str) -> str:
        """The grammar for any text up to and including `marker`."""
        if self._special_token(marker) is not None:
            return f"TEXT? {self._literal(marker)}"
        return self._rule(f"TEXT {self._literal(marker)}", "[lazy]")

    def _literal(self, text: str, form: ToolFormat | None = None) -> str:
        """The grammar for exactly `text`. Markers that are special tokens are matched by id."""
        markers = form.markers if form else (text,)
        pieces = filter(None, re.split(f"({'|'.join(map(re.escape, markers))})", text))
        tokens = (
            (piece, self._special_token(piece) if piece in markers else None) for piece in pieces
        )
        return " ".join(_quoted(p) if token is None else f"<[{token}]>" for p, token in tokens)


def _arguments(function: Tool) -> str:
    return f"%json {_quoted(arguments_schema(function))}"


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
