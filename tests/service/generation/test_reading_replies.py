"""Scripted replies, through the same preprocessing, grammar and parser as a model's."""

import functools
import json
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from tailrace.engine.errors import RequestError
from tailrace.engine.request import Output
from tailrace.service.generation.preprocess import Preprocessor
from tailrace.service.generation.prompts import PromptBuilder
from tailrace.service.generation.request import ModelDefaults
from tailrace.service.openai.endpoints import CHAT
from tailrace.service.structured.grammars import Grammars
from tailrace.service.text.chat_template import ChatTemplate
from tailrace.service.text.events import CallArguments, CallBegun, End, Reasoning, Text
from tailrace.service.text.tokenizer import Tokenizer
from tailrace.service.text.tool_formats import (
    DEEPSEEK_V3,
    GLM_45,
    GRANITE,
    HARMONY,
    HERMES,
    LLAMA,
    MINIMAX_M2,
    QWEN3_CODER,
)
from tests.support.apps import hosting
from tests.support.checkpoints import byte_tokenizer
from tests.support.template_styles import STYLES
from tests.support.tools import (
    HARMONY_TEMPLATE,
    MADE,
    NATIVE,
    TEMPLATES,
    TOOLS,
    WRITTEN,
    bound,
    with_days,
)

END = 1
THINK, END_THINK = "<think>", "</think>"
ASK = {"role": "user", "content": "hi"}
STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
NAMED = {"type": "function", "function": {"name": "weather"}}
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": [1, 2]}, "b": {"enum": [3]}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
IN_SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
ANSWER = '{"a": 1, "b": 3}'
PLAIN = TEMPLATES[HERMES].replace(THINK, "")
OPENED = {"chat_template_kwargs": {"ponder": True}}
CLOSING = TEMPLATES[HERMES].replace("assistant\n", f"assistant\n{THINK}{END_THINK}")
WRAPPING = TEMPLATES[GRANITE].replace(
    "{% for m", "{{ 'Answer in <response></response>.' if thinking }}{% for m"
)

every_format = pytest.mark.parametrize("form", WRITTEN, ids=lambda form: form.name)
both_spellings = pytest.mark.parametrize("special", [False, True], ids=["spelled", "tokens"])


class BlockedError(Exception):
    """The grammar does not allow the script."""


@dataclass
class Read:
    """What a client gets."""

    content: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    reason: str = "stop"
    choice: object = field(default=None, compare=False, repr=False)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    @functools.cache
    def preprocessor(source, special):
        folder, pretrained = tmp_path_factory.mktemp("script"), byte_tokenizer()
        if special:
            forms = [form for form, its in TEMPLATES.items() if its == source]
            forms += [HARMONY] * (source == HARMONY_TEMPLATE)
            markers = [m for f in forms for m in ([f.inner_token] if f.inner_token else f.markers)]
            markers += [m for form in forms for m in form.thoughts.markers]
            pretrained.add_tokens([THINK, END_THINK, *markers], special_tokens=True)
        pretrained.chat_template = source
        pretrained.save_pretrained(folder)
        tokenizer = Tokenizer(folder)
        template = ChatTemplate(tokenizer, folder, None)
        prompts = PromptBuilder(tokenizer, template, 8192, tokenizer.size)
        grammars, limits = Grammars(tokenizer, {END}), SimpleNamespace(context=8192)
        return Preprocessor(tokenizer, template, prompts, grammars, limits, frozenset({END}))

    def read(script, template=HERMES, *, given=None, special=False, parse=True, **fields):
        """The model writes `script`, a text or a list of texts to tokenize apart, and then ends."""
        model = preprocessor(TEMPLATES.get(template, template), special)
        body = {"messages": [ASK]} | fields
        if given is not None:
            body["messages"] = [ASK, {"role": "assistant", "content": given}]
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        prepared = model.prepare(CHAT.translate(CHAT.parse(body), ModelDefaults(), 0), "r", parse)
        (choice,), matchers = prepared.choices, []
        if prepared.grammar:
            matchers = model.grammars.matchers(
                prepared.grammar, prepared.grammar_param, 1, list, prepared.grammar_given
            )
        encode = functools.partial(model.tokenizer.backend.encode, add_special_tokens=False)
        texts = [script] if isinstance(script, str) else script
        got = Read(choice=choice)
        for count, token in enumerate([*(t for text in texts for t in encode(text).ids), END], 1):
            for matcher in matchers:
                if not int.from_bytes(matcher.allowed, "little") >> token & 1:
                    raise BlockedError(count)
                matcher.advance(token)
            for event in choice.take(
                Output("r", token, choice.request.finish_reason(token, count))
            ):
                match event:
                    case Text(text):
                        got.content += text
                    case Reasoning(text):
                        got.reasoning += text
                    case CallBegun(index, name):
                        assert index == len(got.calls)
                        got.calls.append((name, ""))
                    case CallArguments(index, text):
                        got.calls[index] = (got.calls[index][0], got.calls[index][1] + text)
                    case End(reason):
                        got.reason = reason
                        return got
        raise AssertionError("the reply has no end")

    return read


def called(*calls, **more):
    return Read(calls=list(calls), reason="tool_calls", **more)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_named_call_that_max_tokens_cuts_ends_with_length(tiny, stream):
    limit = len(HERMES.head.replace("NAME", "weather")) + 5
    body = {"messages": [ASK], "tools": TOOLS, "tool_choice": NAMED, "max_tokens": limit}
    with hosting(tiny()) as (_, server):
        reply = server.openai.chat.completions.create(model="tiny", stream=stream, **body)
        choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    parts = [choice.delta if stream else choice.message for choice in choices]
    arguments = "".join(call.function.arguments for p in parts for call in p.tool_calls or ())
    assert (arguments[0], len(arguments), choices[-1].finish_reason) == ("{", 5, "length")


@every_format
@pytest.mark.parametrize("fields", [{"tool_choice": NAMED}, {"parallel_tool_calls": False}, {}])
def test_a_cut_inside_arguments_is_never_a_finished_call(read, form, fields):
    script = bound(form) if "tool_choice" in fields else NATIVE.get(form, WRITTEN[form])
    for inside in ("city", "days"):
        limit = len(script.partition(inside)[0].encode())
        got = read(script, form, tools=TOOLS, max_tokens=limit, **fields)
        assert (got.reason, got.choice.finish_reason, len(got.calls)) == ("length", "length", 1)


@every_format
def test_an_end_token_inside_arguments_is_never_a_finished_call(read, form):
    script = NATIVE.get(form, WRITTEN[form]).partition("days")[0]
    for parallel in (True, False):
        got = read(script, form, tools=TOOLS, parallel_tool_calls=parallel)
        assert (got.reason, got.content, len(got.calls)) == ("stop", "", 1)


def test_a_cut_between_tagged_arguments_leaves_them_open(read):
    limit = NATIVE[GLM_45].index("<arg_key>days")
    got = read(NATIVE[GLM_45], GLM_45, tools=TOOLS, parallel_tool_calls=False, max_tokens=limit)
    assert got == Read(calls=[("weather", MADE[0][1].partition(",")[0])], reason="length")


def test_a_missing_brace_does_not_swallow_the_next_call(read):
    assert read(WRITTEN[HERMES].replace("2}}", "2}"), tools=TOOLS) == called(*MADE)
    got = read(WRITTEN[HERMES].replace("2}}", "2"), tools=TOOLS)
    assert (got.calls[1], got.reason) == (MADE[1], "stop")


@pytest.mark.parametrize(("form", "words"), [(GRANITE, "[1] says"), (DEEPSEEK_V3, "```a```")])
def test_words_after_the_calls_keep_their_punctuation(read, form, words):
    assert read(f"{WRITTEN[form]}\n{words}", form, tools=TOOLS) == called(*MADE, content=words)


@both_spellings
@pytest.mark.parametrize(
    ("given", "script", "expected"),
    [
        ('{"a": 1,', ' "b": 3}', Read(' "b": 3}')),
        ('\n{"a": 1, ', '"b": 3}', Read('"b": 3}')),
        (ANSWER, "", Read()),
        ("", ANSWER, Read(ANSWER)),
        ("<think>Hm", f", so.</think>\n{ANSWER}", Read(ANSWER, ", so.")),
        ("<think>Hm.</think>", f"\n\n{ANSWER}", Read(ANSWER)),
        ("<think>Hm.</thi", f"nk>{ANSWER}", Read(ANSWER)),
        ('<think>Hm.</think>\n\n{"a":', ' 2, "b": 3}', Read(' 2, "b": 3}')),
    ],
)
def test_a_continued_reply_starts_where_its_text_ends(read, given, script, expected, special):
    assert read(script, given=given, special=special, **IN_SCHEMA) == expected
    assert read(script, given=given, special=special) == expected


def test_a_continued_reply_can_not_start_its_grammar_again(read):
    for script in (ANSWER, f"<think></think>{ANSWER}"):
        with pytest.raises(BlockedError):
            read(script, given='{"a": 1,', **IN_SCHEMA)
    with pytest.raises(RequestError):
        read("}", given='{"a": 7', **IN_SCHEMA)
    assert read("llo", given="he", guided_choice=["hello", "llo"]) == Read("llo")


def test_a_think_tag_in_the_middle_of_a_continued_answer_is_content(read):
    assert read("<think>a", given="Write ") == Read("<think>a")
    assert read(" tag.", given="Write a <think>") == Read(" tag.")


@every_format
@both_spellings
def test_a_continued_call_is_bound_and_comes_whole(read, form, special):
    head, _, rest = bound(form, 1).partition('"days"')
    given = "Let me look. " * (not form.bare) + head + '"days"'
    for fields in ({"tools": TOOLS}, {"tools": STRICT}, {"tools": TOOLS, "tool_choice": NAMED}):
        assert read(rest, form, given=given, special=special, **fields) == called(MADE[0])
    with pytest.raises(BlockedError):
        read(rest.replace("2", "3"), form, given=given, special=special, tools=STRICT)


def test_a_required_call_follows_given_words_and_calls(read):
    second = HERMES.write(MADE[1:])
    for given, script in (("Let me look.", second), (HERMES.write(MADE[:1]), f"\n{second}")):
        assert read(script, given=given, tools=TOOLS, tool_choice="required") == called(MADE[1])


@pytest.mark.parametrize("tools", [{}, {"tools": TOOLS}], ids=list)
@pytest.mark.parametrize(("opening", "fields"), [("\n<think>", {}), ("", OPENED)])
def test_stop_strings_apply_to_the_answer_alone(read, opening, fields, tools):
    thoughts = f"{opening}a\n\nb\n\n</think>"
    got = read(f"{thoughts}\n\nc\n\nd and more", stop=["\n\n"], **fields, **tools)
    assert got == Read("c", "a\n\nb")
    assert got.choice.reasoning_tokens == len(thoughts)
    assert got.choice.tokens <= len(f"{thoughts}\n\nc\n\nd")


def test_a_reply_that_is_sent_as_written_also_keeps_its_thoughts_from_stop_strings(read):
    written = "\n<think>\na\n\nb\n</think>\n\nc"
    assert read(f"{written}\n\nd", stop=["\n\n"], parse=False) == Read(written)
    assert read(f"{written}\n\nd", parse=False) == Read(f"{written}\n\nd")


def test_stop_strings_that_end_a_reply_early_still_do(read):
    assert read("<think>a</think>b", stop=[END_THINK]) == Read(reasoning="a")
    assert read("\n\n\na", PLAIN, stop=["\n"]).choice.tokens == 1


def test_whitespace_after_thoughts_that_the_template_closed_is_no_answer(read):
    assert read("\na\nb", CLOSING, stop=["\n"]) == Read("a")


@both_spellings
def test_a_grammar_allows_whitespace_after_thoughts_that_the_template_closed(read, special):
    ask = functools.partial(read, template=CLOSING, special=special)
    assert ask(f"\n{ANSWER}", **IN_SCHEMA) == ask(ANSWER, **IN_SCHEMA) == Read(ANSWER)
    assert ask("\nyes", guided_choice=["yes"]) == Read("yes")
    assert ask(f"\n{WRITTEN[HERMES]}", tools=TOOLS, tool_choice="required") == called(*MADE)
    with pytest.raises(BlockedError):
        ask(f"\n<think></think>{ANSWER}", **IN_SCHEMA)


@pytest.mark.parametrize("fields", [{}, IN_SCHEMA], ids=list)
def test_reasoning_without_content_is_continued_as_reasoning(read, fields):
    messages = [ASK, {"role": "assistant", "content": "", "reasoning_content": "Let me"}]
    fields = fields | {"messages": messages, "continue_final_message": True}
    template = STYLES["takes thoughts out of the text"]
    assert read(f" see.</think>{ANSWER}", template, **fields) == Read(ANSWER, " see.")


def test_reasoning_tokens_are_those_up_to_the_end_of_the_thoughts(read):
    def count(*given, **fields):
        return read(*given, **fields).choice.reasoning_tokens

    assert count("<think>abc</think>de", special=True) == 5
    assert count("<think>abcdef", special=True, max_tokens=4) == 4
    assert count("bc</think>de", special=True, given="<think>a") == 3
    assert count("de", given="<think>a</think>c") == count("plain") == 0


@both_spellings
@pytest.mark.parametrize("space", ["", "\n", " \n\n"])
def test_a_model_may_think_after_whitespace_and_is_bound_afterwards(read, space, special):
    thoughts, call = f"{space}<think>No <tool_call> yet.</think>\n", GLM_45.write(MADE[:1])
    thought = {"reasoning": "No <tool_call> yet."}
    for script, wrong, fields, expected in (
        (ANSWER, "Sure.", IN_SCHEMA, Read(ANSWER, **thought)),
        ("yes", "maybe", {"guided_choice": ["yes"]}, Read("yes", **thought)),
        (call, "No.", {"tools": TOOLS, "tool_choice": "required"}, called(MADE[0], **thought)),
        (call, call.replace("2", "3"), {"tools": STRICT}, called(MADE[0], **thought)),
    ):
        spelled = thoughts.partition("_call")  # Inside thoughts, the marker is not a token.
        assert read([*spelled, script], GLM_45, special=special, **fields) == expected
        with pytest.raises(BlockedError):
            read([*spelled, wrong], GLM_45, special=special, **fields)
    assert json.loads(read(space + ANSWER, GLM_45, special=special, **IN_SCHEMA).content)["b"] == 3


@pytest.mark.parametrize(
    ("form", "old", "new"),
    [
        (QWEN3_CODER, "<tool_call>\n", ""),
        (QWEN3_CODER, "2\n</parameter>", "2"),
        (QWEN3_CODER, "b\n</parameter>", "b"),
        (QWEN3_CODER, "\n</parameter>", ""),
        (QWEN3_CODER, "\n</function>", ""),
        (QWEN3_CODER, "\n</tool_call>", ""),
        (MINIMAX_M2, "2</parameter>", "2"),
        (MINIMAX_M2, "<minimax:tool_call>\n", ""),
        (GLM_45, "2</arg_value>", "2"),
        (GLM_45, "</arg_value>", ""),
    ],
    ids=lambda given: getattr(given, "name", None),
)
def test_a_tagged_call_with_a_tag_missing_is_still_a_call(read, form, old, new):
    script = NATIVE[form].replace(old, new)
    assert read(f"Look.\n\n{script}", form, tools=TOOLS) == called(*MADE, content="Look.")
    first = script[: script.index("time")].rpartition("\n<")[0].removesuffix("\n<tool_call>")
    assert read(first, form, tools=TOOLS) == called(MADE[0])


def test_a_call_without_its_last_closing_tag_stays_whole_if_the_next_is_cut(read):
    script = NATIVE[QWEN3_CODER].replace("2\n</parameter>", "2")
    for limit in range(script.index("\n<tool_call>"), len(script)):
        got = read(script, QWEN3_CODER, tools=TOOLS, max_tokens=limit)
        assert (got.calls[0], got.reason) == (MADE[0], "length")


def test_tags_that_are_only_quoted_make_and_end_no_call(read):
    for text in ("Write <function=other>\n</function>.", "<function=time> is how."):
        assert read(text, QWEN3_CODER, tools=TOOLS) == Read(text)
    value = "a\n</function>\n</tool_call>\nb"
    for quoting in (value, "a\n<parameter=other>b"):
        script = f"<function=weather><parameter=city>\n{quoting}\n</parameter></function>"
        expected = called(("weather", json.dumps({"city": quoting})))
        assert read(script, QWEN3_CODER, tools=TOOLS) == expected


@both_spellings
def test_a_strict_call_is_bound_without_its_outer_tag(read, special):
    script = "Look. " + QWEN3_CODER.write(MADE[:1]).removeprefix("<tool_call>\n")
    got = read(script, QWEN3_CODER, tools=STRICT, special=special)
    assert got == called(MADE[0], content="Look.")
    with pytest.raises(BlockedError):
        read(script.replace("2", "3"), QWEN3_CODER, tools=STRICT, special=special)


def test_a_strict_call_is_bound_if_its_marker_is_spelled_instead_of_a_token(read):
    call = HERMES.write(MADE[:1]).removeprefix("<")
    assert read(["<", call], tools=STRICT, special=True) == called(MADE[0])
    with pytest.raises(BlockedError):
        read(["<", call.replace("2", "3")], tools=STRICT, special=True)


@both_spellings
@pytest.mark.parametrize("fields", [{"tools": STRICT}, {"tools": TOOLS, "tool_choice": NAMED}])
@pytest.mark.parametrize(
    "head",
    ['{"type": "function", ', '{\n "type":"function",', '<|python_tag|>{"type": "function", '],
)
def test_llamas_typed_call_is_bound(read, head, fields, special):
    script = f'{head}"name": "weather", "parameters": {MADE[0][1]}}}'
    assert read(script, LLAMA, special=special, **fields) == called(MADE[0])
    with pytest.raises(BlockedError):
        read(script.replace("2", "3"), LLAMA, special=special, **fields)


@pytest.mark.parametrize(
    "script",
    [
        '{"type": "function", "parameters": {"days": 3}, "name": "weather"}',
        '{"name": "\\u0077eather", "parameters": {"days": 3}}',
        '{"name": "Ada", "name": "weather", "parameters": {"days": 3}}',
        '{"name":' + " " * 20 + '"weather", "parameters": {"days": 3}}',
        '<think></think>{"name": "weather", "parameters": {"days": 3}}',
    ],
)
def test_no_other_spelling_of_a_bare_call_escapes_a_strict_schema(read, script):
    try:
        got = read(script, LLAMA, tools=STRICT)
    except BlockedError:
        got = Read(script)
    assert got == Read(script)


def test_only_allowed_tools_can_be_called(read):
    allowed = {"mode": "auto", "tools": [NAMED]}
    fields = {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    assert read(HERMES.write(MADE[:1]), **fields) == called(MADE[0])
    assert read("Words.", **fields) == Read("Words.")
    with pytest.raises(BlockedError):
        read(HERMES.write(MADE[1:]), **fields)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("<think>a</think><response>b</response>", Read("b", "a")),
        ("<think>a</think>\n<response>\nb c\n</response>\n", Read("b c", "a")),
        ("<response>b", Read("b")),
        ("<response>b <response>c</response></response>", Read("b <response>c</response>")),
        (f"<response>b {WRITTEN[GRANITE]}</response>", called(*MADE, content="b")),
        ("Use <response>b</response>", Read("Use <response>b</response>")),
    ],
)
def test_granites_response_tags_are_removed(read, script, expected):
    thinking = {"chat_template_kwargs": {"thinking": True}}
    assert read(script, WRAPPING, tools=TOOLS, **thinking) == expected
    assert expected.calls or read(script, WRAPPING, **thinking) == expected


def test_a_cut_inside_a_response_tag_shows_none_of_it(read):
    script = "<think>a</think><response>b\n</response>"
    for limit in range(script.index("<response>"), len(script)):
        content = "b" * (limit > script.index("b"))
        assert read(script, WRAPPING, max_tokens=limit).content.rstrip("\n") == content


def test_response_tags_stay_where_the_template_did_not_ask_for_them(read):
    xml = "<response>b</response>"
    assert read(xml, WRAPPING) == Read(xml)
    for form in (HERMES, MINIMAX_M2):  # MiniMax's template has these tags around results.
        assert read(f"<think>a</think>{xml}", form) == Read(xml, "a")
    assert read(f"<think>a</think>{xml}", WRAPPING, guided_choice=[xml]) == Read(xml, "a")
    assert read("c</response>", WRAPPING, given="<think>a</think><response>b") == Read("c")


@every_format
@both_spellings
def test_each_family_thinks_in_its_own_tags_and_is_bound_afterwards(read, form, special):
    ask = functools.partial(read, template=form, special=special)
    count = 1 if form.bare else 2
    calls, one = bound(form, count), bound(form, 1)
    for opening, prompt in ((form.thoughts.open, {}), ("", OPENED)):
        thoughts = f"{opening}\nHm.\n{form.thoughts.close}"
        native = ask(thoughts + NATIVE.get(form, WRITTEN[form]), tools=TOOLS, **prompt)
        assert native == called(*MADE, reasoning="Hm.")
        for script, fields, expected in (
            (ANSWER, IN_SCHEMA, Read(ANSWER, "Hm.")),
            (one, {"tools": TOOLS, "tool_choice": NAMED}, called(MADE[0], reasoning="Hm.")),
            (
                calls,
                {"tools": TOOLS, "tool_choice": "required"},
                called(*MADE[:count], reasoning="Hm."),
            ),
            (calls, {"tools": STRICT}, called(*MADE[:count], reasoning="Hm.")),
        ):
            assert ask(thoughts + script, **fields, **prompt) == expected
            with pytest.raises(BlockedError):
                ask(
                    thoughts + with_days(script, 4).replace(": 3", ": 4"),
                    **fields,
                    **prompt,
                )


NEXT = "<|end|><|start|>assistant"
ANALYSIS, FINAL = f"<|channel|>analysis<|message|>Hm.{NEXT}", "<|channel|>final<|message|>"


@both_spellings
@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.weather <|constrain|>json",
        "<|channel|>commentary to=functions.weather<|constrain|>json",
        "<|channel|>analysis to=functions.weather",
        " to=functions.weather<|channel|>commentary json",
    ],
)
def test_a_harmony_call_is_read_and_bound_wherever_its_recipient_stands(read, header, special):
    ask = functools.partial(read, template=HARMONY_TEMPLATE, special=special)
    call, preamble = (
        f"{header}<|message|>{MADE[0][1]}",
        f"<|channel|>commentary<|message|>Wait.{NEXT}",
    )
    assert ask(ANALYSIS + preamble + call, tools=TOOLS) == ask(
        ANALYSIS + preamble + call, tools=STRICT
    )
    assert ask(preamble + call, tools=STRICT) == called(MADE[0], content="Wait.")
    for choice in (NAMED, "required", "auto"):
        assert ask(ANALYSIS + call, tools=STRICT, tool_choice=choice) == called(
            MADE[0], reasoning="Hm."
        )
        with pytest.raises(BlockedError):
            ask(ANALYSIS + call.replace("2", "3"), tools=STRICT, tool_choice=choice)
    with pytest.raises(BlockedError):
        ask(f"{ANALYSIS}{FINAL}No.", tools=TOOLS, tool_choice="required")
    cut = ask(call, tools=TOOLS, max_tokens=ask(call, tools=TOOLS).choice.tokens - 3)
    assert (cut.reason, len(cut.calls)) == ("length", 1)


@both_spellings
def test_a_harmony_answer_is_its_final_message(read, special):
    ask = functools.partial(read, template=HARMONY_TEMPLATE, special=special)
    script = ANALYSIS + FINAL + ANSWER
    for fields in ({}, IN_SCHEMA, {"tools": STRICT}, IN_SCHEMA | {"tools": TOOLS}):
        assert ask(script, **fields) == Read(ANSWER, "Hm.")
    with pytest.raises(BlockedError):
        ask(f"{ANALYSIS}{FINAL}Sure.", **IN_SCHEMA)
    assert ask([FINAL, "a<|", "end|>b"], guided_choice=["a<|end|>b"]) == Read("a<|end|>b")
    assert ask(script, stop=[".", ","]) == Read('{"a": 1', "Hm.")
    assert ask(script, stop=["."], parse=False) == Read(script)
    assert ask(" No header.") == Read(" No header.")
    assert not special or ask(script).choice.reasoning_tokens == len("analysisHm.") + 3
    for limit in range(1, ask(script).choice.tokens):
        got = ask(script, max_tokens=limit)
        assert ANSWER.startswith(got.content)
        assert "Hm.".startswith(got.reasoning) or not special


@both_spellings
@pytest.mark.parametrize("fields", [{}, IN_SCHEMA], ids=list)
def test_a_harmony_answer_or_thought_is_continued(read, fields, special):
    ask = functools.partial(read, template=HARMONY_TEMPLATE, special=special, **fields)
    assert ask(ANSWER[5:], given=ANSWER[:5]) == Read(ANSWER[5:])
    given = "<|channel|>analysis<|message|>H"
    assert ask(f"m.{NEXT}{FINAL}{ANSWER}", given=given) == Read(ANSWER, "m.")
