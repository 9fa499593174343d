"""A loaded model: it validates requests against that model, and admits them to the engine."""

import asyncio
import secrets
import time
import uuid
from collections.abc import Sequence
from functools import partial

from tailrace.engine.errors import RequestError, StartupError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.request import Request
from tailrace.engine.sampling.params import Sampling, noise_stream
from tailrace.engine.startup import load
from tailrace.service.front import Front
from tailrace.service.reply import Reply
from tailrace.service.schemas import ChatRequest, CompletionRequest
from tailrace.service.settings import Settings
from tailrace.service.text import Detokenizer, StopFilter
from tailrace.service.tokenizer import Tokenizer
from tailrace.telemetry.records import RequestRecord
from tailrace.telemetry.tracing import Tracing, TracingError

_COMPLETION_TOKENS = 16  # OpenAI's default. A chat's is the rest of the context.


class ServedModel:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.name = settings.served_model_name or settings.model
        try:
            self.tracing = Tracing.from_environment()
        except TracingError as error:
            raise StartupError(str(error)) from None
        try:
            self.checkpoint = Checkpoint(settings.model)
            self.tokenizer = Tokenizer(self.checkpoint.folder, settings.chat_template)
            ends = {*self.checkpoint.end_tokens(), self.tokenizer.end_token}
            self.engine = load(self.checkpoint, settings, self.tokenizer.size)
        except BaseException:
            self._close_tracing()
            raise
        self._end_tokens = frozenset(token for token in ends if token is not None)
        self.front = Front(self.engine.scheduler, self.engine.runner)
        self.created = int(time.time())

    def close(self) -> None:
        self.front.close()
        self._close_tracing()

    async def admit(self, body: ChatRequest | CompletionRequest) -> Reply:
        """Raises RequestError or EngineError, or else the request is in the engine's queue."""
        arrived = time.time_ns()
        if body.model and body.model != self.name:
            message = f"the model {body.model!r} is not served here; {self.name!r} is"
            raise RequestError(message, "model", "model_not_found")
        request = await asyncio.to_thread(self._validate, body)
        chat = isinstance(body, ChatRequest)
        detokenizer = Detokenizer(self.tokenizer.decode, () if chat else request.prompt)
        stops = StopFilter([body.stop] if isinstance(body.stop, str) else body.stop or [])
        on_close = partial(self._release, "chat" if chat else "text_completion", arrived)
        request.timeline.queued = time.time_ns()
        return Reply(request, self.front.admit(request), detokenizer, stops, on_close)

    def _validate(self, body: ChatRequest | CompletionRequest) -> Request:
        if isinstance(body, ChatRequest):
            kind, param, default = "chatcmpl", "messages", self.engine.limits.context
            prompt = self.tokenizer.encode_chat(body.messages)
            wanted = body.max_completion_tokens or body.max_tokens
        else:
            kind, param, default = "cmpl", "prompt", _COMPLETION_TOKENS
            prompt, wanted = self._completion_prompt(body.prompt), body.max_tokens
        self._check_prompt(prompt, wanted, param)
        sampling = Sampling(
            temperature=1.0 if body.temperature is None else body.temperature,
            top_k=max(0, body.top_k or 0),
            top_p=1.0 if body.top_p is None else body.top_p,
            min_p=body.min_p or 0.0,
            stream=noise_stream(secrets.randbits(64) if body.seed is None else body.seed),
        )
        return Request(
            id=f"{kind}-{uuid.uuid4().hex}",
            prompt=tuple(prompt),
            max_tokens=wanted or min(default, self.engine.limits.context - len(prompt)),
            sampling=sampling,
            end_tokens=frozenset() if body.ignore_eos else self._end_tokens,
        )

    def _completion_prompt(self, prompt: str | Sequence[int | str | list[int]]) -> list[int]:
        if len(prompt) == 1 and isinstance(prompt, list) and not isinstance(prompt[0], int):
            prompt = prompt[0]  # Some clients send every prompt as a batch.
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt, "prompt")
        tokens = [token for token in prompt if isinstance(token, int)]
        if len(tokens) < len(prompt):
            raise RequestError("a batch of prompts is not supported; send one each", "prompt")
        return tokens

    def _check_prompt(self, prompt: list[int], wanted: int | None, param: str) -> None:
        context, vocab = self.engine.limits.context, self.checkpoint.spec.vocab
        if not prompt:
            raise RequestError("the prompt has no tokens", param)
        if len(prompt) + (wanted or 1) > context:
            raise RequestError(
                f"this model's maximum context length is {context} tokens, but the request needs "
                f"{len(prompt) + (wanted or 1)}: {len(prompt)} in the prompt and {wanted or 1} in "
                "the reply; shorten the prompt or lower max_tokens",
                param,
                "context_length_exceeded",
            )
        for token in (min(prompt), max(prompt)):
            if not 0 <= token < vocab:
                raise RequestError(f"token id {token} is outside 0 to {vocab - 1}", param)

    def _release(self, operation: str, arrived: int, reply: Reply) -> None:
        request = reply.request
        self.front.release(request.id)
        if self.tracing:
            record = RequestRecord(
                id=request.id,
                operation=operation,
                model=self.name,
                arrived=arrived,
                ended=time.time_ns(),
                timeline=request.timeline,
                prompt_tokens=len(request.prompt),
                completion_tokens=reply.completion_tokens,
                finish_reason=reply.finish_reason,
                error=reply.error,
            )
            self.tracing.record(record)

    def _close_tracing(self) -> None:
        if self.tracing:
            self.tracing.close()
