"""Stored responses, and the requests that refer to them."""

from types import SimpleNamespace

import msgspec
import openai
import pytest
from openai.types.responses import ResponseItemList

from tailrace.service.generation import reply_store
from tailrace.service.generation.reply_store import ReplyStore
from tests.support.dialects import RESPONSES, refused, streamed, whole


@pytest.fixture
def say(agent):
    def say(text, reply="Ok", **fields):
        agent.script.reply = reply
        return whole(agent, RESPONSES, {"input": text} | fields)

    return say


def turns(agent):
    return [turn.removesuffix("</s>") for turn in agent.script.prompt.split("<|turn|>")[1:-1]]


def test_a_response_is_kept_until_it_is_deleted(agent, say):
    made = say("Hi", metadata={"a": "b"})
    last = streamed(agent, RESPONSES, {"input": "Hi"})[-1]["response"]
    for response in (made, last):
        assert agent.http.get(f"{RESPONSES}/{response['id']}").json() == response
    assert agent.openai.responses.retrieve(made["id"]).metadata == {"a": "b"}
    with pytest.raises(openai.BadRequestError, match="can't be streamed"):
        agent.openai.responses.retrieve(made["id"], stream=True)
    agent.openai.responses.delete(made["id"])
    responses = agent.openai.responses
    for again in (responses.retrieve, responses.delete, responses.input_items.list):
        with pytest.raises(openai.NotFoundError, match=made["id"]):
            again(made["id"])


def test_with_store_off_nothing_is_kept(agent, say):
    made = say("Hi", store=False)
    assert agent.state.store.get(made["id"]) is None
    error = refused(agent, RESPONSES, {"input": "Hi", "previous_response_id": made["id"]})
    assert (error["param"], error["code"]) == (
        "previous_response_id",
        "previous_response_not_found",
    )
    reference = {"type": "item_reference", "id": made["output"][0]["id"]}
    assert reference["id"] in refused(agent, RESPONSES, {"input": [reference]}, 404)["message"]


def test_a_chain_keeps_every_turn_but_no_instructions_and_outlives_its_start(agent, say):
    first = say("1", "a", instructions="Old")
    second = say("2", "b", previous_response_id=first["id"])
    agent.openai.responses.delete(first["id"])
    third = say("3", previous_response_id=second["id"], instructions="New")
    said = ["user\n1", "assistant\na", "user\n2", "assistant\nb", "user\n3"]
    assert turns(agent) == ["system\nNew", *said]
    assert third["previous_response_id"] == second["id"]


def test_a_body_that_refers_to_nothing_is_decoded_once(say, monkeypatch):
    decoded, decode = [], msgspec.json.decode

    def noting(data, **options):
        decoded.append(bytes(data))
        return decode(data, **options)

    monkeypatch.setattr(msgspec.json, "decode", noting)
    say("Only once")
    assert sum(b"Only once" in data for data in decoded) == 1


def test_items_can_be_referred_to_with_or_without_a_type(agent, say):
    made = say("1", "<think>Hm</think>a")
    (asked,) = agent.openai.responses.input_items.list(made["id"])
    thought, message = ({"id": item["id"]} for item in made["output"])
    say([{"id": asked.id}, thought | {"type": "item_reference"}, message])
    assert turns(agent) == ["user\n1", "assistant\n<think>Hm</think>a"]


def test_references_cannot_multiply_a_small_body_without_limit(agent, say):
    (asked,) = agent.openai.responses.input_items.list(say("x" * 2000)["id"])
    error = refused(agent, RESPONSES, {"input": [{"id": asked.id}] * 10_000})
    assert "refers to have over 16777216 bytes" in error["message"]


def test_the_input_is_listed_in_pages(agent, say):
    items = [
        {"role": "user", "content": "1"},
        {"role": "assistant", "content": "a", "id": "twice"},
        {"type": "reasoning", "id": "twice"},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "x"},
    ]
    made, kinds = say(items), [item.get("type", "message") for item in items]
    path = f"{RESPONSES}/{made['id']}/input_items"
    newest_first = ResponseItemList.model_validate_json(agent.http.get(path).text, strict=True)
    assert [item.type for item in newest_first.data] == kinds[::-1]
    paged = agent.openai.responses.input_items.list(made["id"], limit=2, order="asc")
    assert (len(paged.data), [item.type for item in paged]) == (2, kinds)
    for name, value in (("limit", "0"), ("limit", "²"), ("order", "up"), ("after", "nothing")):
        assert agent.http.get(path, params={name: value}).json()["error"]["param"] == name


def test_the_store_is_bounded_in_bytes_and_in_age(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(reply_store, "time", clock)
    store = ReplyStore(capacity=25_000, seconds=10)

    def kept():
        return "".join(name for name in "abcd" if store.get(name))

    for clock.now, name in enumerate("abc"):
        store.keep(name, b"x" * 10_000)
    store.keep("d", b"x" * 25_000)
    assert kept() == "bc"
    clock.now = 11.5
    assert kept() == "c"
