"""Calls the server at the given URL as a LangChain user would, and prints the results as JSON."""

import functools
import json
import operator
import sys
from typing import Literal

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

QUESTION = "What is the capital of France?"
City = Literal["Paris", "Lima", "Oslo"]


@tool
def weather(city: City) -> str:
    """The weather in a city."""
    return f"It is 17 degrees and raining in {city}."


@tool
def clock(city: City, hours: Literal[12, 24]) -> str:
    """The time in a city."""
    return f"It is noon in {city}."


class Capital(BaseModel):
    """A country's capital."""

    city: City
    coastal: bool
    millions: int = Field(ge=0, le=40)


def joined(chunks):
    return functools.reduce(operator.add, chunks)


def main(url):
    chat = ChatOpenAI(
        base_url=f"{url}/v1",
        api_key="unused",
        model="real",
        temperature=0,
        max_tokens=64,
        max_retries=0,
        stream_usage=True,
    )

    def choosing(choice):
        return chat.bind_tools([weather, clock], tool_choice=choice, parallel_tool_calls=False)

    ask = HumanMessage("What is the weather in Oslo?")
    chunks = list(chat.stream(QUESTION))
    call = choosing("weather").invoke([ask])
    history = [ask, call, weather.invoke(call.tool_calls[0])]
    results = {
        "invoke": chat.invoke(QUESTION),
        "stream": joined(chunks),
        "pieces": [chunk.content for chunk in chunks if chunk.content],
        "required": choosing("required").invoke([ask]),
        "required streamed": joined(choosing("required").stream([ask])),
        "weather": call,
        "clock": choosing("clock").invoke([ask]),
        "answer": choosing("none").invoke(history),
    }
    for method in ("json_schema", "function_calling"):
        structured = chat.with_structured_output(Capital, method=method, strict=True)
        results[method] = structured.invoke(QUESTION)
    print(json.dumps(results, default=lambda model: model.model_dump()))


if __name__ == "__main__":
    main(sys.argv[1])
