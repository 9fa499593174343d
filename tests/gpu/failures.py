"""A pytest plugin for `make gpu-check`, so that a run that is cut short still tells all it can.

A failure is printed when it happens, rather than at the end. And after a kernel has faulted or
hung, no later call in that process can succeed. Such a worker would fail every test that is left,
and take the other workers' tests too, so it exits and xdist starts another.
"""

import os
import time

_IDLE_SECONDS = 5
_failed = set()


def pytest_runtest_logreport(report):
    if report.failed:
        _failed.add(report.nodeid)
        print(f"\n{report.nodeid} failed:\n{report.longreprtext}", flush=True)


pytest_collectreport = pytest_runtest_logreport


def pytest_runtest_logfinish(nodeid):
    if nodeid in _failed and "PYTEST_XDIST_WORKER" in os.environ and not _gpu_works():
        os._exit(1)


def _gpu_works():
    import torch  # Here, so that xdist's controller never pays for it.

    deadline = time.monotonic() + _IDLE_SECONDS
    try:
        while not torch.cuda.current_stream().query():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
    except RuntimeError:
        return False
    return True
