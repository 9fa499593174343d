"""The self-check's large steps, which reach the tiles that its short batch doesn't."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tailrace import StartupError
from tailrace.engine.kv.paging import Paging
from tailrace.engine.limits import Limits
from tailrace.engine.plan import StepResult
from tailrace.engine.runner import selfcheck
from tailrace.engine.runner.large_steps import LargeSteps
from tailrace.kernels.gpu import attention, comparison
from tailrace.kernels.reference.backend import ReferenceKernels
from tests.gpu.strict import start_unchecked
from tests.support.checkpoints import built, byte_tokenizer, randomize, save_tiny, tiny_config

pytestmark = pytest.mark.timeout(900)

SAMPLE = comparison._SAMPLE  # The fixture below shrinks it.
TOKENS = 70  # With 8 heads on a KV head and every expert chosen, they take both tall tiles.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = tiny_config("granitemoe")
    config.update({"num_hidden_layers": 2, "num_local_experts": 2, "num_experts_per_tok": 2})
    config.update({"hidden_size": 32, "num_attention_heads": 8, "num_key_value_heads": 1})
    randomize(built(config)).half().save_pretrained(folder := tmp_path_factory.mktemp("experts"))
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def loaded(folder):
    with (
        mock.patch.object(attention, "_TALL_TOKENS", TOKENS),
        mock.patch.object(selfcheck, "_REQUESTS", ()),
        mock.patch.object(comparison, "_SAMPLE", 32),
    ):
        sizes = {"max_num_seqs": 10, "max_num_batched_tokens": TOKENS}
        yield start_unchecked(folder, graphs="off", **sizes).loaded


def check(loaded):
    try:
        selfcheck.self_check(loaded.runner, loaded.weights.model, loaded.limits)
    finally:
        loaded.runner.reset()


def test_layers_of_one_shape_are_compared_once_a_step_and_nothing_is_left_behind(loaded):
    right = ReferenceKernels.attend
    with mock.patch.object(ReferenceKernels, "attend", autospec=True, side_effect=right) as attend:
        check(loaded)
    assert [len(call.args[1]) for call in attend.call_args_list] == [32, 10]
    assert not any(memory.any() for memory in loaded.runner.caches.paged)


@pytest.mark.parametrize(
    ("kernel", "constant", "value", "words"),
    [
        ("attend_kernel", "TILE_Q", 128, f"attention, the attend kernel .* of {TOKENS} tokens"),
        ("expert_kernel", "TILE_M", 128, f"mixture, the mix kernel .* of {TOKENS} tokens"),
        ("attend_kernel", "DECODE", True, "attention, the attend kernel .* of 10 tokens"),
    ],
    ids=["tall attention", "tall experts", "largest decode"],
)
def test_a_fault_in_only_one_variant_is_refused_and_named(
    loaded, monkeypatch, kernel, constant, value, words
):
    device, launch = loaded.gpu, loaded.gpu.launch
    if constant == "DECODE":
        monkeypatch.setattr(selfcheck, "_STEP_TOKENS", TOKENS)

    def spoiling(launched, grid, arguments, constants):
        variant = launch(launched, grid, arguments, constants)
        if launched.fn.__name__ == kernel and constants[constant] == value:
            out = arguments[0].view(-1)
            device.copy(out[160:320], out[:160])
        return variant

    monkeypatch.setattr(device, "launch", spoiling)
    with pytest.raises(StartupError, match=f"self-check failed: in layer 0's {words}"):
        check(loaded)


@pytest.mark.parametrize(
    ("tokens", "context", "prefills"),
    [(4096, 256, [64, 128, 256, 512, 1024, 2048]), (300, 8, [75, 150, 300])],
)
def test_the_steps_double_up_to_the_largest_and_end_with_a_full_batch(tokens, context, prefills):
    lengths = {}

    def launch(plan):
        lengths.update((entry.row, entry.length) for entry in plan.entries)
        return lambda: StepResult(plan.number, [5] * len(plan.entries))

    runner = SimpleNamespace(vocab=9, paging=Paging(), launch=launch)
    *prompts, decode = LargeSteps(runner, Limits(context, 256, tokens, 999)).beyond(48, 3)
    assert [plan.tokens for plan in prompts] == prefills
    assert [entry.tokens for entry in decode.entries] == [None] * 256
    assert max(lengths[entry.row] for entry in decode.entries) < context


@pytest.mark.parametrize("count", [129, 300, 2048])
def test_a_sample_has_every_row_of_a_tile_and_every_tile(count, monkeypatch):
    monkeypatch.setattr(comparison, "_SAMPLE", SAMPLE)
    checks = comparison.Comparison(None, None, {}, 0)
    checks.thinned = True
    sample = checks._tokens_to_compare(count)
    assert len(sample) <= 129
    assert (sample % 128).unique().equal(torch.arange(128))
    assert (sample // 128).unique().equal(torch.arange(-(-count // 128)))
    assert sample[-1] == count - 1


@pytest.mark.parametrize("kind", ["qwen3.5", "deepseek-v4"])
def test_rows_state_beyond_the_short_batch_is_checked_and_cleared(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(selfcheck, "_REQUESTS", ())
    monkeypatch.setattr(selfcheck, "_STEP_TOKENS", 4)
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 5, "max_model_len": 32}
    loaded = start_unchecked(save_tiny(tmp_path, kind, torch.float16), **sizes).loaded
    check(loaded)
    assert not any(memory.any() for memory in loaded.runner.caches.per_row)
