"""Compares two models' next-token distributions, computed through the serving path."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tailrace.engine.errors import StartupError
from tailrace.engine.request import Request
from tailrace.engine.sampling.params import Sampling
from tailrace.engine.startup import LoadedEngine


def log_probabilities(engine: LoadedEngine, tokens: Sequence[int], skip: int) -> Iterator[Tensor]:
    """Yields the next-token log-probabilities after each token from index `skip` on.

    They come in slices of [positions, vocab] float64.
    """
    engine.scheduler.add(Request("fidelity", tuple(tokens), 1, Sampling()))
    engine.runner.keeps_states, done = True, 0
    for plan in iter(engine.scheduler.plan, None):
        result = engine.runner.launch(plan)()
        for logits in engine.runner.every_logit(plan, max(0, skip - done)):
            yield logits[:, : engine.vocab].cpu().double().log_softmax(1)
        engine.scheduler.commit(result)
        done += plan.tokens


@dataclass(slots=True)
class Comparison:
    """Accumulates statistics of a candidate against a reference, one tensor per slice."""

    divergences: list[Tensor] = field(default_factory=list)  # KL(reference || candidate), in nats.
    agreements: list[Tensor] = field(default_factory=list)
    # [2, positions]: each model's negative log-likelihood of the next token.
    losses: list[Tensor] = field(default_factory=list)

    def add(
        self, reference: LoadedEngine, candidate: LoadedEngine, chunk: Sequence[int], skip: int
    ) -> None:
        """Scores one chunk. Both engines must have the same limits, so that their slices match."""
        following = torch.tensor(chunk[skip + 1 :])[:, None]
        sides = (log_probabilities(engine, chunk[:-1], skip) for engine in (reference, candidate))
        for p, q in zip(*sides, strict=True):
            for role, side in (("reference", p), ("candidate", q)):
                if not side.isfinite().all():
                    raise StartupError(f"the {role}'s logits are not finite on this text")
            own, following = following[: len(p)], following[len(p) :]
            self.divergences.append((p.exp() * (p - q)).sum(1))
            self.agreements.append(p.argmax(1) == q.argmax(1))
            self.losses.append(-torch.stack([p.gather(1, own), q.gather(1, own)])[..., 0])

    def figures(self) -> dict[str, float]:
        kl, perplexities = torch.cat(self.divergences), torch.cat(self.losses, 1).mean(1).exp()
        return {
            "positions": len(kl),
            "mean_kl": float(kl.mean()),
            "median_kl": float(kl.median()),
            "p99_kl": float(kl.quantile(0.99)),
            "top_token_agreement": float(torch.cat(self.agreements).double().mean()),
            "reference_perplexity": float(perplexities[0]),
            "candidate_perplexity": float(perplexities[1]),
        }
