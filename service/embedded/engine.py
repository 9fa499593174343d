"""The class `tailrace.Engine`."""

import asyncio
import contextlib
import os
import weakref
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, Self

from tailrace.engine.errors import EngineError, RequestError, StartupError
from tailrace.engine.loading.updates import NewWeights
from tailrace.kernels.interface import BLOCK_SIZE
from tailrace.service.embedded.batches import naming_prompt, run_batch
from tailrace.service.embedded.replies import Chunk, Chunker, Completion
from tailrace.service.embedded.requests import body_of, check_alone
from tailrace.service.generation.dialect import Endpoint
from tailrace.service.generation.model import LocalModel
from tailrace.service.generation.request_log import RequestLog
from tailrace.service.images.parts import has_objects
from tailrace.service.openai.endpoints import CHAT, COMPLETION
from tailrace.service.openai.requests import Body, ChatRequest
from tailrace.service.settings import Given, ServerSettings, build_settings
from tailrace.telemetry.records import Phases


class _Array(Protocol):
    """A NumPy array or a tensor."""

    def tolist(self) -> Any: ...


_Prompt = str | Sequence[int] | _Array
_Messages = Sequence[Mapping[str, Any]]
_PerPrompt = Iterable[Mapping[str, Any]] | None


class Engine:
    """Loads `model`, a folder, GGUF file or hub name, or raises StartupError.

    Keywords are the flags of `tailrace serve`, such as `weights="int8"`. Close the engine when you
    are done with it, or use it in a `with` or `async with` block.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: object) -> None:
        for name in settings.keys() & ServerSettings.__dataclass_fields__.keys():
            raise StartupError(f"an Engine has no {name}; `tailrace serve` does")
        given = {
            name: Given(os.fspath(value) if isinstance(value, os.PathLike) else value, name)
            for name, value in {"model": model, "max_queue": 2**30, **settings}.items()
        }
        built = build_settings(given)
        with contextlib.ExitStack() as stack:
            request_log = stack.enter_context(contextlib.closing(RequestLog(built.name)))
            load = partial(LocalModel, built, request_log, phases=(phases := Phases()))
            served = request_log.record_startup(built.name, phases, load)
            stack.callback(served.close)
            request_log.metrics.observe(lambda: {built.name: served.counts()}, BLOCK_SIZE)
            # The finalizer also runs at interpreter exit, where a thread that is still inside a
            # kernel would abort the process.
            self._close = weakref.finalize(self, stack.pop_all().close)
        self._model: LocalModel | None = served
        self._process = os.getpid()

    def generate(
        self, prompt: _Prompt | Sequence[_Prompt], **fields: Any
    ) -> AsyncGenerator[Chunk, None]:
        """Continues a text or token ids, or several. Keywords are the fields of /v1/completions.

        Iterating raises RequestError for a bad request, and EngineError if the engine fails.
        Leaving the loop early cancels the request.
        """
        return self._stream(COMPLETION, (prompt, fields))

    def chat(self, messages: _Messages, **fields: Any) -> AsyncGenerator[Chunk, None]:
        """Like `generate`, for the assistant's next turn.

        With `tools`, even an empty list, the reply's reasoning and calls are split from its text.
        Besides `image_url` parts, it takes `{"type": "image", "image": IMAGE}`, where IMAGE is a
        PIL image or the bytes of a file.
        """
        return self._stream(CHAT, (messages, fields))

    def generate_batch(
        self,
        prompts: Iterable[_Prompt],
        *,
        per_prompt: _PerPrompt = None,
        progress: bool = True,
        **fields: Any,
    ) -> list[Completion]:
        """Blocks until every prompt has its `n` completions, and returns them all in order.

        `per_prompt` has fields for each prompt, which win over the keywords. `logprobs` is on by
        default. A RequestError names the prompt at fault. Any error or Ctrl-C cancels the batch.
        """
        return self._batch(COMPLETION, prompts, per_prompt, progress, fields)

    def chat_batch(
        self,
        chats: Iterable[_Messages],
        *,
        per_prompt: _PerPrompt = None,
        progress: bool = True,
        **fields: Any,
    ) -> list[Completion]:
        """Like `generate_batch`, for the assistant's next turn in each list of messages."""
        return self._batch(CHAT, chats, per_prompt, progress, fields)

    @property
    def weight_version(self) -> str:
        return self._open_model().weight_version

    def update_weights(self, weights: NewWeights, version: str | None = None) -> str:
        """Replaces all the weights by named tensors or by a folder's, and returns their version.

        It blocks until open requests have finished. After a RequestError nothing has changed.
        """
        return self._open_model().update_weights(weights, version)

    def sleep(self, level: int = 1) -> None:
        """Frees the KV cache until `wake`, and at level 2 the weights too."""
        self._open_model().sleep(level)

    def wake(self) -> None:
        self._open_model().wake()

    def close(self) -> None:
        """Frees the model. Requests that are still open end with an EngineError."""
        self._model = None
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def _open_model(self) -> LocalModel:
        if self._model is None:
            raise EngineError("the engine is closed")
        if os.getpid() != self._process:
            raise EngineError("an Engine does not survive a fork; make one in each process")
        return self._model

    def _batch(
        self,
        endpoint: Endpoint[Any],
        prompts: Iterable[object],
        per_prompt: _PerPrompt,
        progress: bool,
        fields: dict[str, Any],
    ) -> list[Completion]:
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            message = f"a batch is a list of prompts, not a {type(prompts).__name__}"
            raise RequestError(message, "prompt")
        prompts = list(prompts)
        own_fields = [{}] * len(prompts) if per_prompt is None else list(per_prompt)
        if len(own_fields) != len(prompts) or not all(isinstance(f, Mapping) for f in own_fields):
            message = f"`per_prompt` must have a dict of fields for each of {len(prompts)} prompts"
            raise RequestError(message, "per_prompt")
        bodies = []
        # All are checked first, so that a bad prompt near the end wastes none of the work.
        for index, (prompt, own) in enumerate(zip(prompts, own_fields, strict=True)):
            with naming_prompt(index):
                bodies.append(body_of(endpoint, prompt, {"logprobs": True, **fields, **own}))
                check_alone(self._open_model(), endpoint, bodies[-1])
        rows = self._open_model().engine.limits.rows
        return run_batch(bodies, partial(self._stream, endpoint), rows, progress)

    async def _stream(
        self, endpoint: Endpoint[Any], asked: Body | tuple[object, dict[str, Any]]
    ) -> AsyncGenerator[Chunk, None]:
        """`asked` is a body, or the content and the fields that make one."""
        model = self._open_model()
        with model.request_log.track(endpoint) as ctx:
            if not isinstance(asked, tuple):
                body = asked
            elif has_objects(asked[0]):
                with ctx.phases("image.preprocess"):
                    body = await asyncio.to_thread(body_of, endpoint, *asked)
            else:
                body = body_of(endpoint, *asked)
            ctx.take_request_id(endpoint, body.request_id)
            parsed = isinstance(body, ChatRequest) and body.tools is not None
            prepared = await model.prepare(endpoint, body, ctx, parse_output=parsed)
            deltas, chunker = await model.start(prepared, ctx), Chunker()
            del model  # An open generator must not keep a closed engine's weights.
            async for delta in deltas:
                yield chunker.chunk(delta, deltas.weight_version)
