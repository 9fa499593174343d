import json
import re

import pytest
from transformers import AutoTokenizer

from tailrace import RequestError, StartupError
from tailrace.service.openai.messages import conversation_of
from tailrace.service.openai.requests import ChatRequest, parse
from tailrace.service.text import tool_formats
from tailrace.service.text.chat_template import ChatTemplate
from tailrace.service.text.reply_start import thinking_after
from tailrace.service.text.think_tags import THINK
from tailrace.service.text.tokenizer import Tokenizer
from tests.support.checkpoints import TEMPLATE, copy_of, edit_json
from tests.support.tools import HISTORY, MADE, NATIVE, TEMPLATES, TOOLS, WRITTEN, template

HELLO = [{"role": "user", "content": "héllo"}]


def opened(folder, given=None):
    return ChatTemplate(Tokenizer(folder), folder, given and str(given))


def render(template, messages=HELLO, **fields):
    return template.render(
        conversation_of(parse({"messages": messages, **fields}, ChatRequest))
    ).text


@pytest.fixture
def given(tiny, tmp_path):
    def given(content):
        path = tmp_path / "mön modèle.jinja"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return opened(tiny(), path)

    return given


def test_text_parts_are_joined_with_a_line_break(tiny):
    parts = [{"type": "text", "text": text} for text in ("hé", "llo")]
    assert render(opened(tiny()), [{"role": "user", "content": parts}]) == render(
        opened(tiny()), [{"role": "user", "content": "hé\nllo"}]
    )


def test_the_template_is_found_in_either_file_or_is_asked_for(tiny, tmp_path):
    (copy_of(tiny(), tmp_path) / "chat_template.jinja").unlink()
    with pytest.raises(RequestError, match="--chat-template"):
        render(opened(tmp_path))
    edit_json(tmp_path / "tokenizer_config.json", chat_template=TEMPLATE)
    assert render(opened(tmp_path)) == render(opened(tiny()))


def test_a_given_template_wins_as_windows_saves_it(given):
    assert render(given("\ufeffQ:\r\n{{ messages[0].content }}\r\n")) == "Q:\nhéllo"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"\n{% if %}", "line 2"),
        (b"hello", "not a chat template"),
        (b"", "not a chat template"),
        (b"\xff\xfe", "not UTF-8"),
    ],
)
def test_a_broken_template_is_refused_at_start(given, content, words):
    with pytest.raises(StartupError, match=f"modèle.jinja.*{words}"):
        given(content)


def test_a_models_own_broken_template_is_refused_too(tiny, tmp_path):
    (path := copy_of(tiny(), tmp_path) / "chat_template.jinja").write_text("{% if %}")
    with pytest.raises(StartupError, match=f"{path}, line 1"):
        opened(tmp_path)


def test_a_templates_own_refusal_reaches_the_client(given):
    with pytest.raises(RequestError, match="roles must alternate"):
        render(given("{{ raise_exception('roles must alternate') }}"))


def test_keywords_reach_the_template_and_can_open_its_thinking(given):
    chat = given(template())
    plain, pondering = render(chat), render(chat, chat_template_kwargs={"ponder": True})
    assert pondering == plain + "<think>"
    prompts = (plain, pondering, pondering + "\n</think>\n")
    assert [thinking_after(THINK, chat.source, prompt, True) for prompt in prompts] == [
        "may",
        "has begun",
        "never",
    ]
    assert [thinking_after(THINK, TEMPLATE, plain, bound) for bound in (True, False)] == [
        "never",
        "may",
    ]


def test_a_final_message_can_be_continued(tiny):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    assert render(opened(tiny()), messages, continue_final_message=True).endswith("\nWell,")


@pytest.mark.parametrize("form", TEMPLATES, ids=lambda form: form.name)
def test_each_family_is_recognized_and_shown_its_tools_and_calls_once(given, form):
    chat = given(TEMPLATES[form])
    prompt = render(chat, HISTORY, tools=TOOLS)
    assert chat.tool_format is form
    assert prompt.count('"enum": ["Zürich"') == prompt.count(NATIVE.get(form, MADE[0][1])) == 1
    assert f"<|turn|>{form.result_role}\ndry</s><|turn|>{form.result_role}\nnoon" in prompt
    assert "Zürich" not in render(chat, HISTORY, tools=TOOLS, tool_choice="none")


@pytest.mark.parametrize(
    ("form", "before"), [(tool_formats.PHI4_MINI, "<|tool|>"), (tool_formats.OLMO3, "<functions>")]
)
def test_tools_go_in_the_system_messages_field_if_the_template_reads_one(given, form, before):
    prompt = render(given(TEMPLATES[form]), tools=TOOLS)
    assert prompt.startswith(before + json.dumps(TOOLS, ensure_ascii=False))


@pytest.mark.parametrize("ids", [("call_a", "call_b"), ("Abc123xyz", "b"), (None, None), "aa"])
def test_past_calls_and_results_get_ids_of_the_familys_form(given, ids):
    calls = [made | {"id": i} for made, i in zip(HISTORY[1]["tool_calls"], ids, strict=True)]
    results = [result | {"tool_call_id": i} for result, i in zip(HISTORY[2:], ids, strict=True)]
    history = [HISTORY[0], HISTORY[1] | {"tool_calls": calls}, *results] * 2

    def written(form):
        source = TEMPLATES[form].replace("{{ c.id }}", "({{ c.id }})")
        chat = given(
            source.replace("{{ m.role }}", "{{ '(%s)' % m.tool_call_id if m.tool_call_id }}")
        )
        assert render(chat, history).startswith(
            render(chat, history[:4], add_generation_prompt=False)
        )
        return re.findall(r"\((\S+?)\)", render(chat, history))

    first, second, *answered = written(tool_formats.MISTRAL_LIST)[:4]
    assert answered == [first, second] != [second, first]
    assert re.fullmatch("[a-zA-Z0-9]{9} [a-zA-Z0-9]{9}", f"{first} {second}")
    assert (first == ids[0]) == (ids[0] == "Abc123xyz")
    numbered = [f"functions.{name}:{n}" for n, name in enumerate(["weather", "time"] * 2)]
    assert written(tool_formats.KIMI_K2) == numbered[:2] * 2 + numbered[2:] * 2


def test_text_that_would_follow_its_calls_results_is_written_as_a_thought(given):
    chat = given(
        "{% for m in messages if m.role != 'tool' %}{{ m.reasoning }}{% for c in m.tool_calls %}"
        "<|tool_call>{{ c.function }}{% endfor %}{% if m.tool_calls %}"
        "{{ messages | selectattr('role', '==', 'tool') | map(attribute='content') | join }}"
        "{% endif %}{{ m.content }}{% endfor %}"
    )
    prompt = render(chat, [HISTORY[0], HISTORY[1] | {"content": "Looking."}, *HISTORY[2:]])
    assert (prompt[:25], prompt[-7:]) == ("Rain?Looking.<|tool_call>", "drynoon")


def test_a_processors_template_is_used_if_the_tokenizer_has_none(tiny, tmp_path):
    (copy_of(tiny(), tmp_path) / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert render(opened(tmp_path)) == render(opened(tiny()))


def test_tools_are_refused_where_calls_would_come_in_an_unknown_dsml(given):
    chat = given(template(call="<\uff5cDSML\uff5cinvoke>"))
    with pytest.raises(RequestError, match="tool calls in another DSML than"):
        render(chat, tools=TOOLS)
    assert render(chat, tools=TOOLS, tool_choice="none") == render(chat)


def test_a_template_that_knows_tools_gives_what_transformers_gives(given, tiny):
    arguments = [{"city": 'a "}" b', "days": 2}, {}]
    made = [
        {"function": {"name": n, "arguments": a}} for (n, _), a in zip(MADE, arguments, strict=True)
    ]
    history = [HISTORY[0], {"role": "assistant", "tool_calls": made}, *HISTORY[2:]]
    source = TEMPLATES[tool_formats.HERMES]
    expected = AutoTokenizer.from_pretrained(tiny()).apply_chat_template(
        history, TOOLS, chat_template=source, add_generation_prompt=True, tokenize=False
    )
    assert render(given(source), HISTORY, tools=TOOLS) == expected


def test_a_template_that_knows_no_tools_is_given_them_as_text(tiny):
    _, system, _, assistant, results, _ = render(opened(tiny()), HISTORY, tools=TOOLS).split(
        "<|turn|>"
    )
    assert all(words in system for words in ("system\n", "Zürich", '"time"', "<tool_call>"))
    assert assistant == f"assistant\n{WRITTEN[tool_formats.HERMES]}</s>"
    assert results.split() == [
        *("user", "<tool_response>", "dry", "</tool_response>"),
        *("<tool_response>", "noon", "</tool_response></s>"),
    ]
