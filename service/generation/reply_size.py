"""Limits the memory of replies that are not streamed, which are held until they are complete."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from tailrace.engine.errors import BusyError, RequestError
from tailrace.service.generation.output import Choice, Delta
from tailrace.service.generation.request import GenerationRequest

MAX_BYTES = 1 << 30  # For one reply, and also for all of them together.
# Estimates of the memory for one token and for one logprob, including their encoded JSON.
TOKEN_BYTES, LOGPROB_BYTES = 400, 150


def _logprob_bytes(alternatives: int | None) -> int:
    return 0 if alternatives is None else (1 + alternatives) * LOGPROB_BYTES


def _size(choice: Choice, tokens: int, with_prompt: bool) -> int:
    request = choice.request
    prompt = len(request.prompt) * _logprob_bytes(request.prompt_logprobs) if with_prompt else 0
    return prompt + tokens * (TOKEN_BYTES + _logprob_bytes(request.logprobs))


def _too_large(size: int) -> RequestError:
    return RequestError(
        f"the reply needs {size / 2**20:.0f} MiB, at {TOKEN_BYTES} bytes for each token and "
        f"{LOGPROB_BYTES} for each logprob, and the limit for one that is not streamed is "
        f"{MAX_BYTES >> 20} MiB; set `stream`, or ask for fewer choices, tokens or logprobs",
        "max_tokens",
        "reply_too_large",
    )


def check_stated_size(asked: GenerationRequest, choices: Sequence[Choice]) -> None:
    """Refuses a request that asks for too much. The default `max_tokens` asks for nothing."""
    stated = asked.max_tokens is not None or asked.ignore_eos
    size = sum(
        _size(choice, choice.request.max_tokens if stated else asked.min_tokens, with_prompt=True)
        for choice in choices
    )
    if size > MAX_BYTES:
        raise _too_large(size)


class WholeReplies:
    """Counts the replies that one event loop is collecting. Past the limit, the largest fails."""

    def __init__(self) -> None:
        self.total = 0
        self._sizes: dict[object, int] = {}

    @contextlib.contextmanager
    def collecting(self) -> Iterator[Callable[[Delta], None]]:
        """Yields the function that counts a reply's deltas, and raises if the reply must end."""
        sizes = self._sizes
        sizes[reply := object()] = 0

        def count(delta: Delta) -> None:
            size = _size(delta.choice, 1, with_prompt=bool(delta.output.prompt_scores))
            sizes[reply] += size
            self.total += size
            if sizes[reply] > MAX_BYTES:
                raise _too_large(sizes[reply])
            if self.total > MAX_BYTES and sizes[reply] == max(sizes.values()):
                raise BusyError(
                    f"replies that are not streamed hold over {MAX_BYTES >> 20} MiB together, and "
                    "this is the largest; set `stream`, or try again later"
                )

        try:
            yield count
        finally:
            self.total -= sizes.pop(reply)
