"""A QSRT package behind the routes and the commands, from a folder and from a hub."""

import json
import os
import re
import shutil

import pytest

from tailrace import StartupError
from tailrace.engine.loading.checkpoint import Checkpoint
from tests.engine.loading.test_hub import NAME, hub, served  # noqa: F401 (a fixture)
from tests.packages.test_doctor import doctor, failure
from tests.packages.test_serving import ASKED, paths
from tests.support.apps import hosting
from tests.support.drafts import always_draft
from tests.support.hubs import REVISION, files_of, hub_of
from tests.support.packages import flip, refusal, run
from tests.support.qsrt_packages import (
    CONFIG,
    SHARED,
    digest_of,
    edited,
    layer_file,
    needs_shared,
    seal,
    write_package,
)
from tests.support.servers import serving


@pytest.mark.parametrize(
    ("runtime", "mode", "prompts", "steps"),
    [
        ("w4a8", "auto", ["a8"], "a8"),
        ("w4a16", "auto", ["a16"], "a16"),
        (None, "auto", ["a8"], "a8"),
        ("w4a8", "a16", ["a16"], "a16"),
        ("w4a16", "split", ["a16", "a8"], "a8"),
    ],
)
def test_auto_takes_the_packages_runtime_and_each_phase_shows_its_path(
    tmp_path, runtime, mode, prompts, steps
):
    package = write_package(tmp_path, runtime=runtime)
    with hosting(package, package_activations=mode, max_num_seqs=2) as (_, server):
        server.http.post("/v1/completions", json=ASKED).raise_for_status()
        taken, report = paths(server), server.runtime()
    assert taken == {("decode", steps): (4, 8, 0)} | {("mixed", p): (0, 0, 1) for p in prompts}
    facts = {"bits": 3, "format": "qsrt_atoms_v1", "runtime": runtime}
    assert report["package"] == {"digest": digest_of(package), "pinned": False, **facts}
    settings = report["settings"]
    assert settings["weights"]["value"] == "qsrt3"
    assert settings["deterministic"]["value"] == (mode != "split")
    reason = settings["package_activations"]["reason"]
    assert (f"runtime is {runtime}" in reason) == (mode == "auto" and runtime is not None)


def test_the_mtp_layers_experts_are_replayed_in_graphs(qsrt_package):
    with hosting(qsrt_package, speculate="mtp", max_num_seqs=2) as (state, server):
        always_draft(state.model.engine.scheduler, 3)
        server.http.post("/v1/completions", json=ASKED).raise_for_status()
        replayed = {place for place, (_, replays, _) in paths(server).items() if replays}
    assert replayed - {("decode", "a8")} == {
        (phase, "a8") for phase in ("verify", "draft_first", "draft_next")
    }


def test_the_command_serves_it_by_its_name_on_a_hub(qsrt_package, tmp_path):
    files, digest = files_of(qsrt_package), digest_of(qsrt_package)
    with hosting(qsrt_package) as (_, server):
        expected = server.http.post("/v1/completions", json=ASKED).json()["choices"]
    with hub_of(NAME, files | {".gitattributes": b"*"}) as (address, fetched):
        env = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        env |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        with serving(NAME, "--package-digest", digest, env=env) as server:
            assert server.http.post("/v1/completions", json=ASKED).json()["choices"] == expected
            assert f"{digest} (pinned; activations a8)" in server.log.read_text()
    assert {files[name] for name in fetched} == set(files.values())  # Equal files share a blob.
    snapshot = next(tmp_path.rglob(REVISION))
    assert files_of(snapshot) == files
    assert run("verify", snapshot).stdout == digest + "\n"


def test_once_fetched_it_starts_without_the_hub(hub, qsrt_package):  # noqa: F811
    with hub(files_of(qsrt_package)):
        served()
    assert served().package.digest == digest_of(qsrt_package)


def test_a_commit_without_its_weights_gives_way_to_the_one_served(hub, qsrt_package):  # noqa: F811
    with hub(files_of(qsrt_package)):
        snapshot = served().location
    weights = shutil.ignore_patterns("*.safetensors")
    newer = shutil.copytree(snapshot, snapshot.with_name("b" * 40), symlinks=True, ignore=weights)
    (snapshot.parents[1] / "refs/main").write_text(newer.name)
    assert served().commit == REVISION


def test_deleting_what_the_error_names_mends_a_damaged_download(hub, qsrt_package):  # noqa: F811
    with hub(files_of(qsrt_package)):
        flip(served().location / layer_file(2), -1)
        with pytest.raises(StartupError, match="it has changed") as raised:
            served()
        os.unlink(re.search(r"delete (\S+),", str(raised.value))[1])
        assert served().package.digest == digest_of(qsrt_package)


@pytest.mark.parametrize("extra", ["notes.txt", "special_tokens_map.json"])
def test_an_unlisted_file_on_the_hub_is_refused_before_weights_are_fetched(
    hub,  # noqa: F811
    qsrt_package,
    extra,
):
    with (
        hub(files_of(qsrt_package) | {extra: b"{ }"}) as fetched,
        pytest.raises(StartupError, match=f"{extra}: it is on the hub, but not listed"),
    ):
        served()
    assert not any(name.endswith(".safetensors") for name in fetched)


def test_another_digest_or_format_is_refused_before_weights_are_fetched(hub, tmp_path):  # noqa: F811
    with edited((package := write_package(tmp_path / "package")) / CONFIG) as config:
        config["quantization_config"]["qsrt"]["storage_format"] = "qsrt_atoms_v2"
    seal(package)
    with hub(files_of(package)) as fetched:
        with pytest.raises(StartupError, match="not the pinned"):
            Checkpoint(NAME, digest="0" * 64)
        with pytest.raises(StartupError, match="qsrt_atoms_v2"):
            Checkpoint(NAME)
    assert not any(name.endswith(".safetensors") for name in fetched)


def test_doctor_checks_the_seal_the_model_and_its_ranks(qsrt_package, tmp_path):
    package, digest = shutil.copytree(qsrt_package, tmp_path / "copy"), digest_of(qsrt_package)
    found = doctor(package, "--package-digest", digest, "--speculate", "mtp")
    assert found["package"] == f"ok {digest} is intact, and pinned"
    assert found["model"].startswith("ok glm_moe_dsa")
    assert found["memory"].startswith("ok weights of ")
    assert "add --expert-parallel 4" in failure(doctor(package, "--tensor-parallel", 4))
    flip(package / layer_file(3), -1)
    assert failure(doctor(package)).startswith(f"package: FAIL {package / layer_file(3)}: it has")


def test_fidelity_finds_a16_exact_and_a8_near(qsrt_package, qsrt_decoded, tmp_path):
    (text := tmp_path / "text.txt").write_text("A few words, of which none is repeated. " * 3)
    command = "fidelity", qsrt_decoded, qsrt_package, "--text", text, "--json"
    a16, auto = (
        json.loads(run(*command, "--package-activations", path).stdout) for path in ("a16", "auto")
    )
    assert a16["mean_kl"] < 1e-6 < auto["mean_kl"] < 0.01
    stored = sum(path.stat().st_size for path in qsrt_package.glob("*.safetensors"))
    described = {"weights": "qsrt3", "activations": "a8", "stored_bytes": stored}
    assert auto["candidate"].items() >= (described | {"digest": digest_of(qsrt_package)}).items()


def test_pack_refuses_it_and_writes_nothing(qsrt_package, tmp_path):
    message = refusal("pack", qsrt_package, tmp_path / "out")
    assert "is already a package; pack the original model" in message
    assert not (tmp_path / "out").exists()


@needs_shared
def test_the_package_from_qsrts_own_packer_is_verified():
    assert run("verify", SHARED / "package").stdout == digest_of(SHARED / "package") + "\n"
