"""How one request draws its tokens, and which graph variant a batch of requests needs."""

import hashlib
from dataclasses import dataclass
from typing import Literal

Variant = Literal["greedy", "general"]


@dataclass(frozen=True, slots=True)
class Sampling:
    """One request's sampling parameters."""

    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0
    min_p: float = 0.0
    stream: int = 0  # The key of the noise: see `noise_stream`.
    # The repetition penalty counts the prompt and the reply. The other two count only the reply.
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()

    @property
    def penalized(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.frequency_penalty or self.presence_penalty)


def noise_stream(seed: int, choice: int = 0) -> int:
    """A signed 64-bit key, so that nearby seeds and a request's choices get unrelated noise."""
    digest = hashlib.blake2b(f"{seed}/{choice}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
