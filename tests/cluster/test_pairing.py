"""Which workers pair, and over which transceiver."""

import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tailrace.engine.loading.checkpoint import Checkpoint
from tests.support.clusters import (
    ENV,
    PATIENT_ROUTER,
    TEXT,
    answer,
    router,
    server,
    states,
    together,
    transfers,
    worker,
)
from tests.support.faults import FAULTY, expect_deaf
from tests.support.servers import TAILRACE, wait_for


def shadowing(folder, source):
    folder.mkdir(exist_ok=True)
    (folder / "nixl.py").write_text(source)
    return {"PYTHONPATH": str(folder)}


@pytest.fixture(scope="module")
def no_nixl(tmp_path_factory):
    return shadowing(tmp_path_factory.mktemp("bare"), "raise ModuleNotFoundError(name='nixl')")


@pytest.fixture(scope="module")
def pairs(tiny, no_nixl, tmp_path_factory):
    """For each family, the router's account of every prefill worker with every decode worker."""
    (deaf := tmp_path_factory.mktemp("deaf") / "sitecustomize.py").write_text(
        "import nixl\nnixl.nixl_agent.get_new_notifs = lambda _: {}"
    )
    kinds = {
        "auto": ("auto", {}),
        "http": ("http", {}),
        "nixl": ("nixl", {}),
        "bare": ("auto", no_nixl),
        "deaf": ("auto", {"PYTHONPATH": str(deaf.parent)}),  # It opens NIXL, and serves no read.
    }
    deployments = {
        "deepseek-v3": (["auto", "http", "bare", "deaf"], ["auto", "nixl", "bare"]),
        "llama": (["auto", "nixl"], ["auto"]),
    }
    found = {}
    for family, (prefills, decodes) in deployments.items():
        workers = [*(("prefill", k) for k in prefills), *(("decode", k) for k in decodes)]
        flags = "--graphs", "off", "--kv-transceiver"
        programs = {"prefill": (TAILRACE,), "decode": FAULTY}
        launches = (
            worker(tiny(family), r, *flags, kinds[k][0], env=kinds[k][1], program=programs[r])
            for r, k in workers
        )
        with together(*launches) as started:
            by_url = {w.url: (kind, w) for w, (_, kind) in zip(started, workers, strict=True)}
            sides = started[: len(prefills)], started[len(prefills) :]
            for decode in sides[1]:
                expect_deaf(decode, *(w for kind, w in by_url.values() if kind == "deaf"))
            with router(*sides) as gateway:
                for pair in gateway.runtime()["cluster"]["pairs"]:
                    (p, prefill), (d, decode) = by_url[pair["prefill"]], by_url[pair["decode"]]
                    own = {"transceiver": pair["transceiver"], "reason": pair["reason"]}
                    assert {"peer": prefill.url, **own} in decode.runtime()["cluster"]["pairs"]
                    found[family, p, d] = pair["transceiver"], pair["reason"]
            for (role, kind), process in zip(workers, started, strict=True):
                found[family, role, kind] = process.runtime()["settings"]["kv_transceiver"]
    return found


PREFERS, MISSING = "the deepseek_v3 family prefers", "worker, NIXL is not installed"


@pytest.mark.parametrize(
    ("family", "prefill", "decode", "transceiver", "reason"),
    [
        ("deepseek-v3", "auto", "auto", "nixl", f"{PREFERS} it"),
        ("deepseek-v3", "bare", "auto", "http", f"{PREFERS} nixl, but on the prefill {MISSING}"),
        ("deepseek-v3", "auto", "bare", "http", f"{PREFERS} nixl, but on the decode {MISSING}"),
        ("deepseek-v3", "deaf", "auto", "http", "a trial transfer failed"),
        ("deepseek-v3", "http", "auto", "http", "set on the prefill worker"),
        ("deepseek-v3", "auto", "nixl", "nixl", "set on the decode worker"),
        ("deepseek-v3", "http", "nixl", None, "http on the prefill worker but nixl on the decode"),
        ("deepseek-v3", "bare", "nixl", None, f"nixl can't work: on the prefill {MISSING}"),
        ("deepseek-v3", "deaf", "nixl", None, "nixl can't work: on the decode worker, a trial"),
        ("llama", "auto", "auto", "http", "the llama family has no preference"),
        ("llama", "nixl", "auto", "nixl", "set on the prefill worker"),
    ],
)
def test_the_resolution_rule(pairs, family, prefill, decode, transceiver, reason):
    chosen, why = pairs[family, prefill, decode]
    assert chosen == transceiver
    assert reason in why


def test_a_workers_settings_show_its_choice(pairs):
    explicit, bare = (
        pairs["deepseek-v3", "prefill", "http"],
        pairs["deepseek-v3", "prefill", "bare"],
    )
    assert explicit == {"value": "http", "reason": "set by --kv-transceiver"}
    assert (bare["value"], MISSING in bare["reason"]) == ("http", True)
    assert pairs["deepseek-v3", "decode", "nixl"]["value"] == "nixl"


@pytest.mark.parametrize("kind", ["deepseek-v3", "deepseek-v32", "glm4-moe", "glm5", "mixtral"])
def test_the_families_that_prefer_nixl(tiny, kind):
    assert Checkpoint(str(tiny(kind))).spec.transceiver == (None if kind == "mixtral" else "nixl")


def test_a_failed_trial_is_repeated(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"""
import os, nixl
right = nixl.nixl_agent.get_new_notifs
nixl.nixl_agent.get_new_notifs = lambda a: os.path.exists({str(tmp_path / "well")!r}) and right(a)
""")
    # Both are FAULTY, since their transfer buffers must have the same size.
    prefill = worker(tiny(), "prefill", env={"PYTHONPATH": str(tmp_path)}, program=FAULTY)
    decode = worker(tiny(), "decode", "--kv-transceiver", "nixl", program=FAULTY)
    with together(prefill, decode) as started:
        prefill, decode = started
        expect_deaf(decode, prefill)
        error = routing_fails(prefill, decode)
        assert "nixl can't work: on the decode worker, a trial transfer failed" in error
        expect_deaf(decode)
        (tmp_path / "well").touch()
        with socket.create_server(("127.0.0.1", 0)) as free:
            later = f"127.0.0.1:{free.getsockname()[1]}"  # So that the router does not give up.
        with router([prefill, later], [decode]) as gateway:
            wait_for(lambda: all(map(paired_by_nixl, (gateway, decode))))
            answer(gateway, {"prompt": TEXT})
        assert transfers(decode)["finished"] == 1


def paired_by_nixl(process):
    return any(pair["transceiver"] == "nixl" for pair in process.runtime()["cluster"]["pairs"])


def fails(*words, env):
    ran = subprocess.run([TAILRACE, *words], env=env, capture_output=True, text=True, timeout=120)
    assert ran.returncode == 1
    return ran.stderr + ran.stdout


def routing_fails(prefill, decode, env=ENV):
    flags = "--prefill", prefill.url, "--decode", decode.url, "--port=0", PATIENT_ROUTER
    return fails("route", *flags, env=env)


def test_an_explicit_value_that_cannot_work_fails_at_start(tiny, no_nixl):
    for command in ("serve", "doctor"):
        flags = "--role", "decode", "--kv-transceiver", "nixl", "--port", "0"
        error = fails(command, tiny(), *flags, env=ENV | no_nixl)
        assert "--kv-transceiver nixl can't work" in error
        assert "NIXL is not installed" in error


def test_a_server_with_no_role_never_imports_nixl(tiny, tmp_path):
    env = shadowing(tmp_path / "watched", f"open({str(tmp_path / 'imported')!r}, 'w')")
    with server(tiny("deepseek-v3"), "--kv-transceiver", "nixl", env=env) as plain:
        plain.assert_unharmed()
        assert plain.runtime()["cluster"] is None
        assert plain.http.post("/internal").status_code == 404
        assert "nixl" not in Path(f"/proc/{plain.process.pid}/maps").read_text()
        assert not (tmp_path / "imported").exists()
        error = routing_fails(plain, plain)
        assert f"--prefill {plain.url} is unfit: it was started without --role" in error


def test_workers_that_differ_do_not_pair(tiny, tmp_path):
    tuned = shutil.copytree(tiny(), tmp_path / "tuned")
    tensors = load_file(tuned / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][50, 30] += 0.01
    save_file(tensors, tuned / "model.safetensors", metadata={"format": "pt"})
    differences = {
        "weights hash": (tuned,),
        "weight format is int8, but the decode worker has float32": (tiny(), "--weights", "int8"),
        "--kv-cache-dtype is int8, but the decode": (tiny(), "--kv-cache-dtype", "int8"),
        "draft model": (tiny(), "--speculate", "draft", "--draft-model", tuned),
        "--tensor-parallel is 2": (tiny(), "--tensor-parallel", "2"),
    }
    odd = (worker(model, "prefill", *flags) for model, *flags in differences.values())
    short = worker(tiny(), "prefill", "--max-model-len", "128")
    with together(worker(tiny(), "decode"), worker(tuned, "decode"), short, *odd) as started:
        decode, other, short, *odd = started
        error = routing_fails(odd[0], decode)
        assert f"{decode.url} can't pair with {odd[0].url}" in error
        error = routing_fails(other, decode)
        assert "is unfit: it is a decode worker" in error
        wrong = ENV | {"TAILRACE_CLUSTER_SECRET": "another"}
        error = routing_fails(short, decode, wrong)
        assert "it has another cluster secret" in error

        with router([*odd, short], [decode]) as gateway:
            *refused, fit = gateway.runtime()["cluster"]["pairs"]
            for pair, cause in zip(refused, differences, strict=True):
                assert (pair["transceiver"], cause in pair["reason"]) == (None, True)
            assert fit["transceiver"] == "http"
            for length, outcome in ((100, "finished"), (200, "failed")):  # Too long for `short`.
                body = {"prompt": f"{length} {TEXT[:length]}", "seed": 1}
                assert answer(gateway, body) == answer(decode, body)
                assert transfers(decode)[outcome] == 1
        assert "Cause: the prompt has" in decode.log.read_text()
        assert not any(process.runtime()["tokens"]["prompt"] for process in odd)

        with router([short, odd[0]], [decode, other]) as gateway:
            wait_for(lambda: sorted(states(gateway)[2:]) == ["ready", "unfit"])
            assert "but another decode worker has" in gateway.log.read_text()
