"""The router's view of its workers: which are fit, and which should take a request."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from dataclasses import dataclass, field

from tailrace.engine.errors import one_line
from tailrace.service.cluster.affinity import Prefixes, PrefixMemory
from tailrace.service.cluster.messages import Facts, Pair, Peer, Probe, WorkerStatus, difference
from tailrace.service.cluster.rpc import RefusedError, RpcClient
from tailrace.service.settings import RouterSettings

_log = logging.getLogger(__name__)
NO_WORKER = "no decode worker is ready; the router's log says why"
_PROBE_SECONDS = 0.5
# On a decode worker, so many cached pieces make up for one more request, and for at most four.
_PIECES_FOR_A_REQUEST, _MOST_AFFINITY = 4, 4


@dataclass(slots=True, eq=False)
class Worker:
    url: str
    role: str
    state: str = "unknown"  # Its own, or "unreachable", "silent" or "unfit".
    reason: str | None = None
    status: WorkerStatus = field(default_factory=lambda: WorkerStatus("", "", "loading"))
    load: int = 0  # A decode worker's requests, or the pieces of a prefill worker's prompts.
    chosen: float = 0
    heard: float = 0
    requests: int = 0
    memory: PrefixMemory = field(default_factory=PrefixMemory)
    watches: set[asyncio.Timeout] = field(default_factory=set)
    doubted: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def peer(self) -> Peer:
        return Peer(self.url, self.status.instance)

    def pair(self, prefill: "Worker") -> Pair | None:
        return next((pair for pair in self.status.pairs if pair.peer == prefill.peer), None)

    @contextlib.contextmanager
    def taking(self, prefixes: Prefixes) -> Iterator[None]:
        weight = 1 if self.role == "decode" else self.memory.missing(prefixes)
        self.memory.add(prefixes)
        self.load, self.requests, self.chosen = self.load + weight, self.requests + 1, time.time()
        try:
            yield
        finally:
            self.load -= weight

    @contextlib.asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        """Raises ConnectionError if probes give it up. A reply itself may rightly be silent."""
        try:
            async with asyncio.timeout(None) as watch:
                self.watches.add(watch)
                try:
                    yield
                finally:
                    self.watches.discard(watch)
        except TimeoutError:
            raise ConnectionError(self.reason or "it has restarted") from None

    def enter(self, state: str, reason: str | None) -> None:
        if (state, reason) != (self.state, self.reason):
            level = logging.INFO if state in ("loading", "ready", "draining") else logging.WARNING
            fields = {"url": self.url, "role": self.role, "reason": reason}
            _log.log(level, "worker %s", state, extra={"fields": fields})
        self.state, self.reason = state, reason
        if state in ("silent", "failed"):
            self.abandon()

    def abandon(self) -> None:
        while self.watches:
            self.watches.pop().reschedule(0)


class WorkerPool:
    def __init__(self, settings: RouterSettings, on_name: Callable[[str], None]) -> None:
        """`on_name` hears the model's name from the decode workers."""
        self.name, self._on_name = "", on_name
        self.prefill = [Worker(url, "prefill") for url in settings.urls("prefill")]
        self.decode = [Worker(url, "decode") for url in settings.urls("decode")]
        self.workers = self.prefill + self.decode
        self.model: Facts = {}  # That of the decode workers which are in use.
        self.limit = settings.worker_timeout
        self._secret = settings.cluster_secret or ""

    @contextlib.asynccontextmanager
    async def watching(self, _: object) -> AsyncIterator[None]:
        async with contextlib.aclosing(RpcClient(self._secret)) as self.rpc:
            watches = [asyncio.create_task(self._watch(worker)) for worker in self.workers]
            try:
                yield
            finally:
                for watch in watches:
                    watch.cancel()

    @property
    def settled(self) -> bool:
        """Each worker has been probed, and those that are ready have tried to pair."""
        pairs = (d.pair(p) for d in ready(self.decode) for p in ready(self.prefill))
        return all(worker.state != "unknown" for worker in self.workers) and all(pairs)

    @property
    def hopeless(self) -> str | None:
        """Why no prompt could be transferred, if waiting can't mend it."""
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
        self, prefixes: Prefixes, model: Facts | None, passed: Collection[Peer]
    ) -> Worker | None:
        def cost(worker: Worker) -> tuple[float, float]:
            cached = prefixes.pieces - worker.memory.missing(prefixes)
            return worker.load - min(cached / _PIECES_FOR_A_REQUEST, _MOST_AFFINITY), worker.chosen

        fit = (w for w in ready(self.decode) if model in (None, w.status.model))
        return min((worker for worker in fit if worker.peer not in passed), key=cost, default=None)

    def for_prefill(self, prefixes: Prefixes, decode: Worker) -> list[Worker]:
        """The one that would be done soonest comes first."""
        fit = (w for w in ready(self.prefill) if not (p := decode.pair(w)) or p.transceiver)
        return sorted(fit, key=lambda w: (w.load + w.memory.missing(prefixes), w.chosen))

    async def _watch(self, worker: Worker) -> None:
        while True:
            worker.doubted.clear()
            worker.enter(*await self._probe(worker))
            await asyncio.sleep(_PROBE_SECONDS / 10)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(worker.doubted.wait(), _PROBE_SECONDS)

    async def _probe(self, worker: Worker) -> tuple[str, str | None]:
        dropped = [prefill.url for prefill in self.prefill if prefill.state in ("silent", "failed")]
        probe = Probe([prefill.peer for prefill in ready(self.prefill)], dropped)
        try:
            status = await self.rpc.ask(worker.url, probe, WorkerStatus, self.limit)
        except TimeoutError:
            return "silent", f"it answered no probe for {self.limit:g} s (--worker-timeout)"
        except RefusedError as error:
            reasons = {401: "it has another cluster secret", 404: "it was started without --role"}
            return "unfit" if error.status < 500 else "failed", reasons.get(
                error.status, str(error)
            )
        except OSError as error:
            # It may have closed in good order, with replies on their way. A lost host resets none.
            if time.monotonic() - worker.heard > self.limit:
                worker.abandon()
            return "unreachable", one_line(error)
        if status.instance != worker.status.instance:
            worker.memory = PrefixMemory()
            worker.abandon()
        worker.status, worker.heard = status, time.monotonic()
        if status.role != worker.role:
            return "unfit", f"it is a {status.role} worker"
        if worker.role == "decode" and status.state == "ready":
            keepers = (w for w in self.decode if self.model and w.status.model == self.model)
            if not any(worker.heard - keeper.heard < self.limit for keeper in keepers):
                self.model, self.name = status.model, status.name
                self._on_name(self.name)
            if differs := difference(status.model, self.model, "another decode worker"):
                return "unfit", differs
        return status.state, status.reason


def ready(workers: Collection[Worker]) -> list[Worker]:
    return [worker for worker in workers if worker.state == "ready"]
