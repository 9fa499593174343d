"""What works with the engine on a thread works with it in a process, and gives the same bits."""

import json
import os
import subprocess
import threading
from pathlib import Path

from tests.support.apps import hosting
from tests.support.clusters import answer
from tests.support.collectors import attributes
from tests.support.encoders import save_embedder, save_reranker
from tests.support.gguf_files import save_llama
from tests.support.image_chats import scored, turn
from tests.support.processes import FLAGS, engine_of, program, serving_apart
from tests.support.ranks import assert_gone
from tests.support.servers import PATIENT_FLUSH, events
from tests.support.vision import picture, shared_vision

TEXT = "/v1/completions"
SCORED = {"prompt": "abcabcabc abcabc", "seed": 1, "max_tokens": 16, "logprobs": 2}
# Each process notes the steps of a start that would create a CUDA context on a GPU.
NOTING_DEVICES = """
import os, torch
from tailrace.engine import devices
def noting(right):
    def noted(*given, **named):
        open(f"device-{os.getpid()}", "w").close()
        return right(*given, **named)
    return noted
torch.cuda.is_available = noting(torch.cuda.is_available)
torch.cuda._lazy_init = noting(torch.cuda._lazy_init)
devices.cpu_device = noting(devices.cpu_device)
"""
ALWAYS_DRAFTING = """
from tailrace.service.generation import model
from tests.support.drafts import always_draft
def load(*given, right=model.load):
    always_draft((engine := right(*given)).scheduler)
    return engine
model.load = load
"""
IN_CHECKOUT = {"PYTHONPATH": str(Path(__file__).parents[2])}


def test_images_embedders_and_a_second_model_with_the_device_in_one_process(
    shared_folders, tiny, tmp_path, collector
):
    folder = shared_vision(shared_folders, "qwen3-vl")
    embedder = shared_folders.get("process-embedder", save_embedder)
    reranker = shared_folders.get("served-reranker", save_reranker)
    also = [f"embedder={embedder}", f"reranker={reranker}", f"other={tiny()}"]

    def replies(server):
        post, ranked = server.http.post, {"query": "a pet", "documents": ["a cat", "a car"]}
        return [
            scored(server, turn("What is it?", picture(1), picture(2))),
            post("/v1/embeddings", json={"input": ["a b", "c"]}).json()["data"],
            post("/v1/rerank", json=ranked).json()["results"],
            answer(server, SCORED | {"model": "other"}),
            post("/v1/embeddings", json={"input": "a", "model": "tiny"}).json(),
            post("/tokenize", json={"messages": [turn(picture(1))]}).json(),
            [card | {"created": 0} for card in server.http.get("/v1/models").json()["data"]],
        ]

    flags = "--max-model-len=512", "--max-num-seqs=2", "--graphs=off", "--api-workers=2"
    flags += tuple(f"--also={each}" for each in also)
    noting = program(NOTING_DEVICES, PATIENT_FLUSH)
    with serving_apart(folder, *flags, program=noting, cwd=tmp_path) as server:
        got = replies(server)
        assert [path.name for path in tmp_path.iterdir()] == [f"device-{engine_of(server).pid}"]
        assert server.runtime()["also"][0]["tokens"]["prompt"] > 0
        server.process.terminate()
        assert server.process.wait(60) == 0
    seeing, embedding = ([s.name for s in collector.children(r)] for r in collector.requests[:2])
    assert "image.encode" in seeing
    assert embedding == ["tokenize", "queue", "prefill", "send"]
    settings = {"max_model_len": 512, "max_num_seqs": 2, "threads": 1, "graphs": "off"}
    with hosting(folder, also=also, **settings) as (_, thread):
        assert got == replies(thread)


def test_ranks_speculation_and_grammars_and_a_signal_to_a_follower(tiny, server):
    flags = "--tensor-parallel=2", "--speculate=ngram", "--max-num-seqs=2"
    bound = {"prompt": "ab" * 9, "seed": 1, "max_tokens": 40, "regex": "(ab){9}[0-9]{4}"}
    with serving_apart(tiny(), *flags, program=program(ALWAYS_DRAFTING), env=IN_CHECKOUT) as ranked:
        assert answer(ranked, bound) == answer(server, bound)
        usage = ranked.http.post(TEXT, json=bound).json()["usage"]
        assert usage["completion_tokens_details"]["accepted_prediction_tokens"] > 0
        for broken in ({"regex": "("}, {"guided_choice": ["abc"], "bad_words": ["bc"]}):
            ours, its = (
                each.http.post(TEXT, json={"prompt": "a"} | broken) for each in (ranked, server)
            )
            assert (ours.status_code, ours.json()) == (400, its.json())
        [follower] = (engine := engine_of(ranked)).children()
        follower.terminate()
        assert ranked.process.wait(60) == 0
        assert_gone([engine, follower])


def test_a_gguf_files_tokenizer_and_a_template_from_a_pipe_reach_the_front_end(tmp_path):
    template = "{% for m in messages %}<{{ m.content }}>{% endfor %}"
    (path := tmp_path / "chat.jinja").write_text(template)
    os.mkfifo(pipe := tmp_path / "pipe")
    (temporary := tmp_path / "tmp").mkdir()
    [gguf], chat = (
        save_llama(tmp_path / "tiny.gguf"),
        {"messages": [{"role": "user", "content": "é"}]},
    )
    threading.Thread(target=pipe.write_text, args=[template], daemon=True).start()
    flags, env = ("--chat-template", pipe, "--graphs=off"), {"TMPDIR": str(temporary)}
    with (
        serving_apart(gguf, *flags, env=env) as apart,
        hosting(gguf, chat_template=str(path), graphs="off") as (_, thread),
    ):
        body = chat | {"seed": 1, "max_tokens": 8, "return_token_ids": True}
        assert answer(apart, body) == answer(thread, body)
        assert apart.http.get("/tokenizer_info").json()["chat_template"] == template
        assert not list(temporary.glob("tailrace-*"))


def test_one_trace_explains_a_request_and_links_to_its_steps(tiny, collector):
    flags = "--trace-detail=step", "--max-num-batched-tokens=32", "--max-num-seqs=2"
    timed = {"stream": True, "stream_options": {"include_timing": True, "include_usage": True}}
    body = {"prompt": "a" * 100, "max_tokens": 5, "regex": "[a-z]{9}"} | timed
    with serving_apart(tiny(), *flags, program=program(PATIENT_FLUSH)) as server:
        first, second = (events(server.http.post(TEXT, json=body))[-2] for _ in range(2))
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == 96
    assert first["timing"]["seconds"]["prefill"] > 0 < first["timing"]["seconds"]["decode"]
    assert len(collector.named("startup")) == 1
    request, steps = collector.requests[0], {s.span_id: s for s in collector.named("engine.step")}
    stages = {span.name: span for span in collector.children(request)}
    assert [*stages] == ["tokenize", "grammar.compile", "queue", "prefill", "decode", "send"]
    assert attributes(request)["tailrace.grammar_seconds"] > 0
    for stage in ("prefill", "decode"):
        linked = [steps[link.span_id] for link in stages[stage].links]
        assert [link.trace_id for link in stages[stage].links] == [s.trace_id for s in linked]
        assert [[link.span_id for link in step.links] for step in linked] == [[request.span_id]] * 4
    [finished] = collector.metrics["gen_ai.server.request.duration"].histogram.data_points
    assert finished.count == 2


def test_a_batch(tiny, server, tmp_path):
    bodies = [SCORED | {"model": "tiny", "seed": seed} for seed in range(6)]
    lines = ({"custom_id": str(n), "url": TEXT, "body": body} for n, body in enumerate(bodies))
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    words = "batch", tiny(), "-i", "in", "-o", "out", *FLAGS
    with subprocess.Popen([*program(NOTING_DEVICES), *words], cwd=tmp_path) as batch:
        assert batch.wait(240) == 0
    [noted] = tmp_path.glob("device-*")
    assert int(noted.name.removeprefix("device-")) != batch.pid
    results = map(json.loads, (tmp_path / "out").read_text().splitlines())
    expected = [server.http.post(TEXT, json=body).json()["choices"] for body in bodies]
    assert [result["response"]["body"]["choices"] for result in results] == expected
