"""Under a grammar, DSML calls keep their native parameters and still fit the tool's schema."""

import json

import jsonschema
import pytest

from tailrace import RequestError
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.service.structured.constraints import GrammarWriter
from tailrace.service.structured.grammars import Grammars
from tailrace.service.text.tokenizer import Tokenizer
from tailrace.service.text.tool_formats import DEEPSEEK_V4
from tests.support.deepseek import DSML, built_in
from tests.support.tools import dsml
from tests.support.walks import END, Walker, one_call, parsed_arguments

TREE = {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}
DEFS = {"tree": TREE, "word": {"type": "string", "maxLength": 2}}
END_VALUE = dsml("</@parameter>")
# A parameter's schema, values that it allows, and values that it doesn't.
CASES = [
    ({"type": "string"}, ["", 'a "b"\n\\ <c> </', "12", "</parameter>"], [12, END_VALUE]),
    ({"type": "string", "minLength": 1, "maxLength": 2}, ["é🌊", "<", "</"], ["", "abc"]),
    ({"enum": ["a", "a</b", "", 1]}, ["a", "a</b", "", 1], ["b", "1", 2]),
    ({"type": "string", "enum": ["a", 1]}, ["a"], [1]),
    ({"type": "integer", "enum": ["a", 1]}, [1], ["a"]),
    ({"const": "1"}, ["1"], [1]),
    ({"type": ["string", "null"], "maxLength": 1}, ["a", None], ["ab", 1]),
    ({"anyOf": [{"$ref": "#/$defs/word"}, {"type": "boolean"}]}, ["ab", True], ["abc", None]),
    ({"type": "integer", "minimum": 3, "maximum": 30}, [3, 30], [2, "3"]),
    ({"$ref": "#/$defs/tree"}, [[], [[[]]]], [[1], "[]"]),
    ({"type": "array", "items": {"type": "string"}, "maxItems": 2}, [[END_VALUE]], [[1]]),
    ({}, ["a", 1, {"b": None}], []),
]


def object_of(properties, **more):
    return {"type": "object", "properties": properties, "$defs": DEFS, **more}


def call(arguments, as_json=False):
    lines = (
        dsml(f'<@parameter name="{key}" string="true">{value}</@parameter>')
        if isinstance(value, str) and not as_json
        else dsml(f'<@parameter name="{key}" string="false">')
        + json.dumps(value, ensure_ascii=False)
        + END_VALUE
        for key, value in arguments.items()
    )
    return DEEPSEEK_V4.write([("f", "\n".join(lines))])


def parsed(text, schema):
    return parsed_arguments(text, schema, DEEPSEEK_V4)


@pytest.fixture(scope="module")
def walker(tiny):
    return Walker(Tokenizer(tiny()))


def grammar_of(walker, schema, strict=True):
    return walker.call(schema, strict, DEEPSEEK_V4)


@pytest.fixture(scope="module", params=[False, True], ids=["added", "special"])
def accepts(request, shared_folders):
    """Whether the grammar allows a text. DSML is a token in its tags, and spelled in JSON."""
    _, tokenizer = built_in(shared_folders, "v4", special=request.param)
    model = Walker(tokenizer)

    def accepts(schema, text, strict=True):
        (matcher,) = model.grammars.matchers(grammar_of(model, schema, strict), "tools", 1, list)
        quoted = f'"</{DSML[0]}'
        pieces = text.replace(quoted, f"{quoted}\0").split("\0") if '["</' in text else [text]
        for token in [*(t for piece in pieces for t in tokenizer.encode(piece, "", False)), END]:
            if not int.from_bytes(matcher.allowed, "little") >> token & 1:
                return False
            matcher.advance(token)
        return True

    return accepts


@pytest.mark.parametrize(("part", "good", "bad"), CASES, ids=lambda given: str(given)[:40])
def test_a_parameter_takes_the_values_of_its_schema_in_their_native_form(accepts, part, good, bad):
    schema = object_of({"x": part}, required=["x"])
    for value in good:
        assert accepts(schema, call({"x": value})), value
        assert parsed(call({"x": value}), schema) == {"x": value}
    assert [value for value in bad if accepts(schema, call({"x": value}))] == []


@pytest.mark.parametrize(
    ("part", "good", "bad"),
    [
        ({"type": "string", "pattern": "^[a-c]\n$"}, "a\n", "d\n"),
        ({"type": "string", "format": "date"}, "2020-01-31", "today"),
        ({"anyOf": [{"const": "a"}, {"type": "string", "pattern": "^b$"}]}, "b", "c"),
    ],
)
def test_a_string_with_a_pattern_is_written_as_json(accepts, part, good, bad):
    schema = object_of({"x": part}, required=["x"])
    texts = [call({"x": value}, as_json) for as_json in (True, False) for value in (good, bad)]
    assert [accepts(schema, text) for text in texts] == [True, False, False, False]
    assert parsed(texts[0], schema) == {"x": good}


@pytest.mark.parametrize("limits", [{}, {"minLength": 300}, {"maxLength": 100_000}], ids=str)
def test_a_long_string_in_a_real_vocabulary_stays_within_the_lexers_budget(real_model, limits):
    tokenizer = Tokenizer(Checkpoint(real_model).folder)
    grammars = Grammars(tokenizer, {tokenizer.end_token})
    policy = one_call(object_of({"x": {"type": "string", **limits}}), True, DEEPSEEK_V4)
    grammar = GrammarWriter(grammars.special_token, DEEPSEEK_V4).write(None, policy, "never")
    (matcher,) = grammars.matchers(grammar, "tools", 1, list)
    text = call({"x": '<p class="a">Some words.</p>\n' * 15 + '"So."'})
    for token in [*tokenizer.encode(text, "", False), tokenizer.end_token]:
        assert int.from_bytes(matcher.allowed, "little") >> token & 1, matcher.error
        matcher.advance(token)


def test_only_optional_parameters_may_be_left_out_and_none_added(accepts):
    schema = object_of({"a": {}, "ab": {}, "c": {}, "no": False}, required=["ab"])
    allowed = [["ab"], ["a", "ab"], ["a", "ab", "c"]]
    for names in (*allowed, [], ["a", "c"], ["ab", "d"], ["ab", "no"]):
        assert accepts(schema, call(dict.fromkeys(names, 1))) == (names in allowed), names
    assert accepts(None, call({}))
    assert accepts(None, call({}).replace("\n\n", "\n"))


def test_a_tool_that_is_not_strict_skips_what_cannot_be_enforced(accepts):
    schema = object_of({"x": {"type": "string", "pattern": r"(?!\.)a", "maxLength": 1}})
    texts = [call({"x": value}, as_json=True) for value in ("b", "bb")]
    assert [accepts(schema, text, strict=False) for text in texts] == [True, False]


@pytest.mark.parametrize(
    ("schema", "is_native"),
    [
        (object_of({f"p{n}": case[0] for n, case in enumerate(CASES[:-1])}), True),
        (object_of({"a": {"const": 1}}, additionalProperties={"const": 2}), False),
        (object_of({"a": {"anyOf": [{"$ref": "#"}, {"const": 1}]}}, required=["a"]), False),
        (object_of({'a"b': {"const": 1}}, required=['a"b']), False),
        (
            {"anyOf": [object_of({k: {"const": 1}}, additionalProperties=False) for k in "ab"]},
            False,
        ),
    ],
    ids=["parameters", "open", "recursive", "quoted key", "union"],
)
def test_whatever_the_grammar_allows_is_parsed_into_valid_arguments(walker, schema, is_native):
    texts = walker.texts(grammar_of(walker, schema), 12)
    for text in texts:
        jsonschema.validate(parsed(text, schema), schema)
    assert any(END_VALUE in text for text in texts) == is_native


def test_many_parameters_that_share_large_definitions_stay_a_small_grammar(walker):
    big = {"enum": list(range(2000))}
    schema = {"properties": {f"p{n}": {"$ref": "#/$defs/big"} for n in range(500)}}
    assert len(grammar_of(walker, schema | {"$defs": {"big": big}})) < 50_000


@pytest.mark.parametrize(
    "part",
    [
        {"type": "strin"},
        {"type": {}},
        {"type": []},
        {"enum": "a"},
        {"anyOf": []},
        {"type": "string", "minLength": 3, "maxLength": 2},
        {"type": "string", "minLength": -1},
        {"$ref": "#/properties/x"},
        {"anyOf": [{"$ref": "#/properties/x"}, False]},
    ],
    ids=str,
)
def test_a_malformed_parameter_that_is_not_strict_leaves_the_others_usable(accepts, part):
    schema = object_of({"a": {"type": "string"}, "x": part})
    assert accepts(schema, call({"a": "b"}), strict=False)


def test_a_strict_parameter_that_nothing_fits_may_be_left_out_but_not_required(accepts):
    schema = object_of({"a": {"const": 1}, "x": {"not": {}}})
    assert accepts(schema, call({"a": 1}))
    with pytest.raises(RequestError, match="can't be enforced"):
        accepts(schema | {"required": ["x"]}, "")
