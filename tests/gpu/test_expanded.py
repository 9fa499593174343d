"""Latent attention in the expanded form: its kernels, and the steps that choose it."""

from unittest import mock

import pytest
import torch

from tailrace import StartupError
from tailrace.engine.runner import selfcheck
from tailrace.kernels.expanded import Expansion
from tailrace.kernels.gpu import expanded
from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.interface import BLOCK_SIZE, CaptureError, Chunk, Latents
from tailrace.kernels.reference.latent import attend_projected
from tests.gpu.strict import start_unchecked
from tests.gpu.test_parity import REFERENCE, assert_close, get, put
from tests.support.adapters import logits_of
from tests.support.batches import Sequences, randn
from tests.support.checkpoints import built, byte_tokenizer, randomize, tiny_config
from tests.support.engines import request
from tests.support.oracles import divergences

pytestmark = pytest.mark.timeout(900)

ROTARY = 8


@pytest.mark.parametrize(
    ("sizes", "cached", "tokens", "int8"),
    [((2, 40, 20, 14), 0, 131, False), ((2, 40, 20, 14), 200, 140, True)]
    + [((2, 140, 150, 130), 100, 70, int8) for int8 in (False, True)],
    ids=["first chunk", "cached prefix", "wide", "wide int8"],
)
def test_a_chunk_in_several_passes(device, monkeypatch, sizes, cached, tokens, int8):
    """The chunk lies between two other entries, and every slot but its own row's is NaN."""
    monkeypatch.setattr(expanded, "_PASS_KEYS", 128)
    kernels, (heads, rank, plain, value) = GpuKernels(device, torch.float16, False), sizes
    weights = [randn(heads, *size, seed=1) * rank**-0.5 for size in ((rank, plain), (value, rank))]
    weights = [weight.half() for weight in weights]
    queries = [randn(tokens + 5, heads * n, seed=n).half() for n in (plain, ROTARY)]

    def staged(k):
        sequences = Sequences(k, 3, cached + tokens)
        sequences.step({1: [0], 2: [0] * cached} if cached else {1: [0]})
        return sequences.step({1: [0] * 3, 2: [0] * tokens, 3: [0] * 2}), sequences.blocks

    host_batch, blocks = staged(REFERENCE)
    past = torch.arange(cached + tokens)
    slots = host_batch.state.block_table[2, past // BLOCK_SIZE] * BLOCK_SIZE + past % BLOCK_SIZE
    stored = [torch.full((blocks * BLOCK_SIZE, n), torch.nan).half() for n in (rank, ROTARY)]
    for part in stored:
        part[slots] = randn(len(slots), part.shape[1], seed=2).half()

    expansion = Expansion(*(kernels.pack_heads(w, int8=int8) for w in weights), ROTARY)
    kernels.offer_expansion(expansion)
    kernels.reserve(256, 1, 1)
    out, scale = put(kernels, torch.full((tokens + 5, heads * value), 0.5)), plain**-0.5
    inputs = *(put(kernels, x) for x in queries), Latents(*(put(kernels, x) for x in stored)), scale
    kernels.attend_expanded(out, *inputs, expansion, Chunk(3, tokens, cached), staged(kernels)[0])

    floats = (x.float() for x in queries), (w.float() for w in weights)
    expected = attend_projected(*floats[0], Latents(*stored), scale, *floats[1], host_batch)
    out = get(kernels, out)
    assert_close(out[3:-2], expected[3:-2], torch.bfloat16 if int8 else torch.float16, roundings=4)
    assert (torch.cat([out[:3], out[-2:]]) == 0.5).all()


@pytest.mark.parametrize(
    ("dtype", "deterministic"), [(torch.float16, True), (torch.float32, False)]
)
def test_deterministic_and_float32_kernels_never_expand(device, dtype, deterministic):
    kernels, x = GpuKernels(device, dtype, deterministic), torch.zeros(1, 1)
    expansion = Expansion(*(kernels.pack_heads(x[None], int8=False) for _ in range(2)), ROTARY)
    kernels.offer_expansion(expansion)
    kernels.reserve(256, 1, 1)
    assert not kernels.expands(expansion.keys)
    with pytest.raises(CaptureError, match="no scratch was reserved to expand for 256 tokens"):
        kernels.attend_expanded(x, x, x, Latents(x, x), 1.0, expansion, Chunk(0, 256, 0), None)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a model of one dense layer, whose chunks of 6 tokens count as long."""
    monkeypatch.setattr("tailrace.kernels.expanded.SHORTEST_CHUNK", 6)

    def start(kind, **changes):
        config = tiny_config(kind)
        config.update({"num_hidden_layers": 1, "first_k_dense_replace": 1} | changes)
        config.update({"num_attention_heads": 3, "num_key_value_heads": 3})
        for name in ("layer_types", "mlp_layer_types"):
            if hasattr(config, name):
                setattr(config, name, getattr(config, name)[:1])
        (model := randomize(built(config)).half()).save_pretrained(tmp_path)
        byte_tokenizer().save_pretrained(tmp_path)
        sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 64}
        return start_unchecked(tmp_path, **sizes), model.float().eval()

    return start


@pytest.mark.parametrize(
    ("kind", "changes", "chunks"),
    [
        ("mistral4", {}, [(3, 13, 0), (1, 15, 13)]),
        ("deepseek-v32", {"index_topk": 22}, [(3, 13, 0), (1, 9, 13)]),
    ],
    ids=["dense", "sparse"],
)
def test_long_chunks_are_expanded_up_to_the_indexers_top_k_and_match_transformers(
    start, kind, changes, chunks
):
    driver, oracle = start(kind, **changes)
    requests = request(1, prompt=3, max_tokens=2), request(2, prompt=29, max_tokens=1)
    with mock.patch.object(expanded, "attend", wraps=expanded.attend) as attend:
        results = driver.run(*requests)
    assert [call.args[7] for call in attend.call_args_list] == chunks
    assert driver.runner.eager_steps == 0
    for asked in requests:
        tokens, rows = results[asked.id]
        ours = torch.stack([torch.frombuffer(bytearray(x), dtype=torch.float32) for x in rows])
        assert divergences(logits_of(oracle, asked.prompt, tokens), ours).max() < 1e-4


def test_the_self_check_notices_a_fault_in_carrying_sums_between_passes(start, monkeypatch):
    monkeypatch.setattr(selfcheck, "_REQUESTS", [(8, 1, selfcheck._REQUESTS[1][2])])
    loaded, attend = start("deepseek-v3")[0].loaded, expanded.attend
    selfcheck.self_check(loaded.runner, loaded.weights.model, loaded.limits)

    def wrong_in_short_passes(launch, out, *arguments):
        attend(launch, out, *arguments)
        if arguments[-1].keys == expanded.TILE_KEYS:
            launch.device.copy(out[1], out[0])

    monkeypatch.setattr(expanded, "attend", wrong_in_short_passes)
    with pytest.raises(StartupError, match="0's latent attention, the attend_expanded kernel"):
        selfcheck.self_check(loaded.runner, loaded.weights.model, loaded.limits)
