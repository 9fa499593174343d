import json
from pathlib import Path

import pytest

CITIES = ("Paris", "Lima", "Oslo")
ARGUMENTS = {"weather": {"city"}, "clock": {"city", "hours"}}


@pytest.fixture(scope="module")
def results(run, real_server):
    return json.loads(
        run("python", Path(__file__).with_name("langchain_calls.py"), real_server.url)
    )


def counts(message):
    return message["usage_metadata"]["input_tokens"], message["usage_metadata"]["output_tokens"]


def only_call(message):
    assert not message["invalid_tool_calls"]
    assert message["response_metadata"]["finish_reason"] in ("tool_calls", "stop")
    (call,) = message["tool_calls"]
    assert call["id"]
    assert set(call["args"]) == ARGUMENTS[call["name"]]
    assert call["args"]["city"] in CITIES
    return call["name"], call["args"]


def test_invoke_gets_what_the_openai_client_gets(results, real_server):
    expected = real_server.openai.chat.completions.create(
        model="real",
        messages=[{"role": "user", "content": "What is the capital of France?"}],
        temperature=0,
        max_tokens=64,
    )
    usage = expected.usage
    assert results["invoke"]["content"] == expected.choices[0].message.content
    assert counts(results["invoke"]) == (usage.prompt_tokens, usage.completion_tokens)


def test_a_stream_adds_up_to_the_same_text_and_usage(results):
    assert len(results["pieces"]) > 1
    assert results["stream"]["content"] == results["invoke"]["content"]
    assert counts(results["stream"]) == counts(results["invoke"])


def test_a_required_tool_is_called_once_streamed_or_not(results):
    assert only_call(results["required"]) == only_call(results["required streamed"])


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_named_tool_is_the_one_called(results, name):
    assert only_call(results[name])[0] == name


def test_a_tool_result_goes_back_to_the_model(results):
    assert not results["answer"]["tool_calls"]
    assert "17" in results["answer"]["content"]


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output_parses_into_its_model(results, method):
    assert set(results[method]) == {"city", "coastal", "millions"}
    assert results[method]["city"] in CITIES
