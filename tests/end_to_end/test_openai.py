"""The openai SDK, unmodified, against a real model."""

import asyncio
from typing import Literal

import openai
import pydantic


class Trip(pydantic.BaseModel):
    city: Literal["Paris", "Zürich"]
    days: int = pydantic.Field(ge=1, le=30)
    by_train: bool


ASK = {
    "model": "real",
    "messages": [{"role": "user", "content": "Plan three days in Paris, by train."}],
    "seed": 1,
    "max_completion_tokens": 200,
}
CALL = {
    "tools": [openai.pydantic_function_tool(Trip)],
    "tool_choice": "required",
    "parallel_tool_calls": False,
}


def test_parse_returns_the_model_and_the_stream_helper_agrees(real_server):
    chat = real_server.openai.chat.completions
    whole = chat.parse(**ASK, response_format=Trip, n=2, logprobs=True)
    with chat.stream(**ASK, response_format=Trip, n=2, logprobs=True) as stream:
        done = [event.parsed for event in stream if event.type == "content.done"]
        streamed = stream.get_final_completion()
    assert [type(trip) for trip in done] == [Trip, Trip]
    for ours, theirs in zip(whole.choices, streamed.choices, strict=True):
        assert (ours.message.parsed, ours.logprobs) == (theirs.message.parsed, theirs.logprobs)


def test_a_required_call_and_its_result_make_a_round_trip(real_server):
    chat = real_server.openai.chat.completions
    message = chat.parse(**ASK, **CALL).choices[0].message
    with chat.stream(**ASK, **CALL) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    (call,) = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Trip)
    assert streamed.function.parsed_arguments == call.function.parsed_arguments
    result = {"role": "tool", "tool_call_id": call.id, "content": "Booked."}
    after = ASK | {"messages": [*ASK["messages"], message, result], "max_completion_tokens": 8}
    assert chat.create(**after, tools=CALL["tools"]).usage.prompt_tokens_details.cached_tokens > 0


async def test_async_streams_equal_the_sync_reply(real_server):
    fields = ASK | {"max_completion_tokens": 24, "presence_penalty": 1}
    async with openai.AsyncOpenAI(base_url=f"{real_server.url}/v1", api_key="unused") as client:

        async def read():
            stream = await client.chat.completions.create(**fields, stream=True)
            return "".join([chunk.choices[0].delta.content async for chunk in stream])

        texts = await asyncio.gather(*(read() for _ in range(4)))
    assert set(texts) == {
        real_server.openai.chat.completions.create(**fields).choices[0].message.content
    }
