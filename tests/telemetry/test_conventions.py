"""Propagators, and OpenTelemetry's conventions for generative AI."""

import pytest
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as gen_ai

from tests.support.apps import hosting
from tests.support.collectors import attributes
from tests.support.tools import TOOLS

TEXT, TRACE = "/v1/completions", "0af7651916cd43dd8448eb211c80319c"
ASK = {"prompt": "a", "max_tokens": 3, "ignore_eos": True}


@pytest.mark.parametrize("names", ["tracecontext,b3", "pigeon, B3"])
def test_b3_works_and_a_propagator_that_is_not_installed_gets_a_warning(
    tiny, collector, monkeypatch, caplog, names
):
    monkeypatch.setenv("OTEL_PROPAGATORS", names)
    with hosting(tiny()) as (_, server):
        server.http.post(TEXT, json=ASK, headers={"b3": f"{TRACE}-b7ad6b7169203331-1"})
    assert [span.trace_id.hex() for span in collector.requests] == [TRACE]
    assert ("has 'pigeon', which is skipped" in caplog.text) == ("pigeon" in names)


def test_a_span_has_the_callers_seed_and_the_finish_reasons_that_the_caller_got(tiny, collector):
    chat = {"messages": [{"role": "user", "content": "hi"}], "tools": TOOLS[1:], "n": 2}
    chat |= {"tool_choice": "required", "parallel_tool_calls": False, "seed": 7}
    with hosting(tiny()) as (_, server):
        server.http.post("/v1/chat/completions", json=chat)
        server.http.post(TEXT, json=ASK)
    spans = [attributes(span) for span in collector.requests]
    assert [span.get(gen_ai.GEN_AI_REQUEST_SEED) for span in spans] == [7, None]
    reasons = (span[gen_ai.GEN_AI_RESPONSE_FINISH_REASONS].values for span in spans)
    assert [[r.string_value for r in each] for each in reasons] == [["tool_calls"] * 2, ["length"]]


def test_metrics_have_the_provider_the_error_type_and_the_advised_buckets(tiny, collector):
    with hosting(tiny()) as (_, server):
        server.http.post(TEXT, json=ASK)
        server.http.post(TEXT, json={})

    def points(name):
        return collector.metrics[f"gen_ai.server.{name}"].histogram.data_points

    labels = [attributes(point) for point in points("request.duration")]
    assert {each[gen_ai.GEN_AI_PROVIDER_NAME] for each in labels} == {"tailrace"}
    assert {each["outcome"]: each.get("error.type") for each in labels} == {
        "finished": None,
        "rejected": "400",
    }
    for name, count, first, last in (
        ("request.duration", 14, 0.01, 81.92),
        ("time_to_first_token", 16, 0.001, 10),
        ("time_per_output_token", 13, 0.01, 2.5),
    ):
        bounds = points(name)[0].explicit_bounds
        assert (len(bounds), bounds[0], bounds[-1]) == (count, first, last)
