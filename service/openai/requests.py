"""The schemas of request bodies. Null means unset, and unknown fields are logged and ignored.

The classes' names and docstrings appear in the OpenAPI document.
"""

import logging
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from tailrace.engine.errors import RequestError
from tailrace.service.text.conversation import Schema

MAX_CHOICES = 2048  # Limits the number of prompts times `n`.
_MAX_LOGGED_NAMES = 256

_log = logging.getLogger(__name__)
_logged_names: set[str] = set()

T = TypeVar("T")
Count = Annotated[int, Meta(ge=0, lt=2**31)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Probability = Annotated[float, Meta(ge=0, le=1)]
StopString = Annotated[str, Meta(min_length=1, max_length=1024)]
Stops = StopString | Annotated[list[StopString], Meta(max_length=256)]
RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=100)]
ToolName = Annotated[str, Meta(max_length=256, pattern=r'^[^\s"\\<>]+$(?!\n)')]
Choices = Annotated[list[str], Meta(min_length=1, max_length=10_000)]


class JsonSchema(Struct):
    schema: Schema | None = None
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema: Schema | None = None  # Where llama.cpp's clients put it.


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
    repetition_penalty: RepetitionPenalty | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    max_tokens: Count | None = None
    min_tokens: Count | None = None
    stop: Stops | None = None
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
    # Other servers' names for other fields. If a request has both names, ours wins.
    n_predict: Annotated[int, Meta(ge=-2, lt=2**31)] | None = None  # Below 0, there is no limit.
    max_new_tokens: Count | None = None
    min_new_tokens: Count | None = None
    repeat_penalty: RepetitionPenalty | None = None
    stop_sequences: Stops | None = None
    n_probs: int | None = None
    cache_prompt: bool | None = None


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class PastFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


# The older form of a call. Some clients send it empty in every message.
class PastFunctionCall(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class PastCustomCall(Struct):
    name: str
    input: str


# A tool call in an earlier assistant message. It has a `function` or a `custom`.
class PastCall(Struct):
    function: PastFunction | None = None
    custom: PastCustomCall | None = None
    id: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # vLLM's name for the same. Other servers put an object here.
    refusal: str | None = None
    audio: Any = None
    function_call: PastFunctionCall | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None


class Function(Struct, omit_defaults=True):
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class Tool(Struct, tag_field="type", tag="function"):
    """Also a `tool_choice`, where only the name counts."""

    function: Function


class InputGrammar(Struct):
    syntax: Literal["regex", "lark"]
    definition: str


class InputFormat(Struct):
    type: Literal["text", "grammar"]
    grammar: InputGrammar | None = None


class Custom(Struct):
    name: ToolName
    description: str | None = None
    format: InputFormat | None = None


class CustomTool(Struct, tag_field="type", tag="custom"):
    """A tool that takes one text. Also a `tool_choice`, where only the name counts."""

    custom: Custom


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[Tool | CustomTool], Meta(min_length=1, max_length=1024)]


class AllowedToolChoice(Struct, tag_field="type", tag="allowed_tools"):
    allowed_tools: AllowedTools


class Thinking(Struct):
    """DeepSeek's switch for reasoning. `adaptive` is the same as `enabled`."""

    type: Literal["enabled", "disabled", "adaptive"] | None = None


Messages = Annotated[list[Message], Meta(min_length=1, max_length=10_000)]
Tools = Annotated[list[Tool | CustomTool], Meta(max_length=1024)]
ToolChoice = Literal["auto", "none", "required"] | Tool | CustomTool | AllowedToolChoice


class ChatRequest(_Request, kw_only=True):
    messages: Messages
    tools: Tools | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None
    thinking: Thinking | bool | None = None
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
    tool_choice: ToolChoice | None = None
    reasoning_effort: str | None = None
    thinking: Thinking | bool | None = None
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
    _log_unknown(name for name in fields if name not in _UNSUPPORTED and not hasattr(request, name))
    return request


def _log_unknown(names: Iterable[str]) -> None:
    """Logs each name once in the life of the process, up to a limit."""
    for name in (name[:64] for name in names):
        if len(_logged_names) >= _MAX_LOGGED_NAMES:
            return
        if name not in _logged_names:
            _logged_names.add(name)
            _log.info("an unknown request field is ignored", extra={"fields": {"field": name}})
