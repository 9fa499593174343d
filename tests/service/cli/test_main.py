import signal
import socket

import pytest
from click.testing import CliRunner

from tailrace.service.cli.main import main
from tailrace.service.settings import ROUTER_TYPES, TYPES, from_environment


@pytest.fixture
def serve(monkeypatch):
    """Runs the command up to the point of loading. Returns its settings, or its error line."""
    seen = []
    monkeypatch.setattr(
        "tailrace.service.cli.serve.run", lambda settings, *_: seen.append(settings)
    )
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def serve(*arguments, **env):
        env = {"TAILRACE_PORT": "0"} | env
        result = CliRunner().invoke(main, ["serve", *map(str, arguments)], env=env)
        if result.exit_code == 0:
            return seen.pop()
        assert (result.exit_code, result.stderr.count("\n")) == (1, 1), result.exception
        return result.stderr

    return serve


def test_every_setting_has_a_flag():
    assert {parameter.name for parameter in main.commands["serve"].params} == {*TYPES, "config"}


def test_flags_beat_variables_which_beat_the_file(serve, tmp_path):
    (path := tmp_path / "t.toml").write_text(
        'model = "a/b"\nthreads = 1\nmax-num-seqs = 1\nmax_model_len = 64\nprefix_cache = false'
    )
    settings = serve(
        "--config", path, "--threads", 3, TAILRACE_THREADS="2", TAILRACE_MAX_NUM_SEQS="2"
    )
    assert (settings.threads, settings.max_num_seqs, settings.max_model_len) == (3, 2, 64)
    assert (settings.model, settings.prefix_cache, settings.host) == ("a/b", False, "127.0.0.1")
    assert settings.origins["max_num_seqs"] == "TAILRACE_MAX_NUM_SEQS"
    overridden = serve("--prefix-cache", "--threads", "auto", TAILRACE_CONFIG=str(path))
    assert (overridden.prefix_cache, overridden.threads) == (True, None)


def test_a_config_as_windows_saves_it_finds_the_files_beside_it(serve, tmp_path):
    (tmp_path / "mön modèle").mkdir()
    text = '\ufeffmodel = "mön modèle"\r\nchat-template = "t.jinja"\r\nthreads = "4"\r\n'
    (path := tmp_path / "t.toml").write_bytes(text.encode())
    settings = serve("--config", path)
    assert settings.model == str(tmp_path / "mön modèle")
    assert settings.served_model_name == "mön modèle"
    assert (settings.chat_template, settings.threads) == (str(tmp_path / "t.jinja"), 4)


def test_names_that_look_like_other_types_stay_text(serve):
    assert serve("m", "--served-model-name", "null").served_model_name == "null"
    assert serve("123").model == "123"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"prot = 1", "prot in {} is not a setting"),
        (b"threads = 0", "threads in {} is 0, but must be a whole number from 1 to 1024"),
        (b"threads = true", "threads in {} is True"),
        (b"weights = int8", "{} is not valid TOML"),
        (b"max-num-seqs = 1\nmax_num_seqs = 2", "{} sets max_num_seqs twice"),
        ("port = 1".encode("utf-16"), "{} is not UTF-8"),
    ],
)
def test_a_bad_config_names_the_file_and_the_cause(serve, tmp_path, content, words):
    (path := tmp_path / "t.toml").write_bytes(content)
    assert words.format(path) in serve("m", "--config", path)


def test_bad_values_name_where_they_came_from(serve, tmp_path):
    assert "--weights is 'int2', but must be auto, int8, int4 or fp8" in serve(
        "m", "--weights", "int2"
    )
    assert "TAILRACE_PORT is 'http'" in serve("m", TAILRACE_PORT="http")
    assert "No such file" in serve("m", "--config", tmp_path / "absent")
    assert "no model was given" in serve()
    assert "must be a number from 0.01 to 1" in serve("m", "--gpu-memory-utilization", "90")


def test_a_draft_model_and_its_drafter_go_together(serve, tmp_path):
    assert "--speculate is 'draft', which needs --draft-model" in serve("m", "--speculate", "draft")
    assert "--draft-model does nothing without --speculate" in serve("m", "--draft-model", "d")
    assert "must be off, ngram, draft or mtp" in serve("m", "--speculate", "eagle")
    (tmp_path / "small").mkdir()
    (path := tmp_path / "t.toml").write_text('speculate = "draft"\ndraft-model = "small"')
    assert serve("m", "--config", path).draft_model == str(tmp_path / "small")
    assert serve("m", "--config", path, "--speculate", "off").speculate == "off"
    assert serve("m", "--config", path, "--speculate", "ngram").speculate == "ngram"
    idle = "--draft-model does nothing unless --speculate is 'draft'"
    assert idle in serve("m", "--speculate", "mtp", "--draft-model", "d")


def test_the_key_is_never_quoted_or_silently_empty(serve):
    assert serve("m", TAILRACE_API_KEY=" k3y\r\n").api_key == "k3y"
    assert "TAILRACE_API_KEY must be" in serve("m", TAILRACE_API_KEY="")
    assert "sécret" not in serve("m", "--api-key", "sécret")
    assert "an origin is" in serve("m", "--cors-origins", "example.com")


def test_the_variable_of_a_kubernetes_service_is_no_port():
    assert from_environment({"TAILRACE_PORT": "tcp://127.0.0.1:8000"}) == {}


def test_a_busy_port_fails_before_the_model_is_looked_at(serve):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in serve("absent", "--port", port)


def test_a_role_needs_a_secret_that_clients_do_not_know(serve):
    assert "--role needs TAILRACE_CLUSTER_SECRET" in serve("m", "--role", "decode")
    assert "must be prefill or decode" in serve("m", "--role", "both", TAILRACE_CLUSTER_SECRET="s")
    same = {"TAILRACE_CLUSTER_SECRET": "s", "TAILRACE_API_KEY": "s"}
    assert "is the API key" in serve("m", "--role", "decode", **same)
    assert serve("m", "--role", "decode", TAILRACE_CLUSTER_SECRET=" s\n").cluster_secret == "s"


@pytest.fixture
def route(monkeypatch):
    seen = []
    monkeypatch.setattr("tailrace.service.cluster.router.run", lambda s, _: seen.append(s))
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def route(*arguments, **env):
        env = {"TAILRACE_PORT": "0", "TAILRACE_CLUSTER_SECRET": "s"} | env
        result = CliRunner().invoke(main, ["route", *map(str, arguments)], env=env)
        return (
            result.stderr if result.exit_code else [seen[-1].urls(r) for r in ("prefill", "decode")]
        )

    return route


def test_workers_may_be_listed_in_any_usual_way(route, tmp_path):
    (path := tmp_path / "t.toml").write_text('prefill = ["a:1", "http://[::1]:2"]\ndecode = "c"')
    expected = [["http://a:1", "http://[::1]:2"], ["http://c"]]
    assert (
        route("--prefill", "http://a:1/", "[::1]:2", "a:1", "--decode", "http://c/v1") == expected
    )
    assert route("--prefill=a:1", "--decode", "c", "--prefill", "[::1]:2") == expected
    assert route(TAILRACE_PREFILL="a:1, [::1]:2", TAILRACE_DECODE="c") == expected
    assert route("--config", path) == expected


def test_a_routers_mistakes_are_named(route):
    assert {parameter.name for parameter in main.commands["route"].params} == {
        *ROUTER_TYPES,
        "config",
    }
    assert "no decode worker was given" in route("--prefill", "a")
    for url in ("ftp://a", "a:99999", "http://a?b", "http://user:hunter2@a"):
        error = route("--prefill", url, "--decode", "b")
        assert ("a worker's URL looks like" in error, "hunter2" in error) == (True, False)
    assert "needs TAILRACE_CLUSTER" in route(
        "--prefill=a", "--decode=b", TAILRACE_CLUSTER_SECRET=""
    )
