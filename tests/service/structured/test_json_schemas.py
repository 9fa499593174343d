"""What is enforced, skipped and refused in a schema. The jsonschema library is the oracle."""

import json

import jsonschema
import pytest

from tailrace.engine.errors import RequestError
from tailrace.service.text.tokenizer import Tokenizer
from tests.support.walks import Walker

NS = 17 * 10**17
SMALL = {"enum": [1, 2]}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


@pytest.fixture(scope="module")
def walker(tiny):
    return Walker(Tokenizer(tiny()))


def closed(properties, **more):
    return {"type": "object", "properties": properties, "additionalProperties": False} | more


def assert_agrees(walker, schema, values, lenient=False, like=None):
    """The grammar takes those of `values` that are valid, and random walks give only valid ones."""
    like = like or schema
    oracle = jsonschema.validators.validator_for(like)(like)
    grammar = walker.answer(schema, lenient)
    verdicts = [walker.accepts(grammar, json.dumps(value)) for value in values]
    assert verdicts == [oracle.is_valid(value) for value in values]
    for text in walker.texts(grammar, 8):
        oracle.validate(json.loads(text))


# A part, the keyword in it that can't be enforced, and a value that is valid without that keyword.
UNENFORCEABLE = [
    *(
        ({"type": "string", "maxLength": 3, "pattern": pattern}, "pattern", "abc")
        for pattern in (r"\bid\b", r"\Bx", r"(?<!a)b", r"(a)\1", "^[^]$", "^a{", r"\cA", r"a\Z")
    ),
    ({"type": "array", "items": SMALL, "uniqueItems": True}, "uniqueItems", [1, 1]),
    ({"type": "array", "items": SMALL, "contains": {"const": 2}}, "contains", [1]),
    (SMALL | {"not": {"const": 1}}, "not", 1),
    (SMALL | {"if": {"const": 1}, "then": False}, "if", 1),
    (closed({"a": SMALL}, dependentRequired={"a": ["b"]}), "dependentRequired", {"a": 1}),
    (closed({"a": SMALL}, propertyNames={"not": {"const": "a"}}), "not", {"a": 1}),
    (closed({"a": SMALL}, propertyNames={"pattern": "b"}), "propertyNames", {"a": 1}),
    ({"type": "number", "minimum": 0, "maximum": 1, "multipleOf": 0.07}, "multipleOf", 0.5),
    ({"type": "integer", "minimum": NS, "multipleOf": 10**9}, "multipleOf", NS + 1),
    ({"type": "integer", "minimum": NS, "multipleOf": 86_400_000}, "multipleOf", NS + 1),
    ({"type": "integer", "minimum": 10**30}, "minimum", 10**30),
    ({"type": "integer", "const": NS + 1}, "const", NS + 1),
    ({"type": "boolean", "$ref": "other.json#/a"}, "$ref", True),
    ({"type": "boolean", "$ref": "#/$defs/missing"}, "$ref", True),
    ({"type": "object", "patternProperties": {r"\bx": SMALL}}, "patternProperties", {"x": 1}),
    ({"type": "object", "patternProperties": {"a": SMALL, "b": {}}}, "patternProperties", {"a": 1}),
]


@pytest.mark.parametrize(("part", "keyword", "value"), UNENFORCEABLE)
def test_what_cannot_be_enforced_is_skipped_alone_or_else_refused_by_name(
    walker, part, keyword, value
):
    def beside_others(part):
        code = {"type": "string", "pattern": "^[a-c]{2}$"}
        return closed({"part": part, "code": code}, required=["part", "code"])

    rest = {key: inner for key, inner in part.items() if key not in (keyword, "propertyNames")}
    values = [{"part": each, "code": code} for each in (value, None) for code in ("ab", "ax")]
    assert_agrees(walker, beside_others(part), values, True, like=beside_others(rest))
    with pytest.raises(RequestError, match="can't be enforced") as raised:
        walker.texts(walker.call(beside_others(part), strict=True), 1)
    assert keyword.replace("Properties", "Propert") in str(raised.value)


def test_a_constant_too_large_to_enforce_keeps_its_type(walker):
    large = 1234567890123456789
    values = [large, "a", 1.5, [], None]
    assert_agrees(walker, {"enum": [large, None]}, values, True, {"type": ["integer", "null"]})
    assert_agrees(walker, {"const": large}, values, True, {"type": "integer"})


def test_a_loose_tool_is_relaxed_but_a_strict_one_beside_it_never_is(server):
    word = closed({"a": {"type": "string", "pattern": r"\bid\b", "maxLength": 3}}, required=["a"])

    def ask(*strictness):
        tools = [
            {
                "type": "function",
                "function": {"name": f"f{i}", "parameters": word, "strict": strict},
            }
            for i, strict in enumerate(strictness)
        ]
        body = {"messages": [{"role": "user", "content": "hi"}], "tools": tools, "seed": 1}
        body |= {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 300}
        return server.http.post("/v1/chat/completions", json=body).json()

    (call,) = ask(None, False)["choices"][0]["message"]["tool_calls"]
    assert len(json.loads(call["function"]["arguments"])["a"]) <= 3
    assert ask(None, True)["error"]["message"].startswith(r'`pattern` "\\bid\\b" in `tools`')


@pytest.mark.parametrize(
    "part",
    [
        {"$ref": "#/properties/a"},
        {"$ref": "#", "type": "object", "minProperties": 1},
        {"oneOf": [{"type": "integer"}, {"type": "number"}]},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"allOf": [{"type": "string"}, {"type": "null"}]},
        {"type": "array", "items": False, "minItems": 1},
        {"type": "str", "required": True, "properties": [], "maxLength": "3", "enum": 4},
        "string",
        False,
    ],
    ids=json.dumps,
)
def test_even_a_broken_parameter_leaves_the_others_bound(walker, part):
    schema = closed({"b": SMALL, "a": part}, required=["b"])
    schema["required"] += ["a"] * ("minProperties" not in str(part))
    assert {arguments["b"] for arguments in walker.arguments(schema, 12)} == {1, 2}


def test_a_tool_may_require_a_parameter_that_it_does_not_describe(walker):
    schema = {"type": ["object", "null"], "properties": {"a": SMALL}, "required": ["a", "b"]}
    assert [list(arguments) for arguments in walker.arguments(schema, 2)] == [["a", "b"]] * 2


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize(
    "schema",
    [
        closed({"name": SMALL}, patternProperties={"^name$": {"minimum": 2}}),
        closed({"name": SMALL}, patternProperties={"^name$": SMALL}, required=["name"]),
        closed({"name": SMALL, "b": SMALL}, patternProperties={"^(name|b)$": {"const": 2}}),
        closed({"name": SMALL}, patternProperties={"^(name|b)$": {"const": 2}}),
        closed({"name": SMALL}, patternProperties={"^n": {"const": 2}}),
        closed({"name": SMALL}, patternProperties={"^name$": {"const": 2}, "^n": SMALL}),
        closed({}, patternProperties={"^name$": SMALL}, required=["name"]),
        closed({"name": SMALL}, patternProperties={r"[^\s\S]": SMALL}),
        {"allOf": [{"required": ["name"]}, closed({}, patternProperties={"^name$": SMALL})]},
    ],
)
def test_properties_that_a_pattern_also_matches_obey_both(walker, schema, lenient):
    values = [{}, {"name": 1}, {"name": 2}, {"name": 3}, {"name": 2, "b": 2}, {"name": 2, "n": 2}]
    assert_agrees(walker, schema, values, lenient)


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize(
    ("bounds", "inside"),
    [
        ({"minimum": 1.7e18, "maximum": 1.8e18}, [NS, NS + 123456789, 18 * 10**17]),
        ({"minimum": NS + 1, "maximum": NS + 2001}, [NS + 1000]),
        ({"exclusiveMinimum": NS, "exclusiveMaximum": NS + 1024}, [NS + 600]),
        ({"minimum": NS, "exclusiveMinimum": True} | DRAFT_4, [NS + 600]),
        ({"minimum": NS}, [NS, 9 * 10**18]),
        ({"maximum": -NS}, [-NS, -9 * 10**18]),
        ({"minimum": 0, "maximum": 2**64 - 1}, [0, NS + 1]),
        ({"minimum": -(2**63), "maximum": 2**63 - 1}, [-NS - 1, NS + 1]),
        ({"exclusiveMinimum": -1e308, "maximum": 5}, [-NS, 5]),
        ({"exclusiveMinimum": 2**53 - 1, "maximum": 2**53 + 3}, [2**53, 2**53 + 2]),
    ],
)
def test_large_bounds_let_in_numbers_between_them_and_none_beyond(walker, kind, bounds, inside):
    schema = {"type": kind} | bounds
    oracle = jsonschema.validators.validator_for(schema)(schema)
    edges = [int(bound) for bound in bounds.values() if type(bound) in (int, float)]
    near = [edge + step for edge in edges for step in (-1, 0, 1)]
    assert_agrees(walker, schema, inside + [value for value in near if not oracle.is_valid(value)])


@pytest.mark.parametrize(
    "schema",
    [
        {
            "type": "array",
            "items": {"$ref": "#/components/a~1b%20c"},
            "components": {"a/b c": SMALL},
        },
        {"type": "array", "items": {"$ref": "#one"}, "$defs": {"a": SMALL | {"$anchor": "one"}}},
        {"$id": "urn:a", "items": {"$ref": "#/$defs/a"}, "$defs": {"a": SMALL}, "type": "array"},
        {
            "$id": "https://example.com/list",
            "type": "array",
            "items": {"$ref": "item"},
            "$defs": {"a": {"$id": "item", "$ref": "#/$defs/a", "$defs": {"a": SMALL}}},
        },
        {"type": "array", "prefixItems": [SMALL], "items": {"$ref": "#/prefixItems/0"}},
        {"type": "array", "items": [SMALL], "additionalItems": False} | DRAFT_4,
        {"type": "array", "prefixItems": [SMALL], "unevaluatedItems": False},
        {"type": "array", "items": SMALL, "uniqueItems": False, "maxItems": 2**64, "minItems": 1.0},
        {"type": "array", "items": {"anyOf": [{"not": {}}, SMALL]}, "format": "unheard-of"},
        {"type": "array", "items": {"$ref": "#/$defs/no"}, "$defs": {"no": False}},
        {"type": "array", "items": SMALL, "$defs": {"unused": {"uniqueItems": True}}},
    ],
)
def test_every_way_to_say_an_enforceable_thing_is_enforced(walker, schema):
    assert_agrees(walker, schema, [[], [1], [1, 2], [3], [1, 3]])


def test_alternatives_that_overlap_are_refused_unless_lenient(walker):
    pets = [closed({"kind": {"enum": kinds}}) for kinds in (["cat", "dog"], ["dog"])]
    with pytest.raises(RequestError, match="oneOf"):
        walker.values({"oneOf": pets}, 1)
    assert_agrees(walker, {"oneOf": pets}, [{"kind": "cat"}, {"kind": 1}], True, {"anyOf": pets})


def test_a_schema_that_takes_too_long_to_fit_is_refused_not_loosened(walker, monkeypatch):
    monkeypatch.setattr("tailrace.service.structured.schema_relaxation._MAX_SECONDS", -1)
    with pytest.raises(RequestError, match="to compile"):
        walker.values({"type": "string", "pattern": "^a$"}, 1, lenient=True)
