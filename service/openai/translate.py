"""Translates an OpenAI request body into a `GenerationRequest`. Call this off the event loop."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tailrace.engine.errors import RequestError
from tailrace.engine.sampling.params import Sampling
from tailrace.service.generation.request import GenerationRequest, ModelDefaults, Prompt
from tailrace.service.openai import requests
from tailrace.service.openai.requests import (
    MAX_CHOICES,
    Body,
    ChatRequest,
    CompletionRequest,
    StructuredOutputs,
)
from tailrace.service.structured.constraints import OutputFormat
from tailrace.service.text.conversation import (
    Conversation,
    Message,
    NamedTool,
    Schema,
    Tool,
    ToolCall,
)

_COMPLETION_TOKENS = 16  # OpenAI's default `max_tokens` on /v1/completions.


def translate_chat(
    body: ChatRequest, defaults: ModelDefaults, max_logprobs: int
) -> GenerationRequest:
    request = _common(body, defaults, max_logprobs)
    _check_lengths(request, scoring=False)
    # A chat template writes any special tokens itself.
    special = bool(body.add_special_tokens)
    return replace(request, input=conversation_of(body), add_special_tokens=special)


def translate_completion(
    body: CompletionRequest, defaults: ModelDefaults, max_logprobs: int
) -> GenerationRequest:
    request = _common(body, defaults, max_logprobs)
    if body.echo and request.logprobs is not None:  # An echoed prompt is scored like the reply.
        request = replace(request, prompt_logprobs=max(request.logprobs, body.prompt_logprobs or 0))
    _check_lengths(request, scoring=bool(body.echo) or request.prompt_logprobs is not None)
    return replace(
        request,
        input=_prompts(body),
        add_special_tokens=body.add_special_tokens is not False,
        default_max_tokens=max(_COMPLETION_TOKENS, request.min_tokens),
    )


def conversation_of(body: ChatRequest) -> Conversation:
    functions = (tool.function for tool in body.tools or ())
    choice, continues = body.tool_choice or "auto", bool(body.continue_final_message)
    opens = not continues if body.add_generation_prompt is None else body.add_generation_prompt
    return Conversation(
        messages=[_message(index, message) for index, message in enumerate(body.messages)],
        tools=[Tool(f.name, f.description, f.parameters, f.strict) for f in functions],
        tool_choice=choice if isinstance(choice, str) else NamedTool(choice.function.name),
        parallel_tool_calls=body.parallel_tool_calls is not False,
        add_generation_prompt=opens,
        continue_final_message=continues,
        reasoning_effort=body.reasoning_effort,
        template_kwargs=body.chat_template_kwargs or {},
    )


def _common(body: Body, defaults: ModelDefaults, max_logprobs: int) -> GenerationRequest:
    """The fields that both routes read alike. The caller fills in the input."""
    sampling = Sampling(
        temperature=defaults.temperature if body.temperature is None else body.temperature,
        top_k=defaults.top_k if body.top_k is None else max(0, body.top_k),
        top_p=defaults.top_p if body.top_p is None else body.top_p,
        min_p=defaults.min_p if body.min_p is None else body.min_p,
        repetition_penalty=body.repetition_penalty or defaults.repetition_penalty,
        frequency_penalty=body.frequency_penalty or 0.0,
        presence_penalty=body.presence_penalty or 0.0,
        logit_bias=tuple((body.logit_bias or {}).items()),
    )
    return GenerationRequest(
        input=(),
        n=body.n or 1,
        sampling=sampling,
        seed=body.seed,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        min_tokens=body.min_tokens or 0,
        stop=[body.stop] if isinstance(body.stop, str) else body.stop or (),
        stop_token_ids=body.stop_token_ids or (),
        ignore_eos=bool(body.ignore_eos),
        output_format=_output_format(body),
        logprobs=_logprobs(body, max_logprobs),
        prompt_logprobs=body.prompt_logprobs,
    )


def _check_lengths(request: GenerationRequest, scoring: bool) -> None:
    if request.max_tokens == 0 and not scoring:
        message = "`max_tokens` must be at least 1, except in a completion with `echo`"
        raise RequestError(message, "max_tokens")
    if request.max_tokens is not None and request.min_tokens > request.max_tokens:
        message = f"`min_tokens` is {request.min_tokens}, above `max_tokens` {request.max_tokens}"
        raise RequestError(message, "min_tokens")


def _logprobs(body: Body, most: int) -> int | None:
    """How many alternatives to list for each of the reply's tokens."""
    for name in ("logprobs", "top_logprobs", "prompt_logprobs"):
        if type(value := getattr(body, name)) is int and not 0 <= value <= most:
            message = f"`{name}` is {value}, but must be from 0 to {most} (--max-logprobs)"
            raise RequestError(message, name)
    if body.logprobs is None or body.logprobs is False:
        if body.top_logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
        return None
    return body.top_logprobs or (0 if body.logprobs is True else body.logprobs)


def _output_format(body: Body) -> OutputFormat | None:
    outputs = body.structured_outputs or StructuredOutputs()
    schema: Schema | None = None
    if (form := body.response_format) and form.type != "text":
        schema = {"type": "object"}
        if form.type == "json_schema":
            if not form.json_schema or form.json_schema.schema is None:
                raise RequestError("`json_schema.schema` is missing", "response_format")
            schema = form.json_schema.schema
    any_object = {"type": "object"} if outputs.json_object else None
    fields: list[tuple[str, Any, Callable[[Any, str], OutputFormat]]] = [
        ("response_format", schema, OutputFormat.json),
        ("structured_outputs", outputs.json, OutputFormat.json),
        ("structured_outputs", any_object, OutputFormat.json),
        ("structured_outputs", outputs.regex, OutputFormat.regex),
        ("structured_outputs", outputs.choice, OutputFormat.choice),
        ("guided_json", body.guided_json, OutputFormat.json),
        ("guided_regex", body.guided_regex, OutputFormat.regex),
        ("guided_choice", body.guided_choice, OutputFormat.choice),
        ("regex", body.regex, OutputFormat.regex),
    ]
    formats = [build(value, name) for name, value, build in fields if value is not None]
    if len(formats) > 1:
        names = " and ".join(f"`{each.param}`" for each in formats)
        message = f"a reply can have one constraint, but {names} set one"
        raise RequestError(message, formats[1].param)
    return formats[0] if formats else None


def _message(index: int, message: requests.Message) -> Message:
    at, content = f"messages[{index}]", message.content
    if content is None and message.role != "assistant":
        raise RequestError(f"{at} has no content", "messages")
    if not isinstance(content, list):
        parts = [content or ""]
    elif any(part.type != "text" or part.text is None for part in content):
        raise RequestError(f"{at}: only text parts with a `text` are supported", "messages")
    else:
        parts = [part.text or "" for part in content]
    calls = [
        ToolCall(c.function.name, c.function.arguments, c.id) for c in message.tool_calls or ()
    ]
    return Message(
        message.role, parts, message.name, message.reasoning_content, calls, message.tool_call_id
    )


def _prompts(body: CompletionRequest) -> Sequence[Prompt]:
    if isinstance(body.prompt, str):
        return [body.prompt]
    batch = [prompt for prompt in body.prompt if not isinstance(prompt, int)]
    if batch and len(batch) < len(body.prompt):
        raise RequestError("`prompt` mixes token ids with whole prompts", "prompt")
    if (count := len(batch) * (body.n or 1)) > MAX_CHOICES:
        message = f"the prompts times `n` are {count} choices, and the limit is {MAX_CHOICES}"
        raise RequestError(message, "prompt")
    return batch or [[token for token in body.prompt if isinstance(token, int)]]
