"""What the spans of requests, steps and the start hold."""

import contextlib
from collections import Counter

import pytest

from tailrace import Engine, StartupError
from tailrace.service.generation.preprocess import Preprocessor
from tailrace.telemetry.steps import StepSample
from tests.support.apps import Gate, hosting
from tests.support.checkpoints import VOCAB
from tests.support.collectors import attributes, seconds
from tests.support.servers import wait_for

TEXT = "/v1/completions"


def test_a_request_has_the_conventions_and_a_child_for_each_stage(tiny, collector):
    body = {"messages": [{"role": "user", "content": "hi"}], "regex": "abc", "temperature": 0.5}
    with hosting(tiny()) as (_, server):
        response = server.http.post("/v1/chat/completions", json=body)
    (span,), usage = collector.requests, response.json()["usage"]
    assert (span.name, span.kind) == ("chat tiny", span.SPAN_KIND_SERVER)
    assert span.trace_id.hex() == response.headers["x-trace-id"]
    assert (
        attributes(span).items()
        >= {
            "http.request.method": "POST",
            "http.route": "/v1/chat/completions",
            "http.response.status_code": 200,
            "gen_ai.response.id": response.headers["x-request-id"],
            "gen_ai.request.temperature": 0.5,
            "gen_ai.usage.input_tokens": usage["prompt_tokens"],
            "gen_ai.usage.output_tokens": 4,
        }.items()
    )
    children = collector.children(span)
    assert [c.name for c in children] == [
        "tokenize",
        "grammar.compile",
        "queue",
        "prefill",
        "decode",
        "send",
    ]
    times = [time for c in children for time in (c.start_time_unix_nano, c.end_time_unix_nano)]
    assert sorted(times := [span.start_time_unix_nano, *times, span.end_time_unix_nano]) == times
    # The default keeps at least the step that made its first token.
    linked = {link.span_id for link in children[3].links}
    assert [
        attributes(s)["tailrace.step.kept"] for s in collector.spans if s.span_id in linked
    ] == ["first token"]


def test_every_exit_closes_the_span_and_says_why(tiny, collector):
    with hosting(tiny(), api_key="k") as (state, server):
        (gate := Gate(state)).open()
        gate.fails = lambda plan: plan.number == 0
        replies = [
            server.http.post(TEXT, json={"prompt": "a"}, headers={"authorization": "no"}),
            server.http.post(TEXT, content=b"{secret"),
            server.http.post(TEXT, json={"prompt": "a", "top_p": "secret"}),
            server.http.post(TEXT, json={"prompt": "a"}),
        ]
    keys = ("http.response.status_code", "tailrace.outcome", "tailrace.reason")
    assert [(*map(attributes(s).get, keys), s.status.code) for s in collector.requests] == [
        (401, "rejected", "invalid_api_key", 0),
        (400, "rejected", "invalid body", 0),
        (400, "rejected", "invalid top_p", 0),
        (500, "failed", "a step failed: the device fell off", 2),
    ]
    assert [s.trace_id.hex() for s in collector.requests] == [
        r.headers["x-trace-id"] for r in replies
    ]
    assert "secret" not in str(collector.spans)


def test_an_unexpected_error_is_a_failure_with_ids_and_a_dead_end_is_the_clients(
    tiny, collector, monkeypatch
):
    with hosting(tiny()) as (_, server):
        endless = {"type": "object", "required": ["a"], "properties": {"a": {"$ref": "#/$defs/a"}}}
        schema = endless | {"$defs": {"a": {"$ref": "#/$defs/a"}}}
        server.http.post(TEXT, json={"prompt": "a", "guided_json": schema, "max_tokens": 200})
        monkeypatch.setattr(Preprocessor, "prepare", lambda *_: 1 / 0)
        trace_id = server.http.post(TEXT, json={"prompt": "a"}).headers["x-trace-id"]
    keys = ("http.response.status_code", "tailrace.outcome", "error.type")
    assert [(*map(attributes(s).get, keys), s.status.code) for s in collector.requests] == [
        (400, "failed", None, 0),
        (500, "failed", "ZeroDivisionError", 2),
    ]
    assert collector.requests[1].trace_id.hex() == trace_id
    assert attributes(collector.requests[0])["tailrace.grammar_seconds"] > 0


def test_a_step_describes_its_whole_batch_and_links_run_both_ways_beyond_128(tiny, collector):
    settings = {"max_num_seqs": 160, "max_num_batched_tokens": 512, "trace_detail": "step"}
    with hosting(tiny(), **settings) as (state, server), contextlib.ExitStack() as clients:
        gate, request_log = Gate(state), state.request_log
        for index in range(131):
            body = {
                "prompt": [5, 6],
                "max_tokens": 140,
                "ignore_eos": True,
                "temperature": index // 130,
            }
            clients.enter_context(server.connect(TEXT, body))
            wait_for(lambda: gate.steps)
        wait_for(lambda: sum(bool(ctx.reply) for ctx in list(request_log.open)) == 131)
        gate.open()
        wait_for(lambda: not request_log.open)
    steps = collector.named("engine.step")
    found = [{k.removeprefix("tailrace.step."): v for k, v in attributes(s).items()} for s in steps]
    keys = ("requests", "prompt_tokens", "decode_tokens", "padding_tokens", "graph", "sampling")
    assert [tuple(map(step.get, keys)) for step in found[:3]] == [
        (1, 2, 0, 0, "eager", "greedy"),
        (131, 260, 1, 0, "eager", "general"),
        (131, 0, 131, 29, "decode/160/general", "general"),
    ]
    assert [value.int_value for value in found[1]["tokens_by_link"].values] == [1, *[2] * 130]
    assert found[2]["kv_active_blocks"] == 131
    assert 0 < found[2]["device_seconds"] <= seconds(steps[2])
    assert Counter(str(attributes(link)) for link in steps[1].links) == {
        str({"tailrace.step.prompt_tokens": 2}): 130,
        str({"tailrace.step.decode_tokens": 1}): 1,
    }
    forward = {(step.span_id, link.span_id) for step in steps for link in step.links}
    back = {
        (link.span_id, span.parent_span_id)
        for span in collector.spans
        if span.parent_span_id
        for link in span.links
    }
    assert (len(forward), back) == (131 * 140, forward)


@pytest.mark.parametrize("detail", ["step", "kernel"])
def test_kernel_detail_times_the_kernels_of_eager_and_replayed_steps(tiny, collector, detail):
    with hosting(tiny(), trace_detail=detail) as (_, server):
        server.http.post(TEXT, json={"prompt": "ab", "max_tokens": 2, "ignore_eos": True})
    eager, replayed = collector.named("engine.step")
    assert attributes(replayed)["tailrace.step.graph"] == "decode/1/general"
    for step in (eager, replayed):
        kernels = {span.name: attributes(span) for span in collector.children(step)}
        assert bool(kernels) == (detail == "kernel")
        if kernels:
            launches = [
                kernels[k]["tailrace.kernel.launches"] for k in ("attend", f"linear {VOCAB}x72")
            ]
            total = sum(kernel["tailrace.kernel.seconds"] for kernel in kernels.values())
            assert launches == [2, 1]
            assert 0 < total <= attributes(step)["tailrace.step.device_seconds"]


def test_the_default_sample_is_bounded_and_keeps_slow_steps_under_load():
    sample, now, kept = StepSample(), 10**18, Counter()
    for step in range(60_000):  # A minute of full batches, each with a new request.
        took = 10**7 if step % 10_000 == 9999 else 10**6
        kept[sample.reason(now, now := now + took, 256, has_first_token=True)] += 1
    assert kept["slow"] == 6
    assert 30 < kept["first token"] < 60


def test_the_start_has_a_span_for_each_part_with_its_real_size(real_model, collector):
    with hosting(real_model, max_num_seqs=2, kv_cache_tokens=256) as (state, server):
        runtime, folder = server.runtime(), state.model.checkpoint.folder
    (start,) = collector.named("startup")
    assert [span.name for span in collector.children(start)] == [
        *("download", "tokenizer.load", "download", "weights.load", "buffers.allocate"),
        *["graph.capture"] * 4,
    ]
    _, _, download, weights, buffers, *graphs = map(attributes, collector.children(start))
    assert download["tailrace.bytes"] == (folder / "model.safetensors").stat().st_size
    assert weights["tailrace.bytes"] == runtime["weight_bytes"]
    assert buffers["tailrace.kv_bytes"] == 8 * runtime["kv_cache"]["block_bytes"]
    assert {graph["tailrace.nodes"] for graph in graphs} == {
        runtime["graphs"][0]["nodes"]["kernel"]
    }


def test_a_start_that_fails_is_traced_too(tiny, collector):
    with pytest.raises(StartupError) as raised:
        Engine(tiny(), max_model_len=10**6)
    assert collector.named("startup")[0].status.message == str(raised.value)
