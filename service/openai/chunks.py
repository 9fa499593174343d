"""Encodes a reply as OpenAI chunks.

A reply that is not streamed is built by joining the same chunks, so the two forms can't differ.
"""

import secrets
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

from msgspec import UNSET, Raw, UnsetType, json

from tailrace.service.generation.dialect import Encoder, ReplySource
from tailrace.service.generation.output import Choice, Delta
from tailrace.service.openai import logprobs
from tailrace.service.openai.replies import (
    AssistantMessage,
    CalledCustomTool,
    CalledFunction,
    ChatChoice,
    ChatCompletion,
    ChatLogprobs,
    Completion,
    CompletionDetails,
    PromptDetails,
    TextChoice,
    TextCompletion,
    TextLogprobs,
    Timing,
    ToolCall,
    Usage,
)
from tailrace.service.openai.requests import Body, ChatRequest, CompletionRequest, StreamOptions
from tailrace.service.text.events import CallArguments, CallBegun, End, Reasoning, Text
from tailrace.service.wire.events import server_sent_event
from tailrace.telemetry.timeline import slowest

Chunk = TypeVar("Chunk", bound=Completion)

_TEXTS = Text, Reasoning
_STAND_IN = secrets.token_hex(16)  # No client can have put it in an id.


class _Encoder(Encoder, Generic[Chunk]):
    """What both routes share: the framing of a stream, usage and timing."""

    def __init__(self, body: Body, source: ReplySource, kind: str) -> None:
        self._source, self._tokenizer = source, source.tokenizer
        self._options = body.stream_options or StreamOptions()
        self.progress_seconds = self._options.timing_interval
        self._prompt_top, self._with_ids = body.prompt_logprobs, body.return_token_ids
        self._head: dict[str, Any] = {"id": source.id, "object": kind, "model": source.model}
        self._head["created"] = source.created
        self._collected: list[list[Chunk]] = [[] for _ in source.reply.choices]
        # By choice and kind of event: what goes before and after a text that is all of its chunk.
        self._frames: dict[tuple[int, type], list[bytes]] = {}
        self._counts = self._with_ids or self._options.continuous_usage_stats

    @abstractmethod
    def _empty(self) -> Chunk: ...

    @abstractmethod
    def _chunk(self, delta: Delta) -> Chunk: ...

    @abstractmethod
    def _join(self, streams: Sequence[Sequence[Chunk]]) -> Chunk:
        """Merges the chunks of every choice into the whole reply."""

    def event(self, delta: Delta) -> bytes:
        """Most chunks differ from the one before only in their text, so the rest is kept."""
        choice, events = delta.choice, delta.events
        if len(events) != 1 or delta.output.score or self._counts or choice.tokens <= 1:
            return self._event(delta)
        if not isinstance(event := events[0], _TEXTS):
            return self._event(delta)
        if not (frame := self._frames.get(key := (choice.index, type(event)))):
            chunk = self._event(replace(delta, events=[type(event)(_STAND_IN)]))
            frame = self._frames[key] = chunk.split(json.encode(_STAND_IN))
        return json.encode(event.text).join(frame)

    def _event(self, delta: Delta) -> bytes:
        return self._framed(self._versioned(self._chunk(delta)))

    def closing(self) -> bytes:
        done, options = b"data: [DONE]\n\n", self._options
        if not (options.include_usage or options.include_timing):
            return done
        chunk = self._timing() if options.include_timing else self._empty()
        return self._framed(self._versioned(chunk), last=True) + done

    def progress(self) -> bytes:
        return self._framed(self._timing())

    def collect(self, delta: Delta) -> None:
        self._collected[delta.choice.index].append(self._chunk(delta))

    def whole(self) -> Chunk:
        completion = self._versioned(self._join(self._collected))
        completion.usage = self._usage()
        # Freed here, off the event loop, since freeing many chunks is slow.
        self._collected.clear()
        return completion

    def _versioned(self, chunk: Chunk) -> Chunk:
        chunk.weight_version = self._source.reply.weight_version
        return chunk

    def _timing(self) -> Chunk:
        chunk, seconds = self._empty(), self._source.latency()
        shared = self._source.reply.slowest.request.timeline.shared_seconds()
        chunk.timing = Timing(seconds, slowest(seconds), min(shared, seconds["decode"]))
        return chunk

    def _framed(self, chunk: Chunk, last: bool = False) -> bytes:
        if self._options.include_usage:
            chunk.usage = self._usage() if last or self._options.continuous_usage_stats else None
        return server_sent_event(chunk)

    def _usage(self) -> Usage:
        reply = self._source.reply
        prompt, completion = reply.prompt_tokens, reply.completion_tokens
        usage = Usage(prompt, completion, prompt + completion, PromptDetails(reply.cached_tokens))
        if reply.speculative or reply.reasoning_tokens:
            usage.completion_tokens_details = CompletionDetails(
                reply.accepted if reply.speculative else UNSET,
                reply.rejected if reply.speculative else UNSET,
                reply.reasoning_tokens or UNSET,
            )
        return usage

    def _prompt_logprobs(self, delta: Delta) -> list[Raw] | UnsetType:
        if (top := self._prompt_top) is None or (scores := delta.output.prompt_scores) is None:
            return UNSET
        return logprobs.prompt_entries(self._tokenizer, delta.choice.request.prompt, scores, top)


class CompletionEncoder(_Encoder[TextCompletion]):
    """The `Encoder` of /v1/completions."""

    def __init__(self, body: CompletionRequest, source: ReplySource) -> None:
        super().__init__(body, source, "text_completion")
        self._body = body
        self._echoes: dict[int, str] = {}  # The echoed prompt, by choice.

    def is_slow(self, delta: Delta) -> bool:
        return bool(delta.output.prompt_scores or (self._body.echo and delta.choice.tokens <= 1))

    def opening(self) -> bytes:
        return b""

    def resume(self, deltas: Sequence[Delta]) -> None:
        """No chunk depends on an earlier one."""

    def _empty(self) -> TextCompletion:
        return TextCompletion([], **self._head)

    def _chunk(self, delta: Delta) -> TextCompletion:
        choice, output, top = delta.choice, delta.output, delta.choice.request.logprobs
        scores = None if top is None else TextLogprobs([], [], [], [])
        text = delta.text
        if self._body.echo and choice.tokens <= 1:
            self._score_echo(delta, scores)
            text = self._echo(choice) + text
        if scores and not choice.scores_only:
            logprobs.add_text_entry(scores, self._tokenizer, output.token, output.score, top or 0)
            scores.text_offset.append(len(self._echo(choice)) + delta.offset)
        prompt = self._prompt_logprobs(delta)
        written = TextChoice(choice.index, text, scores, choice.finish_reason, prompt)
        if self._with_ids:
            written.token_ids = delta.token_ids
            written.prompt_token_ids = choice.request.prompt if choice.tokens <= 1 else UNSET
        return TextCompletion([written], **self._head)

    def _join(self, streams: Sequence[Sequence[TextCompletion]]) -> TextCompletion:
        whole = self._empty()
        for chunks in streams:
            first, *rest = choices = [chunk.choices[0] for chunk in chunks]
            first.text = "".join([choice.text for choice in choices])
            first.finish_reason = choices[-1].finish_reason
            first.token_ids = _joined_ids(choices)
            for name in TextLogprobs.__struct_fields__ if first.logprobs else ():
                for choice in rest:
                    getattr(first.logprobs, name).extend(getattr(choice.logprobs, name))
            whole.choices.append(first)
        return whole

    def _echo(self, choice: Choice) -> str:
        if self._body.echo and choice.index not in self._echoes:
            text, prompt = choice.prompt_text, choice.request.prompt
            self._echoes[choice.index] = self._tokenizer.decode(prompt) if text is None else text
        return self._echoes.get(choice.index, "")

    def _score_echo(self, delta: Delta, scores: TextLogprobs | None) -> None:
        request, text = delta.choice.request, self._echo(delta.choice)
        if scores:
            scored = zip(request.prompt, [None, *(delta.output.prompt_scores or ())], strict=True)
            for pair in scored:
                logprobs.add_text_entry(scores, self._tokenizer, *pair, request.logprobs or 0)
            scores.text_offset += logprobs.prompt_offsets(self._tokenizer, request.prompt, text)


class ChatEncoder(_Encoder[ChatCompletion]):
    """The `Encoder` of /v1/chat/completions."""

    def __init__(self, body: ChatRequest, source: ReplySource) -> None:
        super().__init__(
            body, source, "chat.completion.chunk" if body.stream else "chat.completion"
        )
        self._in_custom_call: dict[int, bool] = {}  # By choice.

    def is_slow(self, delta: Delta) -> bool:
        return bool(delta.output.prompt_scores)

    def opening(self) -> bytes:
        role, choices = AssistantMessage("assistant", ""), self._source.reply.choices
        firsts = (ChatChoice(index=choice.index, delta=role) for choice in choices)
        chunks = [ChatCompletion([first], **self._head) for first in firsts]
        chunks[0].prompt_token_ids = self._prompt_ids()
        return b"".join(map(self._framed, chunks))

    def _prompt_ids(self) -> Sequence[int] | UnsetType:
        return self._source.reply.choices[0].request.prompt if self._with_ids else UNSET

    def _empty(self) -> ChatCompletion:
        return ChatCompletion([], **self._head)

    def _chunk(self, delta: Delta) -> ChatCompletion:
        written, output = ChatChoice(index=delta.choice.index), delta.output
        content = reasoning = ""
        calls: list[ToolCall] = []
        for event in delta.events:
            match event:
                case Text():
                    content += event.text
                case Reasoning():
                    reasoning += event.text
                case CallBegun():
                    self._in_custom_call[written.index] = event.freeform
                    calls.append(call := _empty_call(event.index, event.freeform, event.name))
                    call.id = event.id
                    call.type = "custom" if event.freeform else "function"
                case CallArguments():
                    if not calls:
                        calls.append(_empty_call(event.index, self._in_custom_call[written.index]))
                    _extend(calls[-1], event.text)
                case End():
                    written.finish_reason = event.reason
        written.delta = AssistantMessage(
            content=content or (UNSET if calls or reasoning else ""),
            reasoning_content=reasoning or UNSET,
            tool_calls=calls or UNSET,
        )
        if output.score:
            entry = logprobs.chat_entry(self._tokenizer, output.token, output.score)
            written.logprobs = ChatLogprobs([entry])
        if self._with_ids:
            written.token_ids = delta.token_ids
        return ChatCompletion([written], self._prompt_logprobs(delta), **self._head)

    def _join(self, streams: Sequence[Sequence[ChatCompletion]]) -> ChatCompletion:
        whole = ChatCompletion([], streams[0][0].prompt_logprobs, self._prompt_ids(), **self._head)
        for index, chunks in enumerate(streams):
            choices = [chunk.choices[0] for chunk in chunks]
            message = _message([choice.delta for choice in choices if choice.delta])
            entries = [choice.logprobs.content[0] for choice in choices if choice.logprobs]
            scores, reason = ChatLogprobs(entries) if entries else None, choices[-1].finish_reason
            whole.choices.append(
                ChatChoice(index=index, message=message, logprobs=scores, finish_reason=reason)
            )
            whole.choices[-1].token_ids = _joined_ids(choices)
        return whole


def _joined_ids(choices: Sequence[TextChoice | ChatChoice]) -> list[int] | UnsetType:
    if choices[0].token_ids is UNSET:
        return UNSET
    return [token for choice in choices for token in choice.token_ids or ()]


def _empty_call(index: int, custom: bool, name: str | UnsetType = UNSET) -> ToolCall:
    if custom:
        return ToolCall(index=index, custom=CalledCustomTool(name=name, input=""))
    return ToolCall(index=index, function=CalledFunction(name=name, arguments=""))


def _arguments(call: ToolCall) -> str:
    return call.function.arguments if call.function else call.custom.input if call.custom else ""


def _extend(call: ToolCall, text: str) -> None:
    if call.function:
        call.function.arguments += text
    elif call.custom:
        call.custom.input += text


def _message(deltas: Sequence[AssistantMessage]) -> AssistantMessage:
    calls: list[ToolCall] = []
    for call in (call for delta in deltas for call in delta.tool_calls or ()):
        if call.id:
            calls.append(call)
            call.index = UNSET
        else:
            _extend(calls[-1], _arguments(call))
    content = "".join([delta.content or "" for delta in deltas])
    reasoning = "".join([delta.reasoning_content or "" for delta in deltas])
    shown = None if calls and not content else content
    return AssistantMessage("assistant", shown, reasoning or UNSET, calls or UNSET)
