"""Several models in one server: choosing, sharing the device, and accounting for requests."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tailrace import Engine, StartupError
from tailrace.engine import host
from tailrace.service.cli.doctor import Doctor
from tailrace.service.http.state import SHUTTING_DOWN
from tailrace.service.settings import Given, build_settings, from_file
from tests.support.apps import hosting
from tests.support.collectors import attributes
from tests.support.servers import wait_for

EMBED = "/v1/embeddings"
SEEDED = {"prompt": "Once upon", "seed": 3, "max_tokens": 12}


class HeldLayers:
    """Makes an embedder's layers wait, with the device in hand, until a test lets them go."""

    def __init__(self, model):
        self.reached, self.go, self.fails = threading.Event(), threading.Event(), False
        core = model.engine_client
        self._pooler, core._pooler = core._pooler, self

    def __getattr__(self, name):
        return getattr(self._pooler, name)

    def run(self, inputs):
        self.reached.set()
        assert self.go.wait(60)
        if self.fails:
            self.fails = False
            raise RuntimeError("the device fell off")
        return (yield from self._pooler.run(inputs))


def test_all_models_are_listed_and_another_name_is_a_404(server):
    listed = [(card.id, card.task) for card in server.openai.models.list()]
    assert listed == [("tiny", "generate"), ("embedder", "embed"), ("reranker", "rerank")]
    assert server.openai.models.retrieve("reranker").max_model_len == 64
    assert [each["model"] for each in server.runtime()["also"]] == ["embedder", "reranker"]
    response = server.http.post(EMBED, json={"model": "text-embedding-3-small", "input": "a"})
    assert response.status_code == 404
    assert "'tiny', 'embedder', 'reranker' are" in response.json()["error"]["message"]


def test_a_second_chat_model_gives_the_tokens_that_it_gives_alone(tiny, server):
    with hosting(tiny("qwen2"), also=[f"other={tiny()}"], max_num_seqs=2) as (state, both):
        replies = [
            both.http.post("/v1/completions", json=SEEDED | {"model": name}).json()
            for name in ("other", "tiny")
        ]
        first, second = (model.engine.runner._model.kernels for model in state.models.all)
        assert first._device is second._device  # One pool of threads.
    alone = server.http.post("/v1/completions", json=SEEDED).json()
    assert [reply["model"] for reply in replies] == ["other", "tiny"]
    assert replies[0]["choices"] == alone["choices"] != replies[1]["choices"]


def test_the_main_model_is_sized_by_the_memory_that_the_others_leave(tiny, also, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 1 << 30)
    with hosting(tiny(), also=also, max_num_seqs=2) as (state, _):
        taken = sum(model.claimed_bytes for model in state.models.all[1:])
        assert taken > 0
        assert state.model.engine.memory.available == (1 << 30) - taken


def test_a_request_has_its_models_spans_split_and_metrics(tiny, also, collector):
    with hosting(tiny(), also=also, api_key="k", max_num_seqs=2) as (_, server):
        response = server.http.post(EMBED, json={"input": ["a cat", "a dog"]})
        keyless = server.http.post(EMBED, json={"input": "a"}, headers={"authorization": ""})
        wait_for(lambda: server.runtime()["requests"]["finished"])
        metrics = server.http.get("/metrics").text
    assert keyless.status_code == 401
    (span,) = (span for span in collector.spans if span.name == "embeddings embedder")
    said = attributes(span)
    assert span.trace_id.hex() == response.headers["x-trace-id"]
    assert said["gen_ai.response.id"] == response.json()["id"] == response.headers["x-request-id"]
    assert (said["gen_ai.request.model"], said["gen_ai.usage.input_tokens"]) == ("embedder", 8)
    assert (said["tailrace.outcome"], said["tailrace.inputs"]) == ("finished", 2)
    assert said["tailrace.time.prefill"] > 0
    children = collector.children(span)
    assert [child.name for child in children] == ["tokenize", "queue", "prefill", "send"]
    (step,) = (s for s in collector.spans if s.span_id in {k.span_id for k in children[2].links})
    assert attributes(step)["tailrace.step.prompt_tokens"] == 8
    assert (
        'gen_ai_operation_name="embeddings",gen_ai_provider_name="tailrace",gen_ai_request_model="embedder"'
        in metrics
    )
    assert 'tailrace_tokens_total{kind="prompt"} 8' in metrics
    started = [attributes(s)["tailrace.model"] for s in collector.spans if s.name == "startup"]
    assert started == ["embedder", "reranker", "tiny"]


def test_a_chat_that_waits_for_an_embedder_blames_others_prompts(tiny, also, collector):
    with (
        hosting(tiny(), also=also, max_num_seqs=2) as (state, server),
        ThreadPoolExecutor() as pool,
    ):
        held, turns = HeldLayers(state.models.named("embedder")), state.models._shared.turns
        pool.submit(server.http.post, EMBED, json={"input": "a"})
        assert held.reached.wait(60)
        chat = pool.submit(server.http.post, "/v1/completions", json=SEEDED)
        wait_for(lambda: len(turns._line) > 1)
        held.go.set()
        assert chat.result().status_code == 200
    (span,) = (span for span in collector.spans if span.name == "text_completion tiny")
    assert attributes(span)["tailrace.time.others_prefill"] > 0


def test_leaving_a_full_queue_a_failed_step_and_shutdown(embedder):
    with hosting(embedder, max_queue=1) as (state, server), ThreadPoolExecutor() as pool:
        held, counts = HeldLayers(state.models.main), lambda: server.runtime()["requests"]
        with server.connect(EMBED, {"input": ["a"] * 2000}):
            assert held.reached.wait(60)
            busy = server.http.post(EMBED, json={"input": "a"})
            assert (busy.status_code, busy.headers["retry-after"]) == (429, "1")
        wait_for(lambda: counts()["cancelled"])
        held.go.set()
        assert server.http.post(EMBED, json={"input": "a"}).status_code == 200
        assert server.runtime()["tokens"] == {"prompt": 3}

        held.fails = True
        failed = server.http.post(EMBED, json={"input": "a"})
        assert failed.status_code == 500
        assert failed.json()["error"]["message"] == "a step failed: the device fell off"
        wait_for(lambda: counts()["failed"] == 1)
        assert server.http.post(EMBED, json={"input": "a"}).status_code == 200

        held.go.clear(), held.reached.clear()
        cut = pool.submit(server.http.post, EMBED, json={"input": "a"})
        assert held.reached.wait(60)
        pool.submit(state.models.close, SHUTTING_DOWN)
        assert cut.result().status_code == 503
        held.go.set()


def test_a_model_that_cannot_load_is_named(tiny, tmp_path):
    with (
        pytest.raises(StartupError, match=f"^--also {tmp_path}: .*config.json is missing"),
        hosting(tiny(), also=[str(tmp_path)]),
    ):
        pass


def test_an_engine_takes_neither_an_embedder_nor_also(tiny, embedder):
    with pytest.raises(StartupError, match="embedder"):
        Engine(embedder)
    with pytest.raises(StartupError, match="an Engine has no also"):
        Engine(tiny(), also=[str(embedder)])


def test_doctor_checks_every_model(tiny, embedder, reranker, tmp_path):
    def findings(model, other):
        settings = settings_of(model=str(model), also=[f"other={other}"], port=0)
        return {each.check: each for each in Doctor(settings, True).findings()}

    found = findings(embedder, reranker)
    assert [found[check].verdict for check in ("model", "also", "memory")] == ["ok"] * 3
    assert (found["model"].text[:13], found["also"].text) == ("bert embedder", "other (bert)")
    assert "config.json is missing" in findings(tiny(), tmp_path)["also"].text


def test_task_generate_serves_a_decoder_that_is_published_as_an_embedder(tiny, embedder, tmp_path):
    shutil.copytree(tiny(), tmp_path, dirs_exist_ok=True)
    shutil.copytree(embedder / "1_Pooling", tmp_path / "1_Pooling")
    shutil.copy(embedder / "modules.json", tmp_path)
    with hosting(tmp_path, task="generate", max_num_seqs=2) as (_, server):
        assert server.http.post("/v1/completions", json=SEEDED).status_code == 200


def settings_of(**values):
    return build_settings({name: Given(value, f"--{name}") for name, value in values.items()})


@pytest.mark.parametrize(
    "also", ["a/b, c=my folder", ["a/b", "c=my folder"], ("a/b", "c=my folder")]
)
def test_other_models_share_the_servers_settings_but_not_the_main_models(also):
    settings = settings_of(model="m", also=also, weights="int8", max_model_len=99, revision="v1")
    assert [
        (other.name, other.model, other.weights, other.max_model_len, other.revision)
        for other in settings.other_models
    ] == [("a/b", "a/b", "int8", None, None), ("c", "my folder", "int8", None, None)]


def test_two_models_cannot_have_one_name():
    with pytest.raises(StartupError, match="two models would be served as 'm'"):
        settings_of(model="m", also=["m=other"])


def test_a_settings_file_finds_other_models_beside_itself(tmp_path):
    (tmp_path / "near").mkdir()
    (path := tmp_path / "serve.toml").write_text(
        'model = "m"\nalso = ["near", "x=near", "hub/far"]'
    )
    assert [(o.name, o.model) for o in build_settings(from_file(path)).other_models] == [
        ("near", str(tmp_path / "near")),
        ("x", str(tmp_path / "near")),
        ("hub/far", "hub/far"),
    ]
