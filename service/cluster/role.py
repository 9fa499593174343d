"""A server's role as a prefill or decode worker: what it can pair with, and over what."""

import contextlib
import functools
import json
import secrets
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from tailrace.engine.errors import EngineError, StartupError
from tailrace.engine.settings import Resolved
from tailrace.engine.transfer import nixl
from tailrace.engine.transfer.transceivers import Http, Transceiver, TransceiverConfig, choose
from tailrace.service.cluster import identity
from tailrace.service.cluster.messages import Pair
from tailrace.service.generation.model import LocalModel
from tailrace.service.settings import Settings


class Role:
    """A prefill or decode worker's identity, transceivers, pairings and transfer counts."""

    def __init__(self, settings: Settings) -> None:
        assert settings.role
        self.name: str = settings.role
        self.setting, self.limit = settings.kv_transceiver, settings.kv_transfer_timeout
        self.instance = secrets.token_hex(8)
        self.pairs: dict[str, Pair] = {}  # By the peer's URL.
        self.transfers = Counter(open=0, finished=0, failed=0, cancelled=0, blocks=0, bytes=0)
        self._agent: Any = None
        self._opening = threading.Lock()
        self._nixl_error: str | None = None

    def before_load(self) -> None:
        """Opens NIXL now if it was asked for by name, so that a failure comes early."""
        try:
            self._agent = nixl.open_agent() if self.setting == "nixl" else None
        except StartupError as error:
            raise StartupError(f"--kv-transceiver nixl can't work: {error}") from None

    def after_load(self, model: LocalModel) -> None:
        settings, engine, preprocessor = model.settings, model.engine, model.preprocessor
        checkpoint, draft = model.checkpoint, model.draft
        self.buffers = engine.transfer_buffers
        self.transceivers: dict[str, Transceiver] = {"http": Http(self.buffers.largest)}

        weights = identity.model_of(checkpoint, settings, engine)
        weights["images"] = identity.images_of(model.images)
        # A prefill worker and a decode worker must agree on these in order to pair.
        self.kv_identity = weights | identity.layout_of(draft, settings, engine)
        text = (
            preprocessor.tokenizer.backend.to_str(),
            preprocessor.template.source,
            sorted(preprocessor.end_tokens),
        )
        adapters = (f"{each.name or settings.name} ({each.digest})" for each in engine.adapters)
        # Decode workers must agree on these to resume each other's requests.
        self.reply_identity = weights | {
            "model name": settings.name,
            "--also": ", ".join(other.name for other in settings.other_models) or "nothing",
            "adapters": ", ".join(sorted(adapters)) or "none",
            "--max-model-len": str(engine.limits.context),
            "--max-logprobs": str(engine.limits.logprobs),
            "default sampling parameters": json.dumps(asdict(model.defaults)),
            "--trust-control-tokens": str(settings.trust_control_tokens).lower(),
            "--allowed-media-domains": ", ".join(sorted(settings.media_hosts)) or "none",
            "tokenizer and template hash": identity.short_hash(*text),
        }

        self.choose = functools.partial(choose, checkpoint.family, checkpoint.spec.transceiver)
        self._alone = self.choose(self.transceiver_config())

    def transceiver_config(self, *others: TransceiverConfig) -> TransceiverConfig:
        """This worker's input to `choose`.

        Opening NIXL may take a second, so that is done only if NIXL would be chosen.
        """
        own = TransceiverConfig(self.name, self.setting)
        with contextlib.suppress(StartupError):  # The caller's `choose` raises it again.
            if self.choose(own, *others).value == "nixl":
                self._open_nixl()
        return own._replace(nixl_error=self._nixl_error)

    def _open_nixl(self) -> None:
        with self._opening:
            try:
                if not (self._nixl_error or "nixl" in self.transceivers):
                    agent, buffers = self._agent or nixl.open_agent(), self.buffers
                    sends = self.name == "prefill"
                    opened = nixl.Nixl(agent, buffers.largest, buffers.device, sends)
                    self.transceivers["nixl"] = opened
            except StartupError as error:
                self._nixl_error = str(error)

    @property
    def transceiver(self) -> Resolved:
        """The transceiver that all its pairs use, or else the one that it would choose alone."""
        chosen = {(p.transceiver, p.reason) for p in list(self.pairs.values()) if p.transceiver}
        return Resolved(*chosen.pop()) if len(chosen) == 1 else self._alone

    def report(self) -> dict[str, Any]:
        pairs = [
            {"peer": url, "transceiver": pair.transceiver, "reason": pair.reason}
            for url, pair in self.pairs.items()
        ]
        return {"role": self.name, "pairs": pairs, "transfers": self.transfers}

    @contextlib.contextmanager
    def counting_transfer(self) -> Iterator[None]:
        """Counts one transfer as open, and then by its outcome."""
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
