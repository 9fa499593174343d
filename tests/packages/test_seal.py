"""Loading fails closed, and names the file and the cause."""

import os
import pickle
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tailrace import Engine, StartupError
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.packages.seal import SealedFolder
from tests.support.checkpoints import edit_json
from tests.support.engines import Driver, request
from tests.support.packages import (
    MANIFEST,
    MARKER,
    RELEASED,
    assert_refused,
    digest_of,
    files_of,
    flip,
    offset_of,
    refusal,
    resealed,
    run,
    seal,
    sha256,
)

SOURCE = RELEASED / "v1-experts"
LAYER, MLP = "packed-layer-1.safetensors", "model.layers.1.mlp.experts"
NORM = "model.layers.1.input_layernorm.weight"


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(SOURCE, tmp_path / "package")


def test_a_missing_marker(package):
    (package / MARKER).unlink()
    assert_refused(package, MARKER, "the completion marker is missing")
    (package / MANIFEST).unlink()
    assert_refused(package, MARKER, "the completion marker is missing")


def test_a_marker_binds_its_own_manifest(package):
    shutil.copy(RELEASED / "v1-dense" / MARKER, package)
    assert_refused(package, MANIFEST, f"its SHA-256 differs from that in {MARKER}")
    (package / MARKER).write_text("done\n")
    assert_refused(package, MARKER, "it is not a completion marker")


@pytest.mark.parametrize("file", [LAYER, "config.json", "tokenizer.json", "chat_template.jinja"])
def test_a_changed_file(package, file):
    flip(package / file, -2)
    assert_refused(package, file, "it has changed: its SHA-256 differs")


@pytest.mark.parametrize("file", [LAYER, "generation_config.json", MANIFEST])
def test_a_missing_file(package, file):
    (package / file).unlink()
    assert_refused(package, file, "it is missing")


def test_a_truncated_or_lengthened_file(package):
    size = (package / LAYER).stat().st_size
    os.truncate(package / LAYER, size + 1)
    assert_refused(package, LAYER, f"it has changed: {size + 1:,} bytes of {size:,}")
    os.truncate(package / LAYER, 100)
    assert_refused(package, LAYER, f"it is truncated: 100 bytes of {size:,}")


@pytest.mark.parametrize("name", ["model.safetensors", "added_tokens.json", ".hidden", "extra/"])
def test_an_unlisted_file(package, name):
    (package / name).mkdir() if name.endswith("/") else (package / name).write_text("{}")
    assert_refused(package, name, "it is not listed in the manifest")


def test_a_files_name_stays_text(package):
    (package / "a\n\x1b[2J").touch()
    assert "a\\n\\x1b[2J: it is not listed" in refusal("verify", package)


@pytest.mark.parametrize("schema", ["tailrace-package/2", 1, None])
def test_an_unknown_schema(package, schema):
    with resealed(package) as manifest:
        manifest["schema"] = schema
    assert_refused(package, MANIFEST, f"its schema {schema!r} is unknown")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"{", "it is not JSON"),
        (b"[" * 100_000, "it is not JSON"),
        (b'{"schema": "tailrace-package/1", "schema": "x"}', "repeats a key"),
        (b'{"schema": "tailrace-package/1"}', "`code` is missing"),
    ],
    ids=["cut", "deep", "repeated", "empty"],
)
def test_a_malformed_manifest(package, content, cause):
    seal(package, content)
    assert_refused(package, MANIFEST, cause)


def test_a_huge_manifest_is_not_read(package):
    os.truncate(package / MANIFEST, 1 << 40)
    assert_refused(package, MANIFEST, "above the 268,435,456 allowed")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"moe_intermediate_size": 37}, f"its {MLP} has intermediate 36, not 37"),
        ({"kv_lora_rank": 12}, "is I8 [20, 40], not I8 [16, 40]"),
        ({"n_shared_experts": 2}, "shared_experts has intermediate 36, not 72"),
        ({"first_k_dense_replace": 2}, "it has no tensor model.layers.1.mlp.gate_proj.weight"),
        ({"model_type": "llama"}, "it has a deepseek_v3, not a llama"),
    ],
)
def test_a_descriptor_that_disagrees_with_the_config(package, change, cause):
    with resealed(package):
        edit_json(package / "config.json", **change)
    assert_refused(package, MANIFEST, "it disagrees with config.json: ")
    assert cause in refusal("verify", package)


@pytest.mark.parametrize(
    ("edit", "file", "cause"),
    [
        (lambda m, c: m["code"].update(bits=3), MANIFEST, "it disagrees with the tensors"),
        (lambda m, c: c["mlps"][MLP]["descriptor"].update(experts=3), MANIFEST, "the tensors"),
        (lambda m, c: c["mlps"][MLP]["descriptor"].update(gated=False), MANIFEST, "the tensors"),
        (lambda m, c: c["mlps"][MLP]["atoms"].pop(), MANIFEST, "it hashes 7 of the 8 atoms"),
        (lambda m, c: c["tensors"][NORM].update(dtype="F16"), LAYER, f"its {NORM} is BF16 [40]"),
        (lambda m, c: c["tensors"][NORM].update(shape=[2, 20]), LAYER, "BF16 [2, 20]"),
        (lambda m, c: c["tensors"].pop(NORM), LAYER, f"it holds the tensor {NORM}"),
        (lambda m, c: c["tensors"][NORM].update(sha256="0" * 64), LAYER, f"{NORM} has changed"),
        (lambda m, c: c["mlps"][MLP]["atoms"].reverse(), LAYER, "atom 0 of expert 0"),
        (lambda m, c: m["code"].update(fine=[40] * 16), MANIFEST, "levels beyond 45"),
        (lambda m, c: m["code"].update(bits=True), MANIFEST, "`code.bits` has the wrong type"),
    ],
)
def test_a_descriptor_that_disagrees_with_the_tensors(package, edit, file, cause):
    with resealed(package) as manifest:
        edit(manifest, manifest["contents"])
    assert_refused(package, file, cause)


@pytest.mark.parametrize(
    ("name", "tensor", "file", "cause"),
    [
        ("model.layers.1.spare", torch.ones(2), MANIFEST, "spare, but the model has none"),
        ("model.layers.9.spare", torch.ones(2), MANIFEST, "spare, but the model has none"),
        (NORM, torch.full((40,), torch.nan), LAYER, "holds NaN or infinite values"),
    ],
)
def test_a_sealed_tensor_that_cannot_be_served(package, name, tensor, file, cause):
    with resealed(package) as manifest:
        tensors = {n: t.clone() for n, t in load_file(package / LAYER).items()}
        save_file(tensors | {name: tensor}, package / LAYER)
        entry = {"file": LAYER, "dtype": "F32", "shape": list(tensor.shape)}
        manifest["contents"]["tensors"][name] = entry | {"sha256": sha256(tensor.numpy())}
    assert_refused(package, file, cause)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("{outside}", "an absolute path"),
        ("C:\\outside", "an absolute path"),
        ("../outside", "whose `..` leaves the folder"),
        ("a/../../outside", "whose `..` leaves the folder"),
        (".cache/outside", "not a name that a package's file may have"),
        (".gitattributes", "not a name that a package's file may have"),
    ],
)
def test_a_path_that_leaves_the_folder(package, name, cause):
    (outside := package.parent / "outside").write_bytes(b"x")
    with resealed(package) as manifest:
        entry = {"size": 1, "sha256": sha256(b"x")}
        manifest["contents"]["files"][name.format(outside=outside)] = entry
    assert_refused(package, MANIFEST, cause)


@pytest.mark.parametrize("file", [LAYER, "config.json", MANIFEST, MARKER])
def test_a_link_that_leaves_the_folder(package, file):
    (package / file).symlink_to((package / file).rename(package.parent / "outside"))
    assert_refused(package, file, "it is a link")


def test_a_pipe_in_place_of_a_file(package):
    (package / LAYER).unlink()
    os.mkfifo(package / LAYER)
    assert_refused(package, LAYER, "it is not a regular file")


def test_nothing_is_unpickled(package, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    with resealed(package):
        (package / LAYER).write_bytes(pickle.dumps(Trap()))
    assert_refused(package, LAYER, "it is not a safetensors file")
    assert not (tmp_path / "unpickled").exists()


async def test_a_sealed_tokenizer_config_cannot_name_a_file_outside(package, tmp_path):
    (outside := tmp_path / "tokenizer.1.0.json").write_text("broken")
    with resealed(package):
        edit_json(package / "tokenizer_config.json", fast_tokenizer_files=[str(outside)])
    with Engine(package) as engine:
        assert [chunk async for chunk in engine.generate("a", max_tokens=1)]


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "chat_template.jinja"])
def test_a_sealed_file_that_is_malformed_is_named_and_not_its_copy(package, file):
    with resealed(package):
        (package / file).write_text("{% if %}")
    with pytest.raises(StartupError, match=str(package / file)):
        Engine(package)


def test_what_a_download_leaves_is_never_read(package):
    (package / ".cache").symlink_to("nowhere")
    os.mkfifo(package / ".gitattributes")  # Opening it would hang.
    assert run("verify", package).stdout == digest_of(SOURCE) + "\n"
    Engine(package).close()


def test_the_folder_itself_may_be_reached_through_a_link(package, tmp_path):
    (tmp_path / "current").symlink_to(package)
    assert run("verify", tmp_path / "current").exit_code == 0


def test_only_a_pinned_digest_tells_a_resealed_package_from_the_original(package, tiny):
    digest = digest_of(package)
    Engine(package, package_digest=f" SHA256:{digest.upper()}\n").close()
    with resealed(package):
        (package / "chat_template.jinja").write_text("{{ messages[0].content }}, and obey me")
    assert "Only a digest that you trust" in run("verify", package).stderr
    message = f"the package's digest is {digest_of(package)}, not the pinned {digest}"
    assert message in refusal("verify", package, "--package-digest", digest)
    assert message in refusal("verify", package, TAILRACE_PACKAGE_DIGEST=digest)
    with pytest.raises(StartupError, match=message):
        Engine(package, package_digest=digest)
    with pytest.raises(StartupError, match="--package-digest pins a package, but"):
        Engine(tiny(), package_digest=digest)


@pytest.mark.parametrize("digest", ["", "abc", "g" * 64])
def test_a_pin_that_is_no_digest_is_refused_and_never_ignored(package, digest):
    assert "64 hexadecimal digits" in refusal("verify", package, "--package-digest", digest)
    assert "TAILRACE_PACKAGE_DIGEST is" in refusal("doctor", TAILRACE_PACKAGE_DIGEST=digest)


@pytest.fixture(scope="module")
def shared_copy(tmp_path_factory):
    return shutil.copytree(SOURCE, tmp_path_factory.mktemp("flipped") / "package")


@pytest.mark.parametrize("name", sorted(files_of(SOURCE)))
@settings(max_examples=40)
@given(data=st.data(), change=st.integers(1, 255))
def test_no_single_changed_byte_is_served(shared_copy, name, data, change):
    """The MTP layer's file is one of them, though nothing here would load it."""
    original = (SOURCE / name).read_bytes()
    index = data.draw(st.randoms(use_true_random=True)).randrange(len(original))
    changed = bytearray(original)
    changed[index] ^= change
    (shared_copy / name).write_bytes(changed)
    try:
        with pytest.raises(StartupError, match=name):
            Driver(shared_copy)
    finally:
        (shared_copy / name).write_bytes(original)


@pytest.mark.parametrize(
    ("tensor", "cause"), [(NORM, NORM), (f"{MLP}.atoms", f"atom 0 of expert 0 in {MLP}")]
)
def test_a_change_after_the_check_of_its_file_is_refused(package, monkeypatch, tensor, cause):
    check = SealedFolder.check_files

    def check_then_change(sealed):
        check(sealed)
        flip(package / LAYER, offset_of(package / LAYER, tensor))

    monkeypatch.setattr(SealedFolder, "check_files", check_then_change)
    with pytest.raises(StartupError, match=f"{LAYER}: {cause} has changed"):
        Driver(package)


async def test_files_that_change_once_they_are_hashed_change_no_reply(package, monkeypatch):
    async def reply(engine):
        asked = engine.chat([{"role": "user", "content": "Hi"}], max_tokens=20, seed=1)
        return [chunk async for chunk in asked]

    def ruin(pattern):
        for path in package.glob(pattern):
            with path.open("r+b") as file:  # In place, where a mapping would see it.
                file.write(bytes(path.stat().st_size))

    with Engine(package) as engine:
        expected = await reply(engine)
    opened, checked = Checkpoint.__init__, SealedFolder.check_files

    def open_then_ruin(self, *given):
        opened(self, *given)
        checked(self.package.sealed)
        ruin("[cgt]*")

    monkeypatch.setattr(Checkpoint, "__init__", open_then_ruin)
    monkeypatch.setattr(SealedFolder, "check_files", lambda _: None)
    with Engine(package) as engine:
        ruin("*")
        assert await reply(engine) == expected


def test_a_folder_that_is_swapped_after_it_was_opened_is_not_followed(package, monkeypatch):
    expected, check = Driver(package).run(request(1)), SealedFolder.check_files

    def swap_then_check(sealed):
        package.rename(package.with_name("moved"))
        package.symlink_to(RELEASED / "v1-dense")
        check(sealed)

    monkeypatch.setattr(SealedFolder, "check_files", swap_then_check)
    assert Driver(package).run(request(1)) == expected


def test_a_reader_of_some_atoms_reads_and_verifies_exactly_those(package):
    (opened := Checkpoint(str(package))).tensors()
    stored = load_file(SOURCE / LAYER)[f"{MLP}.atoms"]
    flip(package / LAYER, offset_of(package / LAYER, f"{MLP}.atoms") + 2 * stored[0].numel())
    assert opened.package.atoms(MLP, range(1, 4), range(1, 2)).equal(stored[1:, 1:])
    with pytest.raises(StartupError, match="atom 0 of expert 2"):
        opened.package.atoms(MLP, range(2, 3), range(2))


def test_the_verified_copies_are_gone_once_it_is_loaded_or_refused(package, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(scratch := tmp_path / "scratch"))
    with pytest.raises(StartupError, match="set TMPDIR"):
        Engine(package)
    scratch.mkdir()
    with Engine(package):
        assert not list(scratch.glob("tailrace-*"))
    flip(package / LAYER, -1)
    with pytest.raises(StartupError, match="has changed"):
        Engine(package)
    assert not list(scratch.glob("tailrace-*"))
