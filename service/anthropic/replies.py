"""The schemas of replies and errors."""

from collections.abc import Sequence
from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from tailrace.service.anthropic.requests import TextBlock, ThinkingBlock, ToolUseBlock
from tailrace.service.error_bodies import shortened

ReplyBlock = TextBlock | ThinkingBlock | ToolUseBlock
StopReason = Literal[
    "end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded"
]
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class ThinkingTokens(Struct):
    thinking_tokens: int


class MessageUsage(Struct):
    """The prompt's tokens are `input_tokens` and `cache_read_input_tokens` together."""

    input_tokens: int
    output_tokens: int = 0
    cache_read_input_tokens: int = 0
    cache_creation_input_tokens: int = 0
    output_tokens_details: ThinkingTokens | None = None


class ReplyMessage(Struct, kw_only=True):
    id: str
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[ReplyBlock] = []
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    usage: MessageUsage
    weight_version: str | UnsetType = UNSET
    prompt_token_ids: Sequence[int] | UnsetType = UNSET
    token_ids: list[int] | UnsetType = UNSET


class TokenCount(Struct):
    input_tokens: int


class MessagesErrorDetail(Struct):
    type: str
    message: str


class MessagesError(Struct, tag_field="type", tag="error"):
    error: MessagesErrorDetail


def too_long(tokens: int, limit: int) -> str:
    return f"prompt is too long: {tokens} tokens > {limit} maximum"


def error_body(status: int, message: str, *_: str | None) -> MessagesError:
    kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return MessagesError(MessagesErrorDetail(kind, shortened(message)))
