"""Turns a reply's pieces into the choices of each route. A whole reply is its stream, joined."""

import uuid
from collections.abc import Sequence
from typing import Any

from msgspec import UNSET, Raw, UnsetType

from tailrace.service import logprobs
from tailrace.service.ledger import Visit
from tailrace.service.parts import CallPart
from tailrace.service.reply import Choice, Piece
from tailrace.service.schemas import ChatRequest, CompletionRequest
from tailrace.service.tokenizer import Tokenizer
from tailrace.service.wire import (
    AssistantMessage,
    CalledFunction,
    ChatChoice,
    ChatCompletion,
    ChatLogprobs,
    TextChoice,
    TextCompletion,
    TextLogprobs,
    ToolCall,
)


class _Writer:
    def __init__(self, tokenizer: Tokenizer, visit: Visit, model: str, kind: str) -> None:
        self._tokenizer = tokenizer
        self._head: dict[str, Any] = {"id": visit.id, "object": kind, "model": model}
        self._head["created"] = visit.created

    def _prompt_logprobs(self, piece: Piece, top: int | None) -> list[Raw] | UnsetType:
        if top is None or (scores := piece.output.prompt_scores) is None:
            return UNSET
        return logprobs.prompt_entries(self._tokenizer, piece.choice.request.prompt, scores, top)


class TextWriter(_Writer):
    def __init__(
        self, body: CompletionRequest, tokenizer: Tokenizer, visit: Visit, model: str
    ) -> None:
        super().__init__(tokenizer, visit, model, "text_completion")
        self._body = body
        self._echoes: dict[int, str] = {}  # By choice.

    def is_slow(self, piece: Piece) -> bool:
        return bool(piece.output.prompt_scores or (self._body.echo and piece.choice.tokens <= 1))

    def opening(self, choices: Sequence[Choice]) -> list[TextCompletion]:
        return []

    def empty(self) -> TextCompletion:
        return TextCompletion([], **self._head)

    def chunk(self, piece: Piece) -> TextCompletion:
        choice, output, top = piece.choice, piece.output, piece.choice.request.logprobs
        scores = None if top is None else TextLogprobs([], [], [], [])
        text = piece.parts.content
        if self._body.echo and choice.tokens <= 1:
            self._score_echo(piece, scores)
            text = self._echo(choice) + text
        if scores and not choice.scores_only:
            logprobs.add_text_entry(scores, self._tokenizer, output.token, output.score, top or 0)
            scores.text_offset.append(len(self._echo(choice)) + piece.offset)
        prompt = self._prompt_logprobs(piece, self._body.prompt_logprobs)
        written = TextChoice(choice.index, text, scores, choice.finish_reason, prompt)
        return TextCompletion([written], **self._head)

    def join(self, streams: Sequence[Sequence[TextCompletion]]) -> TextCompletion:
        whole = self.empty()
        for chunks in streams:
            first, *rest = choices = [chunk.choices[0] for chunk in chunks]
            first.text = "".join([choice.text for choice in choices])
            first.finish_reason = choices[-1].finish_reason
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

    def _score_echo(self, piece: Piece, scores: TextLogprobs | None) -> None:
        request, text = piece.choice.request, self._echo(piece.choice)
        if scores:
            scored = zip(request.prompt, [None, *(piece.output.prompt_scores or ())], strict=True)
            for pair in scored:
                logprobs.add_text_entry(scores, self._tokenizer, *pair, request.logprobs or 0)
            scores.text_offset += logprobs.prompt_offsets(self._tokenizer, request.prompt, text)


class ChatWriter(_Writer):
    def __init__(self, body: ChatRequest, tokenizer: Tokenizer, visit: Visit, model: str) -> None:
        super().__init__(tokenizer, visit, model, "chat.completion" + ".chunk" * bool(body.stream))
        self._body = body

    def is_slow(self, piece: Piece) -> bool:
        return bool(piece.output.prompt_scores)

    def opening(self, choices: Sequence[Choice]) -> list[ChatCompletion]:
        roles = (
            ChatChoice(index=c.index, delta=AssistantMessage("assistant", "")) for c in choices
        )
        return [ChatCompletion([role], **self._head) for role in roles]

    def empty(self) -> ChatCompletion:
        return ChatCompletion([], **self._head)

    def chunk(self, piece: Piece) -> ChatCompletion:
        choice, output, parts = piece.choice, piece.output, piece.parts
        delta = AssistantMessage(
            content=parts.content or (UNSET if parts.calls or parts.reasoning else ""),
            reasoning_content=parts.reasoning or UNSET,
            tool_calls=[_call(part) for part in parts.calls] or UNSET,
        )
        written = ChatChoice(index=choice.index, delta=delta, finish_reason=choice.finish_reason)
        if choice.finish_reason == "stop" and choice.splitter and choice.splitter.calls:
            written.finish_reason = "tool_calls"
        if output.score:
            entry = logprobs.chat_entry(self._tokenizer, output.token, output.score)
            written.logprobs = ChatLogprobs([entry])
        prompt = self._prompt_logprobs(piece, self._body.prompt_logprobs)
        return ChatCompletion([written], prompt, **self._head)

    def join(self, streams: Sequence[Sequence[ChatCompletion]]) -> ChatCompletion:
        whole = ChatCompletion([], streams[0][0].prompt_logprobs, **self._head)
        for index, chunks in enumerate(streams):
            choices = [chunk.choices[0] for chunk in chunks]
            message = _message([choice.delta for choice in choices if choice.delta])
            entries = [choice.logprobs.content[0] for choice in choices if choice.logprobs]
            scores, reason = ChatLogprobs(entries) if entries else None, choices[-1].finish_reason
            whole.choices.append(
                ChatChoice(index=index, message=message, logprobs=scores, finish_reason=reason)
            )
        return whole


def _call(part: CallPart) -> ToolCall:
    call = ToolCall(index=part.index, function=CalledFunction(arguments=part.arguments))
    if part.name is not None:
        call.id, call.type = f"call_{uuid.uuid4().hex[:24]}", "function"
        call.function.name = part.name
    return call


def _message(deltas: Sequence[AssistantMessage]) -> AssistantMessage:
    calls: list[ToolCall] = []
    for call in (call for delta in deltas for call in delta.tool_calls or ()):
        if call.id:
            calls.append(call)
            call.index = UNSET
        else:
            calls[-1].function.arguments += call.function.arguments
    content = "".join([delta.content or "" for delta in deltas])
    reasoning = "".join([delta.reasoning_content or "" for delta in deltas])
    shown = None if calls and not content else content
    return AssistantMessage("assistant", shown, reasoning or UNSET, calls or UNSET)
