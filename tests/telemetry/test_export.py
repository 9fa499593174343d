"""The OTEL_* variables, and collectors that misbehave."""

import json
import socket

import pytest
from opentelemetry.sdk.trace import TracerProvider
from prometheus_client.parser import text_string_to_metric_families

from tailrace import Engine, StartupError
from tests.support.apps import hosting
from tests.support.collectors import attributes
from tests.support.servers import wait_for

TEXT = "/v1/completions"
BODY = {"prompt": "a secret", "max_tokens": 9, "guided_choice": ["a reply"]}
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.mark.parametrize("collector", ["http/protobuf", "grpc"], indirect=True)
def test_variables_alone_name_the_service_and_send_spans_and_metrics(tiny, collector, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "mine")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-tenant=blue")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", "none")
    with hosting(tiny()) as (state, server):
        server.http.post(TEXT, json=BODY)
    assert (collector.services, collector.headers["x-tenant"]) == ({"mine"}, "blue")
    assert (
        collector.metrics["gen_ai.server.time_to_first_token"].histogram.data_points[0].count == 1
    )
    assert state.request_log.tracing.counts == {"exported": len(collector.spans), "dropped": 0}
    assert not any(word in str(collector.spans) for word in ("secret", "a reply"))


def test_the_sampler_follows_the_parent_and_steps_follow_their_requests(
    tiny, collector, monkeypatch
):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_always_off")
    with hosting(tiny(), trace_detail="step") as (_, server):
        replies = [
            server.http.post(TEXT, json=BODY, headers={"traceparent": parent})
            for parent in (f"00-{TRACE}-{PARENT}-01", f"00-{TRACE}-{PARENT}-00", "nonsense")
        ]
    assert [reply.headers["x-trace-id"] == TRACE for reply in replies] == [True, True, False]
    (span,) = collector.requests
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
    assert len(collector.named("engine.step")) == replies[0].json()["usage"]["completion_tokens"]
    assert collector.services == {"tailrace"}


async def test_an_embedded_request_is_a_child_of_its_callers_span(tiny, collector):
    async with Engine(tiny()) as engine:
        with TracerProvider().get_tracer("caller").start_as_current_span("work") as parent:
            assert [chunk async for chunk in engine.generate("a")]
    assert int.from_bytes(collector.requests[0].parent_span_id) == parent.context.span_id


def test_text_is_in_spans_when_it_is_asked_for(tiny, collector, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    with hosting(tiny()) as (_, server):
        server.http.post(TEXT, json=BODY)
    found = attributes(collector.requests[0])
    (given,), (made,) = (
        json.loads(found[f"gen_ai.{side}.messages"]) for side in ("input", "output")
    )
    assert [m["parts"][0]["content"] for m in (given, made)] == ["a secret", "a reply"]


def test_the_console_exporter_needs_no_endpoint(tiny, monkeypatch, capsys):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console")
    with hosting(tiny()) as (_, server):
        trace_id = server.http.post(TEXT, json=BODY).headers["x-trace-id"]
    assert f'"trace_id": "0x{trace_id}"' in capsys.readouterr().out


@pytest.mark.parametrize(
    "off",
    [
        {"OTEL_SDK_DISABLED": "true"},
        {"OTEL_TRACES_EXPORTER": "none", "OTEL_METRICS_EXPORTER": "none"},
    ],
    ids=list,
)
def test_export_can_be_turned_off_though_an_endpoint_is_set(tiny, collector, monkeypatch, off):
    for name, value in off.items():
        monkeypatch.setenv(name, value)
    with hosting(tiny()) as (_, server):
        assert server.http.post(TEXT, json=BODY).status_code == 200
    assert not collector.headers


def test_without_variables_nothing_is_exported_but_replies_have_ids(server):
    first, second = (server.http.post(TEXT, json=BODY).headers["x-trace-id"] for _ in range(2))
    assert (len(first), first != second) == (32, True)
    assert server.runtime()["spans"] == {"exported": 0, "dropped": 0}


def test_a_silent_collector_costs_counted_spans_and_no_request_or_exit(tiny, monkeypatch, caplog):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv(
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}"
        )
        monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "16")
        monkeypatch.setattr("tailrace.service.otel._FLUSH_SECONDS", 0.1)
        with hosting(tiny(), trace_detail="step") as (_, server):
            body = {"prompt": "a", "max_tokens": 200, "ignore_eos": True}
            assert server.http.post(TEXT, json=body).status_code == 200
            wait_for(lambda: server.runtime()["spans"]["dropped"] > 200 - 16)
        assert "did not take the last spans" in caplog.text


@pytest.mark.parametrize(
    "variable", ["EXPORTER_OTLP_PROTOCOL", "TRACES_EXPORTER", "METRICS_EXPORTER"]
)
def test_an_unknown_protocol_or_exporter_is_refused_at_start(
    tiny, collector, monkeypatch, variable
):
    monkeypatch.setenv(f"OTEL_{variable}", "pigeon")
    with pytest.raises(StartupError, match=r"OTEL_.*pigeon"):
        Engine(tiny())


def test_prometheus_sees_what_the_clients_saw(tiny):
    with hosting(tiny()) as (state, server):
        for _ in range(2):
            server.http.post(TEXT, json={"prompt": [5] * 40, "max_tokens": 6, "ignore_eos": True})
        server.http.post(TEXT, json={})
        wait_for(lambda: not state.request_log.open)
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]

    def value(name, **labels):
        (found,) = (s for s in samples if s.name == name and labels.items() <= s.labels.items())
        return found.value

    tokens = [value("tailrace_tokens_total", kind=k) for k in ("prompt", "cached", "generated")]
    assert tokens == [48, 32, 12]
    assert [value("tailrace_steps_total", mode=mode) for mode in ("eager", "replayed")] == [2, 10]
    assert [value("tailrace_kv_blocks", state=state) for state in ("active", "cached")] == [0, 1]
    assert value("tailrace_requests", state="waiting") == value("tailrace_preemptions_total") == 0
    assert value("gen_ai_server_request_duration_seconds_count", outcome="rejected") == 1
    first, each = (
        value(f"gen_ai_server_{name}_seconds_sum")
        for name in ("time_to_first_token", "time_per_output_token")
    )
    assert (
        0
        < first
        < first + 5 * each
        <= value("gen_ai_server_request_duration_seconds_sum", outcome="finished")
    )
