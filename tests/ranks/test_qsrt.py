"""Ranks divide a QSRT package's experts, or their pairs of records, and read only their own."""

import shutil
from collections import defaultdict
from functools import partial

import pytest
from safetensors.torch import load_file

from tailrace import StartupError
from tailrace.engine.packages.folder import PackageFolder
from tests.ranks.test_sharding import SIZES, assert_near
from tests.support.apps import hosting
from tests.support.drafts import Drafting
from tests.support.engines import Driver, request
from tests.support.packages import flip, offset_of
from tests.support.qsrt_packages import (
    ATOMS,
    SHARED,
    Geometry,
    layer_file,
    needs_shared,
    write_package,
)
from tests.support.ranks import ranked

LAYER, BUNDLE = layer_file(2), Geometry().bundle
STRIDE = 32768  # Six bundles, padded.


def traffic():
    return [request(seed, 5 + 4 * seed, 4) for seed in range(3)]


@pytest.mark.parametrize(
    ("tensor", "expert", "path"), [(2, 1, "a16"), (1, 2, "a16"), (2, 1, "a8"), (2, 2, "split")]
)
def test_logits_are_those_of_one_rank(qsrt_package, tensor, expert, path):
    settings = SIZES | {"package_activations": path}
    expected = Driver(qsrt_package, **settings).run(*traffic())
    with ranked(qsrt_package, tensor, expert, **settings) as driver:
        assert_near(driver.run(*traffic()), expected, 0.004 if path == "a16" else 0.03)
        assert driver.runner.replayed_steps
        assert all(graph.paths for graph in driver.runner.graphs.values())


def test_pairs_that_do_not_divide_evenly_and_the_mtp_layer(tmp_path):
    package = write_package(tmp_path, Geometry(intermediate=768, layers=2))
    settings = SIZES | {"package_activations": "a16", "speculate": "mtp"}
    one = Drafting(package, depth=2, **settings)
    with ranked(package, 2, kind=partial(Drafting, depth=2), **settings) as driver:
        assert_near(driver.run(*traffic()), one.run(*traffic()))
        first, second = (rank["weight_bytes"] for rank in driver.loaded.ranks)
    assert driver.drafts == one.drafts != {}
    assert first - second == pytest.approx(2 * 6 * 8 * BUNDLE, rel=0.01)


def test_more_tensor_ranks_than_pairs_are_refused(qsrt_package):
    message = "--tensor-parallel is 3, .* at most 2 of the ranks; add --expert-parallel 3"
    with pytest.raises(StartupError, match=message), ranked(qsrt_package, 3):
        pass


def own_atoms(rank, tensor):
    """The slot and expert of each of a rank's atoms in layer 2, by the format's rotation."""
    experts = range(6) if tensor else range(3 * rank, 3 * rank + 3)
    atoms = range(8 * rank, 8 * rank + 8) if tensor else range(16)
    return sorted(((a + 8 * ((5 * e + 2) % 2)) % 16, e) for a in atoms for e in experts)


@pytest.mark.parametrize(("tensor", "expert"), [(2, 1), (1, 2)])
def test_after_rank_0s_hash_each_reads_only_its_own_atoms(
    qsrt_package, monkeypatch, tensor, expert
):
    start = offset_of(qsrt_package / LAYER, ATOMS)
    reads, hashers = defaultdict(list), set()
    read_into, pieces = PackageFolder.read_into, PackageFolder.pieces

    def reading(folder, buffer, name, offset):
        if name == LAYER:
            reads[folder].append(range(offset, offset + memoryview(buffer).nbytes))
        read_into(folder, buffer, name, offset)

    def hashing(folder, name, *given):
        hashers.add(folder)
        yield from pieces(folder, name, *given)
        if name == LAYER:
            reads[folder].clear()

    def atoms_in(spans):
        places = {(s, e): start + s * STRIDE + e * BUNDLE for s in range(16) for e in range(6)}
        return sorted(
            atom
            for span in spans
            for atom, at in places.items()
            if span.start < at + BUNDLE and at < span.stop
        )

    monkeypatch.setattr(PackageFolder, "read_into", reading)
    monkeypatch.setattr(PackageFolder, "pieces", hashing)
    with ranked(qsrt_package, tensor, expert, graphs="off"):
        (first,), (second,) = hashers, reads.keys() - hashers
    for rank, folder in enumerate((first, second)):
        assert atoms_in(reads[folder]) == own_atoms(rank, tensor > 1)


@pytest.mark.parametrize(("tensor", "expert"), [(2, 1), (1, 2)])
def test_a_ranks_own_copy_is_checked_against_rank_0s_hashes(qsrt_package, tmp_path, tensor, expert):
    copy = shutil.copytree(qsrt_package, tmp_path / "copy")
    slot, owner = own_atoms(1, tensor > 1)[-1]
    flip(copy / LAYER, offset_of(copy / LAYER, ATOMS) + slot * STRIDE + owner * BUNDLE + 9)
    for rank, cause in ((1, "bytes .* differ"), (0, "its SHA-256 differs")):
        differs = {rank: {"folder": copy}, 1 - rank: {}}.get
        with (
            pytest.raises(StartupError, match=f"{copy / LAYER}: it has changed: {cause}"),
            ranked(qsrt_package, tensor, expert, differs=differs),
        ):
            pass


@needs_shared
@pytest.mark.parametrize("kind", ["tensor", "expert"])
def test_two_processes_give_the_logprobs_of_qsrts_own_decoding(kind):
    expected = load_file(SHARED / "expected.safetensors")
    body = {"prompt": expected["ids"].flatten().tolist(), "max_tokens": 1, "echo": True}
    settings = {f"{kind}_parallel": 2, "package_activations": "a16", "max_num_seqs": 2}
    with hosting(SHARED / "package", **settings) as (_, server):
        reply = server.http.post("/v1/completions", json=body | {"logprobs": 0}).json()
    ours = reply["choices"][0]["logprobs"]["token_logprobs"][1:-1]
    assert ours == pytest.approx(expected["logprobs"].flatten().tolist(), abs=1e-3)
