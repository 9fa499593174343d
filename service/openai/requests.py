"""The schemas of request bodies. Null means unset, and unknown fields are ignored.

The classes' names and docstrings appear in the OpenAPI document.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from tailrace.engine.errors import RequestError
from tailrace.service.text.conversation import Schema

MAX_CHOICES = 2048  # Limits the number of prompts times `n`.

T = TypeVar("T")
Count = Annotated[int, Meta(ge=0, lt=2**31)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Probability = Annotated[float, Meta(ge=0, le=1)]
StopString = Annotated[str, Meta(min_length=1, max_length=1024)]
ToolName = Annotated[str, Meta(max_length=256, pattern=r'^[^\s"\\<>]+$(?!\n)')]
Choices = Annotated[list[str], Meta(min_length=1, max_length=10_000)]


class JsonSchema(Struct):
    schema: Schema | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Struct):
    json: Schema | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: None = None
    structural_tag: None = None


class Generation(Struct, kw_only=True):
    """The fields that decide a reply's tokens, over HTTP and in the embedded API."""

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    seed: int | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    max_tokens: Count | None = None
    min_tokens: Count | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=256)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=1024)] | None = None
    ignore_eos: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_timing: bool | None = None


class _Request(Generation, kw_only=True):
    model: str | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    logprobs: bool | int | None = None
    top_logprobs: int | None = None
    prompt_logprobs: int | None = None
    add_special_tokens: bool | None = None
    # Other servers' names for `structured_outputs`.
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    regex: str | None = None


class ContentPart(Struct):
    type: str
    text: str | None = None


class PastFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


# A tool call in an earlier assistant message.
class PastCall(Struct):
    function: PastFunction
    id: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None


class Function(Struct, omit_defaults=True):
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class Tool(Struct):
    """Also a `tool_choice`, where only the name counts."""

    type: Literal["function"]
    function: Function


Messages = Annotated[list[Message], Meta(min_length=1, max_length=10_000)]
Tools = Annotated[list[Tool], Meta(max_length=1024)]


class ChatRequest(_Request, kw_only=True):
    messages: Messages
    tools: Tools | None = None
    tool_choice: Literal["auto", "none", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class CompletionRequest(_Request, kw_only=True):
    prompt: str | list[int | str | list[int]]
    echo: bool | None = None


class TokenizeRequest(Struct, kw_only=True):
    """Has a `prompt` or `messages`."""

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: Messages | None = None
    tools: Tools | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class DetokenizeRequest(Struct, kw_only=True):
    model: str | None = None
    tokens: Annotated[list[int], Meta(max_length=2**20)]


Body = ChatRequest | CompletionRequest

# Fields that are refused, since ignoring one would silently give a wrong answer. Each maps to the
# values that are harmless, besides null and empty ones. A route whose schema has the field accepts
# it.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "skip_special_tokens": (True,),
    "modalities": (["text"],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "length_penalty": (1,),
    "typical_p": (1,),
    **dict.fromkeys(("echo", "suffix", "tools", "functions", "audio", "web_search_options"), ()),
    **dict.fromkeys(("grammar", "guided_grammar", "ebnf", "json_schema", "structural_tag"), ()),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "prompt_embeds"), ()),
    **dict.fromkeys(("truncate_prompt_tokens", "allowed_token_ids", "bad_words", "mirostat"), ()),
    **dict.fromkeys(("chat_template", "documents", "logits_processors", "lora_path"), ()),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids", "cache_salt"), ()),
}


def parse(fields: object, kind: type[T]) -> T:
    """Validates decoded JSON as `kind`, or raises a RequestError that names the field at fault."""
    try:
        request = msgspec.convert(fields, kind, str_keys=True)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`", str(error))
        raise RequestError(str(error), named[1] if named else None) from None
    assert isinstance(fields, Mapping)
    for name, harmless in _UNSUPPORTED.items():
        value = fields.get(name)
        unset = value is None or (not value and name != "skip_special_tokens")
        if not (unset or value in harmless or hasattr(request, name)):
            raise RequestError(f"`{name}` is not supported here", name, "unsupported_parameter")
    return request
