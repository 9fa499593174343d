"""The built-in templates and the DSML parser, against DeepSeek's own `deepseek-recipe`."""

import json
import random

import deepseek_recipe as recipe
import pytest
import transformers

from tailrace import RequestError
from tailrace.service.openai.messages import conversation_of
from tailrace.service.openai.requests import ChatRequest, parse
from tailrace.service.text.chat_template import ChatTemplate
from tailrace.service.text.conversation import Tool, ToolPolicy
from tailrace.service.text.events import CallArguments, CallBegun, Reasoning, Text
from tailrace.service.text.output_parser import OutputParser, ParserOptions
from tailrace.service.text.reasoning_effort import LEVELS
from tailrace.service.text.tokenizer import Tokenizer
from tailrace.service.text.tool_formats import DEEPSEEK_V4, DEEPSEEK_V32, HERMES
from tests.support.checkpoints import TEMPLATE
from tests.support.deepseek import (
    ASSISTANT,
    BOS,
    DSML,
    EOS,
    MODELS,
    TOKENS,
    USER,
    built_in,
    save_tokenizer,
    tokenizer_folder,
)
from tests.support.tools import HISTORY, NATIVE, TOOLS, dsml

ASK = [{"role": "user", "content": "?"}]
TEXTS = ["a", "", " é\n", "1 < 2", '"q" \\', "<b>\n\n", "{{ x }}"]
VALUES = [*TEXTS, "12", 12, -0.5, True, None, [], ["é", {"a": None}], {"b": 1, "a": "<"}]


@pytest.fixture(scope="module")
def render(shared_folders):
    def render(model, messages=ASK, **fields):
        chat = conversation_of(parse({"messages": messages, **fields}, ChatRequest))
        return built_in(shared_folders, model)[0].render(chat)

    return render


def converted(messages=ASK, **fields):
    body = {"model": "DeepSeek-V4-Pro", "messages": messages, **fields}
    return recipe.ChatCompletionRequest(body).convert(recipe.ConversionOptions())


def expected(messages=ASK, **fields):
    conversation = converted(messages, **fields).conversation
    return recipe.DeepseekV4Encoding().render_conversation(conversation).prompt


def random_calls(rng, values=VALUES):
    def arguments():
        return {key: rng.choice(values) for key in rng.sample(["a", "b c", "é"], rng.randrange(4))}

    functions = (
        {"name": rng.choice(["weather", "time"]), "arguments": json.dumps(arguments())}
        for _ in range(rng.randint(1, 3))
    )
    return [{"id": str(n), "type": "function", "function": f} for n, f in enumerate(functions)]


def random_request(rng):
    """Any request that DeepSeek's API takes, and from which it drops no recent reasoning."""
    thinking, tools = rng.random() < 0.6, rng.choice([None, TOOLS])

    def content(texts=TEXTS + TOKENS):
        parts = [{"type": "text", "text": rng.choice(texts)} for _ in "ab"]
        return rng.choice([parts, parts[0]["text"], parts[1]["text"]])

    roles, messages = rng.choices(["system", "user", "user", "assistant", "calls"], k=6), []
    for index, role in enumerate(roles):
        if role in ("system", "user"):
            messages.append({"role": role, "content": content()})
            continue
        messages.append(reply := {"role": "assistant", "content": content(TEXTS + TOKENS[1:-2])})
        if (thinking and tools) or "user" in roles[index:]:
            reply["reasoning_content"] = rng.choice(TEXTS + TOKENS)
        if role == "calls":
            reply["tool_calls"] = calls = random_calls(rng, VALUES + TOKENS)
            if rng.random() < 0.2:
                calls[0]["function"]["arguments"] = '{"cut": "sho'
            messages += (
                {"role": "tool", "tool_call_id": call["id"], "content": content()}
                for call in rng.sample(calls, len(calls))
            )
    switch = {"type": "enabled" if thinking else "disabled"}
    return {"messages": messages, "tools": tools, "thinking": switch}


def test_v4_gets_the_prompt_and_the_ids_that_deepseek_gives(render, shared_folders):
    template, _ = built_in(shared_folders, "v4")
    vocabulary = recipe.Tokenizer.from_file(f"{tokenizer_folder(shared_folders)}/tokenizer.json")
    oracle = recipe.DeepseekV4Encoding().with_tokenizer(vocabulary)
    for seed in range(200):
        body = random_request(random.Random(seed))
        prompt = render("v4", **body)
        assert prompt.text == expected(**body), seed
        assert template.encode(prompt, False, 10**5) == oracle.encode(
            converted(**body).conversation
        )


@pytest.mark.parametrize("switch", [None, "enabled", "adaptive", "disabled"])
@pytest.mark.parametrize("effort", [None, *LEVELS])
def test_deepseeks_fields_and_vllms_variables_choose_the_mode_alike(render, switch, effort):
    fields = {"reasoning_effort": effort, "thinking": switch and {"type": switch}}
    prompt = expected(**fields)
    assert render("v4", **fields).text == prompt
    for name in ("thinking", "enable_thinking"):
        given = {name: switch != "disabled"} if switch else {}
        assert render("v4", chat_template_kwargs=given, reasoning_effort=effort).text == prompt
        given["reasoning_effort"] = effort
        assert render("v4", chat_template_kwargs=given).text == prompt


@pytest.mark.parametrize(
    ("effort", "later"),
    [(None, "low"), ("none", "none"), ("high", "low"), ("xhigh", "high"), ("max", "high")],
)
def test_the_preview_names_each_instruction_one_level_higher(render, effort, later):
    assert render("v4-preview", reasoning_effort=effort).text == expected(reasoning_effort=later)
    for model, preview, same in (("v4", True, "v4-preview"), ("v4-preview", False, "v4")):
        told = render(model, reasoning_effort=effort, chat_template_kwargs={"preview": preview})
        assert told.text == render(same, reasoning_effort=effort).text


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("given", [{"thinking": "false"}, {"reasoning_effort": "huge"}], ids=list)
def test_a_variable_with_a_wrong_value_is_refused(render, model, given):
    ((name, value),) = given.items()
    with pytest.raises(RequestError, match=f'`{name}`.* is "{value}", but must be'):
        render(model, chat_template_kwargs=given)


@pytest.mark.parametrize(
    "last",
    [{"content": "A "}, *({"content": text, "reasoning_content": "Hm"} for text in ("A", ""))],
)
def test_a_reply_is_continued_as_deepseek_continues_a_prefix(render, last):
    messages = [*ASK, {"role": "assistant", "prefix": True, **last}]
    assert render("v4", messages, continue_final_message=True).text == expected(messages)


@pytest.mark.parametrize("written", ["<think>Hm</think>A", "Hm</think>A"])
def test_thoughts_in_the_text_of_a_past_reply_are_its_reasoning(render, written):
    def chat(**reply):
        return [*ASK, {"role": "assistant", **reply}, *ASK]

    for tools in (None, TOOLS):
        apart = expected(chat(content="A", reasoning_content="Hm"), tools=tools)
        assert render("v4", chat(content=written), tools=tools).text == apart


@pytest.mark.parametrize("model", MODELS)
def test_reasoning_since_the_last_question_is_kept_even_with_thinking_off(render, model):
    messages = [HISTORY[0], HISTORY[1] | {"reasoning_content": "Hm."}, *HISTORY[2:]]
    assert f"{ASSISTANT}<think>Hm.</think>\n\n<" in render(model, messages, thinking=False).text
    assert "Hm." not in render(model, messages + ASK, thinking=False).text


def test_v4_keeps_earlier_reasoning_on_request(render):
    messages = [*ASK, {"role": "assistant", "content": "A", "reasoning_content": "Hm"}, *ASK]
    prompt = render("v4", messages, chat_template_kwargs={"drop_thinking": False}).text
    assert f"{ASSISTANT}<think>Hm</think>A{EOS}" in prompt


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, False),
        ({"thinking": {"type": "enabled"}}, True),
        ({"reasoning_effort": "low"}, True),
        ({"reasoning_effort": "max", "thinking": {"type": "disabled"}}, False),
        ({"chat_template_kwargs": {"thinking": True}}, True),
        ({"chat_template_kwargs": {"enable_thinking": True}}, True),
    ],
)
def test_v32_writes_its_turns_calls_and_results(render, fields, thinks):
    """The recipe has no V3.2, so this is written out from the format of its `encoding_dsv32.py`."""
    earlier = [*ASK, {"role": "assistant", "content": "A", "reasoning_content": "Old."}]
    messages = [{"role": "system", "content": "S"}, *earlier, *HISTORY]
    prompt = render("v3.2", messages, tools=TOOLS, **fields).text
    calls = NATIVE[DEEPSEEK_V32].replace('"time">\n', '"time">\n\n')
    schemas = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in TOOLS)
    assert prompt.startswith(f"{BOS}S\n\n## Tools\n\nYou have access")
    assert prompt.partition("JSONSchema format:\n")[2] == (
        f"<functions>\n{schemas}\n</functions>\n{USER}?{ASSISTANT}</think>A{EOS}"
        f"{USER}Rain?{ASSISTANT}{'<think>' * thinks}</think>\n\n{calls}{EOS}"
        "\n\n<function_results>\n<result>dry</result>\n<result>noon</result>\n</function_results>"
        f"\n\n{'<think>' if thinks else '</think>'}"
    )


def test_a_template_that_is_supplied_wins(tmp_path):
    def opened(given=None, model_type="deepseek_v32"):
        config = transformers.AutoConfig.for_model(model_type)
        return ChatTemplate(Tokenizer(tmp_path, config), tmp_path, given)

    save_tokenizer(tmp_path)
    assert (opened().tool_format, opened(model_type="deepseek_v3").source) == (DEEPSEEK_V32, None)
    (path := tmp_path / "mine.txt").write_text(TEMPLATE)
    assert (opened(str(path)).source, opened(str(path)).tool_format) == (TEMPLATE, HERMES)
    path.rename(tmp_path / "chat_template.jinja")
    assert opened().source == TEMPLATE


def read(pieces, schema=None, constrained=False):
    policy = ToolPolicy(DEEPSEEK_V4, [Tool("weather", parameters=schema)], False, True)
    options = ParserOptions(format=DEEPSEEK_V4, constrained=constrained)
    parser, texts, calls = OutputParser("has begun", policy, options), {Reasoning: "", Text: ""}, []
    for event in [*(e for p in pieces for e in parser.add(p, False)), *parser.add("", True)]:
        if isinstance(event, CallBegun):
            calls.append([event.name, ""])
        elif isinstance(event, CallArguments):
            calls[-1][1] += event.text
        else:
            texts[type(event)] += event.text
    return *texts.values(), [(name, json.loads(given)) for name, given in calls]


@pytest.mark.parametrize("constrained", [False, True])
def test_a_reply_that_deepseek_encodes_is_read_back(constrained):
    for seed in range(60):
        calls = random_calls(random.Random(seed))
        reply = {"role": "assistant", "content": "So.", "reasoning_content": "Hm."}
        results = ({"role": "tool", "tool_call_id": call["id"], "content": ""} for call in calls)
        prompt = expected([*ASK, reply | {"tool_calls": calls}, *results], tools=TOOLS)
        text = prompt.partition(f"{ASSISTANT}<think>")[2].partition(EOS)[0]
        made = [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in calls]
        for pieces in ([text], text):
            assert repr(read(pieces, constrained=constrained)) == repr(("Hm.", "So.", made))


@pytest.mark.parametrize(
    ("schema", "rest", "value"),
    [
        ({"type": "integer"}, ' string="true">12', "12"),
        ({"type": "string"}, ' string="false">12', 12),
        ({"type": "string"}, ' string="false">"a\\n"', "a\n"),
        ({}, ' string="false">5 "or so', '5 "or so'),
        ({"type": "string"}, ">12", "12"),
        ({"type": "integer"}, ">12", 12),
        ({}, f' string="true"></{DSML}invoke> ends a call', f"</{DSML}invoke> ends a call"),
    ],
)
def test_a_value_has_the_type_that_the_model_states_or_else_the_schemas(schema, rest, value):
    call = DEEPSEEK_V4.write([("weather", dsml(f'<@parameter name="x"{rest}</@parameter>'))])
    for pieces in ([f"</think>{call}"], f"</think>{call}"):
        assert read(pieces, {"properties": {"x": schema}}) == ("", "", [("weather", {"x": value})])
