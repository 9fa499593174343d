"""Adapters, weight updates and sleep on the GPU back end."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from tailrace.engine.errors import StartupError
from tailrace.engine.runner import selfcheck
from tailrace.engine.runner.sleep import ReleasedMemory
from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.gpu.checked import row_error
from tailrace.kernels.reference.backend import ReferenceKernels
from tests.conftest import ON_GPU
from tests.gpu.conftest import open_device
from tests.support.adapters import logits_of, save_adapter
from tests.support.checkpoints import built, byte_tokenizer, randomize, tiny_config
from tests.support.engines import Driver, request
from tests.support.low_rank import SLOTS, adapted
from tests.support.oracles import divergences
from tests.support.vision import as_tensor

pytestmark = pytest.mark.timeout(900)

SIZES = {"max_num_seqs": 1, "max_num_batched_tokens": 2, "max_model_len": 32, "prefix_cache": False}
ASKED = request(1, prompt=2, max_tokens=2)


@pytest.mark.parametrize("picked", [False, True])
def test_each_token_gets_its_own_adapters_updates(kernels, dtype, picked):
    before, ours = adapted(kernels, dtype, picked)
    tolerance = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}[dtype]
    assert row_error(ours, adapted(ReferenceKernels(), dtype, picked)[1]) < tolerance
    if not picked:
        assert (ours != before).any(1).tolist() == [slot in (1, 255) for slot in SLOTS]
        for token in (3, 16):
            assert adapted(kernels, dtype, only=token)[1][0].equal(ours[token])


def one_layer(seed):
    config = tiny_config("llama")
    config.num_hidden_layers = 1
    return randomize(built(config), seed).half()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    one_layer(0).save_pretrained(folder := tmp_path_factory.mktemp("one-layer"))
    byte_tokenizer().save_pretrained(folder)
    return folder


def started(folder, checked=(), **settings):
    """The interpreter is slow, so the self-check runs only the `checked` requests."""
    with mock.patch.object(selfcheck, "_REQUESTS", selfcheck._REQUESTS if ON_GPU else checked):
        return Driver(folder, gpu=open_device(), **SIZES | settings)


def test_an_adapter_matches_peft_and_is_in_the_self_check(folder, tmp_path):
    pytest.importorskip("peft")  # A GPU host may lack it.
    oracle, lora = save_adapter(tmp_path, folder, head=True), {"a": str(tmp_path)}
    checked = [(1, 1, selfcheck._REQUESTS[1][2])]
    driver = started(folder, checked, lora=lora)
    tokens, logits = driver.run(replace(ASKED, adapter=1))[ASKED.id]
    assert divergences(logits_of(oracle, ASKED.prompt, tokens), as_tensor(logits)).max() < 1e-4
    assert driver.runner.replayed_steps
    with (
        mock.patch.object(GpuKernels, "adapt"),
        mock.patch.object(selfcheck, "_REQUESTS", checked),
        pytest.raises(StartupError, match="adapt"),
    ):
        selfcheck.self_check(driver.runner, driver.loaded.weights.model, driver.loaded.limits)


def test_an_update_and_a_sleep_keep_the_bits_of_a_fresh_start(folder):
    driver = started(folder, weights="int8")
    fresh, weights, gpu = driver.run(ASKED), driver.loaded.weights, driver.loaded.gpu
    weights.check(one_layer(1).float().state_dict()).write()
    updated = driver.run(ASKED)
    assert updated != fresh

    memory, held = ReleasedMemory(gpu), [*weights.tensors(), *driver.runner.state_memory]
    memory.release(driver.runner.state_memory, keep=False)
    memory.release(weights.tensors(), keep=True)
    assert not any(tensor.untyped_storage().nbytes() for tensor in held)
    memory.restore()
    driver.runner.capture()
    assert driver.run(ASKED) == updated

    memory.release(weights.replaceable(), keep=False)
    update = weights.check(folder)
    memory.restore()
    update.write()
    driver.runner.capture()
    assert driver.run(ASKED) == fresh
