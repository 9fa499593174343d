"""Orders faults from a server that was started with `program=FAULTY`."""

import contextlib
import sys
import uuid
from pathlib import Path

FAULTY = (sys.executable, Path(__file__).with_name("faulty.py"))


def arm(server, function, action, after=0, requests=0):
    """The server takes the action on entering the function, once `after` calls have gone by.

    The action is a signal's name, "slow", or "hold", which blocks until the next `arm` or `disarm`.
    With `requests`, each call first waits until the engine has been given that many choices since
    its start, and no KV transfer is under way.

    Returns a function that tells whether the action has begun.
    """
    serial = uuid.uuid4().hex
    (draft := server.log.with_name("draft")).write_text(f"{serial} {after} {action} {requests}")
    draft.rename(server.log.with_name(function))
    return server.log.with_name(f"entered-{serial}").exists


def disarm(server, function):
    arm(server, function, "nothing")


@contextlib.contextmanager
def impatient(server):
    """Within it, the worker keeps to its --kv-transfer-timeout."""
    (path := server.log.with_name("impatient")).touch()
    try:
        yield
    finally:
        path.unlink()


@contextlib.contextmanager
def counting_heartbeats(server):
    """Yields a function that counts the heartbeats that the worker has got. They may come late."""
    (path := server.log.with_name("heartbeats")).touch()
    try:
        yield lambda: len(list(path.parent.glob("heartbeat-*")))
    finally:
        path.unlink()


def expect_deaf(decode, *prefills):
    """The decode worker soon gives up on NIXL reads from these workers, and from no others."""
    (draft := decode.log.with_name("draft")).write_text(" ".join(each.url for each in prefills))
    draft.rename(decode.log.with_name("deaf"))
