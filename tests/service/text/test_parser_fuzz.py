"""Damaged replies in each tool format: any split gives the same result, and no text is lost."""

import json
import random
from functools import partial

import pytest

from tailrace.service.text.conversation import Tool, ToolPolicy
from tailrace.service.text.events import CallBegun, Reasoning, Text
from tailrace.service.text.output_parser import OutputParser, ParserOptions
from tailrace.service.text.tool_formats import GEMMA4, HARMONY, IS_JSON, IS_STRING, PYTHON
from tests.support.tools import WRITTEN

every_format = pytest.mark.parametrize("form", [*WRITTEN, HARMONY], ids=lambda form: form.name)
# No format's syntax has these letters, so each one that the model writes must reach the client.
PAYLOAD = "жщюяф"
TOOLS = [Tool("ж", parameters={"properties": {"щ": {"type": "string"}, "ю": {"type": "array"}}})]


def call_in(form):
    if form.literals is PYTHON:
        return form.write([("ж", 'щ="я \\"ф", ю=[\'ф\', {}]')]).replace("**", "")
    if form is GEMMA4:
        return form.write([("ж", '{щ:<|"|>я "ф<|"|>,ю:[<|"|>ф<|"|>,{}]}')])
    if not (tags := form.tags):
        return form.write([("ж", '{"щ": "я \\"ф", "ю": ["ф", {}]}')])
    pad = "\n" * tags.padded
    arguments = (
        f"{tags.key}{key}{tags.after_key}{kind * tags.typed}{tags.value}"
        f"{pad}{value}{pad}{tags.after_value}{pad}"
        for key, kind, value in (("щ", IS_STRING, 'я "ф'), ("ю", IS_JSON, '["ф", {}]'))
    )
    return form.write([("ж", "".join(arguments))])


def around_words(form):
    """What stands between thoughts and words, and between those and a call."""
    if form is HARMONY:
        return "<|start|>assistant<|channel|>commentary<|message|>", "<|end|><|start|>assistant"
    return "\n", "\n"


def damaged(form, rng):
    call, tags = call_in(form), form.thoughts
    strays = [*form.markers, *form.punctuation, *'{}"\n <', *PAYLOAD, tags.close, "</response>"]
    opening = rng.choice(
        ["", "", f"\n{tags.open}я\n{tags.close}\n", f"{tags.open}я{tags.close}<response>", "ф "]
    )
    text = opening + "".join(
        rng.choices([call, call, *around_words(form), " я", "</response>"], k=3)
    )
    for _ in range(rng.randrange(4)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(["", *strays]) + text[at + rng.choice([0, 0, 1, 12]) :]
    return text[: rng.randrange(len(text) + 1)] if rng.random() < 0.4 else text


def parse(form, pieces, cut=False, given="", constrained=False):
    policy = ToolPolicy(form, TOOLS, required=False, parallel=True)
    options = ParserOptions(
        format=form, given=given, unwrap="after thoughts", constrained=constrained
    )
    parser = OutputParser("may", policy, options)
    events = [event for piece in pieces for event in parser.add(piece, final=False)]
    joined = []
    for event in events + parser.add("", final=True, cut=cut):
        if isinstance(event, CallBegun):
            joined.append([CallBegun, event.name])
        elif joined and joined[-1][0] is type(event):
            joined[-1][1] += event.text
        else:
            joined.append([type(event), event.text])
    return joined, parser.broken_call


def payload(text):
    return "".join(character for character in text if character in PAYLOAD)


@every_format
def test_any_split_gives_the_same_result_and_no_text_is_lost(form):
    rng = random.Random(form.name)
    for _ in range(250):
        text, cut = damaged(form, rng), rng.random() < 0.5
        # DSML's values are read in another way under a grammar.
        read = partial(parse, form, constrained=bool(form.inner_token) and rng.random() < 0.5)
        joined, _ = whole = read([text], cut)
        ends = sorted(rng.choices(range(len(text) + 1), k=6))
        pieces = [text[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]
        assert read(pieces, cut) == whole, text
        assert read(text, cut) == whole, text
        assert payload("".join(part for _, part in joined)) == payload(text), text


@every_format
def test_a_call_that_is_cut_anywhere_is_whole_or_known_to_be_broken(form):
    call, expected = call_in(form), {"щ": 'я "ф', "ю": ["ф", {}]}
    for end in range(len(call) + 1):
        joined, broken = parse(form, [call[:end]], cut=True)
        if any(kind is CallBegun for kind, _ in joined) and not broken:
            assert json.loads(joined[1][1]) == expected, call[:end]
    assert ([kind for kind, _ in joined].count(CallBegun), broken) == (1, False)


@every_format
def test_a_reply_continued_from_any_point_adds_the_rest_and_repeats_no_words(form):
    tags, (before, after) = form.thoughts, around_words(form)
    thoughts, words = f"{tags.open}я ф{tags.close}{before}", "ю <щ"
    text = thoughts + words + after + call_in(form)
    (*_, begun, arguments), _ = parse(form, [text])
    for at in range(len(text) + 1):
        joined, broken = parse(form, [text[at:]], given=text[:at])
        said = {kind: part for kind, part in joined if kind in (Reasoning, Text)}
        assert said.get(Reasoning, "") == text[max(at, len(tags.open)) : text.index(tags.close)]
        assert said.get(Text, "") == text[max(at, len(thoughts)) : len(thoughts + words)]
        calls = joined[len(said) :]
        assert calls == [begun, arguments] or (at > text.rindex("{}]") and not calls)
        assert not broken
