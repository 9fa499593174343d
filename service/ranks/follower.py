"""The process of a rank other than 0. It has no tokenizer or HTTP, and runs rank 0's commands."""

import contextlib
import gc
import json
import logging
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from tailrace.engine.errors import RankError, StartupError
from tailrace.engine.loading.imports import quick_imports
from tailrace.service.logs import logging_to_stderr
from tailrace.service.ranks.processes import on_signals
from tailrace.service.settings import Settings

if TYPE_CHECKING:
    from tailrace.engine.parallel.rendezvous import Rendezvous

# Run as a program, this module's __name__ is __main__.
_log = logging.getLogger("tailrace.service.ranks.follower")


def _follow(settings: Settings, rendezvous: "Rendezvous") -> None:
    from tailrace.engine.devices import torch_pool_idle
    from tailrace.engine.loading.checkpoint import Checkpoint
    from tailrace.engine.parallel.handshake import join, on_own_cpus
    from tailrace.engine.parallel.lockstep import Follower
    from tailrace.engine.startup import load
    from tailrace.service.otel import checking_otel_variables, flush
    from tailrace.telemetry.tracing import Tracing

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch_pool_idle())  # Messages are made by torch ops.
        with rendezvous.starting():
            with checking_otel_variables():
                tracing = Tracing()
            stack.callback(flush, spans=tracing.shutdown)
            with Checkpoint(
                settings.model, digest=settings.package_digest, revision=settings.revision
            ) as checkpoint:
                group, device, vocab = join(rendezvous, checkpoint, settings, None)
            stack.enter_context(on_own_cpus(rendezvous, device))
            with group.starting():
                engine = load(checkpoint, settings, vocab, device, None, group)
            signals: list[int] = []
            on_signals(lambda number, _: signals.append(number))
        gc.freeze()
        try:
            # A signal only asks rank 0 to drain, since open requests still need this rank.
            follower = Follower(engine.runner, group, settings.rank_timeout)
            follower.follow(tracing.record, lambda: bool(signals))
        finally:
            on_signals(signal.SIG_DFL)


def _run(
    settings: Settings, make_rendezvous: Callable[[], "Rendezvous"], quietly: bool
) -> NoReturn:
    """`quietly` logs a startup failure at debug level: rank 0 shares this log and reports it."""
    status = 1
    with logging_to_stderr(settings.log_format, settings.log_level):
        try:
            _follow(settings, make_rendezvous())
            status = 0
        except StartupError as error:
            _log.log(logging.DEBUG if quietly else logging.ERROR, "%s", error)
        except RankError:
            pass  # It has been logged.
        except SystemExit:  # A signal arrived while loading.
            status = 0
    sys.stdout.flush()
    os._exit(status)  # A failed transport's threads may never end.


def follow_under_torchrun(settings: Settings) -> NoReturn:
    with quick_imports():
        from tailrace.engine.parallel.rendezvous import Rendezvous

    _run(settings, Rendezvous.under_torchrun, quietly=False)


def _exit_with_parent(store: str) -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    shutil.rmtree(os.path.dirname(store), ignore_errors=True)
    os._exit(1)


def main() -> NoReturn:
    """The entry point for `FollowerProcesses`. It watches its parent before the slow imports."""
    rank, store = int(sys.argv[1]), sys.argv[2]
    settings = Settings(**json.loads(sys.stdin.readline()))
    threading.Thread(target=_exit_with_parent, args=[store], daemon=True).start()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    with quick_imports():
        from tailrace.engine.parallel.rendezvous import Rendezvous

    _run(settings, lambda: Rendezvous.on_this_host(store, rank, settings.ranks), quietly=True)


if __name__ == "__main__":
    main()
