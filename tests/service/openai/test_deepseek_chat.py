"""Chat with a random DeepSeek-V3.2 that has no template, over HTTP and in `Engine`."""

import re
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from tailrace import Engine
from tailrace.service.cli.main import main
from tests.support.apps import hosting
from tests.support.deepseek import ASSISTANT, BOS, DSML, EOS, USER, save_v32
from tests.support.tools import HISTORY, TOOLS, assert_valid

HELLO = [{"role": "user", "content": "hi"}]
THINKING = {"thinking": {"type": "enabled"}}


@pytest.fixture(scope="module", params=[False, True], ids=["added", "special"])
def model(request, tmp_path_factory):
    folder = save_v32(tmp_path_factory.mktemp("v32"), special=request.param)
    with hosting(folder) as (state, server):

        def ask(bias=None, messages=HELLO, **fields):
            token = state.model.tokenizer.backend.token_to_id
            fields = {"seed": 1, "max_tokens": 1500, "temperature": 3} | fields
            fields["logit_bias"] = {token(text): value for text, value in (bias or {}).items()}
            return server.openai.chat.completions.create(model="tiny", messages=messages, **fields)

        yield SimpleNamespace(folder=folder, server=server, ask=ask)
        server.assert_unharmed()


def test_tokenize_shows_the_prompt_of_each_mode(model):
    assert model.server.runtime()["tool_format"] == "deepseek-v3.2"
    for fields, ending in (({}, "</think>"), (THINKING, "<think>")):
        tokens = model.server.http.post("/tokenize", json={"messages": HELLO} | fields).json()
        prompt = model.server.http.post("/detokenize", json=tokens).json()["prompt"]
        assert (prompt, tokens["count"]) == (f"{BOS}{USER}hi{ASSISTANT}{ending}", 6)


def test_a_reply_ends_at_the_templates_end_token(model):
    reply = model.ask({EOS: 100})
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 1)


def test_the_same_words_are_reasoning_or_content_by_the_mode(model):
    plain, thinking = (
        model.ask({"a": 100}, max_tokens=3, extra_body=fields).choices[0].message.to_dict()
        for fields in ({}, THINKING)
    )
    assert (plain["content"], plain.get("reasoning_content")) == ("aaa", None)
    assert (thinking["content"] or "", thinking["reasoning_content"]) == ("", "aaa")


@pytest.mark.parametrize("mode", [{}, THINKING], ids=["chat", "thinking"])
def test_required_calls_are_valid_and_stream_as_they_come_whole(model, mode):
    fields = {"messages": HISTORY, "tools": TOOLS, "tool_choice": "required", "extra_body": mode}
    fields |= {"bias": {"</think>": 10, "/": 3}, "n": 6}
    streamed = [chunk.choices[0] for chunk in model.ask(**fields, stream=True)]
    choices = model.ask(**fields).choices
    for choice in choices:
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        parts = [p for c in streamed if c.index == choice.index for p in c.delta.tool_calls or ()]
        for index, call in enumerate(choice.message.tool_calls):
            assert_valid(call.function.name, call.function.arguments)
            pieces = (part.function.arguments for part in parts if part.index == index)
            assert "".join(pieces) == call.function.arguments
    names = {call.function.name for choice in choices for call in choice.message.tool_calls}
    assert names == {"weather", "time"}
    assert any(getattr(c.message, "reasoning_content", "") for c in choices) == bool(mode)


def test_a_named_custom_tool_gets_text_in_its_grammar(model):
    grammar = {"syntax": "lark", "definition": r'start: /[a"]{3}/ "\n"'}
    tool = {"type": "custom", "custom": {"name": "edit"}}
    full = tool | {"custom": {"name": "edit", "format": {"type": "grammar", "grammar": grammar}}}
    (call,) = model.ask(tools=[full], tool_choice=tool).choices[0].message.tool_calls
    assert re.fullmatch('[a"]{3}\n', call.custom.input)


def test_a_strict_call_that_follows_words_is_bound(model):
    strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    begun = {"role": "assistant", "content": f"Let me see.\n\n<{DSML}function_calls>"}
    (choice,) = model.ask(
        messages=[*HELLO, begun],
        tools=strict,
        parallel_tool_calls=False,
        extra_body={"continue_final_message": True},
    ).choices
    (call,) = choice.message.tool_calls
    assert_valid(call.function.name, call.function.arguments)


def test_the_terminal_chat_gets_the_reply(model):
    flags = "--url", model.server.url, "--temperature", "0", "--max-tokens", "8"
    done = CliRunner().invoke(main, ["chat", *flags], input="hi\nmore\n")
    assert (done.exit_code, done.stderr.count(" tokens, first after")) == (0, 2)


@pytest.mark.parametrize("model", [False], indirect=True)
async def test_an_engine_chats_as_it_continues_the_prompt(model):
    fields = {"seed": 1, "max_tokens": 12}
    async with Engine(model.folder) as engine:
        chat = engine.chat(HELLO, chat_template_kwargs={"thinking": True}, **fields)
        prompt = model.server.http.post("/tokenize", json={"messages": HELLO} | THINKING).json()
        plain = engine.generate(prompt["tokens"], **fields)
        assert [c.token_ids async for c in chat] == [c.token_ids async for c in plain]
