"""Tools that take one text, and `allowed_tools`, through the openai client."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailrace.service.text.freeform import FreeformInput
from tests.support.tools import TOOLS

ASK = {"model": "tiny", "messages": [{"role": "user", "content": "hi"}], "seed": 1, "n": 4}
PATCH = r"""
start: "*** Begin" LF line{1,3} "\"End\"\\" // A comment, with a / and a ".
line: ("+" | "-".."/") /(.{1,4})/ LF -> line
%import common.LF
"""
GRAMMARS = {
    "lark": (PATCH, r'\*\*\* Begin\n([-+./].{1,4}\n){1,3}"End"\\'),
    "regex": (r'[a-c"\\]{3}\n\t[é\n]', r'[a-c"\\]{3}\n\t[é\n]'),
}


def custom(syntax, definition):
    form = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    return {"type": "custom", "custom": {"name": "edit", "format": form}}


@pytest.mark.parametrize("syntax", GRAMMARS)
def test_a_custom_tool_gets_plain_text_in_its_grammar_whole_or_streamed(server, syntax):
    definition, pattern = GRAMMARS[syntax]
    tools, named = (
        [*TOOLS, custom(syntax, definition)],
        {"type": "custom", "custom": {"name": "edit"}},
    )
    fields = ASK | {"tools": tools, "tool_choice": named, "max_tokens": 400, "temperature": 3}
    whole = server.openai.chat.completions.create(**fields).choices
    streamed = [c.choices[0] for c in server.openai.chat.completions.create(**fields, stream=True)]
    for choice in whole:
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.type, call.custom.name) == (
            "tool_calls",
            "custom",
            "edit",
        )
        assert re.fullmatch(pattern, call.custom.input)
        own = (c.delta.to_dict() for c in streamed if c.index == choice.index)
        parts = [part["custom"] for delta in own for part in delta.get("tool_calls", ())]
        assert "".join(part["input"] for part in parts) == call.custom.input

    past = [choice.message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "ok"}]
    tokens = server.http.post("/tokenize", json={"messages": ASK["messages"] + past}).json()
    prompt = server.http.post("/detokenize", json=tokens).json()["prompt"]
    assert json.dumps({"input": call.custom.input}, ensure_ascii=False) in prompt


@pytest.mark.parametrize("definition", ["start: missing", "start: %json {}", "start: /[z-a]/"])
def test_a_grammar_that_cannot_be_used_is_a_400(server, definition):
    body = ASK | {"tools": [custom("lark", definition)]}
    reply = server.http.post("/v1/chat/completions", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "tools")


def test_allowed_tools_that_are_required_are_the_only_ones_called(server):
    only = {"mode": "required", "tools": [{"type": "function", "function": {"name": "time"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": only}
    fields = ASK | {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    choices = server.openai.chat.completions.create(**fields, max_tokens=400).choices
    assert [c.message.tool_calls[0].function.name for c in choices] == ["time"] * 4


@given(st.text(), st.booleans(), st.integers(1, 7))
def test_the_input_is_what_json_decodes_however_it_is_split(text, ascii_only, size):
    arguments, decoder = json.dumps({"input": text}, ensure_ascii=ascii_only), FreeformInput()
    pieces = (arguments[at : at + size] for at in range(0, len(arguments), size))
    assert "".join(map(decoder.add, pieces)) == text
