"""The requests that the engine takes, and the outputs that it gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from tailrace.engine.kv.transfers import Lease, RemotePrefill
from tailrace.engine.plan import Score
from tailrace.engine.sampling.params import Sampling
from tailrace.telemetry.timeline import Timeline

FinishReason = Literal["stop", "length"]


class Grammar(Protocol):
    """Constrains one reply, by saying which tokens may come next."""

    error: str | None  # Why the grammar allows no token, if it can't continue.
    seconds: float  # Time spent computing masks.

    @property
    def ready(self) -> bool:
        """Whether `allowed` would return at once. If not, the engine is woken when it would."""

    @property
    def allowed(self) -> bytes:
        """A bit for each token id that may come next."""

    def advance(self, token: int) -> None: ...

    def masks_after(self, drafts: Sequence[int]) -> list[bytes]:
        """Returns the mask after each draft, without advancing.

        The list stops before the first draft that the grammar forbids, or sooner if computing more
        would keep the engine waiting.
        """


@dataclass(frozen=True, slots=True)
class Vision:
    """What a model that takes images asks of a request."""

    placeholder: int  # The token that stands for each of the tower's outputs.
    run_tokens: int  # The most tokens in one of an image's runs.
    image_tokens: int  # The most tokens in all the runs of one image.


@dataclass(frozen=True, slots=True)
class PromptImage:
    """One image of a prompt, as the model's image processor prepared it."""

    digest: bytes  # Images with the same digest have the same `inputs`.
    # The runs of placeholder tokens in the prompt that take the tower's outputs, in order. Each is
    # a start and an end, and stands for one tile or crop. None includes the prompt's last token.
    runs: tuple[tuple[int, int], ...]
    # The processor's outputs for this image alone, under its names, as NumPy arrays.
    inputs: Mapping[str, Any] = field(compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class Request:
    """One sequence to generate.

    It is already validated: its token ids exist, and all but its last token fit the context.
    """

    id: str
    prompt: tuple[int, ...]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    end_tokens: frozenset[int] = frozenset()
    timeline: Timeline = field(default_factory=Timeline)
    min_tokens: int = 0  # Tokens to generate before an end token is allowed.
    grammar: Grammar | None = None
    logprobs: int | None = None  # Alternatives to list with each token's score; None asks for none.
    prompt_logprobs: int | None = None
    use_prefix_cache: bool = True  # If false, its prompt is computed even if it is cached.
    # Tokens that another worker already generated. `grammar` has advanced past them.
    reply: tuple[int, ...] = ()
    source: RemotePrefill | None = None
    lease: Lease | None = None
    images: tuple[PromptImage, ...] = ()  # In the prompt's order.
    adapter: int = 0  # A loaded LoRA adapter's serial number, which is never reused. 0 is none.
    salt: str | None = None  # It shares cached prefixes only with requests that have the same.
    priority: int = 0  # A lower number is admitted sooner.

    def finish_reason(self, token: int, count: int) -> FinishReason | None:
        """Why the reply ends at `token`, its `count`th token, or None if it continues."""
        if token in self.end_tokens:
            return "stop"
        return "length" if count == self.max_tokens else None


class Output(NamedTuple):
    """One generated token of a request."""

    request_id: str
    token: int
    finish_reason: FinishReason | None
    score: Score | None = None
    # Sent with the first output. The prompt's first token has no score.
    prompt_scores: list[Score] | None = None
    drafted: bool = False  # The token is an accepted draft.
    rejected: int = 0  # Drafts rejected at this token.


@dataclass(frozen=True, slots=True)
class Failure:
    """Ends a request with an error, in place of its next output."""

    request_id: str
    message: str
    by_grammar: bool = False  # The request is at fault.
    finish_reason: ClassVar[str] = "error"
