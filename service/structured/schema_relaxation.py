"""Fits a grammar's prepared schemas to what llguidance can follow, by asking llguidance.

Its limits depend on its regex syntax, its budgets and how keywords combine, so no list of ours
could predict them. All of this may be slow, and runs where the grammar is compiled.
"""

import bisect
import functools
import json
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tailrace.engine.errors import RequestError
from tailrace.service.structured.number_bounds import BOUNDS
from tailrace.service.structured.schema_parts import define, parts
from tailrace.service.text.conversation import Schema

T = TypeVar("T")

_SCHEMA_RULE = re.compile(r'(?m)^(\w+: %json )(\{.*"x-guidance": \{"whitespace_pattern".*\})$')
_MAX_ATTEMPTS = 200
_MAX_SECONDS = 20
# Keywords that end up in one lexeme, by their type. Where they clash, the earlier ones are kept.
_LEXEMES = {
    "pattern": ("string", ("pattern", "minLength", "maxLength", "format")),
    "multipleOf": ("number", (*BOUNDS, "multipleOf")),
}
# Where other keywords clash, those that lead to other parts are kept first. Otherwise a fault in a
# part would show only once it is reachable, and cost the keyword that leads to it.
_LINKS = ("$ref", "properties", "required", "prefixItems", "items", "allOf", "anyOf", "oneOf")
_SHAPE = ("type", "const", "enum", "patternProperties", "additionalProperties")
# Each key applies to whatever the listed keywords don't match. If one of those is dropped, the key
# is dropped too, or it would apply to more than the schema meant.
_DEPENDS_ON = {
    "additionalProperties": ("properties", "patternProperties"),
    "items": ("prefixItems",),
}


@functools.cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")


class Fitter:
    """Compiles one grammar, leaving out of its lenient schemas what llguidance refuses."""

    def __init__(self, grammar: str, param: str, limits: LLParserLimits) -> None:
        self._param, self._limits = param, limits
        self._deadline = time.thread_time() + _MAX_SECONDS
        self._pieces = _SCHEMA_RULE.split(grammar)  # Every third piece is a schema.
        self._schemas: list[Schema] = [json.loads(text) for text in self._pieces[2::3]]
        self._verdicts: dict[str, bool] = {}

    def compile(self, vocabulary: LLTokenizer) -> LLMatcher:
        """Returns the grammar's matcher, which holds an error if it could not be made to fit."""
        lenient = [schema for schema in self._schemas if schema["x-guidance"]["lenient"]]
        for schema in self._schemas:
            self._list_finite_patterns(schema)
        for schema in lenient:
            for part, key in list(self._refused_in_lexemes(schema)):
                part.pop(key, None)
        matcher = self._matcher(vocabulary)
        if matcher.is_error() and lenient:
            self._keep_what_compiles(lenient, lambda: not self._matcher(vocabulary).is_error())
            matcher = self._matcher(vocabulary)
        return matcher

    def culprit(self) -> str | None:
        """A keyword that llguidance refuses, with its value. Its own errors seldom name one."""
        for schema in self._schemas:
            for part, key in self._refused_in_lexemes(schema):
                return f"`{key}` {json.dumps(part[key])[:200]}"
            for pattern in (key for p in parts(schema) for key in p.get("patternProperties", ())):
                if not self._compiles(("type", "string"), [("pattern", pattern)]):
                    return f"`patternProperties` {json.dumps(pattern)[:200]}"
        return None

    def _matcher(self, vocabulary: LLTokenizer) -> LLMatcher:
        self._pieces[2::3] = map(json.dumps, self._schemas)
        return self._start("".join(self._pieces), vocabulary)

    def _start(self, grammar: str, vocabulary: LLTokenizer) -> LLMatcher:
        self._check_time()
        matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=self._limits)
        matcher.compute_bitmask()  # Some faults show only now.
        return matcher

    def _probe(self, schema: Schema) -> LLMatcher:
        head = '%llguidance {"no_forcing": true}'
        return self._start(f"{head}\nstart: %json {json.dumps(schema)}", _bytes())

    def _check_time(self) -> None:
        # An error, not a looser grammar: a reply must not depend on the machine's speed.
        if time.thread_time() > self._deadline:
            message = f"`{self._param}` takes over {_MAX_SECONDS} s to compile; simplify it"
            raise RequestError(message, self._param)

    def _refused_in_lexemes(self, schema: Schema) -> Iterator[tuple[Schema, str]]:
        """Tries strings and numbers one by one, which is far cheaper than whole grammars."""
        for part in parts(schema):
            for sign, (kind, keys) in _LEXEMES.items():
                if sign in part:
                    given = [(key, part[key]) for key in keys if key in part]
                    integer = kind == "number" and part.get("type") == "integer"
                    typed = ("type", "integer" if integer else kind)
                    kept = dict(_most_of(given, functools.partial(self._compiles, typed)))
                    yield from ((part, key) for key, _ in given if key not in kept)

    def _compiles(self, typed: tuple[str, str], entries: Sequence[tuple[str, object]]) -> bool:
        schema = dict([typed, *entries])
        if (text := json.dumps(schema)) not in self._verdicts:
            self._verdicts[text] = not self._probe(schema).is_error()
        return self._verdicts[text]

    def _keep_what_compiles(self, schemas: list[Schema], compiles: Callable[[], bool]) -> None:
        """Takes every keyword out of `schemas`, and puts back as many as the grammar can take."""
        whole = {id(part): (part, dict(part)) for schema in schemas for part in parts(schema)}
        fixed = {(id(schema), key) for schema in schemas for key in ("$defs", "x-guidance")}
        # A tool's arguments must stay an object.
        fixed |= {(id(schema), "type") for schema in schemas if schema.get("type") == "object"}

        def compiles_with(keywords: Sequence[tuple[int, str]]) -> bool:
            kept = fixed.union(keywords)
            for number, (part, given) in whole.items():
                part.clear()
                for key, value in given.items():
                    needed = (key, *filter(given.__contains__, _DEPENDS_ON.get(key, ())))
                    if all((number, each) in kept for each in needed):
                        part[key] = value
            return compiles()

        if compiles_with([]):  # Otherwise the fault lies elsewhere in the grammar.
            keywords = [(number, key) for number, (_, given) in whole.items() for key in given]
            keywords.sort(key=lambda entry: _rank(entry[1]))
            compiles_with(_most_of(keywords, compiles_with))

    def _list_finite_patterns(self, schema: Schema) -> None:
        """Turns `patternProperties` that match only names used in `schema` into `properties`.

        llguidance takes named properties out of a pattern. If none were left, it would still allow
        the comma before such a property, and then have no way on.
        """
        patterned = [part for part in parts(schema) if part.get("patternProperties")]
        names = _quoted_names(schema) if patterned else []
        for part in patterned:
            for pattern in list(part["patternProperties"]):
                if (matches := self._all_matches(pattern, names)) is not None:
                    value = define(schema, part["patternProperties"].pop(pattern))
                    named = part.setdefault("properties", {})
                    for name in matches:
                        named[name] = {"allOf": [named[name], value]} if name in named else value

    def _all_matches(self, pattern: str, names: list[bytes]) -> list[str] | None:
        """Every string that `pattern` matches, or None if one is not among the sorted `names`."""
        matcher = self._probe({"type": "string", "pattern": pattern})
        if matcher.is_error():
            return [] if "Unsatisfiable" in matcher.get_error() else None
        matches, left = [], [(b"", matcher)]
        while left:
            self._check_time()
            text, matcher = left.pop()
            if matcher.is_accepting():
                matches.append(json.loads(text))
                continue
            allowed = int.from_bytes(matcher.compute_bitmask(), "little")
            for byte in (byte for byte in range(256) if allowed >> byte & 1):
                at = bisect.bisect_left(names, longer := text + bytes([byte]))
                if at == len(names) or not names[at].startswith(longer):
                    return None
                left.append((longer, matcher.deep_copy()))
                left[-1][1].consume_token(byte)
            if matcher.is_error():
                return None
        return sorted(matches)


def _rank(keyword: str) -> int:
    return -1 if keyword in _LINKS else (*_SHAPE, keyword).index(keyword)


def _quoted_names(schema: Schema) -> list[bytes]:
    names = set()
    for part in parts(schema):
        required = part["required"] if isinstance(part.get("required"), list) else []
        for name in (*part.get("properties", ()), *required):
            names.add(json.dumps(name, ensure_ascii=False).encode())
    return sorted(names)


def _most_of(items: list[T], works: Callable[[list[T]], bool]) -> list[T]:
    """As many of `items` as work together, preferring earlier ones. Failing runs are halved."""
    kept: list[T] = []
    left = [items]
    for _ in range(_MAX_ATTEMPTS):
        if not left:
            break
        if works(kept + (run := left.pop())):
            kept += run
        elif half := len(run) // 2:
            left += (run[half:], run[:half])
    return kept
