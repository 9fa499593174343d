"""The GGUF container: what it holds, split files, and files that are damaged or not models."""

import os
import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
import torch

from tailrace import StartupError
from tailrace.engine.loading.gguf.files import GgufFiles
from tests.support.gguf_files import Type, random_blocks, write_gguf

TENSORS = {
    "first": ("Q4_K", random_blocks("Q4_K", 4, 256)),
    "other": ("Q8_0", random_blocks("Q8_0", 2, 64)),
    "norm": ("F32", random_blocks("F32", 8)),
}
METADATA = {
    "some.text": "naïve 水",
    "some.flag": True,
    "some.negative": -3,
    "some.float": 0.5,
    "some.words": ["a", "", "\0 é"],
    "some.numbers": [1, -2, 3],
}


@pytest.fixture
def path(tmp_path):
    return write_gguf(tmp_path / "model.gguf", TENSORS, METADATA)[0]


@pytest.fixture
def parts(tmp_path):
    return write_gguf(tmp_path / "split.gguf", TENSORS, METADATA, split_max_tensors=1)


def refusal(path):
    with pytest.raises(StartupError) as raised:
        GgufFiles(path)
    assert str(path.parent) in str(raised.value)
    return str(raised.value)


def patch(path, after, skip, layout, *values):
    """Overwrites the bytes that come `skip` bytes after the first `after`."""
    content = bytearray(path.read_bytes())
    struct.pack_into(f"<{layout}", content, content.index(after) + len(after) + skip, *values)
    path.write_bytes(content)


def test_metadata_is_plain_values(path):
    files = GgufFiles(path)
    assert repr(files.metadata) == repr({"general.architecture": "llama"} | METADATA)
    assert (files.architecture, files.paths) == ("llama", [path])
    assert {name: t.shape for name, t in files.tensors.items()} == {
        "first": (4, 256),
        "other": (2, 64),
        "norm": (8,),
    }


def test_a_header_of_several_megabytes_with_its_own_alignment_is_read(tmp_path):
    metadata = {"words": [f"{n:é>{n % 90}}" for n in range(30_000)], "general.alignment": 4096}
    files = GgufFiles(*write_gguf(tmp_path / "model.gguf", TENSORS, metadata))
    assert files.metadata["words"] == metadata["words"]
    assert files.tensors["norm"].rows(0, 1).numpy().tobytes() == TENSORS["norm"][1].tobytes()


@pytest.mark.parametrize(("file_type", "name"), [(15, "Q4_K_M"), (999, "Q4_K"), (1, "Q4_K")])
def test_the_quantization_is_named_by_the_file_type_or_the_commonest(tmp_path, file_type, name):
    (path,) = write_gguf(tmp_path / "model.gguf", TENSORS, {"general.file_type": file_type})
    assert (GgufFiles(path).quantized.name, GgufFiles(path).dtype) == (name, torch.bfloat16)


def test_a_file_of_floats_has_the_precision_of_its_matrices(tmp_path):
    tensors = {"w": ("F16", random_blocks("F16", 2, 2)), "norm": TENSORS["norm"]}
    files = GgufFiles(*write_gguf(tmp_path / "model.gguf", tensors))
    assert (files.quantized, files.dtype) == (None, torch.float16)


def test_any_part_opens_a_split_file_as_the_same_model(path, parts):
    whole = GgufFiles(path)
    for part in parts:
        files, counted = GgufFiles(part), []
        assert (files.paths, files.fingerprint()) == (parts, whole.fingerprint())
        assert files.metadata["some.words"] == METADATA["some.words"]
        files.on_read = counted.append
        for tensor in files.tensors.values():
            tensor.rows(0, int(np.prod(tensor.shape[:-1])))
        assert sum(counted) == files.stored_bytes == sum(c.size for _, c in TENSORS.values())


def test_other_weights_have_another_fingerprint(path, tmp_path):
    tuned = TENSORS | {"other": ("Q8_0", random_blocks("Q8_0", 2, 64, seed=1))}
    other = GgufFiles(*write_gguf(tmp_path / "tuned.gguf", tuned, METADATA))
    assert other.fingerprint() != GgufFiles(path).fingerprint()


def test_a_whole_file_may_have_the_name_of_a_part(path):
    assert len(GgufFiles(path.rename(path.with_name("x-00001-of-00002.gguf"))).tensors) == 3


def test_a_missing_part_is_named(parts):
    parts[1].unlink()
    assert f"{parts[1]} is missing; it is part 2 of 3" in refusal(parts[0])


def test_a_renamed_part_is_refused(parts):
    assert "is part 1 of 3, but is not named" in refusal(parts[0].rename(parts[0].with_stem("x")))


def test_a_part_in_anothers_place_is_refused(parts):
    parts[2].write_bytes(parts[1].read_bytes())
    assert "should be part 3 of 3, but its header says 2 of 3" in refusal(parts[0])


def test_parts_of_different_models_are_refused(parts, tmp_path):
    larger = {f"t{i}": TENSORS["norm"] for i in range(6)}
    write_gguf(tmp_path / "other.gguf", larger, split_max_tensors=2)[1].replace(parts[1])
    assert "are parts of different models" in refusal(parts[0])


def test_a_file_cut_anywhere_is_refused(path):
    content, last = path.read_bytes(), max(GgufFiles(path).tensors.values(), key=lambda t: t.start)
    for size in reversed(range(last.start + last.size)):
        os.truncate(path, size)
        assert f"it has {size:,} bytes" in refusal(path) or size < 4
    path.write_bytes(content[:-1])
    assert "cut short" in refusal(path)


HUGE = 2**63 + 5


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ((b"GGUF", 0, "I", 1), "GGUF version 1; versions 2 and 3"),
        ((b"GGUF", 0, "I", 3 << 24), "big-endian"),
        ((b"GGUF", 4, "Q", HUGE), f"claims {HUGE:,} tensors"),
        ((b"GGUF", 12, "Q", HUGE), f"claims {HUGE:,} metadata keys"),
        ((b"GGUF", 20, "Q", 2**30), "bytes in a name"),
        ((b"some.text", 0, "I", 77), "a value of the unknown type 77"),
        ((b"some.text", 4, "Q", 2**30), "past the limit of 100,000,000 bytes"),
        ((b"some.text", 4, "Q", HUGE), "its header runs on to"),
        ((b"some.words", 8, "Q", 2**28), "items in its arrays"),
        ((b"some.numbers", 8, "Q", HUGE), "items in its arrays"),
        ((b"some.words", 4, "I", 9), "an array of arrays"),
        ((b"some.flag", -4, "4s", b"text"), "the key 'some.text' twice"),
        ((b"general.architecture", -1, "c", b"x"), "has no general.architecture"),
        ((b"other", -5, "5s", b"first"), "has the tensor first twice"),
        ((b"first", 0, "I", 2**28), "dimensions in a tensor"),
        ((b"first", 4, "Q", 100), "rows are not whole Q4_K blocks"),
        ((b"first", 12, "Q", 0), "has shape [0, 256]"),
        ((b"first", 4, "QQ", 2**32, 2**32), "makes other overlap first"),
        ((b"other", 24, "Q", 32), "makes other overlap first"),
        ((b"other", 24, "Q", 2**64 - 32), "other should end at"),
        ((b"other", 24, "Q", 2**20 + 1), "other is not aligned"),
    ],
)
def test_an_absurd_header_is_refused_by_its_cause_in_little_memory(path, change, cause):
    GgufFiles(path)  # Imports would count as memory.
    patch(path, *change)
    os.truncate(path, 2**31)  # A sparse file, so that its size alone rules out few counts.
    tracemalloc.start()
    try:
        assert cause in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("alignment", [0, 24, "32", [32]])
def test_a_bad_alignment_is_refused(tmp_path, alignment):
    (path,) = write_gguf(tmp_path / "model.gguf", TENSORS, {"general.alignmenx": alignment})
    patch(path, b"general.alignmen", 0, "c", b"t")
    assert "alignment" in refusal(path).removeprefix(str(path))


@pytest.mark.parametrize(
    ("number", "name"), [(Type.IQ2_XXS, "IQ2_XXS"), (Type.TQ1_0, "TQ1_0"), (139, "number 139")]
)
def test_an_unsupported_type_is_refused_with_the_tensor_and_what_would_work(path, number, name):
    patch(path, b"first", 20, "I", number)
    message = refusal(path)
    assert f"first in {path} has the GGUF type {name}, which is not served" in message
    assert all(kind in message for kind in ("BF16", "Q6_K", "IQ4_XS", "MXFP4"))


@pytest.mark.parametrize(
    ("architecture", "kind", "cause"),
    [
        ("llama", gguf.GGUFType.ADAPTER, "a LoRA adapter"),
        ("llama", gguf.GGUFType.IMATRIX, "an importance matrix"),
        ("clip", "clip-vision", "a multimodal projector"),
    ],
)
def test_a_file_that_goes_beside_a_model_is_told_from_one(tmp_path, architecture, kind, cause):
    written = write_gguf(tmp_path / "model.gguf", TENSORS, {"general.type": kind}, architecture)
    assert f"is not a model, but {cause}" in refusal(*written)


def test_a_vocabulary_alone_is_refused(tmp_path):
    assert "holds no tensors" in refusal(*write_gguf(tmp_path / "model.gguf", {}, METADATA))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n<!DOCTYPE html><html>", "a web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        (b"tjgg\3\0\0\0", "the older GGML format"),
        (b"Entry not found", "begins with b'Entry no'"),
        (b"", "is empty"),
    ],
)
def test_a_failed_download_says_what_it_is(path, content, cause):
    path.write_bytes(content)
    assert cause in refusal(path)


def test_a_file_that_is_overwritten_while_it_loads_is_named(path):
    tensor = GgufFiles(path).tensors["other"]
    path.write_bytes(b"")
    with pytest.raises(StartupError, match=r"model.gguf changed while it was being read"):
        tensor.rows(0, 2)


def test_mutated_files_are_read_or_refused(path, parts):
    rng, refused, rounds = random.Random(0), 0, 1500
    edges = [0, 1, 8, 9, 255, 2**16, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
    for _ in range(rounds):
        target = rng.choice([path, *parts[:2]])
        content = bytearray(original := target.read_bytes())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(min(len(content), 520))
            edge = rng.choice(edges).to_bytes(8, "little")[: rng.choice([1, 4, 8])]
            new = rng.choice([edge, rng.randbytes(1)])
            content[at : at + (len(new) if rng.random() < 0.9 else rng.randrange(9))] = new
        target.write_bytes(content)
        try:
            (files := GgufFiles(target)).fingerprint()
            for tensor in files.tensors.values():
                assert tensor.rows(0, 1).shape == (1, tensor.shape[-1])
        except StartupError:
            refused += 1
        target.write_bytes(original)
    assert rounds / 2 < refused < rounds
