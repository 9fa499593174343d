"""`tailrace pack`: what it writes, what it refuses, and how it resumes."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

from tailrace import Engine, StartupError
from tailrace.engine import pack as packing
from tailrace.engine.packages.writer import PackageWriter
from tests.support.checkpoints import copy_of
from tests.support.deepseek_v4 import save_published
from tests.support.packages import MARKER, digest_of, files_of, pack_into, refusal, run

KILLED_IN_LAYER_2 = """
import os, signal, sys
from tailrace.engine import pack
from tailrace.service.cli.main import main

def save_and_die(tensors, path, save=pack.save_file):
    save(tensors, path)
    if any(".layers.2." in name for name in tensors):
        os.truncate(path, 1000)
        os.kill(os.getpid(), signal.SIGKILL)

pack.save_file = save_and_die
main(sys.argv[1:])
"""


class Stopped(BaseException):
    pass


def stop_at(share):
    def progress(done):
        if done >= share:
            raise Stopped

    return progress


@pytest.fixture
def half(tiny, tmp_path):
    with pytest.raises(Stopped):
        pack_into(tiny(), tmp_path / "half", progress=stop_at(0.6))
    return tmp_path / "half"


@pytest.fixture
def encoded(monkeypatch):
    """The names of the MLPs that are searched from now on."""
    names, encode = [], packing.encode_mlp
    monkeypatch.setattr(packing, "encode_mlp", lambda s, *m: names.append(s.name) or encode(s, *m))
    return names


def test_it_prints_only_the_digest_and_shows_progress(tiny, packed, tmp_path):
    out = tmp_path / "mön dossier" / "a b"
    result = run("pack", tiny(), out, "--bits", "3", "--threads", "1")
    assert (result.exit_code, result.stdout) == (0, digest_of(out) + "\n")
    assert "Packing 100%" in result.stderr
    assert files_of(out) == files_of(packed(tiny(), 3)) != files_of(packed(tiny(), 4))
    assert not (out / ".cache").exists()
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    assert subprocess.run(["sha256sum", "--status", "-c", MARKER], cwd=out).returncode == 0


def test_a_pack_that_is_killed_is_not_loadable_and_resumes(trained, packed, tmp_path, encoded):
    whole, out = files_of(packed(trained)), tmp_path / "out"
    command = [sys.executable, "-c", KILLED_IN_LAYER_2, "pack", trained, out]
    assert subprocess.run(command, capture_output=True).returncode == -signal.SIGKILL
    assert (out / "packed-layer-1.safetensors").exists()
    with pytest.raises(StartupError, match="the package is unfinished; run the same"):
        Engine(out)
    encoded.clear()
    assert run("pack", trained, out).stdout == digest_of(packed(trained)) + "\n"
    assert {name.split(".")[2] for name in encoded} == {"2", "3"}
    assert files_of(out) == whole


def test_no_point_at_which_it_stops_leaves_a_loadable_part(tiny, packed, tmp_path, monkeypatch):
    """It stops before each of its renames in turn, which are all that change the folder."""
    model, whole, replace = tiny("gpt2"), files_of(packed(tiny("gpt2"))), os.replace
    for allowed in range(100):
        out, left = tmp_path / str(allowed), iter(range(allowed))

        def replace_or_stop(*given, left=left):
            if next(left, None) is None:
                raise Stopped
            replace(*given)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace_or_stop)
            try:
                pack_into(model, out)
                break
            except Stopped:
                pass
        assert str(out) in refusal("verify", out)
        with pytest.raises(StartupError):
            Engine(out)
        assert files_of(pack_into(model, out)) == whole
    assert len(whole) < allowed < 99


def test_a_part_that_was_damaged_meanwhile_is_made_again(tiny, packed, half, encoded):
    whole = files_of(packed(tiny()))
    os.truncate(half / "packed-layer-0.safetensors", 10)
    encoded.clear()
    assert files_of(pack_into(tiny(), half)) == whole
    assert len(encoded) == 2


def test_it_does_not_resume_another_job(tiny, half, tmp_path):
    before = files_of(half)
    retrained = shutil.copytree(tiny(), tmp_path / "retrained")
    weights = retrained / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    shutil.copystat(tiny() / weights.name, weights)
    for model, bits in ((tiny(), "3"), (tiny("gpt2"), "4"), (retrained, "4")):
        assert "other weights, another config or other --bits" in refusal(
            "pack", model, half, "--bits", bits
        )
    assert files_of(half) == before


def test_it_overwrites_nothing(tiny, packed, tmp_path):
    model, package = copy_of(tiny(), tmp_path / "model"), packed(tiny())
    before = files_of(model), files_of(package)
    assert "already holds other files" in refusal("pack", model, model)
    assert "is a file; name a new or empty folder" in refusal("pack", model, model / "config.json")
    assert "already holds a finished package" in refusal("pack", model, package)
    assert "already a package; pack the original" in refusal("pack", package, tmp_path / "again")
    assert "OUT is empty" in refusal("pack", model, "")
    assert (files_of(model), files_of(package)) == before


def test_two_packs_cannot_share_a_folder(tiny, half):
    with PackageWriter(half).claimed():
        assert "another `tailrace pack` is writing" in refusal("pack", tiny(), half)


def test_a_stray_file_is_named_before_the_seal(tiny, half):
    (half / "notes.txt").touch()
    assert "notes.txt is no part of the package" in run("pack", tiny(), half).stderr
    assert not (half / MARKER).exists()


def test_a_full_disk_is_reported_and_can_be_resumed(tiny, packed, half, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(packing, "save_file", lambda *_: os.write(os.open("/dev/full", 1), b"x"))
        assert "No space left on device; once that is mended" in run("pack", tiny(), half).stderr
    assert files_of(pack_into(tiny(), half)) == files_of(packed(tiny()))


def test_a_model_that_could_not_be_served_is_not_sealed(tiny, tmp_path):
    model, out = copy_of(tiny(), tmp_path / "model"), tmp_path / "out"
    tensors = {name: t.clone() for name, t in load_file(model / "model.safetensors").items()}
    tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = float("inf")
    save_file(tensors, model / "model.safetensors")
    assert "up_proj.weight in" in run("pack", model, out).stderr
    assert not (out / MARKER).exists()
    (model / "additional_chat_templates").mkdir()
    assert "a package can't hold" in refusal("pack", model, tmp_path / "other")
    (model / "chat_template.jinja").write_text("{% if %}")
    assert "chat_template.jinja, line 1" in refusal("pack", model, tmp_path / "other")
    (model / "tokenizer.json").unlink()
    assert "tokenizer.json is missing" in refusal("pack", model, tmp_path / "other")


async def test_weights_of_zero_are_packed(tiny, tmp_path):
    model = copy_of(tiny(), tmp_path / "model")
    tensors = {name: t.clone() for name, t in load_file(model / "model.safetensors").items()}
    for name in ("0.mlp.down_proj", "1.mlp.gate_proj", "1.mlp.up_proj", "1.self_attn.v_proj"):
        tensors[f"model.layers.{name}.weight"].zero_()
    save_file(tensors, model / "model.safetensors")
    with Engine(pack_into(model, tmp_path / "out")) as engine:
        assert len([c async for c in engine.generate("a", max_tokens=3, ignore_eos=True)]) == 3


def test_deepseek_v4_is_refused_with_advice_that_fits_its_format(tiny, shared_folders, tmp_path):
    published = shared_folders.get("published-v4", save_published)
    for model, advice in ((tiny("deepseek-v4"), "with --weights int8"), (published, "as it is")):
        assert f"can't hold; serve it {advice}" in refusal("pack", model, tmp_path / "out")
