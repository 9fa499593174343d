"""Measures the engine's host time for a decode step: `python -m tests.engine.host_time`.

The real engine thread, scheduler, runner and GPU back end run with two steps in flight, on a device
that takes no time. Prompts differ in length, so the streams reach new blocks at different steps.
"""

import gc
import itertools
import statistics
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

from tailrace.engine.core import EngineCore
from tests.support.checkpoints import save_tiny
from tests.support.engines import Driver, request
from tests.support.instant import InstantDevice, unchecked

STREAMS = 1, 16, 256
STEPS = 640


def step_seconds(driver, streams, steps=STEPS):
    """The time between the outputs of each two steps in which every stream decodes."""
    times, done = [], threading.Event()

    def on_step(outputs):
        if len(outputs) == streams:
            times.append(time.perf_counter())
        if not driver.scheduler.running:
            done.set()

    listener = SimpleNamespace(on_step=on_step, on_exit=lambda _: done.set())
    core = EngineCore(driver.scheduler, driver.runner, listener)
    for index in range(streams):
        asked = request(index, 8 + index % 32, steps, temperature=0.7, top_p=0.9)
        asked.timeline.trace = index
        core.submit(asked)
    core.start()
    done.wait(60)
    core.stop()
    return [after - before for before, after in itertools.pairwise(times)]


def start(folder):
    with unchecked():
        sizes = {"max_num_seqs": max(STREAMS), "max_model_len": 1024}
        driver = Driver(folder, gpu=InstantDevice(), **sizes)
    driver.scheduler.stats.trace(lambda _: None, every_step=False)
    return driver


def main():
    with tempfile.TemporaryDirectory() as folder:
        driver = start(save_tiny(Path(folder), "llama"))
    gc.freeze()  # As the server does.
    for streams in STREAMS:
        ms = sorted(1e3 * seconds for seconds in step_seconds(driver, streams))
        print(
            f"{streams:3} streams: mean {statistics.mean(ms):.3f} ms a step, "
            f"median {statistics.median(ms):.3f}, p99 {ms[len(ms) * 99 // 100]:.3f}"
        )


if __name__ == "__main__":
    main()
