"""Unix sockets between rank 0 and each follower, if all ranks are on one host.

They carry commands and the descriptor of the shared memory, and their closing shows that a rank has
ended. Their address is abstract: it is no file, and only this network namespace can reach it.
"""

import contextlib
import os
import secrets
import select
import socket
import struct
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Self

import torch
from torch import Tensor

from tailrace.engine.parallel.rendezvous import Rendezvous
from tailrace.engine.parallel.transport import PeerClosedError, PeerTimeoutError

_SETUP_SECONDS = 30
_LEAST_SECONDS = 0.001  # With a timeout of zero, a socket would raise another error.
_CREDENTIALS = struct.Struct("iII")  # The process, the user and the group.


def _same_user(link: socket.socket) -> bool:
    answer = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(answer)[1] == os.geteuid())


def _new_socket() -> socket.socket:
    link = socket.socket(socket.AF_UNIX)
    link.settimeout(_SETUP_SECONDS)
    return link


def _close(links: list[socket.socket]) -> None:
    for link in links:
        with contextlib.suppress(OSError):
            link.shutdown(socket.SHUT_RDWR)  # Unlike closing, it wakes the threads that wait.
        link.close()


class LocalTransport:
    """A `Transport` between rank 0 and its followers. Only one side may send much at a time."""

    device = torch.device("cpu")

    def __init__(self, links: dict[int, socket.socket]) -> None:
        self._links = links
        self._close = weakref.finalize(self, _close, list(links.values()))

    @classmethod
    def connect(cls, rendezvous: Rendezvous) -> Self:
        """Raises UnavailableError on every rank, unless all are one user's on one host."""
        rank, links = rendezvous.rank, {}
        with contextlib.ExitStack() as on_failure, _new_socket() as listener:

            def listen() -> str:
                if sys.platform != "linux":
                    raise OSError("only Linux is supported")
                if rank:
                    return ""
                listener.bind(address := f"\0tailrace-{secrets.token_hex(16)}")
                listener.listen()
                return address

            def call() -> None:
                if rank:
                    links[0] = link = on_failure.enter_context(_new_socket())
                    if link.connect_ex(address):
                        raise OSError("it is on another host than rank 0, or in another container")
                    if not _same_user(link):
                        raise OSError("it belongs to another user than rank 0")
                    link.sendall(rank.to_bytes(4))

            def answer() -> None:
                while not rank and len(links) < rendezvous.size - 1:
                    link = on_failure.enter_context(listener.accept()[0])
                    if not _same_user(link):
                        raise OSError("another user's process called it")
                    link.settimeout(_SETUP_SECONDS)
                    links[int.from_bytes(link.recv(4))] = link

            address = rendezvous.attempt("listen on this host", listen)[0]
            rendezvous.attempt("call rank 0 on this host", call)
            rendezvous.attempt("answer on this host", answer)
            on_failure.pop_all()
        return cls(links)

    def share_zeros(self, size: int) -> int:
        """Returns a descriptor of `size` bytes that every rank has too.

        They have no name, and the kernel frees them when the last rank has ended.
        """
        if link := self._links.get(0):
            if not (files := socket.recv_fds(link, 1, 1)[1]):
                raise OSError("it got no memory from rank 0")
            os.set_inheritable(files[0], False)
            return files[0]
        files = []
        try:
            with open(os.memfd_create("tailrace-collectives"), "rb") as memory:
                os.fchmod(memory.fileno(), 0o600)
                os.ftruncate(memory.fileno(), size)
                files.append(os.dup(memory.fileno()))
            return files[0]
        finally:  # The followers wait for an answer either way.
            for link in self._links.values():
                socket.send_fds(link, [b"\0"], files)

    def on_close(self, notify: Callable[[int], None]) -> None:
        """Has a thread call `notify` with the peer, once either side closes any connection."""
        poll, peers = select.poll(), {link.fileno(): peer for peer, link in self._links.items()}
        for file in peers:
            poll.register(file, select.POLLRDHUP)
        threading.Thread(
            target=lambda: notify(peers[poll.poll()[0][0]]), name="tailrace-peers", daemon=True
        ).start()

    def transfer(
        self, sent: Mapping[int, Tensor], received: Mapping[int, Tensor], limit: float
    ) -> None:
        deadline, late = time.monotonic() + limit, None
        for sending, buffers in ((True, sent), (False, received)):
            for peer, buffer in buffers.items():
                link, rest = self._links[peer], buffer.numpy().data
                try:
                    while rest:
                        link.settimeout(max(deadline - time.monotonic(), _LEAST_SECONDS))
                        if not (done := link.send(rest) if sending else link.recv_into(rest)):
                            raise ConnectionResetError
                        rest = rest[done:]
                except TimeoutError:  # The other peers' messages must still count as arrived.
                    late = late or PeerTimeoutError(peer if sending else None)
                except OSError:
                    raise PeerClosedError(peer) from None
        if late:
            raise late

    def peek(self, buffer: Tensor) -> Tensor:
        return buffer.clone()

    def close(self) -> None:
        self._close()
