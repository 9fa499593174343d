"""In CI, what is missing fails its tests, unless it is a model that the hub refuses."""

import contextlib
import http.server
import socket

import huggingface_hub
import pytest
from huggingface_hub import constants

from tests.support.requirements import unavailable, why_missing
from tests.support.servers import mocking

OUTCOMES = (pytest.fail.Exception, pytest.skip.Exception)


@contextlib.contextmanager
def hub_answering(status):
    """Yields its port. With no status, nothing listens there."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    if status:
        with mocking(Handler) as port:
            yield port
    else:
        with socket.socket() as unheard:
            unheard.bind(("127.0.0.1", 0))
            yield unheard.getsockname()[1]


@pytest.fixture
def hub(request, monkeypatch, tmp_path):
    with hub_answering(request.param) as port:
        monkeypatch.setenv("NO_PROXY", "*")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", constants.ENDPOINT)
        huggingface_hub.close_session()  # Its client reads the proxy variables once.
        yield
        huggingface_hub.close_session()


@pytest.mark.parametrize(("ci", "outcome"), [("true", pytest.fail), ("", pytest.skip)])
def test_a_missing_program_fails_in_ci_and_skips_elsewhere(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    with pytest.raises(OUTCOMES, match="no browser") as raised:
        unavailable("no browser")
    assert raised.type is outcome.Exception


@pytest.mark.parametrize("hub", [401, 403, 404], indirect=True)
def test_ci_goes_on_without_a_model_that_the_hub_refuses(monkeypatch, hub):
    monkeypatch.setenv("CI", "true")
    assert "someone/model" in str(why_missing("someone/model"))


@pytest.mark.parametrize("hub", [500, None], ids=["broken", "out of reach"], indirect=True)
def test_any_other_failure_to_download_fails_in_ci_alone(monkeypatch, hub):
    monkeypatch.setenv("CI", "true")
    with pytest.raises(pytest.fail.Exception, match="CI needs someone/model"):
        why_missing("someone/model")
    monkeypatch.delenv("CI")
    assert "someone/model" in str(why_missing("someone/model"))
