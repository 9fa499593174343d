"""The HTTP API of a real server process, through the openai client and on the wire."""

import pytest

from tailrace.service.openai.requests import ChatRequest
from tests.support.servers import events

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES = [{"role": "user", "content": "héllo"}]
BODIES = {CHAT: {"messages": MESSAGES}, COMPLETIONS: {"prompt": "héllo"}}
SEEDED = {"model": "tiny", "seed": 3, "extra_body": {"ignore_eos": True}}
CONTEXT = 16384


def test_a_streamed_chat_equals_the_whole_one(server):
    create = server.openai.chat.completions.create
    whole = create(messages=MESSAGES, max_tokens=40, **SEEDED)
    *chunks, last = create(
        messages=MESSAGES,
        max_completion_tokens=40,
        stream=True,
        stream_options={"include_usage": True},
        **SEEDED,
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(c.delta.content for c in choices) == whole.choices[0].message.content != ""
    assert [c.delta.role for c in choices] == ["assistant"] + [None] * 40
    assert [c.finish_reason for c in choices] == [None] * 40 + ["length"]
    assert (last.choices, last.usage, last.usage.completion_tokens) == ([], whole.usage, 40)
    assert (whole.object, last.object) == ("chat.completion", "chat.completion.chunk")


def test_streamed_text_equals_whole_text_at_every_length(server):
    create = server.openai.completions.create
    for length in range(1, 25):
        whole = create(prompt="é", max_tokens=length, **SEEDED)
        chunks = create(prompt="é", max_tokens=length, stream=True, **SEEDED)
        assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text


def test_token_ids_are_used_untouched(server):
    by_text = server.openai.completions.create(prompt="!", **SEEDED)
    for prompt in ([0, 3], [[0, 3]], ["!"]):
        same = server.openai.completions.create(prompt=prompt, **SEEDED)
        assert (same.choices, same.usage) == (by_text.choices, by_text.usage)
    assert (by_text.usage.prompt_tokens, by_text.usage.total_tokens) == (2, 18)


@pytest.mark.parametrize("narrowed", [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}], ids=str)
def test_each_filter_reaches_the_sampler(server, narrowed):
    def text(**fields):
        body = {"prompt": "a", "seed": 1, "ignore_eos": True, **fields}
        return server.http.post(COMPLETIONS, json=body).json()["choices"][0]["text"]

    assert text(**narrowed) == text(temperature=0) != text()


def test_no_part_of_a_stop_string_is_sent(server):
    create = server.openai.completions.create
    text = create(prompt="a", max_tokens=60, **SEEDED).choices[0].text
    stop = text[20:24]
    whole = create(prompt="a", max_tokens=9000, stop=stop, **SEEDED)
    chunks = list(create(prompt="a", max_tokens=9000, stop=["never", stop], stream=True, **SEEDED))
    assert (
        "".join(c.choices[0].text for c in chunks) == whole.choices[0].text == text.split(stop)[0]
    )
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason == "stop"
    assert whole.usage.completion_tokens == len(chunks) < 60


@pytest.mark.parametrize("route", BODIES)
def test_the_stream_on_the_wire(server, route):
    body = BODIES[route] | {"stream": True, "max_tokens": 3}
    response = server.http.post(route, json=body)
    *chunks, done = events(response)
    assert done == "[DONE]"
    assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks)
    assert {chunk["id"] for chunk in chunks} == {response.headers["x-request-id"]}
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.headers["x-accel-buffering"] == "no"


def test_usage_can_come_with_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": "a", "max_tokens": 3, "ignore_eos": True, "stream": True}
    chunks = events(server.http.post(COMPLETIONS, json=body | {"stream_options": options}))[:-1]
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 3]


def test_usage_counts_cached_tokens(server):
    replies = [server.openai.completions.create(prompt=[77] * 70, **SEEDED) for _ in range(2)]
    assert [r.usage.prompt_tokens_details.cached_tokens for r in replies] == [0, 64]
    assert replies[0].choices == replies[1].choices


def test_nulls_unknown_fields_and_harmless_values_are_accepted(server):
    body = {"messages": MESSAGES, "max_tokens": 2, "stop": None, "top_k": -1, "user": "me", "n": 1}
    body |= {"seed": -(2**63), "presence_penalty": 0.0, "logprobs": False, "tools": None}
    body |= dict.fromkeys(set(ChatRequest.__struct_fields__) - set(body))
    body |= {"best_of": 1, "functions": [], "echo": False, "skip_special_tokens": True}
    body["messages"] = [{"role": "user", "content": [{"type": "text", "text": "a", "more": 1}]}]
    assert server.http.post(CHAT, json=body).status_code == 200


def test_the_default_length_ends_at_the_context(server):
    reply = server.openai.completions.create(prompt=[5] * (CONTEXT - 3), **SEEDED)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (CONTEXT, "length")


def test_models_and_health(server):
    assert [model.id for model in server.openai.models.list()] == ["tiny"]
    assert server.openai.models.retrieve("tiny").max_model_len == CONTEXT
    for route in ("/health", "/ready"):
        assert server.http.get(route).json() == {"status": "ok"}


def test_runtime_counts_replays_as_they_happen_and_explains_settings(server):
    def graphs():
        return {(g["phase"], g["size"], g["sampling"]): g for g in server.runtime()["graphs"]}

    before = graphs()
    server.openai.completions.create(prompt="abc", max_tokens=8, **SEEDED)
    server.openai.completions.create(prompt="abc", max_tokens=4, temperature=0, **SEEDED)
    gained = {key: g["replays"] - before[key]["replays"] for key, g in graphs().items()}
    assert {k: n for k, n in gained.items() if n} == {
        ("decode", 1, "general"): 7,
        ("decode", 1, "greedy"): 3,
    }
    assert [graph["captures"] for graph in before.values()] == [1] * 8
    settings = server.runtime()["settings"]
    assert settings["max_num_seqs"] == {"value": 4, "reason": "set by --max-num-seqs"}
    assert settings["weights"] == {"value": "float32", "reason": "the checkpoint's precision"}
