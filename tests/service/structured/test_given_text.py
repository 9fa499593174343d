"""A grammar starts after the part of the reply that the prompt already holds."""

import json

import pytest
import tokenizers
import transformers

from tailrace.engine.errors import RequestError
from tailrace.service.structured.constraints import GrammarWriter, OutputFormat
from tailrace.service.text.conversation import Tool, ToolPolicy
from tailrace.service.text.tokenizer import Tokenizer
from tailrace.service.text.tool_formats import HERMES
from tests.support.checkpoints import byte_tokenizer
from tests.support.walks import END, Walker

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "integer"}, "b": {"type": "string"}, "c": {"const": True}},
    "required": ["a", "b", "c"],
    "additionalProperties": False,
}
ANSWER = '{"a": 12, "b": "é🌊 \\n</think></s>", "c": true}'


@pytest.fixture(scope="module", params=["spelled", "special", "added"])
def model(request, tmp_path_factory):
    """Has tokens of several bytes, and adds a space before a text as SentencePiece models do."""
    described = json.loads(byte_tokenizer().backend_tokenizer.to_str())
    described["pre_tokenizer"]["add_prefix_space"] = True
    for pair in (["t", "r"], ["tr", "u"], ["tru", "e"], ['"', ":"], ["1", "2"], ["{", '"']):
        described["model"]["merges"].append(pair)
        described["model"]["vocab"]["".join(pair)] = len(described["model"]["vocab"])
    backend = tokenizers.Tokenizer.from_str(json.dumps(described))
    if request.param != "spelled":
        (backend.add_special_tokens if request.param == "special" else backend.add_tokens)(MARKERS)
    folder = tmp_path_factory.mktemp("tokenizer")
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    fast.save_pretrained(folder)
    return Walker(Tokenizer(folder))


def grammar_of(model, thinking="never", tools=None):
    answer = None if tools else OutputFormat.json(SCHEMA, "response_format")
    return GrammarWriter(model.grammars.special_token).write(answer, tools, thinking)


def test_an_answer_continues_from_any_character(model):
    grammar = grammar_of(model)
    for cut in range(1, len(ANSWER) + 1):
        assert model.accepts(grammar, ANSWER[cut:], given=ANSWER[:cut]), cut
        assert not model.accepts(grammar, ANSWER, given=ANSWER[:cut]), cut


def test_given_text_may_hold_thoughts_and_their_markers(model):
    for thinking, opening in (("may", "<think>"), ("has begun", "")):
        grammar, given = grammar_of(model, thinking), f"{opening}Hm, {'so. ' * 500}</think>\n"
        assert model.accepts(grammar, ANSWER, given)
        assert model.accepts(grammar, ANSWER[8:], given + ANSWER[:8])
        assert not model.accepts(grammar, "Words.", given)


def test_given_text_may_hold_a_whole_call_and_the_start_of_another(model):
    grammar = grammar_of(model, tools=ToolPolicy(HERMES, [Tool("f", None, SCHEMA)], True, True))
    call = HERMES.write([("f", ANSWER)])
    assert model.accepts(grammar, "", given=call)
    assert not model.accepts(grammar, "", given=f"{call}\n{call[:30]}")
    with pytest.raises(RequestError, match='"g'):
        model.accepts(grammar, "", given=f"{call}\n{HERMES.write([('g', ANSWER)])}")


def test_after_a_complete_text_every_choice_can_only_end(model):
    matchers = model.grammars.matchers(grammar_of(model), "response_format", 2, list, ANSWER)
    assert [int.from_bytes(matcher.allowed, "little") for matcher in matchers] == [1 << END] * 2


@pytest.mark.parametrize(
    ("fits", "rest"),
    [("", "Sure!"), ('{"a": ', '"x"'), (ANSWER[:-5], "false}"), (ANSWER, "}"), (ANSWER, "</s>")],
)
def test_given_text_that_does_not_fit_is_refused_with_the_place(model, fits, rest):
    with pytest.raises(RequestError) as raised:
        model.accepts(grammar_of(model), "", given=fits + rest)
    assert raised.value.param == "response_format"
    assert f"{json.dumps(rest)} can't follow its first {len(fits)} characters" in str(raised.value)
