"""A model as its routes see it: it prepares requests, and has its engine admit them."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

from tailrace.engine.errors import RequestError
from tailrace.engine.limits import Limits
from tailrace.service.generation.dialect import Body, Endpoint
from tailrace.service.generation.engine_client import EngineClient, Stream, TokenStream
from tailrace.service.generation.image_input import ImageInput, ImageProcessing, unwanted
from tailrace.service.generation.output import Reply
from tailrace.service.generation.preprocess import Prepared, Preprocessor
from tailrace.service.generation.prompts import ChatImages, PromptBuilder, PromptTooLongError
from tailrace.service.generation.reply_size import check_stated_size
from tailrace.service.generation.request import GenerationRequest, ModelDefaults
from tailrace.service.generation.request_log import RequestContext, RequestLog
from tailrace.service.generation.span_attributes import request_attributes
from tailrace.service.generation.submission import GrammarText, Routing, Submission
from tailrace.service.generation.work_pool import Offload
from tailrace.service.settings import Settings
from tailrace.service.structured.grammars import Grammars
from tailrace.service.text.chat_template import ChatTemplate
from tailrace.service.text.conversation import Conversation, Image
from tailrace.service.text.tokenizer import Tokenizer
from tailrace.telemetry.records import Phases


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelFacts:
    """What loading a model decides about its requests, as plain data."""

    settings: Settings
    created: int  # Seconds since the epoch.
    limits: Limits
    vocab: int
    end_tokens: frozenset[int]
    defaults: ModelDefaults
    images: ImageProcessing | None
    images_explained: bool  # /v1/runtime says why it takes no images.


class _AwaitsImages(NamedTuple):
    """A chat whose text has passed its checks."""

    request: GenerationRequest
    images: list[Image]
    taker: ImageInput
    text_tokens: int


class ServedModel(ABC):
    """A model that generates. Every request is prepared and started through it.

    A `LocalModel` has its engine in this process, and a `RemoteModel` in another.
    """

    task: Literal["generate"] = "generate"

    def __init__(
        self,
        facts: ModelFacts,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        grammars: Grammars,
        request_log: RequestLog,
    ) -> None:
        self.facts, self.settings, self.name = facts, facts.settings, facts.settings.name
        self.context, self.vocab = facts.limits.context, facts.vocab
        self.created, self.defaults = facts.created, facts.defaults
        self.tokenizer, self.template, self.request_log = tokenizer, template, request_log
        self.images = facts.images.open(self.settings) if facts.images else None
        self.prompts = PromptBuilder(tokenizer, template, self.context, self.vocab)
        self.preprocessor = Preprocessor(
            tokenizer, template, self.prompts, grammars, facts.limits, facts.end_tokens
        )

    @property
    @abstractmethod
    def engine_client(self) -> EngineClient: ...

    @property
    @abstractmethod
    def adapter_names(self) -> Collection[str]: ...

    @abstractmethod
    async def submit(
        self, submission: Submission, stream: Stream, phases: Phases, held: contextlib.ExitStack
    ) -> None:
        """Puts a request in the engine's queue, or raises RequestError or EngineError.

        Close `held` once the request has ended. The caller must release each of its choices.
        """

    @property
    def takes_images(self) -> bool:
        return self.images is not None

    def close(self, reason: str = "the engine is closed") -> None:
        if self.images:
            self.images.loader.close()

    async def prepare(
        self,
        endpoint: Endpoint[Body],
        body: Body,
        ctx: RequestContext,
        *,
        offload: Offload = asyncio.to_thread,
        whole: bool = False,
        parse_output: bool = True,
        default_seed: int | None = None,
        bounded: bool = True,
    ) -> Prepared:
        """Translates, tokenizes and validates a request.

        Raises RequestError or EngineError. Unless `bounded`, a full queue does not refuse it.
        `whole` says that the reply will be held until it is complete, which limits its size.
        """

        def begin() -> Prepared | _AwaitsImages:
            request = endpoint.translate(body, self.defaults, self.facts.limits.logprobs)
            if ctx.trace.span.is_recording():
                ctx.asked = request_attributes(request)
            if request.seed is None:
                request = replace(request, seed=default_seed)
            if not (isinstance(chat := request.input, Conversation) and (images := chat.images)):
                return finish(request, None)
            taker = self._taking(images)
            # The text is checked first, since that costs far less than its images do.
            [text] = self.prompts.build(request)
            return _AwaitsImages(request, images, taker, len(text.tokens) - len(images))

        def finish(request: GenerationRequest, images: ChatImages | None) -> Prepared:
            prepared = self.preprocessor.prepare(request, ctx.id, parse_output, images)
            if whole:
                check_stated_size(request, prepared.choices)
            return prepared

        name = body.model or self.name
        is_adapter = name in self.adapter_names
        ctx.serve_with(name if is_adapter else self.name)
        await self.engine_client.check_queue(bounded)
        try:
            with ctx.phases("tokenize"):
                prepared = await offload(begin)
            if isinstance(prepared, _AwaitsImages):
                request, images, taker, text_tokens = prepared
                check = partial(self.prompts.check_room, request, text_tokens)
                loaded = await taker.load(images, offload, ctx.phases, ctx.held, check)
                with ctx.phases("tokenize"):
                    prepared = await offload(partial(finish, request, loaded))
        except PromptTooLongError as error:
            if not endpoint.too_long:
                raise
            message = endpoint.too_long(error.tokens, error.limit)
            raise RequestError(message, error.param, error.code) from None
        # `submit` refuses a name that is no adapter's.
        return replace(prepared, adapter=name) if is_adapter or name != self.name else prepared

    async def tokenize(self, chat: Conversation, special: bool, offload: Offload) -> list[int]:
        """A chat's tokens, its images' included. They need not fit the context."""
        with contextlib.ExitStack() as held:
            images, loaded = await offload(lambda: chat.images), None
            if images:
                loaded = await self._taking(images).load(images, offload, Phases(), held)
            return await offload(partial(self.prompts.tokenize, chat, special, loaded))

    async def start(
        self,
        prepared: Prepared,
        ctx: RequestContext,
        bounded: bool = True,
        routing: Routing | None = None,
    ) -> Reply:
        """Compiles any grammar, and queues the request. Raises RequestError or EngineError."""
        requests = [choice.request for choice in prepared.choices if not choice.finish_reason]
        grammar = None
        if prepared.grammar:
            grammar = GrammarText(prepared.grammar, prepared.grammar_param, prepared.grammar_given)
        trace = ctx.linked_trace
        submission = Submission(requests, grammar, prepared.adapter, routing, trace, bounded)
        stream = TokenStream(self.engine_client, [request.id for request in requests])
        await self.submit(submission, stream, ctx.phases, ctx.held)
        ctx.reply = Reply(self.engine_client, prepared.choices, prepared.n, stream)
        return ctx.reply

    def _taking(self, images: list[Image]) -> ImageInput:
        if not self.images:
            raise unwanted(images[0], self.facts.images_explained, self.settings)
        return self.images
