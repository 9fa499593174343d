"""A package behind the HTTP routes, from a folder and from a hub."""

import os
import subprocess

import pytest

from tests.support.apps import hosting
from tests.support.drafts import always_draft
from tests.support.hubs import REVISION, hub_of
from tests.support.packages import RELEASED, digest_of, files_of
from tests.support.servers import TAILRACE, serving

PACKAGE = RELEASED / "v1-experts"
ASKED = {"prompt": "abc", "max_tokens": 9, "ignore_eos": True, "seed": 1}


def paths(server):
    rows = server.runtime()["activation_paths"]
    return {(r["phase"], r["path"]): (r["captures"], r["replays"], r["eager"]) for r in rows}


@pytest.mark.parametrize(
    ("mode", "graphs", "expected"),
    [
        ("auto", "auto", {("decode", "a8"): (4, 8, 0), ("mixed", "a8"): (0, 0, 1)}),
        ("a16", "auto", {("decode", "a16"): (4, 8, 0), ("mixed", "a16"): (0, 0, 1)}),
        ("a8", "off", {("decode", "a8"): (0, 0, 8), ("mixed", "a8"): (0, 0, 1)}),
        (
            "split",
            "auto",
            {("decode", "a8"): (4, 8, 0), ("mixed", "a16"): (0, 0, 1), ("mixed", "a8"): (0, 0, 1)},
        ),
    ],
)
def test_runtime_counts_the_path_that_each_phase_took(mode, graphs, expected):
    settings = {"package_activations": mode, "graphs": graphs, "max_num_seqs": 2}
    with hosting(PACKAGE, **settings) as (_, server):
        assert not any(replays or eager for _, replays, eager in paths(server).values())
        server.http.post("/v1/completions", json=ASKED).raise_for_status()
        assert paths(server) == expected
        runtime = server.runtime()
    assert runtime["package"] == {"digest": digest_of(PACKAGE), "pinned": False, "bits": 4}
    assert runtime["settings"]["weights"]["value"] == "trellis4"
    assert runtime["settings"]["deterministic"]["value"] == (mode != "split")


def test_under_split_drafts_are_made_and_verified_in_a8(trained, packed):
    settings = {"speculate": "draft", "draft_model": str(draft := packed(trained, 3))}
    with hosting(packed(trained), package_activations="split", **settings) as (state, server):
        always_draft(state.model.engine.scheduler, 3)
        server.http.post("/v1/completions", json=ASKED).raise_for_status()
        replayed = {place for place, (_, replays, _) in paths(server).items() if replays}
        assert server.runtime()["draft_package"]["digest"] == digest_of(draft)
    assert replayed - {("decode", "a8")} == {
        (phase, "a8") for phase in ("verify", "draft_first", "draft_next")
    }


def test_a_plain_model_has_no_package_and_no_paths(tiny):
    with hosting(tiny()) as (_, server):
        server.http.post("/v1/completions", json=ASKED).raise_for_status()
        assert (server.runtime()["package"], paths(server)) == (None, {})


def test_a_package_in_the_hubs_cache_of_links_is_served_offline(tmp_path, monkeypatch):
    cached = tmp_path / "hub" / "models--someone--packed"
    (snapshot := cached / "snapshots" / REVISION).mkdir(parents=True)
    for path in PACKAGE.iterdir():
        (snapshot / path.name).symlink_to(path)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(REVISION)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with hosting("someone/packed") as (state, server):
        assert server.runtime()["package"]["digest"] == digest_of(PACKAGE)
        assert state.model.checkpoint.location.is_relative_to(tmp_path)


def test_a_package_on_a_hub_is_served_by_name_and_later_without_the_hub(tmp_path):
    files, digest = (
        files_of(PACKAGE) | {".gitattributes": b"*", "README.md": b"Hi"},
        digest_of(PACKAGE),
    )
    with hosting(PACKAGE) as (_, server):
        expected = server.http.post("/v1/completions", json=ASKED).json()["choices"]

    def assert_served():
        with serving("someone/packed", "--package-digest", digest, env=env) as server:
            assert server.http.post("/v1/completions", json=ASKED).json()["choices"] == expected
            assert server.runtime()["package"]["pinned"]
            assert f"{digest} (pinned; activations a8)" in server.log.read_text()

    with hub_of("someone/packed", files) as (address, fetched):
        env = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        env |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        command = [TAILRACE, "serve", "someone/packed", "--port", "0", "--package-digest", "0" * 64]
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
        assert f"digest is {digest}, not the pinned" in done.stderr
        assert not any(name.endswith(".safetensors") for name in fetched)
        assert_served()
    (folder,) = {path.parent for path in tmp_path.rglob("packed-*.safetensors")}
    assert (folder / ".cache").is_dir()
    assert not any(path.is_symlink() for path in folder.iterdir())
    assert_served()
