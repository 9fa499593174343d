"""Ranks as threads of this process, with real connections; and faults for real ones."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import psutil
import torch
import torch.distributed as dist

from tailrace.engine.devices import cpu_device
from tailrace.engine.parallel.group import Group
from tailrace.engine.parallel.lockstep import Follower
from tailrace.engine.parallel.rendezvous import Rendezvous
from tailrace.engine.settings import EngineSettings
from tests.support.engines import Driver
from tests.support.servers import PATIENT_FLUSH, at_startup, wait_for

# For `at_startup`: a follower that exits by itself gets no signal, however long it takes.
PATIENT_EXIT = f"""{PATIENT_FLUSH}
import tailrace.service.ranks.processes as processes
processes._FLUSH_SECONDS = 120
"""


# For `at_startup`: the ranks talk as they would on several hosts.
BY_MESSAGES = """
from tailrace.engine.parallel.group import Group
Group.share_memory = lambda *_: None
"""


def by_messages(monkeypatch):
    monkeypatch.setattr(Group, "share_memory", lambda *_: None)


def on_ranks(size, work):
    """The future of `work(rendezvous)` on each rank, once all have ended."""
    store = dist.HashStore()
    with ThreadPoolExecutor(size) as pool:
        return [pool.submit(work, Rendezvous(store, rank, size, size)) for rank in range(size)]


def groups(size):
    futures = on_ranks(size, lambda rendezvous: Group(rendezvous, torch.device("cpu")))
    return [future.result() for future in futures]


def mapped_groups(size, device=lambda rank: cpu_device(EngineSettings(threads=1))):
    """Groups that have shared what memory they could."""
    made = groups(size)
    for future in on_ranks(size, lambda own: made[own.rank].share_memory(device(own.rank))):
        future.result()
    return made


def on_each(groups, work):
    """Runs `work(group)` on all at once, and returns the error that each one's kernels met."""

    def watched(rendezvous):
        with groups[rendezvous.rank].watching():
            work(groups[rendezvous.rank])

    return [future.exception() for future in on_ranks(len(groups), watched)]


@contextlib.contextmanager
def ranked(folder, tensor=1, expert=1, kind=Driver, differs=lambda rank: {}, **settings):
    """Yields rank 0's driver. Its `others` are the other ranks', and `endings` their futures."""
    size = max(tensor, expert)
    settings |= {"tensor_parallel": tensor, "expert_parallel": expert, "threads": 1}

    def start(rendezvous):
        with rendezvous.starting():
            own = {"folder": folder} | settings | differs(rendezvous.rank)
            return (Driver if rendezvous.rank else kind)(rendezvous=rendezvous, **own)

    driver, *others = (future.result() for future in on_ranks(size, start))
    limit, driver.others, driver.records = settings.get("rank_timeout", 60), others, []
    driver.followers = [Follower(other.runner, other.group, limit) for other in others]
    with ThreadPoolExecutor(size) as pool:
        driver.endings = [pool.submit(f.follow, driver.records.append) for f in driver.followers]
        driver.loaded.leader.start(driver.records.append, driver.records.append)
        try:
            yield driver
        finally:
            driver.loaded.leader.stop(60)


def with_fault(folder, rank, function, signal="SIGSTOP", when="True", also=PATIENT_FLUSH):
    """Variables under which that worker sends itself a signal on entering the function."""
    module, owner, name = function.rsplit(".", 2)
    fault = f"""
import os, signal, sys
if sys.orig_argv[-3:-1] == ["tailrace.service.ranks.follower", "{rank}"]:
    from tailrace.{module} import {owner}
    def faulty(self, *given, right={owner}.{name}):
        if {when}:
            open("{folder / "fault"}", "w").close()
            os.kill(os.getpid(), signal.{signal})
        return right(self, *given)
    {owner}.{name} = faulty
"""
    return at_startup(folder, also, fault)


def patient_until_fault(folder, function, when="True"):
    """For `at_startup`: --rank-timeout applies only once the file `fault` exists.

    A rank that enters the function creates the file `held` and waits for the fault, so that it is
    not already inside a patient wait when the fault strikes.
    """
    module, owner, name = function.rsplit(".", 2)
    return f"""
import os, time
from tailrace.engine.parallel.local import LocalTransport
from tailrace.engine.parallel.mapped import MappedCollectives, Status
from tailrace.engine.parallel.transport import GlooTransport
from tailrace.{module} import {owner}
def struck():
    return os.path.exists("{folder / "fault"}")
for kind in GlooTransport, LocalTransport:
    def transfer(self, sent, received, limit, right=kind.transfer):
        right(self, sent, received, limit if struck() else 120)
    kind.transfer = transfer
def apply_limit(self, right=MappedCollectives.apply_limit):
    right(self) if struck() else self.kernels.status[Status.LIMIT].fill_(120 * 10**9)
def held(self, *given, right={owner}.{name}):
    while {when} and not struck():
        open("{folder / "held"}", "w").close()
        time.sleep(0.01)
    return right(self, *given)
MappedCollectives.apply_limit, {owner}.{name} = apply_limit, held
"""


def logged(log, start):
    """The time and the text of the first error that starts so."""
    found = wait_for(lambda: re.search(rf"^(\S+) ERROR ({start}.*)", log.read_text(), re.MULTILINE))
    return datetime.fromisoformat(found[1]).timestamp(), found[2]


def assert_gone(processes, seconds=60):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    try:
        wait_for(lambda: all(map(gone, processes)), seconds)
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
