"""Turns the arguments of an `Engine`'s methods into the bodies of OpenAI's two routes."""

import contextlib
from collections.abc import Mapping
from typing import Any

from tailrace.engine.errors import RequestError
from tailrace.service.generation.dialect import Endpoint
from tailrace.service.generation.model import LocalModel
from tailrace.service.images.parts import has_objects, with_data_urls
from tailrace.service.openai.endpoints import CHAT
from tailrace.service.openai.requests import Body
from tailrace.service.text.conversation import Conversation

_NOT_KEYWORDS = ("prompt", "messages", "echo", "stream", "stream_options")


def _plain(value: Any, depth: int = 2) -> Any:
    """Turns NumPy's and torch's arrays and scalars into lists and numbers, also within lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if depth and isinstance(value, list | tuple | range):
        return [each if type(each) is int else _plain(each, depth - 1) for each in value]
    return value


def body_of(endpoint: Endpoint[Any], content: object, fields: Mapping[str, Any]) -> Body:
    """`content` is the prompt or the messages. With image objects, keep this off the event loop."""
    known = [n for n in endpoint.request_schema.__struct_fields__ if n not in _NOT_KEYWORDS]  # type: ignore[union-attr]
    for name in fields:
        if name not in known:
            raise RequestError(f"`{name}` is not a field; these are: {', '.join(known)}", name)
    given = {name: _plain(value) for name, value in fields.items()}
    if endpoint is CHAT:
        given["messages"] = with_data_urls(content) if has_objects(content) else content
    else:
        given["prompt"] = _plain(content)
    body: Body = endpoint.parse(given)
    return body


def check_alone(model: LocalModel, endpoint: Endpoint[Any], body: Body) -> None:
    """Checks one request of a batch, as far as is possible without its images or its grammar."""
    with contextlib.ExitStack() as held:
        model.adapters.take(body.model, held)
    asked = endpoint.translate(body, model.defaults, model.engine.limits.logprobs)
    if isinstance(asked.input, Conversation):
        if asked.input.images:
            return
    elif len(asked.input) > 1:
        raise RequestError("it is a list of prompts, but must be one text or its ids", "prompt")
    model.preprocessor.prepare(asked, "", parse_output=False)
