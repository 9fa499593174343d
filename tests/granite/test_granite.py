"""A real mixture of experts. It is a 2.7 GB download, and the oracle takes 6 GB of memory."""

import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tailrace.kernels.cpu.backend import CpuKernels, runnable_sets
from tests.engine.models.test_fidelity import compare
from tests.support.servers import serving

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CITY = {"type": "string", "description": "The name of the city"}
WEATHER = {
    "name": "get_current_weather",
    "description": "Get the current weather in a city",
    "parameters": {"type": "object", "properties": {"city": CITY}, "required": ["city"]},
}

pytestmark = pytest.mark.timeout(1800)


@pytest.mark.parametrize("weights", ["auto", "int8"])
def test_it_agrees_with_transformers(weights, note):
    kernels = CpuKernels(runnable_sets()[0], 2)
    kl, agreed = compare(GRANITE, kernels, weights)
    note(f"{GRANITE}, {weights}, {kernels.name}: KL {kl:.2g}, top token {agreed:.2%}")
    if weights == "int8":
        assert kl <= 0.005
    else:
        assert kl < 1e-3
        assert agreed >= 0.99


@pytest.fixture(scope="module", params=["auto", "int8"])
def ask(request):
    """Asks for a reply whole and streamed, and returns it once they are seen to be the same."""

    def gist(choice):
        calls = [call.function for call in choice.message.tool_calls or ()]
        made = [(call.name, call.arguments) for call in calls]
        return choice.message.content or None, made, choice.finish_reason

    def ask(*messages, **fields):
        fields |= {"model": GRANITE, "messages": messages, "temperature": 0, "max_tokens": 100}
        (whole,) = server.openai.chat.completions.create(**fields).choices
        state = ChatCompletionStreamState()
        for chunk in server.openai.chat.completions.create(**fields, stream=True):
            state.handle_chunk(chunk)
        assert gist(state.get_final_completion().choices[0]) == gist(whole)
        return whole

    flags = ["--device", "cpu", "--weights", request.param, "--kv-cache-tokens", "4096"]
    with serving(GRANITE, *flags) as server:
        assert server.runtime()["tool_format"] == "granite"
        yield ask
        server.assert_unharmed()


def test_it_answers(ask):
    reply = ask({"role": "user", "content": "What is the capital of France?"})
    assert "Paris" in reply.message.content
    assert reply.finish_reason == "stop"


@pytest.mark.parametrize("strict", [False, True])
def test_it_chooses_to_call_a_tool_and_uses_the_result(ask, strict):
    tools = [{"type": "function", "function": WEATHER | {"strict": True} if strict else WEATHER}]
    question = {"role": "user", "content": "What is the current weather in Boston?"}
    reply = ask(question, tools=tools, tool_choice="auto")
    (call,) = reply.message.tool_calls
    assert (call.function.name, reply.finish_reason) == (WEATHER["name"], "tool_calls")
    assert json.loads(call.function.arguments) == {"city": "Boston"}

    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "rain"}'}
    assert "17" in ask(question, reply.message, result, tools=tools).message.content
