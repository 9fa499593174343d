"""A random model writes nonsense, so whatever form its replies have comes from the grammar."""

import json
import re

import jsonschema
import pytest

from tailrace.engine.request import GrammarError
from tailrace.service.constraints import Calling, GrammarWriter
from tailrace.service.grammars import Grammars
from tailrace.service.schemas import Function
from tailrace.service.tokenizer import Tokenizer
from tests.support.checkpoints import byte_tokenizer
from tests.support.tools import MADE, TOOLS, WRITTEN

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


def as_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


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


@pytest.mark.parametrize("form", WRITTEN, ids=lambda form: form.name)
def test_spelled_markers_end_thoughts_and_bind_the_calls_that_follow_words(tiny, form):
    grammars = Grammars(tokenizer := Tokenizer(tiny()), {1})
    calling = Calling(form, [Function(**tool["function"]) for tool in TOOLS], False, True)
    grammar = GrammarWriter(grammars.special_token).write(None, calling, "has begun")

    def follow(text):
        matcher = grammars.compile(grammar, "tools").copy()
        for token in [*tokenizer.encode(text, "", add_special_tokens=False), 1]:
            matcher.advance(token)

    text = f"Hm, </ no.</think>\nI will <look>. {form.write(MADE[:1])}"
    follow(text)
    for wrong in (text.replace('"days": 2', '"days": 3'), text[:-1], "No end of thoughts"):
        with pytest.raises(GrammarError):
            follow(wrong)
