"""nginx in front of the server, and the configurations that docs/deploy.md gives."""

import contextlib
import json
import re
import socket
import ssl
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from tailrace.service.http.asgi import MAX_BODY_BYTES
from tailrace.service.settings import build_settings, from_environment
from tests.support.servers import wait_for

PAGE = Path(__file__).parents[2] / "docs/deploy.md"
CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello!"}], "ignore_eos": True}
BUFFER_BYTES = 4096  # The smallest that nginx's default `proxy_buffer_size` can be.
DEFAULT = "server { listen 443; location / { proxy_pass http://127.0.0.1:8000; } }"
# Compression holds back the most, and only the server's header makes nginx flush it.
GZIP = f"gzip on; gzip_types text/event-stream; {DEFAULT}"
HEADER_IGNORED = f"proxy_ignore_headers X-Accel-Buffering; {GZIP}"


def documented(language):
    (block,) = re.findall(rf"```{language}\n(.*?)```", PAGE.read_text(), re.DOTALL)
    return block


both_configurations = pytest.mark.parametrize(
    "block", [DEFAULT, documented("nginx")], ids=["default", "documented"]
)


@pytest.fixture
def proxy(block, programs, real_server, tmp_path):
    """A client of an nginx that runs `block`, with nothing changed but its two addresses."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    block = block.replace("127.0.0.1:8000", real_server.url.removeprefix("http://"))
    block, listeners = re.subn(r"listen \d+", f"listen 127.0.0.1:{port}", block)
    assert listeners == 1
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    folders = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    (tmp_path / "nginx.conf").write_text(
        f"user {tmp_path.owner()} {tmp_path.group()};\n"  # Its default group may not exist.
        "daemon off; master_process off; pid pid; error_log stderr; events {}\n"
        f"http {{ access_log off; {folders}\n{block} }}"
    )
    certify = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout tailrace.key -out tailrace.crt"
        " -subj /CN=tailrace -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(certify.split(), cwd=tmp_path, check=True, capture_output=True)
    trusted = ssl.create_default_context(cafile=tmp_path / "tailrace.crt")
    url = f"{'https' if 'ssl_certificate' in block else 'http'}://127.0.0.1:{port}"

    with (
        httpx.Client(base_url=url, verify=trusted, timeout=120, trust_env=False) as http,
        subprocess.Popen([programs / "nginx", "-p", tmp_path, "-c", "nginx.conf"]) as nginx,
    ):

        def answers():
            assert nginx.poll() is None
            with contextlib.suppress(httpx.ConnectError):
                return http.get("/ready").is_success

        try:
            wait_for(answers)
            yield http
        finally:
            nginx.kill()
    real_server.assert_unharmed()


@pytest.mark.parametrize(
    ("block", "running"),
    [(DEFAULT, 1), (documented("nginx"), 1), (GZIP, 1), (HEADER_IGNORED, 0)],
    ids=["default", "documented", "gzip", "unless gzip ignores the header"],
)
def test_an_event_arrives_while_its_request_runs(proxy, real_server, running, tmp_path):
    # A long prompt, which the prefix cache has not seen, and one token: a long request that sends
    # too little to fill a buffer. An nginx that buffers can pass on nothing before its end.
    messages = [{"role": "user", "content": f"{tmp_path.name} {'water ' * 2000}"}]
    body = {"messages": messages, "max_tokens": 1, "stream": True}
    finished = real_server.runtime()["requests"]["finished"]

    def started():
        requests = real_server.runtime()["requests"]
        return requests if requests["running"] or requests["finished"] > finished else None

    with proxy.stream("POST", CHAT, json=body) as response:
        parts = response.iter_bytes()
        first = next(parts)
        assert wait_for(started)["running"] == running
        whole = first + b"".join(parts)
    assert first.startswith(b"data: {")
    assert whole.endswith(b"data: [DONE]\n\n")
    assert len(whole) < BUFFER_BYTES / 2  # The rest is room for the headers.


@both_configurations
@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
def test_a_client_that_leaves_cancels_its_request(proxy, real_server, stream, tmp_path):
    cancelled = real_server.runtime()["requests"]["cancelled"]
    body = json.dumps(HELLO | {"max_tokens": 4000, "stream": stream})
    client = socket.create_connection(("127.0.0.1", proxy.base_url.port))
    if proxy.base_url.scheme == "https":
        trusted = ssl.create_default_context(cafile=tmp_path / "tailrace.crt")
        client = trusted.wrap_socket(client, server_hostname="127.0.0.1")
    with client:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        wait_for(lambda: real_server.runtime()["requests"]["running"])
    real_server.wait_until_idle()
    wait_for(lambda: real_server.runtime()["requests"]["cancelled"] > cancelled)
    assert real_server.runtime()["requests"]["cancelled"] == cancelled + 1


@pytest.mark.parametrize("block", [documented("nginx")], ids=["documented"])
def test_nginx_passes_the_largest_body_that_the_server_takes(proxy):
    body = json.dumps(HELLO | {"max_tokens": 1}).ljust(MAX_BODY_BYTES)
    assert proxy.post(CHAT, content=body).status_code == 200
    assert proxy.post(CHAT, content=body + " ").status_code == 413


def test_the_manifest_fits_the_kubernetes_schemas(run, tmp_path):
    (manifest := tmp_path / "manifest.yaml").write_text(documented("yaml"))
    report = run("kubernetes-validate", "--strict", manifest)
    assert re.findall(r"passed for resource (\w+)/tailrace", report) == ["deployment", "service"]


def test_the_manifest_fits_the_server(real_server):
    deployment, _ = yaml.safe_load_all(documented("yaml"))
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    variables = {each["name"]: each.get("value", "secret") for each in container["env"]}
    given = from_environment(variables)
    assert len(given) == len(variables)
    settings = build_settings(given)
    for kind in ("startup", "readiness", "liveness"):
        probe = container[f"{kind}Probe"]["httpGet"]
        assert probe["port"] == settings.port
        assert real_server.http.get(probe["path"]).is_success
    _, pause = container["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["terminationGracePeriodSeconds"] >= int(pause) + settings.drain_timeout + 10
