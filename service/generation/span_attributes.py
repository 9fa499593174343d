"""What a request's span says about it, in the terms of OpenTelemetry's GenAI conventions."""

import json

from tailrace.service.generation.output import Choice, Reply
from tailrace.service.generation.request import GenerationRequest
from tailrace.telemetry.records import Attributes

# A span captures at most this many characters of prompts, and as many of outputs.
_CONTENT_CHARACTERS = 16_384


def request_attributes(asked: GenerationRequest) -> Attributes:
    """What only the client's own request knows. A seed that the server drew is left out."""
    seed, answer = asked.seed, asked.output_format
    return {
        # OTLP has no wider integer, and one that can't be encoded would be dropped with an error.
        "gen_ai.request.seed": seed if seed is not None and -(2**63) <= seed < 2**63 else None,
        "gen_ai.request.frequency_penalty": asked.sampling.frequency_penalty or None,
        "gen_ai.request.presence_penalty": asked.sampling.presence_penalty or None,
        "gen_ai.output.type": ("json" if answer.is_json else "text") if answer else None,
        "tailrace.priority": asked.priority or None,
    }


def reply_attributes(reply: Reply) -> Attributes:
    request = reply.slowest.request
    return {
        "gen_ai.request.choice.count": len(reply.choices),
        "gen_ai.request.max_tokens": request.max_tokens,
        "gen_ai.request.temperature": request.sampling.temperature,
        "gen_ai.request.top_p": request.sampling.top_p,
        "gen_ai.request.top_k": request.sampling.top_k or None,
        "gen_ai.usage.cache_read.input_tokens": reply.cached_tokens,
        "gen_ai.response.finish_reasons": [c.end.reason for c in reply.choices if c.end] or None,
        "tailrace.weight_version": reply.weight_version,
        "tailrace.grammar_seconds": request.timeline.grammar_seconds(),
        "tailrace.accepted_tokens": reply.accepted if reply.speculative else None,
        "tailrace.rejected_tokens": reply.rejected if reply.speculative else None,
        "tailrace.preemptions": sum(
            choice.request.timeline.preemptions for choice in reply.choices
        ),
    }


def content_attributes(reply: Reply) -> Attributes:
    def message(role: str, text: str, count: int) -> dict[str, object]:
        part = {"type": "text", "content": text[: _CONTENT_CHARACTERS // count]}
        return {"role": role, "parts": [part]}

    prompts = dict.fromkeys(choice.prompt_text for choice in reply.choices)
    inputs = [message("user", prompt, len(prompts)) for prompt in prompts if prompt]
    outputs = [
        message("assistant", "".join(choice.texts), len(reply.choices))
        | {"finish_reason": _message_end(choice)}
        for choice in reply.choices
    ]
    return {
        "gen_ai.input.messages": json.dumps(inputs, ensure_ascii=False),
        "gen_ai.output.messages": json.dumps(outputs, ensure_ascii=False),
    }


def _message_end(choice: Choice) -> str:
    """An output message must have a finish reason, and its schema has names of its own."""
    reason = choice.end.reason if choice.end else "error"
    return "tool_call" if reason == "tool_calls" else reason
