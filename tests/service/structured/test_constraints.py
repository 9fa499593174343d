"""A random model writes nonsense, so whatever form its replies have comes from the grammar."""

import json
import random
import re
from dataclasses import replace

import jsonschema
import pytest
from llguidance import LLParserLimits

from tailrace.service.structured.constraints import GrammarWriter, OutputFormat
from tailrace.service.structured.grammars import Grammars
from tailrace.service.text.conversation import Tool, ToolPolicy
from tailrace.service.text.think_tags import THINK
from tailrace.service.text.tokenizer import Tokenizer
from tailrace.service.text.tool_formats import GRANITE, LLAMA
from tests.support.checkpoints import byte_tokenizer
from tests.support.tools import MADE, TOOLS, WRITTEN, bound, with_days

CHAT = "/v1/chat/completions"
ASK = {"messages": [{"role": "user", "content": "hi"}], "seed": 1, "max_tokens": 1500}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/small"}, "maxItems": 3},
    },
    "required": ["name", "tags"],
    "additionalProperties": False,
    "$defs": {"small": {"type": "integer", "minimum": -5, "maximum": 50}},
}


def as_format(schema, strict=True):
    named = {"schema": schema, "strict": strict}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


def token(text):
    (only,) = byte_tokenizer().encode(text, add_special_tokens=False)
    return only


def contents(server, **fields):
    choices = server.http.post(CHAT, json=ASK | {"n": 8} | fields).json()["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    return [choice["message"]["content"] for choice in choices]


@pytest.mark.parametrize(
    "fields",
    [
        as_format(SCHEMA),
        {"structured_outputs": {"json": SCHEMA}},
        {"guided_json": json.dumps(SCHEMA)},
    ],
    ids=list,
)
def test_a_schema_is_obeyed_by_every_choice(server, fields):
    answers = contents(server, **fields, ignore_eos=True)
    for answer in answers:
        jsonschema.validate(json.loads(answer), SCHEMA)
    assert len(set(answers)) == 8


def test_a_response_format_is_lenient_unless_it_is_strict(server):
    a_set = {"type": "array", "items": {"const": 1}, "maxItems": 1, "uniqueItems": True}
    answers = contents(server, **as_format(a_set, strict=None))
    assert all(json.loads(answer) in ([], [1]) for answer in answers)


def test_a_json_object(server):
    bias = {token('"'): 4, token("}"): 3, token("]"): 3}
    answers = contents(server, response_format={"type": "json_object"}, logit_bias=bias)
    assert {type(json.loads(answer)) for answer in answers} == {dict}


def test_whitespace_is_bounded_even_if_the_model_wants_nothing_else(server):
    loose = SCHEMA | {"x-guidance": {"whitespace_pattern": r"\n+"}}
    for answer in contents(server, **as_format(loose), logit_bias={token("\n"): 100}):
        jsonschema.validate(json.loads(answer), SCHEMA)
        assert "\n" * 16 in answer
        assert "\n" * 17 not in answer


def test_a_regex_and_a_choice(server):
    pattern, choices = r'[0-9]{2}/(é|"x)\n\.', ["yes", "nö", 'say "\\"', "yes, 🌊", "\x7f\n"]
    assert all(
        re.fullmatch(pattern, a) for a in contents(server, structured_outputs={"regex": pattern})
    )
    assert set(contents(server, guided_choice=choices, n=100, temperature=50)) == set(choices)


def test_a_constraint_runs_in_replayed_graphs_and_repeats_in_a_crowd(server):
    body = {"prompt": "a", "seed": 4, "regex": "[a-z]{30}", "max_tokens": 40}
    eager = server.runtime()["eager_steps"]
    (alone,) = server.http.post("/v1/completions", json=body).json()["choices"]
    assert server.runtime()["eager_steps"] == eager + 1  # The prompt's.
    crowd = server.http.post("/v1/completions", json=body | {"prompt": ["b", "a", "c"], "n": 3})
    assert crowd.json()["choices"][3]["text"] == alone["text"]


@pytest.fixture(scope="module")
def accepts(tiny):
    grammars = Grammars(tokenizer := Tokenizer(tiny()), {1})

    def accepts(text, form, answer=None, thinking="never"):
        tool_policy = ToolPolicy(form, [Tool(**tool["function"]) for tool in TOOLS], False, True)
        writer = GrammarWriter(grammars.special_token, replace(form, thoughts=THINK))
        grammar = writer.write(answer, tool_policy, thinking)
        (matcher,) = grammars.matchers(grammar, "tools", 1, list)
        for token in [*tokenizer.encode(text, "", add_special_tokens=False), 1]:
            if not int.from_bytes(matcher.allowed, "little") >> token & 1:
                return False
            matcher.advance(token)
        return True

    return accepts


@pytest.mark.parametrize("form", WRITTEN, ids=lambda form: form.name)
def test_spelled_markers_end_thoughts_and_bind_the_calls_that_follow(accepts, form):
    words = "" if form.bare else "I will <look>. "
    text = f"Hm, </ no.</think>\n{words}{bound(form, 1)}"
    texts = (text, with_days(text, 3), text[:-1], "No end of thoughts")
    assert [accepts(t, form, thinking="has begun") for t in texts] == [True, False, False, False]


def test_granites_other_marker_binds_a_call_too(accepts):
    text = "Well. " + GRANITE.write(MADE[:1]).replace(*GRANITE.starts)
    assert [accepts(t, GRANITE) for t in (text, text.replace(": 2", ": 3"))] == [True, False]


@pytest.mark.parametrize("answer", [None, OutputFormat("", '%json {"type": "object"}')], ids=bool)
def test_a_bare_call_is_bound_beside_words_or_json_which_stay_free(accepts, answer):
    call = LLAMA.write(MADE[:1]).removeprefix(LLAMA.opening)
    for text in (call, LLAMA.opening + call, '{"name": "Ada"}', '{"age": 3}', '{"name": "tim"}'):
        assert accepts(text, LLAMA, answer), text
    assert accepts("Words.", LLAMA, answer) == (answer is None)
    assert answer or not accepts(call.replace('"days": 2', '"days": 3'), LLAMA)


def test_text_that_spells_a_special_token_stays_text(server):
    assert set(contents(server, guided_choice=["a</s>b<|turn|>"])) == {"a</s>b<|turn|>"}


def test_schemas_as_generators_write_them_bind_a_call(server):
    properties = {
        "mail": {"type": "string", "pattern": r"^(?!\.)[a-z]+$", "maxLength": 3},
        "count": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        "size": {"type": "number", "maximum": 1.797e308, "description": None, "enum": [2]},
        "maximum": {"const": {"maximum": 2**60}},
    }
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "properties": properties}
    tools = [
        {"type": "function", "function": {"name": "f", "parameters": schema | {"required": None}}}
    ]
    body = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    body |= {"logit_bias": {token(","): 30, token('"'): 20}, "stop": ["\n", "count"]}
    (call,) = server.http.post(CHAT, json=ASK | body).json()["choices"][0]["message"]["tool_calls"]
    given = json.loads(call["function"]["arguments"])
    assert given.keys() <= properties.keys()
    assert given["maximum"] == {"maximum": 2**60}


def test_a_constraint_that_leads_nowhere_is_the_clients_fault(server):
    endless = {"properties": {"a": {"$ref": "#/$defs/a"}}, "required": ["a"], "type": "object"}
    body = ASK | as_format(endless | {"$defs": {"a": {"$ref": "#/$defs/a"}}})
    response = server.http.post(CHAT, json=body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "constraint_failed")


def test_requests_with_one_grammar_do_not_share_its_budget(tiny, monkeypatch):
    monkeypatch.setattr(
        "tailrace.service.structured.grammars._LIMITS", LLParserLimits(max_lexer_states=1500)
    )
    grammars, rng = Grammars(Tokenizer(tiny()), {1}), random.Random(0)

    def survives(length):
        (matcher,) = grammars.matchers("start: /(.*a.{12}){9}/", "regex", 1, list)
        for letter in rng.choices("ab", k=length):
            if matcher.allowed:
                matcher.advance(token(letter))
        return bool(matcher.allowed)

    assert [survives(length) for length in (5, 2000, 5)] == [True, False, True]
