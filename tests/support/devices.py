"""A fake CUDA device, on which the real GPU back end runs without a GPU."""

import gc
import warnings
import weakref
from collections import Counter, deque
from dataclasses import dataclass

import numpy
import torch

GRAPH_BYTES = 1 << 20


@dataclass
class Event:
    """Like a CUDA event, it notes the device's clock when the queue reaches it."""

    passed_at: int | None = None

    def query(self):
        return self.passed_at is not None

    def elapsed_time(self, end):
        return float(end.passed_at - self.passed_at)


class Graph:
    """Like a CUDA graph, it keeps the addresses and the by-value arguments of its capture."""

    def __init__(self, queue, work):
        self._queue, self.work = queue, work
        self.nodes = Counter(name for name, _ in work)

    def replay(self):
        self._queue.extend(self.work)


class InterpretedDevice:
    """Runs kernels in Triton's interpreter, but only once the host waits for them.

    So a staging buffer that is rewritten too soon, or a result read too soon, gives wrong values.
    Its clock advances a millisecond for each piece of work.
    """

    name = "an interpreted GPU"
    place = torch.device("cpu")
    multiprocessors = 8
    capability = 80

    def __init__(self, memory=1 << 30):
        self.queue, self.clock, self.waits, self.pinned_count = deque(), 0, 0, 0
        self.graphs = weakref.WeakSet()
        self._sink, self._memory = self.queue, memory
        self._baseline, self._pinned = None, weakref.WeakValueDictionary()

    def launch(self, kernel, grid, arguments, constants):
        def run():
            with numpy.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                kernel[grid](*arguments, **constants)

        self._sink.append((kernel.fn.__name__, run))
        kinds = tuple(getattr(argument, "dtype", type(argument)) for argument in arguments)
        return kernel.fn.__name__, kinds, tuple(constants.items())

    def multiply(self, out, x, weight, bias):
        def run():
            out[:] = x.float() @ weight.float().T + (0 if bias is None else bias)

        self._sink.append(("multiply", run))

    def multiply_unsplit(self, out, x, weight, bias):
        self.multiply(out, x, weight, bias)

    def pinned(self, size):
        self.pinned_count += 1
        page = torch.zeros(size, dtype=torch.uint8)
        self._pinned[page.data_ptr()] = page
        return page

    def copy(self, to, source):
        self._sink.append(("memcpy", lambda: to.copy_(source)))

    def event(self):
        event = Event()
        self._sink.append(("event", lambda: setattr(event, "passed_at", self.clock)))
        return event

    def wait(self, event):
        assert self._sink is self.queue, "a wait during a capture"
        self.waits += 1
        while not event.query():
            name, run = self.queue.popleft()
            self.clock += name != "event"
            run()

    def capture(self, region):
        self._sink = work = []
        try:
            region()
        finally:
            self._sink = self.queue
        self.graphs.add(graph := Graph(self.queue, work))
        return graph

    def free_memory(self):
        """Counts every unpinned tensor made since the first call, and a fixed size per graph."""
        self.wait(self.event())
        gc.collect()
        storages = (o.untyped_storage() for o in gc.get_objects() if type(o) is torch.Tensor)
        sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
        used = sum(size for address, size in sizes.items() if address not in self._pinned)
        if self._baseline is None:
            self._baseline = used
        return self._memory - (used - self._baseline) - GRAPH_BYTES * len(self.graphs)
