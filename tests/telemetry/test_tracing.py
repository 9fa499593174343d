import socket

import pytest

from tailrace import Engine, StartupError
from tailrace.telemetry.records import RequestRecord, Timeline
from tailrace.telemetry.tracing import Tracing
from tests.support.collectors import attributes, grpc_collector, http_collector, spans_of


@pytest.fixture(params=[None, "grpc"], ids=["http", "grpc"])
def received(request, monkeypatch):
    batches = []
    if request.param:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", request.param)
    with (grpc_collector if request.param else http_collector)(batches) as port:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
        yield batches


def record(timeline, cause=None):
    return RequestRecord(
        "id", "chat", "m", 10, 50, "failed" if cause else "cancelled", cause, timeline
    )


async def test_a_request_exports_one_span_with_three_children(tiny, received):
    async with Engine(tiny(), served_model_name="tiny") as engine:
        async for _ in engine.generate([1, 2, 3], max_tokens=5, ignore_eos=True):
            pass
    *children, parent = spans_of(received)
    assert [span.name for span in children] == ["queue", "prefill", "decode"]
    assert {(s.trace_id, s.parent_span_id) for s in children} == {(parent.trace_id, parent.span_id)}
    starts = [span.start_time_unix_nano for span in children]
    assert [s.end_time_unix_nano for s in children] == [*starts[1:], parent.end_time_unix_nano]
    assert parent.start_time_unix_nano < starts[0] < starts[1] < starts[2]
    counts = [attributes(parent)[f"gen_ai.usage.{side}_tokens"] for side in ("input", "output")]
    assert (parent.name, counts) == ("text_completion tiny", [3, 5])
    assert attributes(received[0].resource)["service.name"] == "tailrace"


def test_unfinished_requests_say_why_and_show_only_the_stages_they_reached(received, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "mine")
    tracing = Tracing.from_environment()
    tracing.record(record(Timeline(queued=20, admitted=60)))
    tracing.record(record(Timeline(queued=20, admitted=30), cause="it broke"))
    tracing.close()
    spans = spans_of(received)
    assert [span.name for span in spans] == ["queue", "chat m", "queue", "prefill", "chat m"]
    assert attributes(spans[1])["tailrace.outcome"] == "cancelled"
    assert spans[4].status.message == "it broke"
    assert attributes(received[0].resource)["service.name"] == "mine"


def test_nothing_is_exported_without_an_endpoint():
    assert Tracing.from_environment() is None


def test_a_silent_collector_does_not_hold_up_closing(monkeypatch, caplog):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        tracing = Tracing.from_environment()
        tracing.record(record(Timeline(queued=20)))
        tracing.close()
        assert "did not take the last spans" in caplog.text


def test_an_unknown_protocol_is_refused_at_start(tiny, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "pigeon")
    with pytest.raises(StartupError, match="pigeon"):
        Engine(tiny())
