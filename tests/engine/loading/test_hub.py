"""Revisions, gated models and the cache, with the real hub client and a hub on loopback."""

import contextlib
import threading

import pytest
from huggingface_hub import constants, get_session, hf_api

from tailrace import StartupError
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.loading.hub import ask_early
from tests.support.checkpoints import copy_of
from tests.support.hubs import REVISION, files_of, hub_of

NAME = "someone/tiny"


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """Starts a hub that the client uses, with an empty cache. Its tag `v1` has another config."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    monkeypatch.setenv("NO_PROXY", "*")
    older = files_of(copy_of(tiny(), tmp_path / "v1", max_position_embeddings=99))

    @contextlib.contextmanager
    def start(files=None, **options):
        with hub_of(NAME, files or files_of(tiny()), {"v1": older}, **options) as (
            address,
            fetched,
        ):
            template = address + "/{repo_id}/resolve/{revision}/{filename}"
            monkeypatch.setattr(constants, "ENDPOINT", address)
            monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
            monkeypatch.setattr(hf_api.api, "endpoint", address)
            yield fetched

    return start


def served(revision=None):
    (checkpoint := Checkpoint(NAME, revision=revision)).tensors()
    return checkpoint


def test_a_revision_chooses_the_commit(hub):
    with hub():
        main, tagged = served(), served("v1")
        assert (main.commit, main.spec.context, tagged.spec.context) == (REVISION, 16384, 99)
        assert served(tagged.commit).spec.context == 99
        with pytest.raises(StartupError, match="has no branch, tag or commit 'v2'"):
            served("v2")


@pytest.mark.parametrize("revision", [None, "v1"])
def test_a_cached_model_takes_one_request(hub, monkeypatch, revision):
    with hub():
        commit = served(revision).commit
        requests = []
        monkeypatch.setitem(get_session().event_hooks, "response", [requests.append])
        assert served(revision).commit == commit
    assert len(requests) == 1


def test_a_file_that_left_the_cache_is_fetched_again(hub):
    with hub() as fetched:
        (path := served().location / "model.safetensors").resolve().unlink()
        path.unlink()
        served()
    assert fetched.count("model.safetensors") == 2


def test_a_folder_has_no_revisions(tiny):
    with pytest.raises(StartupError, match=r"--revision v1 .* is a folder"):
        Checkpoint(str(tiny()), revision="v1")


@pytest.mark.parametrize("offline", [False, True], ids=["no network", "HF_HUB_OFFLINE"])
@pytest.mark.parametrize("revision", [None, "v1"])
def test_a_model_that_was_served_starts_from_the_cache(hub, monkeypatch, revision, offline):
    with hub():
        commit = served(revision).commit
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert served(revision).commit == commit
    with pytest.raises(StartupError, match="HF_HUB_OFFLINE" if offline else "out of reach"):
        served("v1" if revision is None else None)


def test_a_newer_commit_without_its_weights_gives_way_to_the_one_served(hub, tmp_path, caplog):
    with hub():
        served()
        newer = Checkpoint(NAME, revision="v1").commit  # Only its small files are fetched.
    (tmp_path / "cache/models--someone--tiny/refs/main").write_text(newer)
    assert served().commit == REVISION
    assert f"using commit {REVISION}" in caplog.text


def test_a_gated_model_says_to_accept_the_licence_and_set_the_token(hub):
    with hub(gated=True), pytest.raises(StartupError, match=r"accept its licence.*set HF_TOKEN"):
        served()


def test_an_early_request_takes_the_place_of_the_first_listings(hub, monkeypatch):
    asked, real = [], hf_api.model_info

    def noted(name, **options):
        asked.append((name, threading.current_thread() is threading.main_thread()))
        return real(name, **options)

    with hub():
        commit = served("v1").commit
        monkeypatch.setattr("huggingface_hub.model_info", noted)
        for model in (".", "some/folder:Q4_K_M", "mistyped/model.gguf", NAME):
            ask_early(model, "v1")
        assert served("v1").commit == served("v1").commit == commit
    assert asked == [(NAME, False), (NAME, True)]


def test_an_early_refusal_is_explained_as_any_other(hub):
    with hub():
        ask_early(NAME, "v2")
        with pytest.raises(StartupError, match="has no branch, tag or commit 'v2'"):
            served("v2")
