"""Loads an embedder or a reranker with its tokenizer and engine, and answers requests with it."""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from tailrace.engine.devices import ComputeDevice
from tailrace.engine.errors import RequestError
from tailrace.engine.pooling.checkpoint import PoolingCheckpoint
from tailrace.engine.pooling.core import PoolingCore
from tailrace.engine.pooling.interface import PoolingInput, Usage, Vectors
from tailrace.engine.pooling.queue import Job
from tailrace.engine.pooling.startup import load_pooler
from tailrace.engine.turns import Turns
from tailrace.service.generation.engine_client import EngineClient
from tailrace.service.generation.request_log import RequestContext, RequestLog
from tailrace.service.generation.text_files import TextFiles
from tailrace.service.generation.work_pool import Offload
from tailrace.service.pooling import outputs
from tailrace.service.pooling.inputs import InputBuilder
from tailrace.service.pooling.request import (
    EmbeddingRequest,
    PoolingEndpoint,
    PoolingReply,
    ScoringRequest,
)
from tailrace.service.settings import Settings
from tailrace.service.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class _Prepared:
    inputs: list[PoolingInput]
    finish: Callable[[Vectors], Vectors]  # From the model's outputs to the reply's values.


@dataclass(frozen=True, slots=True)
class PoolerFacts:
    """What loading an embedder or a reranker decides about its requests, as plain data."""

    settings: Settings
    created: int  # Seconds since the epoch.
    usage: Usage
    vocab: int


class ServedPooler(ABC):
    """An embedder or a reranker as its routes see it.

    A `LocalPooler` has its engine in this process, and a `RemotePooler` in another.
    """

    takes_images = False

    def __init__(self, facts: PoolerFacts, tokenizer: Tokenizer) -> None:
        self.facts, self.settings, self.name = facts, facts.settings, facts.settings.name
        self.task, self.context, self.vocab = facts.usage.task, facts.usage.context, facts.vocab
        self.created, self.tokenizer = facts.created, tokenizer
        self.inputs = InputBuilder(tokenizer, facts.usage, facts.vocab)

    @property
    @abstractmethod
    def engine_client(self) -> PoolingCore | EngineClient: ...

    @abstractmethod
    def close(self, reason: str = "the engine is closed") -> None: ...

    @abstractmethod
    async def _compute(
        self, inputs: list[PoolingInput], ctx: RequestContext, held: contextlib.ExitStack
    ) -> Job:
        """Returns the finished job. It is `ctx.job` once admitted, and open until `held` closes."""

    async def answer(
        self,
        endpoint: PoolingEndpoint,
        body: Any,
        ctx: RequestContext,
        offload: Offload,
    ) -> bytes:
        """Returns the reply's JSON, or raises RequestError or EngineError.

        Cancelling drops the request's work.
        """
        self.engine_client.check_capacity()
        with ctx.phases("tokenize"):
            prepared = await offload(lambda: self._prepare(endpoint.translate(body)))

        def encode() -> bytes:
            values = prepared.finish(job.vectors)
            reply = PoolingReply(ctx.id, ctx.created, self.name, job.tokens, values)
            return msgspec.json.encode(endpoint.encode(body, reply))

        with contextlib.ExitStack() as held:
            job = await self._compute(prepared.inputs, ctx, held)
            return await asyncio.to_thread(encode)

    def _prepare(self, asked: EmbeddingRequest | ScoringRequest) -> _Prepared:
        usage, builder = self.facts.usage, self.inputs
        if isinstance(asked, EmbeddingRequest):
            if (asked.dimensions or 0) > usage.dimensions:
                message = (
                    f"`dimensions` is {asked.dimensions}, but the model has {usage.dimensions}"
                )
                raise RequestError(message, "dimensions")
            prompt = builder.prompt(asked.prompt_name, asked.role)
            return _Prepared(
                builder.singles(asked.inputs, prompt, asked.truncation, asked.add_special_tokens),
                partial(outputs.embeddings, usage=usage, dimensions=asked.dimensions),
            )
        if usage.task == "rerank":
            return _Prepared(
                builder.pairs(asked.pairs, asked.truncation),
                partial(outputs.reranker_scores, sigmoid=usage.sigmoid and not asked.logits),
            )
        return self._compare(asked)

    def _compare(self, asked: ScoringRequest) -> _Prepared:
        """An embedder's score is the similarity of two vectors. Each query is embedded once."""
        usage, builder = self.facts.usage, self.inputs
        queries = {id(query): query for query, _ in asked.pairs}
        place = {key: index for index, key in enumerate(queries)}
        rows = [place[id(query)] for query, _ in asked.pairs]
        documents = [document for _, document in asked.pairs]
        inputs = builder.singles(
            [*queries.values()], builder.prompt(role="query"), asked.truncation
        )
        inputs += builder.singles(documents, builder.prompt(role="document"), asked.truncation)

        def finish(raw: Vectors) -> Vectors:
            vectors = outputs.embeddings(raw, usage)
            return outputs.similarities(vectors[rows], vectors[len(queries) :], usage)

        return _Prepared(inputs, finish)


class LocalPooler(ServedPooler):
    """An embedder or a reranker whose weights and engine thread are in this process."""

    def __init__(
        self,
        settings: Settings,
        request_log: RequestLog,
        checkpoint: PoolingCheckpoint,
        device: ComputeDevice,
        turns: Turns | None = None,
    ) -> None:
        with checkpoint:
            with checkpoint.phases("tokenizer.load") as noted:
                tokenizer = Tokenizer(checkpoint.folder, checkpoint.config)
                noted["vocabulary"] = tokenizer.size
            self.pooler = pooler = load_pooler(checkpoint, settings, device)
        super().__init__(
            PoolerFacts(settings, int(time.time()), pooler.usage, pooler.vocab), tokenizer
        )
        self.checkpoint, self.text_files = checkpoint, TextFiles.of(checkpoint)
        self.kernels, self.processor = pooler.kernels, device.description
        self.claimed_bytes = pooler.weight_bytes + pooler.buffer_bytes
        self.resolved = device.resolved | pooler.resolved
        every_step = settings.trace_detail != "request"
        self._core = PoolingCore(
            pooler, settings.max_queue, turns, request_log.tracing.record, every_step
        )
        self.counts = self._core.counts

    @property
    def engine_client(self) -> PoolingCore:
        return self._core

    def close(self, reason: str = "the engine is closed") -> None:
        self._core.close(reason)

    async def _compute(
        self, inputs: list[PoolingInput], ctx: RequestContext, held: contextlib.ExitStack
    ) -> Job:
        ctx.job = job = self._core.submit(inputs, ctx.linked_trace)
        held.callback(self._core.release, job)
        await asyncio.wrap_future(job.done)
        return job
