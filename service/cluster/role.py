"""What a worker knows of itself: what it can pair with, and over which transceivers."""

import contextlib
import functools
import secrets
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

from tailrace.engine.errors import EngineError, StartupError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.settings import Resolved
from tailrace.engine.startup import Loaded
from tailrace.engine.transfer import identity, nixl
from tailrace.engine.transfer.transceivers import Http, Side, Transceiver, choose
from tailrace.service.cluster.messages import Pair
from tailrace.service.intake import Intake
from tailrace.service.settings import Settings


def required_agent(settings: Settings) -> Any:
    """NIXL's, if it was asked for by name. A failure should not have to wait for the weights."""
    try:
        return nixl.open_agent() if settings.kv_transceiver == "nixl" else None
    except StartupError as error:
        raise StartupError(f"--kv-transceiver nixl can't work: {error}") from None


class Role:
    def __init__(
        self,
        settings: Settings,
        models: tuple[Checkpoint, Checkpoint | None],
        engine: Loaded,
        intake: Intake,
        agent: Any,
    ) -> None:
        """`models` are the target and any draft model."""
        assert settings.role
        checkpoint, draft = models
        self.name, self.setting = settings.role, settings.kv_transceiver
        self.instance = secrets.token_hex(8)
        self.parcels, self.limit = engine.parcels, settings.kv_transfer_timeout
        self.pairs: dict[str, Pair] = {}  # By the peer's URL.
        self.transfers = Counter(open=0, finished=0, failed=0, cancelled=0, blocks=0, bytes=0)
        self.transceivers: dict[str, Transceiver] = {"http": Http(self.parcels.largest)}

        weights = identity.model_of(checkpoint, settings, engine)
        self.blocks = weights | identity.layout_of(draft, settings, engine)  # For a pair.
        text = intake.tokenizer.backend.to_str(), intake.template.source, sorted(intake.end_tokens)
        self.replies = weights | {  # For decode workers that take over from each other.
            "model name": settings.name,
            "--max-model-len": str(engine.limits.context),
            "--max-logprobs": str(engine.limits.logprobs),
            "tokenizer and template hash": identity.short_hash(*text),
        }

        self.choose = functools.partial(choose, checkpoint.family, checkpoint.spec.transceiver)
        self._agent, self._opening = agent, threading.Lock()
        self._obstacle: str | None = None
        self._alone = self.choose(self.side())

    def side(self, *others: Side) -> Side:
        """It opens NIXL only if that would be the choice, which may take a second."""
        own = Side(self.name, self.setting)
        with contextlib.suppress(StartupError):  # The caller's own choice will say why.
            if self.choose(own, *others).value == "nixl":
                self._open_nixl()
        return own._replace(obstacle=self._obstacle)

    def _open_nixl(self) -> None:
        with self._opening:
            try:
                if not (self._obstacle or "nixl" in self.transceivers):
                    agent, parcels = self._agent or nixl.open_agent(), self.parcels
                    sends = self.name == "prefill"
                    opened = nixl.Nixl(agent, parcels.largest, parcels.device, sends)
                    self.transceivers["nixl"] = opened
            except StartupError as error:
                self._obstacle = str(error)

    @property
    def transceiver(self) -> Resolved:
        """That of its pairs if they agree, and else the one that it would choose alone."""
        chosen = {(p.transceiver, p.reason) for p in list(self.pairs.values()) if p.transceiver}
        return Resolved(*chosen.pop()) if len(chosen) == 1 else self._alone

    def report(self) -> dict[str, Any]:
        pairs = [
            {"peer": url, "transceiver": pair.transceiver, "reason": pair.reason}
            for url, pair in self.pairs.items()
        ]
        return {"role": self.name, "pairs": pairs, "transfers": self.transfers}

    @contextlib.contextmanager
    def counted(self) -> Iterator[None]:
        self.transfers["open"] += 1
        outcome = "cancelled"
        try:
            yield
            outcome = "finished"
        except (OSError, EngineError):
            outcome = "failed"
            raise
        finally:
            self.transfers.update({"open": -1, outcome: 1})
