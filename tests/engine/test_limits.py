import os

import pytest

from tailrace import StartupError
from tailrace.engine import host
from tailrace.engine.limits import Memory, fit_limits
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.settings import EngineSettings
from tests.support.checkpoints import copy_of, edit_json
from tests.support.engines import Driver

MIB = 2**20


@pytest.fixture
def fit(tiny):
    spec = Checkpoint(str(tiny())).spec  # Its context is 16,384 tokens, or 512 blocks.

    def fit(available_mib, vocab=spec.vocab, **settings):
        memory = Memory(available=available_mib * MIB, weights=1000 * MIB, block=MIB)
        return fit_limits(EngineSettings(**settings), spec, memory, threads=2, vocab=vocab)

    return fit


def test_the_default_cache_leaves_a_large_machine_usable(fit):
    limits, _ = fit(100_000)
    assert (limits.blocks, limits.context) == (4096, 16384)
    assert 1000 < fit(3500)[0].blocks < 1250


def test_the_default_context_shrinks_to_the_memory_and_says_so(fit):
    limits, why = fit(1400)
    assert 100 < limits.blocks < 144
    assert limits.context == limits.blocks * 32
    assert why["max_model_len"].reason == "all that the KV cache holds"


def test_explicit_values_are_kept(fit):
    limits, why = fit(1400, kv_cache_tokens=1000, max_num_seqs=700)
    assert (limits.blocks, limits.context, limits.rows, limits.step_tokens) == (32, 1000, 700, 700)
    assert set(why) == {"max_model_len", "max_num_batched_tokens", "max_logprobs"}


def test_max_logprobs_is_20_unless_given_or_the_vocabulary_is_smaller(fit):
    assert [fit(9000, max_logprobs=given)[0].logprobs for given in (None, 0, 258)] == [20, 0, 258]
    assert fit(9000, vocab=7)[0].logprobs == 6


@pytest.mark.parametrize(
    ("available", "settings", "words"),
    [
        (900, {}, "not enough memory: 900 MiB is available, but the weights need 1000 MiB"),
        (1400, {"max_model_len": 16384}, "a KV cache of 16384 tokens 512 MiB"),
        (9000, {"kv_cache_tokens": 10**6}, "not enough memory.*try --weights int8 or int4, or"),
        (900, {}, "; --tensor-parallel divides the weights"),
        (9000, {"kv_cache_tokens": 10**6}, "--max-model-len$"),
        (900, {"weights": "int8"}, "try --weights int4, or a smaller"),
        (900, {"weights": "int4"}, "try a smaller"),
        (9000, {"max_model_len": 16385}, "--max-model-len 16385 is above the model's 16384"),
        (9000, {"max_model_len": 99, "kv_cache_tokens": 98}, "above --kv-cache-tokens 98"),
        (9000, {"max_num_seqs": 9, "max_num_batched_tokens": 8}, "--max-num-seqs 9 is above"),
        (9000, {"speculate": "ngram", "max_num_batched_tokens": 1}, "--speculate needs"),
        (9000, {"max_logprobs": 259}, "--max-logprobs 259 must be below the vocabulary's 259"),
    ],
)
def test_what_cannot_work_is_refused(fit, available, settings, words):
    with pytest.raises(StartupError, match=words):
        fit(available, **settings)


def test_too_little_memory_is_found_before_the_weights_are_fetched(tiny, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: MIB)
    monkeypatch.setattr(Checkpoint, "tensors", lambda _: pytest.fail("the weights were fetched"))
    with pytest.raises(StartupError, match="not enough memory"):
        Driver(tiny())


@pytest.mark.parametrize(
    ("kind", "config", "words"),
    [
        ("llama", {"head_dim": 544}, "head_dim of 544, but cpu-.* take up to 512"),
        ("deepseek-v3", {"kv_lora_rank": 704}, r"kv_lora_rank \+ qk_rope_head_dim of 712"),
        ("deepseek-v32", {"index_head_dim": 288}, "index_head_dim of 288"),
        ("mixtral", {"num_local_experts": 2049}, "experts of 2049"),
    ],
)
def test_a_size_beyond_the_kernels_is_found_before_the_weights_are_fetched(
    tiny, tmp_path, monkeypatch, kind, config, words
):
    edit_json(copy_of(tiny(kind), tmp_path) / "config.json", **config)
    monkeypatch.setattr(Checkpoint, "tensors", lambda _: pytest.fail("the weights were fetched"))
    with pytest.raises(StartupError, match=f"^config.json has {words}"):
        Driver(tmp_path, graphs="off")
    with pytest.raises(StartupError, match=f"^--draft-model: config.json has {words}"):
        Driver(tiny(), speculate="draft", draft_model=tmp_path)


def machine(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root


V1 = {
    "proc/self/cgroup": "4:memory:/box\n1:cpu,cpuacct:/box\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/cpu/box/cpu.cfs_quota_us": "350000",
    "sys/fs/cgroup/cpu/box/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/memory/box/memory.limit_in_bytes": "5000",
    "sys/fs/cgroup/memory/box/memory.usage_in_bytes": "3000",
    "sys/fs/cgroup/memory/box/memory.stat": "inactive_file 1\ntotal_inactive_file 500\n",
}
V2_WITH_THE_LIMIT_ON_A_PARENT = {
    "proc/self/cgroup": "0::/pod/box\n",
    "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/box/memory.max": "max",
    "sys/fs/cgroup/pod/box/memory.current": "10",
    "sys/fs/cgroup/pod/cpu.max": "350000 100000",
    "sys/fs/cgroup/pod/memory.max": "5000",
    "sys/fs/cgroup/pod/memory.current": "3000",
    "sys/fs/cgroup/pod/memory.stat": "anon 2500\nactive_file 200\ninactive_file 300\n",
}


@pytest.mark.parametrize("files", [V1, V2_WITH_THE_LIMIT_ON_A_PARENT], ids=["v1", "v2"])
def test_cgroup_limits_bound_the_cores_and_the_memory(tmp_path, monkeypatch, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    root = machine(tmp_path, files)
    assert (host.usable_cores(root), host.available_memory(root)) == (3, 2500)


def test_threads_of_one_core_count_once(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 4}, raising=False)
    path = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    files = {path.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}
    assert host.usable_cores(machine(tmp_path, files)) == 2
