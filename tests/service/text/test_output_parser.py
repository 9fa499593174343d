import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.service.text.conversation import Tool, ToolPolicy
from tailrace.service.text.events import CallArguments, CallBegun, Reasoning, Text
from tailrace.service.text.output_parser import OutputParser
from tailrace.service.text.tool_formats import (
    DEEPSEEK_V3,
    GEMMA4,
    GLM_45,
    GLM_47,
    GRANITE,
    HERMES,
    KIMI_K2,
    LFM2,
    LLAMA,
    MINIMAX_M2,
    MISTRAL,
    MISTRAL_LIST,
    OLMO3,
    QWEN3_CODER,
)
from tests.support.tools import MADE, NATIVE, WEATHER, WRITTEN

every_format = pytest.mark.parametrize("form", WRITTEN, ids=lambda form: form.name)
tagged_formats = pytest.mark.parametrize("form", NATIVE, ids=lambda form: form.name)


def parser(form=None, thinking="may", several=True, parameters=WEATHER):
    functions = [Tool("weather", parameters=parameters), Tool("time")]
    return OutputParser(thinking, form and ToolPolicy(form, functions, False, several))


def join(parser, pieces):
    reasoning, content, calls = "", "", []
    for number, piece in enumerate(pieces, 1):
        for event in parser.add(piece, final=number == len(pieces)):
            match event:
                case Reasoning(text):
                    reasoning += text
                case Text(text):
                    content += text
                case CallBegun(index, name):
                    assert index == len(calls)
                    calls.append([name, ""])
                case CallArguments(index, text):
                    assert index == len(calls) - 1
                    calls[-1][1] += text
        if parser.done:
            break
    return reasoning, content, [tuple(call) for call in calls]


def split(text, *given, **options):
    whole = join(parser(*given, **options), [text])
    assert join(parser(*given, **options), [*text, ""]) == whole
    return whole


@every_format
def test_thoughts_words_and_two_calls(form):
    assert form.write(MADE) == WRITTEN[form]
    assert split(WRITTEN[form], form) == ("", "", MADE)
    text = f"<think>\nHm, <b>.\n</think>\n\nLet me look.\n\n{WRITTEN[form]}"
    assert split(text, form) == ("Hm, <b>.", "Let me look.", MADE)


@every_format
def test_arguments_are_sent_as_they_come(form):
    events = parser(form).add(WRITTEN[form].partition("days")[0], final=False)
    assert events == [CallBegun(0, "weather"), CallArguments(0, MADE[0][1].partition("days")[0])]


def test_events_keep_the_order_in_which_they_were_written():
    call = HERMES.write([("time", "{}")])
    events = parser(HERMES).add(f"<think>Hm.</think>Before.{call}After.", final=True)
    assert events == [
        Reasoning("Hm."),
        Text("Before."),
        CallBegun(0, "time"),
        CallArguments(0, "{}"),
        Text("After."),
    ]


@every_format
def test_a_single_call_ends_the_reply_when_that_was_asked_for(form):
    assert split(WRITTEN[form], form, several=False) == ("", "", MADE[:1])


@every_format
def test_without_tools_it_is_all_content(form):
    assert split(WRITTEN[form]) == ("", WRITTEN[form], [])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, "Use <tool_call> for that. "),
        (HERMES, '<tool_call>\n{"name": 3}\n</tool_call>'),
        (HERMES, "<tool_call>{oops"),
        (HERMES, " a <tool_c"),
        (HERMES, " <thin"),
        (GRANITE, "<|tool_call|>[1, 2]"),
        (LLAMA, '{"name": "Ada", "parameters": {}}'),
        (LLAMA, '{"name": "time"}'),
        (LLAMA, "<|python_tag|>print(1)"),
        (DEEPSEEK_V3, DEEPSEEK_V3.opening + DEEPSEEK_V3.markers[2] + " no call {"),
        (GLM_45, "Use <tool_call> for that. "),
        (GLM_47, "<tool_call><arg_key>a"),
        (QWEN3_CODER, "<tool_call>\n<function=time> is how"),
        (MISTRAL, "[TOOL_CALLS] starts a call {"),
        (LFM2, "<|tool_call_start|> starts a call (or two)"),
        (GEMMA4, "<|tool_call>weather{}"),
    ],
)
def test_what_only_looks_like_a_call_stays_text(form, text):
    assert split(text, form) == ("", text, [])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, '<tool_call>{"arguments": {"days": 1}, "name": "weather"}</tool_call>'),
        (HERMES, r'<tool_call>{"name": "weather", "arguments": "{\"days\": 1}"}'),
        (GRANITE, '<tool_call>[{"arguments": {"days": 1}, "name": "weather"}]'),
        (LLAMA, ' {"name":"weather","parameters":{"days":1}}'),
        (LLAMA, '{"type": "function", "name": "weather", "parameters": {"days": 1}}'),
        (MISTRAL, '[TOOL_CALLS]weather[CALL_ID]a1B2c3D4e[ARGS]{"days": 1}'),
        (MISTRAL_LIST, '[TOOL_CALLS] [{"name": "weather", "arguments": {"days": 1}, "id": "a"}]'),
        (KIMI_K2, KIMI_K2.write([("weather", ' {"days": 1}')]).replace("functions.", " ")),
        (LFM2, "<|tool_call_start|>weather( days = 1, )<|tool_call_end|>"),
        (OLMO3, "<function_calls>\nweather(days=1)\n</function_calls>"),
        (GEMMA4, "<|tool_call>call:weather{ days: 1 }"),
    ],
)
def test_calls_as_models_really_write_them(form, text):
    _, content, [(name, arguments)] = split(text, form)
    assert (content, name, json.loads(arguments)) == ("", "weather", {"days": 1})


def test_a_reply_that_is_cut_keeps_its_calls_and_shows_no_half_marker():
    assert split(WRITTEN[HERMES][:-4], HERMES) == ("", "", MADE)
    assert split('<tool_call>{"name": "time", "arguments": {"a', HERMES) == (
        "",
        "",
        [("time", '{"a')],
    )


@tagged_formats
def test_tagged_arguments_become_json(form):
    text = f"\n<think>Hm.</think>\nLet me look.\n{NATIVE[form]}"
    assert split(text, form) == ("Hm.", "Let me look.", MADE)
    assert split(NATIVE[form], form, several=False) == ("", "", MADE[:1])


@tagged_formats
def test_a_tagged_string_is_sent_as_it_comes_and_a_cut_one_stays_open(form):
    text = NATIVE[form].partition(" b")[0]
    assert parser(form).add(text, final=False)[1].text == '{"city": "a \\"}\\"'
    for end in range(NATIVE[form].index("city"), NATIVE[form].index("time")):
        _, content, [(name, arguments)] = split(NATIVE[form][:end], form)
        assert (content, name) == ("", "weather")
        assert MADE[0][1].startswith(arguments.removesuffix("}"))


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, ' a\n\t<b> "é\\\n', ' a\n\t<b> "é\\\n'),
        ({"type": "string"}, "", ""),
        ({"type": "integer"}, " 12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '[1, {"a": "b"}]', [1, {"a": "b"}]),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "12", 12),
        ({"$ref": "#/$defs/digit"}, "1", "1"),
        ({"const": "1"}, "1", "1"),
        ({"$ref": "#/properties/x", "type": {}, "anyOf": 3}, "1", 1),
        (None, '"quoted"', '"quoted"'),
        (None, "[" * 200, "[" * 200),
    ],
    ids=lambda given: str(given)[:30],
)
def test_a_tagged_value_takes_its_type_from_the_schema(schema, text, value):
    parameters = {"properties": {"x": schema}, "$defs": {"digit": {"enum": ["1", "2"]}}}
    for form, call in {
        GLM_47: f"weather<arg_key>x</arg_key><arg_value>{text}</arg_value>",
        QWEN3_CODER: f"<function=weather><parameter=x>\n{text}\n</parameter></function>",
    }.items():
        _, _, [(_, given)] = split(f"<tool_call>{call}</tool_call>", form, parameters=parameters)
        assert repr(json.loads(given)) == repr({"x": value})


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text("a'\"\\\n\0é ,)<"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("k:'"), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=100, deadline=None)
@given(value=_VALUES)
def test_pythons_literals_and_json_become_the_values_that_they_were_written_from(value):
    for written in (repr(value), json.dumps(value)):
        _, content, [(_, arguments)] = split(f"<function_calls>weather(x={written})", OLMO3)
        assert (content, json.loads(arguments)) == ("", {"x": value})


@pytest.mark.parametrize(
    ("form", "call", "value"),
    [
        (LFM2, "weather(x='it's\n\\d')", "it's\n\\d"),
        (LFM2, 'weather(x=("""a"b""", ""))', ['a"b', ""]),
        (GEMMA4, 'call:weather{x:<|"|>\\n, }<tool_call|><|"|>}', "\\n, }<tool_call|>"),
        (
            GEMMA4,
            'call:weather{x:[{a b:-1.5,<|"|>c<|"|>:None},true]}',
            [{"a b": -1.5, "c": None}, True],
        ),
        (
            MINIMAX_M2,
            '<invoke name="weather"><parameter name="x">  a\n</parameter></invoke>',
            "  a\n",
        ),
    ],
    ids=lambda given: getattr(given, "name", ""),
)
def test_values_as_each_family_writes_them(form, call, value):
    _, content, [(_, arguments)] = split(form.markers[0] + call, form)
    assert (content, json.loads(arguments)) == ("", {"x": value})


def test_words_after_a_list_of_python_calls_are_no_call():
    assert split(f"{NATIVE[LFM2]}time() [1]", LFM2) == ("", "time() [1]", MADE)


def test_a_json_answer_is_not_held_back_as_a_bare_call():
    assert parser(LLAMA).add('{"answer": 4', final=False) == [Text('{"answer": 4')]


def test_thinking_that_the_prompt_began_or_ruled_out():
    assert split("a</think> b", thinking="has begun") == ("a", "b", [])
    assert split("cut sho", thinking="has begun") == ("cut sho", "", [])
    assert split("<think>a</think>", thinking="never") == ("", "<think>a</think>", [])


@every_format
@settings(max_examples=200)
@given(data=st.data())
def test_the_result_does_not_depend_on_where_the_text_is_cut(form, data):
    words = [*form.markers, *'{}[]"\\ \n,;a', "<think>", "</think>", form.head, form.tail, "{}"]
    if form.tags:
        words += [*NATIVE[form].partition("city"), *NATIVE[form].partition(" b")]
    pieces = data.draw(st.lists(st.sampled_from(words), min_size=1, max_size=14))
    assert join(parser(form), pieces) == split("".join(pieces), form)
