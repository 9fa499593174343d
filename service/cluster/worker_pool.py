"""The router's view of its workers: which are healthy, and which should take a request."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from dataclasses import dataclass, field

from tailrace.engine.errors import one_line
from tailrace.service.cluster.affinity import Prefixes, PrefixMemory
from tailrace.service.cluster.messages import Identity, Pair, Peer, Probe, WorkerStatus, difference
from tailrace.service.cluster.rpc import RefusedError, RpcClient
from tailrace.service.settings import RouterSettings

_log = logging.getLogger(__name__)
NO_WORKER = "no decode worker is ready; the router's log says why"
_PROBE_SECONDS = 0.5
# In choosing a decode worker, every `_PIECES_PER_REQUEST` cached pieces of the prompt offset one
# open request, up to `_MOST_AFFINITY` requests.
_PIECES_PER_REQUEST, _MOST_AFFINITY = 4, 4


@dataclass(slots=True, eq=False)
class Worker:
    """What the router knows of one worker, from its probes and from the requests sent to it."""

    url: str
    role: str
    state: str = "unknown"  # The state that it reports, or "unreachable", "silent" or "unfit".
    reason: str | None = None
    status: WorkerStatus = field(default_factory=lambda: WorkerStatus("", "", "loading"))
    load: int = 0  # Open requests (decode), or uncached pieces of pending prompts (prefill).
    last_chosen: float = 0
    last_seen: float = 0
    requests: int = 0
    prefix_memory: PrefixMemory = field(default_factory=PrefixMemory)
    open_calls: set[asyncio.Timeout] = field(default_factory=set)
    probe_now: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def peer(self) -> Peer:
        return Peer(self.url, self.status.instance)

    def pair(self, prefill: "Worker") -> Pair | None:
        return next((pair for pair in self.status.pairs if pair.peer == prefill.peer), None)

    @contextlib.contextmanager
    def assigned(self, prefixes: Prefixes) -> Iterator[None]:
        """Counts a request towards this worker's load inside the `with`."""
        weight = 1 if self.role == "decode" else self.prefix_memory.missing(prefixes)
        self.prefix_memory.add(prefixes)
        self.load, self.requests, self.last_chosen = (
            self.load + weight,
            self.requests + 1,
            time.time(),
        )
        try:
            yield
        finally:
            self.load -= weight

    @contextlib.asynccontextmanager
    async def abortable(self) -> AsyncIterator[None]:
        """Raises ConnectionError in the block if the router gives up on this worker.

        A call has no timeout of its own, since a healthy worker's reply may be silent for long.
        """
        try:
            async with asyncio.timeout(None) as timeout:
                self.open_calls.add(timeout)
                try:
                    yield
                finally:
                    self.open_calls.discard(timeout)
        except TimeoutError:
            raise ConnectionError(self.reason or "it has restarted") from None

    def set_state(self, state: str, reason: str | None) -> None:
        if (state, reason) != (self.state, self.reason):
            level = logging.INFO if state in ("loading", "ready", "draining") else logging.WARNING
            fields = {"url": self.url, "role": self.role, "reason": reason}
            _log.log(level, "worker %s", state, extra={"fields": fields})
        self.state, self.reason = state, reason
        if state in ("silent", "failed"):
            self.abort_calls()

    def abort_calls(self) -> None:
        while self.open_calls:
            self.open_calls.pop().reschedule(0)


class WorkerPool:
    """Probes the workers in the background, and chooses among them for each request."""

    def __init__(self, settings: RouterSettings, on_name: Callable[[str], None]) -> None:
        """`on_name` is called with the model's name, as the decode workers report it."""
        self.name, self._on_name = "", on_name
        self.prefill = [Worker(url, "prefill") for url in settings.urls("prefill")]
        self.decode = [Worker(url, "decode") for url in settings.urls("decode")]
        self.workers = self.prefill + self.decode
        self.model: Identity = {}  # The model of the decode workers that are in use.
        self.limit = settings.worker_timeout
        self._secret = settings.cluster_secret or ""

    @contextlib.asynccontextmanager
    async def probing(self, _: object) -> AsyncIterator[None]:
        async with contextlib.aclosing(RpcClient(self._secret)) as self.rpc:
            probes = [asyncio.create_task(self._probe_forever(worker)) for worker in self.workers]
            try:
                yield
            finally:
                for probe in probes:
                    probe.cancel()

    @property
    def settled(self) -> bool:
        """True once every worker has been probed, and the ready ones have tried to pair."""
        pairs = (d.pair(p) for d in ready(self.decode) for p in ready(self.prefill))
        return all(worker.state != "unknown" for worker in self.workers) and all(pairs)

    @property
    def fatal_error(self) -> str | None:
        """Says why no prompt could be transferred, if waiting would not fix that."""
        for workers in (self.prefill, self.decode):
            if all(worker.state == "unfit" for worker in workers):
                return f"--{workers[0].role} {workers[0].url} is unfit: {workers[0].reason}"
        pairs = [(d, p, d.pair(p)) for d in self.decode for p in self.prefill]
        refused = [(d, p, pair) for d, p, pair in pairs if pair and not pair.transceiver]
        if len(refused) < len(pairs):
            return None
        decode, prefill, pair = refused[0]
        return f"{decode.url} can't pair with {prefill.url}: {pair.reason}"

    def for_decode(
        self, prefixes: Prefixes, model: Identity | None, excluded: Collection[Peer]
    ) -> Worker | None:
        """Picks the ready decode worker with the least load, allowing for cached prefixes."""

        def cost(worker: Worker) -> tuple[float, float]:
            cached = prefixes.pieces - worker.prefix_memory.missing(prefixes)
            return worker.load - min(
                cached / _PIECES_PER_REQUEST, _MOST_AFFINITY
            ), worker.last_chosen

        fit = (w for w in ready(self.decode) if model in (None, w.status.model))
        return min(
            (worker for worker in fit if worker.peer not in excluded), key=cost, default=None
        )

    def for_prefill(self, prefixes: Prefixes, decode: Worker) -> list[Worker]:
        """Lists the prefill workers that `decode` may use, the one to finish soonest first."""
        fit = (w for w in ready(self.prefill) if not (p := decode.pair(w)) or p.transceiver)
        return sorted(
            fit, key=lambda w: (w.load + w.prefix_memory.missing(prefixes), w.last_chosen)
        )

    async def _probe_forever(self, worker: Worker) -> None:
        while True:
            worker.probe_now.clear()
            worker.set_state(*await self._probe(worker))
            await asyncio.sleep(_PROBE_SECONDS / 10)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(worker.probe_now.wait(), _PROBE_SECONDS)

    async def _probe(self, worker: Worker) -> tuple[str, str | None]:
        dropped = [prefill.url for prefill in self.prefill if prefill.state in ("silent", "failed")]
        probe = Probe([prefill.peer for prefill in ready(self.prefill)], dropped)
        try:
            status = await self.rpc.ask(worker.url, probe, WorkerStatus, self.limit)
        except TimeoutError:
            return "silent", f"it answered no probe for {self.limit:g} s (--worker-timeout)"
        except RefusedError as error:
            reasons = {401: "it has another cluster secret", 404: "it was started without --role"}
            state = "unfit" if error.status < 500 else "failed"
            return state, reasons.get(error.status, str(error))
        except OSError as error:
            # The worker may have shut down cleanly, with replies still in transit, so its calls are
            # not aborted at once. They are after the limit, since a lost host resets no connection.
            if time.monotonic() - worker.last_seen > self.limit:
                worker.abort_calls()
            return "unreachable", one_line(error)
        if status.instance != worker.status.instance:
            worker.prefix_memory = PrefixMemory()
            worker.abort_calls()
        worker.status, worker.last_seen = status, time.monotonic()
        if status.role != worker.role:
            return "unfit", f"it is a {status.role} worker"
        if worker.role == "decode" and status.state == "ready":
            matching = (w for w in self.decode if self.model and w.status.model == self.model)
            if not any(worker.last_seen - other.last_seen < self.limit for other in matching):
                self.model, self.name = status.model, status.name
                self._on_name(self.name)
            if differs := difference(status.model, self.model, "another decode worker"):
                return "unfit", differs
        return status.state, status.reason


def ready(workers: Collection[Worker]) -> list[Worker]:
    return [worker for worker in workers if worker.state == "ready"]
