"""Finds which cores and how much memory this process may use, within its cgroups' limits."""

import contextlib
import ctypes
import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroups, version 1 or 2, and their ancestors. Any of them may set a limit."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(group.lstrip("/"))
            yield from (mount / folder for folder in (relative, *relative.parents))


def _words(folder: Path, *names: str) -> list[str]:
    paths = (folder / name for name in names)
    return [word for path in paths if path.exists() for word in path.read_text().split()]


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores within the affinity mask and the CPU quota.

    Two threads on one core share its vector units, so the second adds little but waiting.
    """
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    topology = root / "sys/devices/system/cpu"
    cores = len(
        {
            " ".join(_words(topology / f"cpu{cpu}/topology", "thread_siblings_list")) or cpu
            for cpu in os.sched_getaffinity(0)
        }
    )
    for group in _cgroups("cpu", root):
        match _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                # Rounded down: a throttled thread would hold up every op.
                cores = min(cores, max(1, math.floor(int(quota) / int(period))))
    return cores


def numa_nodes(root: Path = Path("/")) -> dict[int, set[int]]:
    """The CPUs within the affinity mask, for each NUMA node that has any."""
    nodes = {}
    for folder in (root / "sys/devices/system/node").glob("node[0-9]*"):
        cpus: set[int] = set()
        for part in filter(None, "".join(_words(folder, "cpulist")).split(",")):
            first, _, last = part.partition("-")
            cpus.update(range(int(first), int(last or first) + 1))
        if cpus := cpus & os.sched_getaffinity(0):
            nodes[int(folder.name.removeprefix("node"))] = cpus
    return dict(sorted(nodes.items()))


def cpus_of_rank(index: int, ranks: int, threads: int, root: Path = Path("/")) -> set[int] | None:
    """The CPUs of the NUMA nodes for number `index` of the `ranks` on this host.

    It is None unless the nodes divide evenly among the ranks, or the ranks among the nodes, and
    each rank then has a CPU for each of its `threads`.
    """
    nodes = list(numa_nodes(root).values())
    if min(len(nodes), ranks) < 2 or (len(nodes) % ranks and ranks % len(nodes)):
        return None
    each, sharing = max(1, len(nodes) // ranks), max(1, ranks // len(nodes))
    shares = [set().union(*nodes[first : first + each]) for first in range(0, len(nodes), each)]
    return shares[index // sharing] if min(map(len, shares)) >= threads * sharing else None


@contextlib.contextmanager
def pinned_to(cpus: set[int] | None) -> Iterator[None]:
    """Keeps this process's threads on `cpus`. Linux then takes new pages from their nodes."""

    def move(to: set[int]) -> None:
        for thread in psutil.Process().threads():
            with contextlib.suppress(ProcessLookupError):  # It has just ended.
                os.sched_setaffinity(thread.id, to)

    with contextlib.ExitStack() as stack:
        if cpus:
            stack.callback(move, os.sched_getaffinity(0))
            move(cpus)
        yield


def return_freed_memory() -> None:
    """Returns freed heap memory to the system.

    Otherwise glibc keeps the holes that loading's temporaries leave between lasting allocations.
    """
    with contextlib.suppress(AttributeError):  # Only glibc has malloc_trim.
        ctypes.CDLL(None).malloc_trim(0)


def discard_pages(address: int, size: int) -> None:
    """Frees the whole pages in a range of private memory. They read as zeros afterwards."""
    first = address + -address % mmap.PAGESIZE
    if (length := (address + size - first) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        given = ctypes.c_void_p(first), ctypes.c_size_t(length), mmap.MADV_DONTNEED
        if ctypes.CDLL(None, use_errno=True).madvise(*given):
            raise OSError(code := ctypes.get_errno(), os.strerror(code))


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can still be allocated. Page cache counts as free, since the kernel drops it."""
    available = psutil.virtual_memory().available
    for group in _cgroups("memory", root):
        files = ("memory.max", "memory.current", "memory.limit_in_bytes", "memory.usage_in_bytes")
        match _words(group, *files):
            case [limit, used] if limit.isdigit():
                words = _words(group, "memory.stat")
                stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                lists = ("active_file", "inactive_file")
                page_cache = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in lists)
                available = min(available, max(0, int(limit) - int(used) + page_cache))
    return available
