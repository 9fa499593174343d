"""The JSON of the OpenAI API. In a request, null means unset, and unknown fields are ignored."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from tailrace.engine.errors import RequestError

T = TypeVar("T")
StopString = Annotated[str, Meta(min_length=1, max_length=1024)]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Generation(Struct, kw_only=True):
    """The fields that decide a reply's tokens, over HTTP and in the embedded API."""

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: int | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=64)] | None = None
    ignore_eos: bool | None = None


class _Request(Generation, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


class ContentPart(Struct):
    type: str
    text: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None


class ChatRequest(_Request, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None


class CompletionRequest(_Request, kw_only=True):
    prompt: str | list[int | str | list[int]]


# Ignoring one of these would give a wrong answer with no error. Each lists its harmless values.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "logit_bias": ({},),
    "presence_penalty": (0, 0.0),
    "frequency_penalty": (0, 0.0),
    "repetition_penalty": (1, 1.0),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "response_format": ({"type": "text"},),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "chat_template_kwargs": ({},),
}


def _invalid(error: msgspec.ValidationError) -> RequestError:
    named = re.search(r"at `\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`", str(error))
    return RequestError(str(error), named[1] if named else None)


def parse(fields: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise _invalid(error) from None


def decode(body: bytes, kind: type[T]) -> T:
    try:
        fields = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    request = parse(fields, kind)
    for name, harmless in _UNSUPPORTED.items():
        value = fields.get(name)
        if value is not None and not any(type(value) is type(h) and value == h for h in harmless):
            raise RequestError(f"`{name}` is not supported", name, "unsupported_parameter")
    return request


class PromptDetails(Struct):
    cached_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class AssistantMessage(Struct, omit_defaults=True):
    role: Literal["assistant"] | None = None
    content: str | None = None


class Choice(Struct, kw_only=True):
    """Has `text` in a completion, `message` in a chat, and `delta` in a streamed chat."""

    index: int = 0
    text: str | UnsetType = UNSET
    message: AssistantMessage | UnsetType = UNSET
    delta: AssistantMessage | UnsetType = UNSET
    logprobs: None = None
    finish_reason: str | None = None


class Completion(Struct):
    id: str
    object: str
    created: int
    model: str
    choices: list[Choice]
    usage: Usage | UnsetType | None = UNSET


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None = None
    code: str | None = None


class ErrorBody(Struct):
    error: ErrorDetail
