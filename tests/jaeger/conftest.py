"""A real Jaeger, started the way users start it, and a client of its query API."""

import contextlib
import json
import os
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from tests.support.servers import wait_for

TOOLS = Path(__file__).parents[2] / "tools/jaeger"


@dataclass(frozen=True)
class Address:
    trace: str
    span: str


@dataclass
class Span:
    address: Address
    name: str
    service: str
    seconds: float
    tags: dict
    parent: Address | None
    links: set[Address]

    @classmethod
    def parse(cls, span, processes):
        def referenced(kind):
            references = (each for each in span["references"] if each["refType"] == kind)
            return {Address(each["traceID"], each["spanID"]) for each in references}

        return cls(
            Address(span["traceID"], span["spanID"]),
            span["operationName"],
            processes[span["processID"]]["serviceName"],
            span["duration"] / 1e6,
            {tag["key"]: tag["value"] for tag in span["tags"]},
            next(iter(referenced("CHILD_OF")), None),
            referenced("FOLLOWS_FROM"),  # Jaeger's name for a link.
        )


@dataclass
class Jaeger:
    process: subprocess.Popen
    http: httpx.Client
    ports: dict[str, int]
    log: Path

    def variables(self, protocol):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.ports[protocol]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_METRICS_EXPORTER": "none",
        }

    def trace(self, trace_id, *names):
        """A trace's spans by name, once those named have arrived."""

        def complete():
            spans = {span.name: span for span in self._spans(f"/api/traces/{trace_id}")}
            return spans.keys() >= set(names) and spans

        return wait_for(complete)

    def follow(self, link):
        def arrived():
            return [s for s in self._spans(f"/api/traces/{link.trace}") if s.address == link]

        return wait_for(arrived)[0]

    def spans(self, trace_id):
        """All of a trace's spans that have arrived."""
        return self._spans(f"/api/traces/{trace_id}")

    def search(self, service, name, tags=None):
        """The spans of that name, in the traces that the UI's search form would list."""
        query = {"service": service, "operation": name, "tags": json.dumps(tags or {})}
        return [span for span in self._spans("/api/traces", **query) if span.name == name]

    def _spans(self, route, **query):
        reply = self.http.get(route, params=query)
        assert reply.status_code in (200, 404), reply.text
        traces = reply.json()["data"] or []
        return [Span.parse(span, each["processes"]) for each in traces for span in each["spans"]]


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


@pytest.fixture(scope="session")
def jaeger(tmp_path_factory):
    ui, grpc, http = free_ports(3)
    ports = {"JAEGER_UI_PORT": ui, "JAEGER_OTLP_GRPC_PORT": grpc, "JAEGER_OTLP_HTTP_PORT": http}
    env = os.environ | {name: str(port) for name, port in ports.items()}
    log = tmp_path_factory.mktemp("jaeger") / "log"
    with (
        log.open("w") as output,
        httpx.Client(base_url=f"http://127.0.0.1:{ui}", timeout=60, trust_env=False) as client,
        subprocess.Popen([TOOLS / "run"], stdout=output, stderr=output, env=env) as process,
    ):

        def listening():
            assert process.poll() is None, log.read_text()
            with contextlib.suppress(ConnectionRefusedError):
                for port in ports.values():
                    socket.create_connection(("127.0.0.1", port)).close()
                return True
            return False

        try:
            wait_for(listening, 240)
            yield Jaeger(process, client, {"ui": ui, "grpc": grpc, "http/protobuf": http}, log)
        finally:
            process.kill()
