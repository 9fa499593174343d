"""Every family, divided every way, computes what one rank does."""

import itertools
import shutil
from functools import partial

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from tailrace import StartupError
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.loading.schemes.configs import read_scheme
from tailrace.engine.loading.tensors import TensorFiles
from tailrace.engine.models.shard import Shard
from tailrace.engine.packages.seal import SealedFolder
from tailrace.kernels.cpu.backend import CpuKernels
from tests.engine.loading.test_checkpoints import edit_tensors
from tests.support.checkpoints import copy_of
from tests.support.deepseek_v4 import save_published
from tests.support.drafts import Drafting
from tests.support.engines import Driver, crowd, featured, request
from tests.support.ranks import by_messages, groups, on_ranks, ranked

SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 24}


def traffic():
    return crowd(5, longest=12)


def assert_near(ours, theirs, most=0.004):
    """Only keys on a boundary of the cache's fp16 differ, and logits spread by about 1.3."""
    assert {name: own[0] for name, own in ours.items()} == {n: own[0] for n, own in theirs.items()}
    for name, (_, logits) in ours.items():
        a, b = (numpy.frombuffer(b"".join(rows), "f4") for rows in (logits, theirs[name][1]))
        assert abs(a - b).max() < most


@pytest.mark.parametrize(
    ("kind", "tensor", "expert"),
    [
        ("llama", 2, 1),
        ("llama-tied-biased", 3, 1),  # Two ranks share a KV head, and split its three queries.
        ("llama-wide-head", 4, 1),
        ("qwen3", 6, 1),
        ("gpt2", 2, 1),
        ("granite", 2, 1),
        ("granitemoe", 3, 1),
        ("granitemoe", 1, 3),
        ("mixtral", 2, 2),
        ("qwen3-moe", 1, 4),
        ("glm4-moe", 4, 1),
        ("deepseek-v3", 4, 4),
        ("deepseek-v3-lite", 2, 1),
        ("deepseek-v32", 1, 5),
        ("deepseek-v4", 2, 1),
        ("deepseek-v4", 3, 3),  # Two ranks share a group of the output projection.
        ("deepseek-v4", 1, 6),  # A routing table sends one token to one rank three times.
        ("glm5", 3, 1),
        ("qwen3.5", 3, 1),  # Two ranks share a key head of the delta net.
        ("qwen3-next", 2, 1),
        ("qwen3.5-moe", 2, 2),
        ("gemma4", 3, 1),
        ("gemma4-moe", 2, 1),
        ("gemma4-moe", 1, 2),
        ("gpt-oss", 3, 1),
        ("gpt-oss", 1, 2),
        ("lfm2", 3, 1),
        ("nemotron-h", 2, 1),
        ("nemotron-h-latent", 2, 1),  # One rank has two of the three Mamba groups.
        ("nemotron-h-latent", 1, 3),
        ("granite4-moe", 3, 3),  # Its two Mamba groups are too few to divide.
        ("phi3", 2, 1),
        ("olmo3", 3, 1),
        ("hunyuan", 3, 1),
        ("mimo", 2, 1),
    ],
)
def test_logits_are_those_of_one_rank(tiny, kind, tensor, expert):
    with ranked(tiny(kind), tensor, expert, **SIZES) as driver:
        assert_near(driver.run(*traffic()), Driver(tiny(kind), **SIZES).run(*traffic()))
        assert driver.runner.replayed_steps
        assert {len(graph.pieces) for graph in driver.runner.graphs.values()} == {1}
    for other, ending in zip(driver.others, driver.endings, strict=True):
        assert ending.result() is None
        assert other.runner.logits.equal(driver.runner.logits)
        assert other.runner.replayed_steps == driver.runner.replayed_steps


@pytest.mark.parametrize(
    ("kind", "tensor", "expert"),
    [
        ("llama-tied-biased", 3, 1),
        ("deepseek-v3", 4, 4),
        ("deepseek-v4", 1, 6),
        ("gemma4-moe", 1, 2),
        ("nemotron-h-latent", 1, 3),
    ],
)
def test_ranks_that_share_no_memory_give_those_logits_too(tiny, monkeypatch, kind, tensor, expert):
    by_messages(monkeypatch)
    with ranked(tiny(kind), tensor, expert, **SIZES) as driver:
        assert_near(driver.run(*traffic()), Driver(tiny(kind), **SIZES).run(*traffic()))
        assert driver.runner.replayed_steps
        assert min(len(graph.pieces) for graph in driver.runner.graphs.values()) > 1


@pytest.mark.parametrize(
    ("kind", "tensor", "expert", "path", "messages"),
    [
        ("gpt2", 3, 1, "a16", False),
        ("llama-tied-biased", 2, 1, "a8", False),
        ("granitemoe", 4, 1, "a8", False),
        ("deepseek-v3", 2, 1, "split", False),
        ("deepseek-v3", 1, 3, "split", False),
        ("deepseek-v3", 1, 3, "split", True),
        ("qwen3.5-moe", 2, 1, "a16", False),
    ],
)
def test_a_packages_atoms_are_divided(
    tiny, packed, monkeypatch, kind, tensor, expert, path, messages
):
    if messages:
        by_messages(monkeypatch)
    # int8 groups follow a matrix's width, so their noise would hide a mistake.
    for name in ("pack", "pack_heads"):
        right = getattr(CpuKernels, name)
        monkeypatch.setattr(CpuKernels, name, lambda *a, f=right, **k: f(*a, **k | {"int8": False}))
    package, settings = packed(tiny(kind)), SIZES | {"package_activations": path}
    asked = [request(seed, 5 + seed, 3) for seed in range(3)]
    with ranked(package, tensor, expert, **settings) as driver:
        expected = Driver(package, **settings).run(*asked)
        assert_near(driver.run(*asked), expected, 0.004 if path == "a16" else 0.03)


@pytest.mark.parametrize("messages", [False, True])
@pytest.mark.parametrize(("tensor", "expert"), [(3, 1), (1, 2)])
def test_tokens_ignore_the_batch_the_chunks_and_graphs(tiny, tensor, expert, messages, monkeypatch):
    if messages:
        by_messages(monkeypatch)
    monkeypatch.setattr("tailrace.engine.parallel.group._ONE_ROUND_BYTES", 2000)
    model, subject = tiny("deepseek-v3"), request(7, 40, 12, temperature=1.0)
    with ranked(model, tensor, expert, weights="int8", graphs="off", max_num_seqs=1) as driver:
        alone = driver.run(subject)["r7"]
    with ranked(model, tensor, expert, weights="int8", **SIZES) as driver:
        assert driver.run(*traffic(), subject)["r7"] == alone


def test_divided_int8_matrices_add_no_more_noise_than_int8_has(tiny, packed):
    asked = [request(seed, 9, 1) for seed in range(40)]

    def logits(driver):
        return numpy.frombuffer(b"".join(own[1][0] for own in driver.run(*asked).values()), "f4")

    exact, int8 = (logits(Driver(tiny(), weights=weights)) for weights in ("auto", "int8"))
    with ranked(packed(tiny()), 4) as driver:
        difference = logits(driver) - logits(Driver(packed(tiny())))
    # Two independent roundings would differ by the root of 2 times one.
    assert 0 < difference.std() < 1.6 * (int8 - exact).std()


def test_penalties_grammars_and_logprobs_reach_every_rank(tiny):
    with ranked(tiny(), 2, **SIZES) as driver:
        ours, theirs = (d.serve(*featured(30, 6)) for d in (driver, Driver(tiny(), **SIZES)))
    for name, outputs in theirs.items():
        assert [output.token for output in ours[name]] == [output.token for output in outputs]
    scores = ([s.logprob for s in served["all"][0].prompt_scores] for served in (ours, theirs))
    assert next(scores) == pytest.approx(next(scores), abs=0.004)


@pytest.mark.parametrize(
    ("drafter", "tensor", "expert"),
    [("mtp", 2, 1), ("mtp", 1, 2), ("draft", 2, 2), ("ngram", 2, 1)],
)
def test_speculation_changes_no_bit(trained, drafters, drafter, tensor, expert):
    asked = [request(1, 70, 60), request(2, 3, 12, temperature=1.0)]
    with ranked(trained, tensor, expert, max_num_seqs=2) as driver:
        expected = driver.run(*asked)
    with ranked(trained, tensor, expert, Drafting, max_num_seqs=2, **drafters[drafter]) as driver:
        assert driver.run(*asked) == expected
        assert min(driver.accepted, driver.rejected) > 0
        assert drafter == "ngram" or driver.accepted > 20


@pytest.mark.parametrize(("tensor", "expert"), [(2, 1), (2, 2)])
def test_deepseek_v4s_mtp_changes_no_bit_and_drafts_as_on_one_rank(predicting_v4, tensor, expert):
    asked, drafting = request(1, 110, 40, temperature=3.0), partial(Drafting, depth=2)
    with ranked(predicting_v4, tensor, expert, max_num_seqs=2) as driver:
        expected = driver.run(asked)
    alone = drafting(predicting_v4, max_num_seqs=2, speculate="mtp")
    assert_near(expected, alone.run(asked))
    with ranked(predicting_v4, tensor, expert, drafting, max_num_seqs=2, speculate="mtp") as driver:
        assert driver.run(asked) == expected
        assert driver.drafts == alone.drafts
        assert min(driver.accepted, driver.rejected) > 0


@pytest.mark.parametrize(("tensor", "expert"), [(2, 1), (2, 2)])
def test_deepseek_v4_is_divided_in_its_published_formats(shared_folders, tensor, expert):
    folder, asked = shared_folders.get("published-v4", save_published), request(1, 140, 4)
    settings = SIZES | {"max_model_len": 256, "speculate": "mtp"}
    with ranked(folder, tensor, expert, Drafting, **settings) as driver:
        # The CPU rounds the activations of MXFP4 products to 8 bits, which has boundaries too.
        assert_near(driver.run(asked), Drafting(folder, **settings).run(asked), most=0.05)
        assert driver.drafts


def test_the_group_is_greedy_only_if_every_request_is(tiny):
    with ranked(tiny(), 2, **SIZES) as driver:
        driver.run(request(1, 2, 9), request(2, 2, 4, temperature=1.0))
    for rank in (driver, *driver.others):
        replays = {key.name: c.replays for key, c in rank.runner.graphs.items() if c.replays}
        assert replays == {"decode/2/general": 3, "decode/1/greedy": 5}
        assert set(rank.runner.captures.values()) == {1}


@pytest.mark.parametrize(("tensor", "expert"), [(4, 1), (4, 4)])
def test_each_rank_reads_only_its_own_weights(tiny, monkeypatch, tensor, expert):
    sizes, read = {}, TensorFiles.read

    def counted(files, *given, **part):
        tensor = read(files, *given, **part)
        sizes[files] = sizes.get(files, 0) + tensor.nbytes
        return tensor

    monkeypatch.setattr(TensorFiles, "read", counted)
    whole = Driver(tiny("mixtral")).loaded.memory.weights
    sizes.clear()
    with ranked(tiny("mixtral"), tensor, expert) as driver:
        reported = sorted(rank["weight_bytes"] for rank in driver.loaded.ranks)
    assert sorted(sizes.values()) == pytest.approx(reported, rel=0.03)
    assert max(reported) < 0.35 * whole
    assert sum(reported) < 1.05 * whole


def test_a_rank_reads_and_verifies_only_its_own_atoms(tiny, packed, monkeypatch, tmp_path):
    package, sizes, read = packed(tiny("granitemoe")), {}, SealedFolder.unchecked

    def counted(sealed, name, start, size):
        sizes[sealed] = sizes.get(sealed, 0) + size * name.endswith(".atoms")
        return read(sealed, name, start, size)

    monkeypatch.setattr(SealedFolder, "unchecked", counted)
    monkeypatch.delattr(SealedFolder, "check_files")
    with ranked(package, 1, 2):
        assert sorted(sizes.values()) == [2 * experts * 4 * 4992 for experts in (3, 4)]
    path = shutil.copytree(package, tmp_path, dirs_exist_ok=True) / "packed-layer-1.safetensors"
    path.write_bytes(path.read_bytes()[:-1000] + bytes(1000))
    with (
        pytest.raises(StartupError, match=r"^rank 1: .*atom 3 of expert 6"),
        ranked(tmp_path, 1, 2),
    ):
        pass


@pytest.mark.parametrize("part", [(slice(5, 19), slice(None)), (slice(None), slice(3, 56))])
@pytest.mark.parametrize("width", [16, 17])
def test_a_part_of_an_fp8_matrix_has_its_own_blocks_scales(tmp_path, part, width):
    codes, scales = torch.randn(20, 56).to(torch.float8_e4m3fn), torch.rand(3, 4)
    tensors = {"w.weight": codes, "w.weight_scale_inv": scales, "x": torch.ones(1)}
    save_file(tensors, path := tmp_path / "f")
    expected = codes.float() * scales.repeat_interleave(8, 0).repeat_interleave(width, 1)[:20, :56]
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [8, width]}}
    files = TensorFiles([path], None, read_scheme(config, {}, "model"))
    assert files.read("w.weight", 20, 56, part=part).equal(expected[part])


@given(data=st.data(), kv_heads=st.integers(1, 9), each=st.integers(1, 6))
def test_any_number_of_ranks_up_to_the_heads_covers_the_model_once(data, kv_heads, each):
    shards = Shard(tensor=data.draw(st.integers(1, kv_heads * each))).of_every_rank()
    owned = [shard.heads(kv_heads * each, kv_heads) for shard in shards]
    for parts, count in (
        ([heads for heads, _ in owned], kv_heads * each),
        ([shard.channels(100, codable=False) for shard in shards], 100),
        ([shard.part(259) for shard in shards], 259),
    ):
        assert all(parts)
        assert list(itertools.chain(*parts)) == list(range(count))
    for heads, own_kv in owned:
        assert sorted({head // each for head in heads}) == list(own_kv)
        assert len(heads) % len(own_kv) == 0


@pytest.mark.parametrize(
    ("kind", "tensor", "expert", "coded", "message"),
    [
        ("llama", 7, 1, False, "--tensor-parallel is 7, but the model has only 6 attention heads"),
        ("llama", 5, 1, True, "--tensor-parallel is 5, but the model has an MLP of only 4 atoms"),
        ("llama", 1, 2, False, "has no experts; use --tensor-parallel"),
        ("mixtral", 1, 8, False, "--expert-parallel is 8, but the model has only 7 experts"),
    ],
)
def test_a_division_that_the_model_does_not_allow(tiny, kind, tensor, expert, coded, message):
    with pytest.raises(StartupError, match=message):
        Checkpoint(str(tiny(kind))).spec.sharded(Shard(0, tensor, expert, coded))


@pytest.mark.parametrize("rows", [1, 2, 700])
def test_every_rank_gets_the_sum_in_order_of_rank(rows):
    all_groups, terms = (
        groups(3),
        torch.randn(3, rows, 40) * torch.tensor([1e4, 1, -1e4])[:, None, None],
    )
    expected = terms[0] + terms[1] + terms[2]

    def reduce(rendezvous):
        all_groups[rendezvous.rank].reserve(rows, 160)
        all_groups[rendezvous.rank].all_reduce(terms[rendezvous.rank])

    assert [future.result() for future in on_ranks(3, reduce)] == [None] * 3
    assert all(own.equal(expected) for own in terms)


def test_ranks_that_differ_are_refused_by_name(tiny, tmp_path):
    other = copy_of(tiny(), tmp_path, rms_norm_eps=0.5)
    tuned = copy_of(tiny(), tmp_path / "tuned")
    edit_tensors(tuned / "model.safetensors", lambda t: t["model.norm.weight"][7:8].add_(0.01))
    for change, message in (
        ({"folder": tuned}, "rank 0 has other weights in .* than rank 1 has in .*tuned"),
        ({"weights": "int8"}, "rank 0 has the --weights auto, but rank 1 has int8"),
        ({"folder": other}, "rank 0 has the config.json hash"),
        ({"folder": tmp_path / "config.json"}, "rank 1: .*config.json is a file"),
    ):
        differs = {0: {}, 1: change}.get
        with pytest.raises(StartupError, match=message), ranked(tiny(), 2, differs=differs):
            pass


def test_ranks_take_the_limits_of_the_smallest(tiny):
    settings = {"max_num_seqs": None, "graphs": "off"}
    with ranked(tiny(), 2, differs=lambda rank: {"threads": 3 - 2 * rank}, **settings) as driver:
        assert driver.loaded.limits == driver.others[0].loaded.limits
        assert driver.loaded.resolved["max_num_seqs"].value == driver.loaded.limits.rows == 32
