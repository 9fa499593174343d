"""The HTTP application in this process, for tests that reach inside it or need their own model."""

import contextlib
import socket
import threading

import uvicorn

from tailrace.service.app import create_app
from tailrace.service.ledger import Ledger
from tailrace.service.served import ServedModel
from tailrace.service.settings import Settings
from tailrace.service.site import Site
from tests.support.servers import clients


@contextlib.contextmanager
def hosting(folder, load=True, **settings):
    """Yields the site, and a `Server` that has no process or log."""
    site = Site(Settings(model=str(folder), served_model_name="tiny", **settings), Ledger("tiny"))
    http = uvicorn.Server(
        uvicorn.Config(create_app(site), ws="none", lifespan="on", log_config=None)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)  # So that it can fill.
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        (thread := threading.Thread(target=http.run, args=[[listener]], daemon=True)).start()
        try:
            site.model = ServedModel(site.settings, site.ledger) if load else None
            with clients(url, site.settings.api_key) as server:
                yield site, server
        finally:
            http.should_exit = True
            if site.model:
                site.model.close()
            thread.join(60)
            site.ledger.close()


class Gate:
    """Makes a site's steps wait for permits, and lets a test fail them."""

    def __init__(self, site):
        runner = site.model.engine.runner
        self.permits, self.steps, self.fails = threading.Semaphore(0), 0, lambda plan: False
        self._launch, runner.launch = runner.launch, self._gated

    def open(self):
        self.permits.release(1_000_000)

    def _gated(self, plan):
        self.steps += 1
        assert self.permits.acquire(timeout=60)
        if self.fails(plan):
            raise RuntimeError("the device\nfell off")
        return self._launch(plan)
