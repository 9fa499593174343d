"""Implements `PeerKernels` in Triton, over memory that every rank's GPU maps.

Program p of one rank talks only to program p of the others, in numbered rounds. In a round it
stores tiles into its slot of each peer's inbox, stores the round's number into its flag there, and
waits for the peers' flags. So only stores cross the link, and every load and poll is local. Rounds
alternate between two slots: a peer that has sent round n + 1 has finished reading round n.

The programs' round numbers stay on the device, so a graph can be replayed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.gpu.device import Device
from tailrace.kernels.gpu.launcher import Launcher, padded, tiles
from tailrace.kernels.peers import MOST_RANKS, Status

_WARPS = 16
_TILE_BYTES = 16 * 32 * _WARPS  # One vector for each thread.
# Up to this size, an all-reduce's second round would cost more than the bytes it saves.
_ONE_ROUND_BYTES = 1 << 18
_THREADS = tl.constexpr(32 * _WARPS)
_PROGRAMS = tl.constexpr(64)  # Few enough to be resident together, since they wait for peers.
_DEPTH = tl.constexpr(8)  # Tiles in a slot.
_FLAGS = tl.constexpr(MOST_RANKS)
_FLAG_BYTES = tl.constexpr(8 * MOST_RANKS * _PROGRAMS.value)
_UNIT = tl.constexpr(16)  # Offsets are in these bytes, which tells the compiler their alignment.
_QUIET_NANOSECONDS = tl.constexpr(100_000)  # Only a longer wait reads the host's memory.
_LIMIT, _CLOSED, _MISSING, _SITE, _WAITED = (tl.constexpr(word.value) for word in Status)

CLOCK = tl.constexpr("mov.u64 $0, %globaltimer;")
RELEASE = tl.constexpr(
    "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.release.sys.global.b64 [$1], $2; mov.b32 $0, 0; }"
)


def shared_bytes(size: int) -> int:
    """The memory that each of `size` ranks shares: the flags, and then the slots."""
    return int(_FLAG_BYTES.value + 2 * size * _PROGRAMS.value * _DEPTH.value * _TILE_BYTES)


@triton.jit
def _now() -> tl.tensor:
    return tl.inline_asm_elementwise(CLOCK, "=l", [], tl.int64, is_pure=False, pack=1)


@triton.jit
def _slots(
    memory: tl.tensor, offset: tl.tensor, like: tl.tensor, sender: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The first tile of this program's two slots for `sender`, in the type of `like`."""
    inbox = (memory + offset * _UNIT + _FLAG_BYTES).to(like.dtype)
    slots = 2 * (sender * _PROGRAMS + tl.program_id(0))
    return inbox + slots * (_DEPTH * TILE) + tl.arange(0, TILE)[None, :]


@triton.jit
def _tile(number: tl.tensor, tile: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Where a tile of round `number` is, within a program's two slots."""
    return ((number & 1).to(tl.int32) * _DEPTH + tile) * TILE


@triton.jit
def _flags(memory: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return (memory + offset * _UNIT).to(tl.pointer_type(tl.int64)) + tl.program_id(0) * _FLAGS


@triton.jit
def _meet(
    memory: tl.tensor,
    offsets: tl.tensor,
    rounds: tl.tensor,
    status: tl.tensor,
    site: tl.tensor,
    number: tl.tensor,
    RANK: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Publishes round `number` and waits for the peers to do so. False if the wait failed."""
    peer = tl.arange(0, _THREADS)
    is_peer = (peer < SIZE) & (peer != RANK)
    theirs = _flags(memory, tl.load(offsets + peer, is_peer, 0)) + RANK
    ours = _flags(memory, tl.load(offsets + RANK))
    tl.debug_barrier()  # The release below then covers every thread's stores.
    operands = [theirs.to(tl.int64), number, is_peer.to(tl.int32)]
    tl.inline_asm_elementwise(RELEASE, "=r,l,l,r", operands, tl.int32, is_pure=False, pack=1)

    # Threads read different clocks and leave at different times, so the loop must hold no barrier.
    start, waiting = _now(), number > 0
    while waiting:
        waiting = number < 0
        for other in tl.static_range(SIZE):
            if other != RANK:
                waiting |= tl.load(ours + other, volatile=True) < number
        waited = _now() - start
        if waiting & (waited > _QUIET_NANOSECONDS):
            waiting = waited < tl.load(status + _LIMIT, volatile=True)
            waiting &= tl.load(status + _CLOSED, volatile=True) == 0
    tl.debug_barrier()

    # All threads go by this one reading.
    seen = tl.atomic_add(ours + peer, 0, is_peer, sem="acquire", scope="sys")
    missing = tl.sum((is_peer & (seen < number)).to(tl.int64) << peer % _FLAGS)
    if missing != 0:  # noqa: SIM102 (Triton evaluates both sides of `and`)
        if tl.atomic_xchg(rounds + _PROGRAMS, 1) == 0:
            tl.store(status + _SITE, site)
            tl.store(status + _WAITED, _now() - start)
            tl.store(status + _MISSING, missing)
    tl.debug_barrier()
    return missing == 0


@triton.jit
def _resume(rounds: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's last round, and whether no wait has failed.

    Another program may fail meanwhile, and an atomic gives all of a program's threads one answer.
    """
    failed = tl.atomic_add(rounds + _PROGRAMS, 0, sem="relaxed")
    return tl.load(rounds + tl.program_id(0)), failed == 0


@triton.jit(do_not_specialize=["site", "rows", "split", "times"])
def all_reduce_kernel(
    memory: tl.tensor,
    offsets: tl.tensor,
    rounds: tl.tensor,
    status: tl.tensor,
    site: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    split: tl.tensor,
    times: tl.tensor,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    SIZE: tl.constexpr,
    PEERS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Every rank sums every tile. With `split`, each sums one of a run and sends the others that.

    Programs take runs of tiles in turn. A run has one tile, or with `split` one for each rank.
    """
    program, count = tl.program_id(0), rows * WIDTH
    run = (1 + split * (SIZE - 1)) * TILE
    stride, first, i = tl.num_programs(0) * run, program * run, tl.arange(0, TILE)[None, :]
    peers, own = tl.arange(0, PEERS)[:, None], tl.load(offsets + RANK)
    is_peer = (peers < SIZE) & (peers != RANK)
    sent = _slots(memory, tl.load(offsets + peers, is_peer, 0), x, RANK, TILE)
    if times is not None:
        tl.store(times, _now(), program == 0)
    number, alive = _resume(rounds)
    while alive & (first < count):
        depth = tl.minimum(tl.cdiv(count - first, stride), _DEPTH)
        number += 1
        for tile in range(depth):
            each = first + tile * stride + peers * split * TILE + i
            wanted = is_peer & (each < count)
            tl.store(sent + _tile(number, tile, TILE), tl.load(x + each, wanted), wanted)
        alive = _meet(memory, offsets, rounds, status, site, number, RANK, SIZE)
        for tile in range(tl.where(alive, depth, 0)):
            at = first + tile * stride + RANK * split * TILE + i
            total = tl.zeros((1, TILE), tl.float32)
            for rank in tl.static_range(SIZE):
                term = x + at
                if rank != RANK:
                    term = _slots(memory, own, x, rank, TILE) + _tile(number, tile, TILE)
                total += tl.load(term, at < count, 0.0, cache_modifier=".cg").to(tl.float32)
            rounded = total.to(x.dtype.element_ty)
            tl.store(x + at, rounded, at < count)
            if SIZE > 2:
                wanted = is_peer & (at < count) & (split != 0)
                tl.store(sent + _tile(number + 1, tile, TILE), rounded, wanted)
        if SIZE > 2:  # noqa: SIM102 (only this condition is known when compiling)
            if alive & (split != 0):
                number += 1
                alive = _meet(memory, offsets, rounds, status, site, number, RANK, SIZE)
                for tile in range(tl.where(alive, depth, 0)):
                    each = first + tile * stride + peers * TILE + i
                    wanted = is_peer & (each < count)
                    sums = _slots(memory, own, x, peers, TILE) + _tile(number, tile, TILE)
                    tl.store(x + each, tl.load(sums, wanted, cache_modifier=".cg"), wanted)
        first += stride * _DEPTH
    tl.store(rounds + program, number)
    if times is not None:
        tl.store(times + 1, _now(), program == 0)


@triton.jit
def _column(ranks: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """Each rank's first column. The compiler can tell the alignment only of the first form."""
    return ranks * (WIDTH // SIZE) if WIDTH % SIZE == 0 else tl.cdiv(ranks * WIDTH, SIZE)


@triton.jit(do_not_specialize=["site", "rows"])
def all_gather_kernel(
    memory: tl.tensor,
    offsets: tl.tensor,
    rounds: tl.tensor,
    status: tl.tensor,
    site: tl.tensor,
    out: tl.tensor,
    own: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    SIZE: tl.constexpr,
    PEERS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Programs take tiles in turn. Every rank's row has as many as rank 0's, the widest."""
    ACROSS: tl.constexpr = (WIDTH + SIZE * TILE - 1) // (SIZE * TILE)
    START: tl.constexpr = (WIDTH * RANK + SIZE - 1) // SIZE
    OWN: tl.constexpr = (WIDTH * (RANK + 1) + SIZE - 1) // SIZE - START
    first, stride, peers = tl.program_id(0), tl.num_programs(0), tl.arange(0, PEERS)[:, None]
    is_peer = (peers < SIZE) & (peers != RANK)
    sent = _slots(memory, tl.load(offsets + peers, is_peer, 0), out, RANK, TILE)
    received = _slots(memory, tl.load(offsets + RANK), out, peers, TILE)
    starts, ends = _column(peers, WIDTH, SIZE), _column(peers + 1, WIDTH, SIZE)
    number, alive = _resume(rounds)
    while alive & (first < rows * ACROSS):
        depth = tl.minimum(tl.cdiv(rows * ACROSS - first, stride), _DEPTH)
        number += 1
        for tile in range(depth):
            row = ((first + tile * stride) // ACROSS).to(tl.int64)
            i = (first + tile * stride) % ACROSS * TILE + tl.arange(0, TILE)[None, :]
            values = tl.load(own + row * OWN + i, i < OWN)
            tl.store(out + row * WIDTH + START + i, values, i < OWN)
            tl.store(sent + _tile(number, tile, TILE), values, is_peer & (i < OWN))
        alive = _meet(memory, offsets, rounds, status, site, number, RANK, SIZE)
        for tile in range(tl.where(alive, depth, 0)):
            row = ((first + tile * stride) // ACROSS).to(tl.int64)
            columns = starts + (first + tile * stride) % ACROSS * TILE + tl.arange(0, TILE)[None, :]
            wanted = is_peer & (columns < ends)
            theirs = tl.load(received + _tile(number, tile, TILE), wanted, cache_modifier=".cg")
            tl.store(out + row * WIDTH + columns, theirs, wanted)
        first += stride * _DEPTH
    tl.store(rounds + tl.program_id(0), number)


@triton.jit(do_not_specialize=["ids", "size", "tally"])
def localize_kernel(
    local: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    size: tl.tensor,
    tally: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    """One program. With a `tally` it is `dispatch`, and otherwise `localize`."""
    start, counts = _now(), tl.zeros((BINS,), tl.int32)
    for first in range(0, size, _THREADS):
        i = first + tl.arange(0, _THREADS)
        own = tl.load(ids + i, i < size, -1) - FIRST
        held = (own >= 0) & (own < COUNT)
        if tally is None:
            tl.store(local + i, tl.where(held, own, 0), i < size)
            tl.store(weights + i, held.to(tl.float32), i < size)
        else:
            own = tl.where(held, own, COUNT)
            tl.store(local + i, own, i < size)
            tl.store(weights + i, 0.0, (i < size) & ~held)
            counts += tl.histogram(own, BINS)
    if tally is not None:
        tl.store(tally + 2 + tl.arange(0, BINS), counts, tl.arange(0, BINS) < COUNT)
        tl.store(tally, start)
        tl.store(tally + 1, _now())


class GpuCollectives:
    """Queues collectives on a `Device`, or into the graph that it is capturing."""

    def __init__(self, device: Device, memory: Tensor, addresses: list[int], rank: int) -> None:
        """`addresses` has each rank's `shared_bytes` zeros. Kernels reach them from `memory`."""
        self._launch, self._rank, self._size = Launcher(device), rank, len(addresses)
        self.status = device.pinned(8 * len(Status)).view(torch.int64).zero_()
        offsets = [(address - memory.data_ptr()) // _UNIT.value for address in addresses]
        # Each program's last round, and then whether a wait has failed.
        rounds = torch.zeros(_PROGRAMS.value + 1, dtype=torch.int64, device=device.place)
        self._group = memory, rounds.new_tensor(offsets), rounds, self.status

    def expect_waits(self, seconds: float) -> None:
        self._launch.device.peer_seconds = seconds

    def all_reduce(self, x: Tensor, site: int, times: Tensor | None = None) -> None:
        split = int(self._size > 2 and x.nbytes > _ONE_ROUND_BYTES)
        runs = tiles(x.nbytes, _TILE_BYTES * (self._size if split else 1))
        self._exchange(all_reduce_kernel, runs, site, x, len(x), split, times)

    def all_gather(self, out: Tensor, own: Tensor, site: int) -> None:
        across = tiles(out.shape[1] * out.itemsize, self._size * _TILE_BYTES)
        self._exchange(all_gather_kernel, len(out) * across, site, out, own, len(out))

    def localize(self, local: Tensor, held: Tensor, ids: Tensor, own: range) -> None:
        self._localize(local, held, ids, own, None)

    def dispatch(self, choices: Tensor, weights: Tensor, own: range, tally: Tensor) -> None:
        self._localize(choices, weights, choices, own, tally)

    def _exchange(self, kernel: object, runs: int, site: int, x: Tensor, *rest: object) -> None:
        self._launch(
            kernel,
            (min(max(runs, 1), _PROGRAMS.value),),
            *(*self._group, site, x, *rest),
            WIDTH=x.shape[1],
            RANK=self._rank,
            SIZE=self._size,
            PEERS=triton.next_power_of_2(self._size),
            TILE=_TILE_BYTES // x.itemsize,
            num_warps=_WARPS,
            maxnreg=128,  # Otherwise the assembler spills, to fit more programs than there are.
        )

    def _localize(
        self, local: Tensor, weights: Tensor, ids: Tensor, own: range, tally: Tensor | None
    ) -> None:
        self._launch(
            localize_kernel,
            (1,),
            *(local, weights, ids, ids.numel(), tally),
            FIRST=own.start,
            COUNT=len(own),
            BINS=32 if tally is None else padded(max(32, len(own) + 1)),
            num_warps=_WARPS,
        )
