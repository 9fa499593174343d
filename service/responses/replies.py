"""The schemas of responses and errors."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from tailrace.service import error_bodies
from tailrace.service.responses.items import Item, OutputItem
from tailrace.service.responses.requests import ReasoningOptions, TextOptions
from tailrace.service.responses.tool_schemas import AnyTool, ToolChoice

ID_PREFIX = "resp_"


class InputDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputDetails(Struct):
    reasoning_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: InputDetails
    output_tokens: int
    output_tokens_details: OutputDetails
    total_tokens: int


class IncompleteDetails(Struct):
    reason: Literal["max_output_tokens"] = "max_output_tokens"


class ResponseFailure(Struct):
    code: Literal["server_error", "rate_limit_exceeded", "invalid_prompt"]
    message: str


class Response(Struct, kw_only=True):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"] = "in_progress"
    output: list[OutputItem] = []
    usage: ResponseUsage | None = None
    incomplete_details: IncompleteDetails | None = None
    error: ResponseFailure | None = None
    weight_version: str | UnsetType = UNSET
    prompt_token_ids: Sequence[int] | UnsetType = UNSET
    token_ids: list[int] | UnsetType = UNSET
    # The rest repeats the request.
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[AnyTool] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    truncation: Literal["disabled"] = "disabled"
    metadata: dict[str, Any] = {}
    store: bool = False


class DeletedResponse(Struct):
    id: str
    object: Literal["response"] = "response"
    deleted: bool = True


class ItemList(Struct):
    data: list[Item]
    first_id: str | None
    last_id: str | None
    has_more: bool
    object: Literal["list"] = "list"


def too_long(tokens: int, limit: int) -> str:
    return (
        f"the input exceeds the context window of this model: it has at least {tokens} tokens, "
        f"and the limit is {limit}; shorten it"
    )


def error_body(
    status: int, message: str, param: str | None, code: str | None
) -> error_bodies.ErrorBody:
    params = {"messages": "input", "max_tokens": "max_output_tokens"}
    # A request that sent one of those names is told so.
    if param in params and not message.startswith(f"`{param}` is not supported"):
        param = params[param]
    return error_bodies.error_body(status, message, param, code)
