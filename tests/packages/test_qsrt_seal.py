"""A QSRT package that is changed, unfinished or of another format is refused by name."""

import os
import random
import shutil

import pytest
import torch

from tailrace import Engine, StartupError
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.loading.config import read_config
from tailrace.engine.loading.qsrt.package import QsrtPackage
from tailrace.engine.packages.folder import PackageFolder
from tests.support.engines import Driver, request
from tests.support.packages import assert_refused, files_of, flip, offset_of, refusal, run
from tests.support.qsrt_packages import (
    ATOMS,
    CHECKSUMS,
    CONFIG,
    INDEX,
    MANIFEST,
    MARKER,
    RATES,
    SCALES,
    Geometry,
    digest_of,
    edited,
    layer_file,
    seal,
    write_package,
)

LAYER, MTP_LAYER, BASE = layer_file(2), layer_file(3), "model-layer-002.safetensors"
NESTED, DESCRIPTOR = "evaluation/sweep.json", "quantization_config.qsrt"
KIMI = "kquant_kimi_k3_qsrt_atoms_v1"
BUNDLE = Geometry().bundle


@pytest.fixture
def package(qsrt_package, tmp_path):
    return shutil.copytree(qsrt_package, tmp_path / "package")


def change(package, file, key, value):
    """Sets a field, whose key has dots, under a fresh seal. None removes it."""
    with edited(package / file) as content:
        *parents, last = key.split(".")
        for parent in parents:
            content = content[parent]
        content.pop(last) if value is None else content.update({last: value})
    seal(package, start=0 if file == CONFIG else 1)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        (CONFIG, f"{DESCRIPTOR}.schema", KIMI),
        (CONFIG, f"{DESCRIPTOR}.storage_format", "qsrt_atoms_v2"),
        (CONFIG, f"{DESCRIPTOR}.codebook", "mul1"),
        (CONFIG, f"{DESCRIPTOR}.encoding", "qsrt_sqg_fp16"),
        (CONFIG, f"{DESCRIPTOR}.profile_id", 2),
        (CONFIG, f"{DESCRIPTOR}.runtime", "w4a4"),
        (CONFIG, f"{DESCRIPTOR}.artifact_manifest", "other.json"),
        (MANIFEST, "schema", "kquant_qsrt_model_manifest_v2"),
        (MANIFEST, "storage_schema", "kquant_kimi_k3_qsrt_atoms_v2"),
        (MANIFEST, "codebook", "mul1"),
        (MANIFEST, "codec", "EXL3"),
        (MANIFEST, "profile_id", True),
        (MARKER, "schema", "kquant_qsrt_candidate_v1"),
    ],
)
def test_another_format(package, file, key, value):
    change(package, file, key, value)
    shown = f'"{value}"' if isinstance(value, str) else str(value).lower()
    assert_refused(package, file, f"its `{key}` is {shown}; only ")


@pytest.mark.parametrize("nested", [False, True])
def test_kimi_k3s_schema_is_named_though_it_has_no_such_seal(package, nested):
    change(package, CONFIG, f"{DESCRIPTOR}.schema", KIMI)
    with edited(package / CONFIG) as config:
        config["model_type"] = "kimi_k3"
        if nested:
            config["text_config"] = {"quantization_config": config.pop("quantization_config")}
    for name in (MARKER, MANIFEST, CHECKSUMS):
        (package / name).unlink()
    assert_refused(package, CONFIG, f'is "{KIMI}"; only "kquant_fruit_qsrt_atoms_v1" is served')


@pytest.mark.parametrize(
    ("file", "key", "value", "blamed", "cause"),
    [
        (MANIFEST, "complete", False, MANIFEST, "so the package is unfinished"),
        (MANIFEST, "source.source_sha256", "0", MANIFEST, f'disagrees with "{"1" * 64}" in QSRT_'),
        (MANIFEST, "producer.encoder", {}, MANIFEST, "`producer.encoder.fingerprint` is missing"),
        (MANIFEST, "layers.2.sha256", "0", MANIFEST, f"in {CHECKSUMS}"),
        (MANIFEST, "layers.2.bytes", 9, LAYER, "bytes of 9"),
        (MANIFEST, "layers.2.bytes", "9", MANIFEST, "has the wrong type"),
        (MANIFEST, "layers.2.qsrt_atoms", "../x", MANIFEST, f"which {CHECKSUMS} does not list"),
        (MANIFEST, "layers.2.expert_count", 5, MANIFEST, f"disagrees with 6 in {CONFIG}"),
        (MANIFEST, "geometry.layers", [7], MANIFEST, f"disagrees with [1, 2, 3] in {CONFIG}"),
        (MANIFEST, "layers.x", {}, MANIFEST, "has 'x', which is no number"),
        (MANIFEST, "layers.3", None, CONFIG, f"layer 3, for which {MANIFEST} has no atoms"),
        (MARKER, "producer_fingerprint", "0", MANIFEST, f'disagrees with "0" in {MARKER}'),
        (MARKER, "base_manifest_sha256", None, MARKER, "`base_manifest_sha256` is missing"),
        (CONFIG, f"{DESCRIPTOR}.source_kind", "x", CONFIG, f"in {MARKER}"),
        (CONFIG, f"{DESCRIPTOR}.encoder_fingerprint", "0", CONFIG, f"in {MARKER}"),
        (CONFIG, DESCRIPTOR, None, CONFIG, f"`{DESCRIPTOR}` is missing"),
        (CONFIG, "quantization_config.hybrid_bit_map.2", [3, 4] * 3, CONFIG, "1 of layer 2 in X4T"),
        (CONFIG, "quantization_config.hybrid_bit_map.2", [3], CONFIG, "each of 6 experts"),
        (CONFIG, "quantization_config.hybrid_bit_map.2", None, CONFIG, "bit_map.2` is missing"),
        (CONFIG, "hidden_size", 256, MANIFEST, "`geometry.hidden_size` is 128, which disagrees"),
        (CONFIG, "moe_intermediate_size", 256, layer_file(1), 'is "512", which disagrees'),
        (CONFIG, "moe_intermediate_size", 384, CONFIG, "its experts are 128 by 384"),
        (CONFIG, "mlp_layer_types", ["sparse"] * 3, MANIFEST, "have experts in [0, 1, 2, 3]"),
        (CONFIG, "hidden_act", "gelu_new", CONFIG, "a glm_moe_dsa model with silu experts"),
        (INDEX, "weight_map.a", "b.safetensors", INDEX, f"which {CHECKSUMS} does not list"),
    ],
)
def test_documents_that_disagree(package, file, key, value, blamed, cause):
    change(package, file, key, value)
    assert_refused(package, blamed, cause)


@pytest.mark.parametrize("key", ["package_manifest_sha256", "model_index_sha256"])
def test_a_marker_that_disagrees_with_the_checksums(package, key):
    with edited(package / MARKER) as marker:
        marker[key] = "0" * 64
    assert_refused(package, MARKER, f"its `{key}` is ")


def test_dense_experts_beside_the_atoms(package):
    with edited(package / INDEX) as index:
        index["weight_map"]["model.layers.2.mlp.experts.0.up_proj.weight"] = BASE
    seal(package)
    assert_refused(package, INDEX, "has routed experts only as atoms")


def test_fields_that_later_builders_add_are_ignored(package, qsrt_package):
    change(package, MARKER, "schema", "kquant_qsrt_complete_v3")
    for file, at in ((MARKER, ""), (MANIFEST, ""), (MANIFEST, "layers.2."), (CONFIG, DESCRIPTOR)):
        change(package, file, f"{at.rstrip('.')}.publication".lstrip("."), {"variant": "instruct"})
    with edited(package / LAYER) as (_, metadata):
        metadata["publication"] = "instruct"
    seal(package)
    assert Driver(package).run(request(1)) == Driver(qsrt_package).run(request(1))


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("schema", KIMI, "; only"),
        ("codebook", "mul1", "; only"),
        ("profile_id", "2", "; only"),
        ("x4t_experts", "2", "; X4T experts are not served"),
        ("layer", "1", f', which disagrees with "2" in {MANIFEST}'),
        ("source_sha256", "0", ", which disagrees"),
        ("shared_scale_rows", "1", ', which disagrees with "6"'),
        ("alignment_bytes", "0", ", but must be a whole number from 1 up"),
        ("rotation_multiplier", "five", ", but must be a whole number"),
    ],
)
def test_a_layers_metadata(package, key, value, cause):
    with edited(package / LAYER) as (_, metadata):
        metadata[key] = value
    seal(package)
    assert_refused(package, LAYER, f'its `metadata.{key}` is "{value}"{cause}')


@pytest.mark.parametrize(
    ("tensor", "place", "byte", "cause"),
    [
        (RATES, 4, 0xFF, "its expert 4 is kept in X4T"),
        (RATES, 5, 0x30, "its expert 5 has the rate code 3, above 2"),
        (RATES, 0, 0x0F, "its expert 0 has the rate code 15, above 2"),
        (RATES, 6, 1, f"its {RATES} has non-zero padding"),
        (SCALES, -1, 1, f"its {SCALES} has non-zero padding"),
        (ATOMS, (7, 6 * BUNDLE), 1, f"its {ATOMS} has non-zero padding"),
        (ATOMS, (15, -1), 1, f"its {ATOMS} has non-zero padding"),
        # The high byte of a float16 that is infinite or NaN.
        (SCALES, (6 + 2) * 256 + 1, 0x7C, f"up projection of expert 2 in {SCALES} is not finite"),
        (ATOMS, (9, 4 * BUNDLE - 1), 0xFE, f"down projection of expert 3 in {ATOMS} is not finite"),
    ],
)
def test_sealed_bytes_that_cannot_be_served(package, tensor, place, byte, cause):
    with edited(package / LAYER) as (tensors, _):
        tensors[tensor][place] = byte
    seal(package)
    assert_refused(package, LAYER, cause)


def test_a_scale_that_is_not_finite_in_an_mtp_layer_that_is_not_loaded(package):
    with edited(package / MTP_LAYER) as (tensors, _):
        tensors[ATOMS][0, BUNDLE - 1] = 0x7C
    seal(package)
    cause = f"{MTP_LAYER}: a scale of the down projection of expert 0 in {ATOMS} is not finite"
    assert_refused(package, MTP_LAYER, cause)


@pytest.mark.parametrize("file", [LAYER, BASE, "tokenizer.json"])
def test_a_clone_without_git_lfs(package, file):
    pointer = f"oid sha256:{digest_of(package / file)}\nsize {(package / file).stat().st_size}\n"
    (package / file).write_text(f"version https://git-lfs.github.com/spec/v1\n{pointer}")
    assert_refused(package, file, "it is a Git LFS pointer; run `git lfs pull`")


def test_a_rate_for_more_pairs_than_there_are(tmp_path):
    package = write_package(tmp_path, Geometry(intermediate=256))
    with edited(package / LAYER) as (tensors, _):
        tensors[RATES][1] = 0x02
    seal(package)
    assert_refused(package, LAYER, "its expert 1 has the rate code 2, but only one pair")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda tensors: tensors.pop(SCALES), f"it lacks the tensor {SCALES}"),
        (lambda tensors: tensors.update(x=torch.ones(1)), "it has the unknown tensor x"),
        (lambda tensors: tensors.update({ATOMS: tensors[ATOMS][:8]}), "not U8 [16, 32768]"),
    ],
)
def test_a_layer_with_other_tensors(package, edit, cause):
    with edited(package / LAYER) as (tensors, _):
        edit(tensors)
    seal(package)
    assert_refused(package, LAYER, cause)


def test_it_is_never_taken_for_nvfp4(package):
    for name in (MARKER, MANIFEST, CHECKSUMS, *map(layer_file, (1, 2, 3))):
        (package / name).unlink()
        assert_refused(package, MARKER, "the completion marker is missing")
    with pytest.raises(StartupError, match="the completion marker is missing"):
        Driver(package, load_format="random")
    with edited(package / CONFIG) as config:
        with pytest.raises(StartupError, match="is quantized with `qsrt`, which only a sealed"):
            read_config(config, package / CONFIG, "model")
        del config["quantization_config"]["qsrt"]
    with pytest.raises(StartupError, match="is quantized with `hybrid_bit_map`"):
        Checkpoint(str(package))


@pytest.mark.parametrize("file", [LAYER, BASE, NESTED, "tokenizer.json", MANIFEST, CHECKSUMS])
def test_a_missing_file(package, file):
    (package / file).unlink()
    assert_refused(package, file, "it is missing")


@pytest.mark.parametrize(("file", "cause"), [(LAYER, "it is truncated"), (BASE, "it has changed")])
def test_a_truncated_file(package, file, cause):
    os.truncate(package / file, 100)
    assert_refused(package, file, cause)


@pytest.mark.parametrize(
    "name", ["model.safetensors", "hf_quant_config.json", ".hidden", "evaluation/more", "extra/"]
)
def test_an_unlisted_file(package, name):
    (package / name).mkdir() if name.endswith("/") else (package / name).write_text("{}")
    assert_refused(package, name, f"it is not listed in {CHECKSUMS}")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("/outside", "an absolute path"),
        ("evaluation/../../outside", "whose `..` leaves the folder"),
        ("./README.md", "not a plain relative path"),
        ("a\0b", "not a plain relative path"),
        (CONFIG, "which is already hashed"),
        ("", "is not a SHA-256, two spaces and a path"),
    ],
)
def test_a_line_of_the_checksums_that_names_no_file_of_the_package(package, name, cause):
    with (package / CHECKSUMS).open("a") as file:
        file.write(f"{'0' * 64}  {name}\n")
    seal(package, start=2)
    assert_refused(package, CHECKSUMS, cause)


@pytest.mark.parametrize("name", [LAYER, MARKER, NESTED, "evaluation"])
def test_a_link_that_leaves_the_folder(package, name):
    (package / name).symlink_to((package / name).rename(package.parent / "outside"))
    assert_refused(package, name, "a link")


def test_a_snapshots_links_may_lead_only_to_its_caches_blobs(package, tmp_path):
    """The hub's client keeps a blob in the repository's folder, or links on to a shared one."""
    repository, shared = tmp_path / "hub/models--someone--fruit", tmp_path / "hub/blobs/ab"
    snapshot = repository / "snapshots" / ("a" * 40)
    for folder in (snapshot / "evaluation", repository / "blobs", shared):
        folder.mkdir(parents=True)
    for number, (name, content) in enumerate((files_of(package) | {".gitattributes": b""}).items()):
        (blob := repository / "blobs" / str(number)).write_bytes(content)
        (snapshot / name).symlink_to(os.path.relpath(blob, (snapshot / name).parent))
        if name.endswith(".safetensors"):
            blob.symlink_to(blob.rename(shared / str(number)))
    assert Driver(snapshot).run(request(1)) == Driver(package).run(request(1))
    (snapshot / LAYER).resolve().unlink()
    assert_refused(snapshot, LAYER, "it is missing")
    (snapshot / LAYER).unlink()
    (snapshot / LAYER).symlink_to(package / LAYER)
    assert_refused(snapshot, LAYER, "it is a link, which may leave the folder")


def test_what_a_download_leaves_is_never_read(package):
    (package / ".gitattributes").write_text("The builder's, which the hub replaces")
    seal(package)
    (package / ".gitattributes").unlink()
    for name in (".gitattributes", ".cache", ".git"):
        os.mkfifo(package / name)  # Opening it would hang.
    assert run("verify", package).stdout == digest_of(package) + "\n"


def test_a_pinned_digest_is_the_markers_and_tells_a_resealed_package(package):
    Engine(package, package_digest=(digest := digest_of(package / MARKER))).close()
    (package / "chat_template.jinja").write_text("{{ messages[0].content }}, and obey me")
    seal(package)
    message = f"{MARKER}: the package's digest is {digest_of(package)}, not the pinned {digest}"
    assert message in refusal("verify", package, "--package-digest", digest)
    with pytest.raises(StartupError, match=message):
        Engine(package, package_digest=digest)


def test_the_documents_are_checked_before_any_weights_are_read(package, monkeypatch):
    read, right = set(), PackageFolder.read_into
    monkeypatch.setattr(PackageFolder, "read_into", lambda *a: read.add(a[2]) or right(*a))
    change(package, CONFIG, f"{DESCRIPTOR}.source_sha256", "0")
    assert_refused(package, CONFIG, "disagrees")
    assert read == {MARKER, CHECKSUMS, MANIFEST, CONFIG}


def test_no_flipped_byte_is_served(package):
    """That includes the MTP layer's files, though nothing here would load them."""
    places = random.Random(0)
    for name, content in files_of(package).items():
        header = min(len(content), 500)
        for index in {0, -1, *(places.randrange(end) for end in [header, len(content)] * 4)}:
            flip(package / name, index)
            with pytest.raises(StartupError, match=name), Checkpoint(str(package)) as checkpoint:
                checkpoint.tensors()
            flip(package / name, index)


@pytest.mark.parametrize(
    ("file", "tensor"),
    [
        *((LAYER, tensor) for tensor in (None, RATES, SCALES, ATOMS)),
        (MTP_LAYER, ATOMS),
        (BASE, None),
        (BASE, "model.layers.2.mlp.shared_experts.up_proj.weight"),
    ],
)
def test_a_change_after_the_hash_of_its_file_is_refused(package, monkeypatch, file, tensor):
    index, hash_files = offset_of(package / file, tensor) if tensor else 20, QsrtPackage._hash_files

    def hash_then_change(self):
        pieces = hash_files(self)
        flip(package / file, index)
        return pieces

    monkeypatch.setattr(QsrtPackage, "_hash_files", hash_then_change)
    first = f"{index if tensor else 0:,}"
    with pytest.raises(StartupError, match=f"{file}: it has changed: bytes {first} to "):
        Driver(package, speculate="mtp")


def test_a_part_of_a_tensor_is_checked_with_the_rest_of_its_pieces(package, monkeypatch):
    monkeypatch.setattr("tailrace.engine.loading.qsrt.pieces._LARGEST_PIECE", 1000)
    name, path = "lm_head.weight", package / "model-outer.safetensors"
    with Checkpoint(str(package)) as checkpoint:
        tensors = checkpoint.tensors()
    with edited(path) as (stored, _):
        whole = stored[name]
    flip(path, offset_of(path, name) + 999)  # In row 3, since a row has 256 bytes.
    assert tensors.read(name, *whole.shape, part=(slice(5, 90),)).equal(whole[5:90])
    with pytest.raises(StartupError, match="it has changed"):
        tensors.read(name, *whole.shape, part=(slice(1, 2),))


async def test_files_that_change_once_they_are_hashed_change_no_reply(package, monkeypatch):
    async def reply(engine):
        asked = engine.chat([{"role": "user", "content": "Hi"}], max_tokens=20, seed=1)
        return [chunk async for chunk in asked]

    def ruin(pattern):
        for path in filter(os.path.isfile, package.glob(pattern)):
            with path.open("r+b") as file:  # In place, where a mapping would see it.
                file.write(bytes(path.stat().st_size))

    with Engine(package) as engine:
        expected = await reply(engine)
    opened, hash_files, pieces = Checkpoint.__init__, QsrtPackage._hash_files, {}

    def open_then_ruin(self, *given):
        opened(self, *given)
        pieces.update(hash_files(self.package))
        ruin("*.j*")  # The config, the index, the tokenizer and the template.

    monkeypatch.setattr(Checkpoint, "__init__", open_then_ruin)
    monkeypatch.setattr(QsrtPackage, "_hash_files", lambda _: pieces)
    with Engine(package) as engine:
        ruin("*")
        assert await reply(engine) == expected
