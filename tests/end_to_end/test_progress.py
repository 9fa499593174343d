"""What `tailrace serve` says while it starts, with a model on a stand-in hub."""

import contextlib
import json
import os
import pty
import re
import subprocess
import termios

import pytest

from tests.support.hubs import hub_of
from tests.support.servers import TAILRACE, serving


@pytest.fixture
def hub(tiny, tmp_path):
    """The variables that point to a hub with the tiny model."""
    files = {path.name: path.read_bytes() for path in tiny().iterdir()}
    with hub_of("someone/tiny", files) as (url, _):
        yield {
            "HF_ENDPOINT": url,
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "*",
        }


def test_a_log_names_each_stage_and_counts_the_bytes_that_are_downloaded_and_read(tiny, hub):
    with serving("someone/tiny", "--log-format", "json", env=hub) as server:
        *events, _ = map(json.loads, server.log.read_text().splitlines())
    last = {event["message"]: event for event in events}
    assert list(last) == [
        "importing torch and transformers",
        "downloading",
        "loading the tokenizer",
        "reading the weights",
        "allocating the KV cache",
        "capturing graphs",
    ]
    content = (tiny() / "model.safetensors").read_bytes()
    size, header = len(content), 8 + int.from_bytes(content[:8], "little")
    counted = last["downloading"], last["reading the weights"]
    assert [(event["bytes"], event["total_bytes"]) for event in counted] == [
        (size, size),
        (size - header, size),
    ]


def test_a_terminal_gets_status_lines_and_bars_in_place_of_log_lines(hub):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    command = [TAILRACE, "serve", "someone/tiny", "--port", "0"]
    shown = b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=os.environ | hub) as process:
        os.close(theirs)
        try:
            with contextlib.suppress(OSError):  # The server has exited.
                while b"is ready" not in shown:
                    shown += os.read(ours, 4096)
        finally:
            process.kill()
            os.close(ours)
    stages = [
        r"importing torch and transformers \.\.\.",
        r"loading the tokenizer \.\.\.",
        r"downloading +\d+%.* of [\d.]+kB",
        r"reading the weights +\d+%.* of [\d.]+kB",
        r"allocating the KV cache \.\.\.",
        r"capturing graphs \.\.\.",
        "Tailrace is ready",
    ]
    assert re.search(".*".join(stages), shown.decode(), re.DOTALL), shown
    assert b"INFO" not in shown
