"""Tool calls over HTTP in each family's format, from a random model that only a grammar guides."""

import json
import re
from types import SimpleNamespace

import pytest

from tailrace.service.text.tool_formats import (
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    GLM_47,
    GRANITE,
    HERMES,
    LLAMA,
    MISTRAL_LIST,
    QWEN3_CODER,
)
from tests.support.apps import hosting
from tests.support.checkpoints import byte_tokenizer, save_tiny
from tests.support.tools import HISTORY, TEMPLATES, TOOLS, assert_valid

THINK, END_THINK = "<think>", "</think>"
ASK = {"model": "tiny", "messages": HISTORY, "tools": TOOLS, "seed": 1, "max_tokens": 4000}
ANSWER = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [[1], "two"]}}}
# The other formats differ only in their grammars, which test_reading_replies.py follows.
_FORMATS = (HERMES, LLAMA, GRANITE, DEEPSEEK_V3, DEEPSEEK_V31)
FAMILIES = [(form, special) for form in _FORMATS for special in (True, False)]
FAMILIES += [(GLM_47, True), (QWEN3_CODER, False), (MISTRAL_LIST, True)]


def label(param):
    return f"{param[0].name}-{'tokens' if param[1] else 'spelled'}"


@pytest.fixture(scope="module", params=FAMILIES, ids=label)
def family(request, tmp_path_factory):
    """Its markers are special tokens, or plain text."""
    (form, special), tokenizer = request.param, byte_tokenizer()
    folder = save_tiny(tmp_path_factory.mktemp("tools"), "llama-wide-head")
    if special:
        tokenizer.add_tokens(
            [form.markers[0], *form.markers[form.start_count :], THINK, END_THINK],
            special_tokens=True,
        )
    tokenizer.chat_template = TEMPLATES[form].replace("<think>", THINK * special)
    tokenizer.save_pretrained(folder)

    def bias(**values):
        texts = {"marker": form.markers[0], "think": THINK, "end_think": END_THINK, "end": "</s>"}
        ids = (tokenizer.convert_tokens_to_ids(texts[name]) for name in values)
        return dict(zip(ids, values.values(), strict=True)) if special else {}

    def ask(**fields):
        fields = ASK | {"n": 12, "temperature": 3, "logit_bias": bias(think=-100)} | fields
        return server.openai.chat.completions.create(**fields)

    with hosting(folder) as (_, server):
        assert server.runtime()["tool_format"] == form.name
        yield SimpleNamespace(form=form, special=special, ask=ask, bias=bias, server=server)
        server.assert_unharmed()


def called(choice):
    made = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]
    for call in made:
        assert_valid(*call)
    assert choice.finish_reason == "tool_calls"
    assert len({call.id for call in choice.message.tool_calls}) == len(made)
    return made


def test_required_calls_are_valid_and_stream_as_they_come_whole(family):
    whole = family.ask(tool_choice="required").choices
    made = [called(choice) for choice in whole]
    assert {choice.message.content for choice in whole} == {None}
    form_of_ids = "[a-zA-Z0-9]{9}" if family.form is MISTRAL_LIST else "call_[0-9a-f]{24}"
    assert re.fullmatch(form_of_ids, whole[0].message.tool_calls[0].id)
    assert {name for calls in made for name, _ in calls} == {"weather", "time"}
    assert (max(map(len, made)) == 1) == (family.form is LLAMA)

    streamed = [chunk.choices[0] for chunk in family.ask(tool_choice="required", stream=True)]
    for index, calls in enumerate(made):
        own = [choice for choice in streamed if choice.index == index]
        parts = [part for choice in own for part in choice.delta.tool_calls or ()]
        assert [choice.delta.role for choice in own if choice.delta.role] == ["assistant"]
        assert [c.finish_reason for c in own if c.finish_reason] == ["tool_calls"]
        assert [(p.index, p.function.name) for p in parts if p.id or p.function.name] == [
            (number, name) for number, (name, _) in enumerate(calls)
        ]
        for number, (_, arguments) in enumerate(calls):
            assert "".join(p.function.arguments for p in parts if p.index == number) == arguments


def test_a_named_or_unparallel_call_comes_once(family):
    named = family.ask(tool_choice={"type": "function", "function": {"name": "weather"}})
    assert {tuple(name for name, _ in called(c)) for c in named.choices} == {("weather",)}
    single = family.ask(tool_choice="required", parallel_tool_calls=False)
    assert {len(called(choice)) for choice in single.choices} == {1}


def test_tools_with_a_response_format_give_a_valid_call_or_a_valid_answer(family):
    choices = family.ask(response_format=ANSWER, n=24).choices
    answers = [json.loads(c.message.content) for c in choices if not c.message.tool_calls]
    assert all(called(choice) for choice in choices if choice.message.tool_calls)
    assert all(answer in ([1], "two") for answer in answers)
    assert 0 < len(answers) < 24


def test_strict_tools_leave_words_free_and_bind_calls(family):
    strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    bias = family.bias(marker=10, end=6, think=-100)
    choices = family.ask(tools=strict, logit_bias=bias, n=6).choices
    tool_policy = [choice for choice in choices if choice.message.tool_calls]
    assert all(map(called, tool_policy))
    assert any(choice.message.content for choice in tool_policy or choices)
    assert bool(tool_policy) == family.special  # It never spells a marker by chance.


def test_none_rules_calls_out(family):
    choices = family.ask(tool_choice="none", max_tokens=20, logit_bias=family.bias(marker=100))
    assert not any(choice.message.tool_calls for choice in choices.choices)


# A random model would never spell the end of its thoughts.
@pytest.mark.parametrize("family", [pair for pair in FAMILIES if pair[1]], indirect=True, ids=label)
def test_a_call_may_follow_reasoning(family):
    opened = {"extra_body": {"chat_template_kwargs": {"ponder": True}}}
    for fields in ({}, opened):
        bias = family.bias(think=100, end_think=6)
        choices = family.ask(tool_choice="required", logit_bias=bias, **fields).choices
        assert all(called(choice) and choice.message.content is None for choice in choices)
        assert any(getattr(choice.message, "reasoning_content", "") for choice in choices)
