"""A package computes the model that its bytes define, and that is near the one that was packed."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tailrace import StartupError
from tailrace.engine.models.sources import Linear, MlpSource
from tailrace.engine.pack import verify_folder
from tailrace.engine.packages.encoder import encode_mlp
from tailrace.engine.packages.package import Package
from tailrace.kernels.cpu.backend import CpuKernels, runnable_sets
from tailrace.kernels.cpu.products import Products
from tailrace.kernels.interface import ExpertShape
from tests.engine.models.test_families import TOKENS
from tests.engine.test_same_tokens import subject
from tests.support.batches import randn
from tests.support.checkpoints import save_tiny
from tests.support.codes import dense
from tests.support.drafts import Drafting
from tests.support.engines import Driver, crowd, request, scorer
from tests.support.kernel_sets import matrix
from tests.support.oracles import Choices, FullPrecisionKernels, divergences
from tests.support.packages import MANIFEST, pack_into
from tests.support.predictors import save_pair, tiny_pair
from tests.support.products import relative_error
from tests.support.unpacked import save_unpacked

KINDS = ["llama", "llama-tied-biased", "gpt2", "granite", "granitemoe", "mixtral", "qwen3-moe"]
KINDS += ["glm4-moe", "deepseek-v3", "glm5", "qwen3.5", "qwen3-next", "gemma4", "gemma4-moe"]
KINDS += ["lfm2", "granite4", "granite4-moe", "phi3", "olmo3"]


@pytest.mark.parametrize(("kind", "bits"), [*((k, 4) for k in KINDS), ("gpt2", 3), ("glm5", 3)])
def test_logits_are_those_of_transformers_on_the_decoded_weights(
    tiny, packed, tmp_path, kind, bits
):
    package = packed(tiny(kind), bits)
    oracle = AutoModelForCausalLM.from_pretrained(save_unpacked(package, tmp_path / "plain"))
    choices = Choices(kernels := FullPrecisionKernels())
    ours = scorer(package, kernels)(TOKENS)
    with choices.favoured():
        torch.testing.assert_close(
            ours, oracle(torch.tensor([TOKENS])).logits[0], atol=2e-4, rtol=0
        )


@pytest.mark.parametrize(("bits", "most"), [(4, 0.073), (3, 0.142)])
@pytest.mark.parametrize("tails", [1, 3], ids=["Gaussian", "heavy-tailed"])
def test_at_a_real_width_the_error_is_that_of_the_code_on_a_gaussian(bits, most, tails):
    """The best scalar quantizers leave 0.097 and 0.186 of a Gaussian."""
    first, last = randn(128, 1024) ** tails, randn(1024, 64, seed=1) ** tails
    pair, shape = (Linear(first), Linear(last)), ExpertShape(1, 1, 1024, 64, "silu")
    source = MlpSource("mlp", shape, True, False, lambda: iter([pair]), range(1), range(64))
    expand, reduce = dense(encode_mlp(source, bits, CpuKernels(runnable_sets()[0], 2)), 1024)
    assert relative_error(expand.flatten(0, 2), first) < most
    assert relative_error(reduce[0], last) < most


# A stream's first symbols have few levels to choose from, and these streams have only 24.
@pytest.mark.parametrize(("bits", "most"), [(4, 0.11), (3, 0.21)])
@pytest.mark.parametrize("kind", ["llama-tied-biased", "gpt2", "granitemoe", "deepseek-v3"])
def test_every_decoded_tensor_is_near_the_original(tiny, packed, tmp_path, kind, bits, most):
    original = load_file(tiny(kind) / "model.safetensors")
    plain = save_unpacked(packed(tiny(kind), bits), tmp_path / "plain")
    decoded = load_file(plain / "model.safetensors")
    assert decoded.keys() == original.keys()
    for name, tensor in original.items():
        coded = tensor.ndim > 1 and ("experts" in name or "_linear" in name or ".mlp." in name)
        limit = most if coded else 0.01 if tensor.ndim == 2 else 0
        assert relative_error(decoded[name], tensor) <= limit, name


@pytest.mark.parametrize(("path", "most"), [("a16", 1e-5), ("a8", 2e-3)])
@pytest.mark.parametrize("kind", ["gpt2", "granite"])
def test_the_cpu_kernels_agree_with_the_reference(tiny, packed, kernels, kind, path, most):
    expected = scorer(packed(tiny(kind)), FullPrecisionKernels())(TOKENS)
    ours = scorer(packed(tiny(kind)), kernels, path=path)(TOKENS)
    assert divergences(expected, ours).mean() < most


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sharded_16_bit_checkpoints_are_packed(tmp_path, dtype):
    model = save_tiny(tmp_path / "model", "qwen2", dtype, max_shard_size="50KB")
    package = pack_into(model, tmp_path / "package")
    assert not list(package.glob("model*"))
    logits = (scorer(folder, FullPrecisionKernels())(TOKENS) for folder in (model, package))
    assert divergences(*logits).mean() < 0.1


@pytest.mark.parametrize("path", ["auto", "a16"])
@pytest.mark.parametrize(("set_name", "kind"), matrix(["llama", "deepseek-v3"], ["llama"]))
def test_tokens_ignore_the_batch_the_chunks_the_cache_and_preemption(
    tiny, packed, set_name, kind, path
):
    def driver(threads=2, **settings):
        kernels = CpuKernels(set_name, threads)
        return Driver(packed(tiny(kind)), kernels, package_activations=path, **settings)

    alone = driver(1, graphs="off", prefix_cache=False).run(subject())["r7"]
    assert len(set(alone[0])) > 20, "a repetitive reply would hide differences"
    cramped, again = driver(3, kv_cache_tokens=384, max_num_batched_tokens=33), subject()
    assert cramped.run(*crowd(9), subject())["r7"] == alone
    assert cramped.scheduler.preemptions
    cramped.run(subject())
    assert cramped.run(again)["r7"] == alone
    assert again.timeline.cached_tokens == 96
    assert cramped.runner.replayed_steps


@pytest.mark.parametrize("graphs", ["auto", "off"])
@pytest.mark.parametrize("prompt", [1, 8, 33])
def test_split_is_a16_for_a_prompt_and_a8_after_whatever_shares_the_step(
    tiny, packed, graphs, prompt
):
    def logits(path, *others, **settings):
        driver = Driver(packed(tiny("deepseek-v3")), package_activations=path, **settings)
        return driver.run(*others, request(1, prompt, 6))["r1"][1]

    split, a16, a8 = map(logits, ("split", "a16", "a8"))
    assert split[0] == a16[0] != a8[0]
    assert split[1] not in (a16[1], a8[1])
    assert logits("split", *crowd(5), graphs=graphs, max_num_batched_tokens=16) == split


@pytest.mark.parametrize("path", ["auto", "split"])
@pytest.mark.parametrize("drafter", ["mtp", "draft"])
def test_packed_drafters_are_accepted_and_change_no_bit(trained, packed, drafter, path):
    package, settings = packed(trained), {"speculate": drafter}
    if drafter == "draft":
        settings["draft_model"] = str(packed(trained, 3))
    driver = Drafting(package, package_activations=path, **settings)
    assert driver.run(*crowd(6)) == Driver(package, package_activations=path).run(*crowd(6))
    assert min(driver.accepted, driver.rejected) > 10
    drafting = [c for key, c in driver.runner.graphs.items() if key.phase != "decode"]
    assert {tuple(captured.paths) for captured in drafting if captured.replays} == {("a8",)}


def test_a_package_may_draft_for_the_model_that_it_was_made_from(trained, packed):
    driver = Drafting(trained, speculate="draft", draft_model=str(packed(trained)))
    assert driver.run(*crowd(4)) == Driver(trained).run(*crowd(4))
    assert driver.accepted > 2 * driver.rejected


def test_the_mtp_layer_is_coded_and_takes_memory_only_when_it_drafts(trained, packed):
    package = packed(trained)
    mlps = json.loads((package / MANIFEST).read_bytes())["contents"]["mlps"]
    assert {"model.layers.3.mlp.experts", "model.layers.3.mlp.shared_experts"} < mlps.keys()
    plain, drafting = (Driver(package, speculate=s).loaded.memory.weights for s in ("off", "mtp"))
    size = (package / "packed-layer-3.safetensors").stat().st_size
    assert drafting - plain == pytest.approx(size, rel=0.05)


def test_an_mtp_layer_under_its_own_root_is_packed_too(tmp_path):
    package = pack_into(save_pair(tmp_path / "plain", *tiny_pair("qwen3.5")), tmp_path / "package")
    assert "mtp.layers.0.mlp" in json.loads((package / MANIFEST).read_bytes())["contents"]["mlps"]
    verify_folder(package, None)
    drafting = Drafting(package, speculate="mtp")
    assert drafting.run(*crowd(2)) == Driver(package).run(*crowd(2))
    assert drafting.rejected


@pytest.mark.parametrize(
    ("kind", "words"), [("gpt-oss", "clamped experts"), ("nemotron-h", "activation relu2")]
)
def test_mlps_that_have_no_coded_kernel_are_refused_by_name(tiny, tmp_path, kind, words):
    with pytest.raises(StartupError, match=f"{words}, which a package can't hold"):
        pack_into(tiny(kind), tmp_path / "package")
    assert not (tmp_path / "package").exists()


def test_experts_stay_coded_in_memory(tiny, packed, monkeypatch):
    for name in ("pack_experts", "mix"):
        monkeypatch.delattr(Products, name)
    held, coded = [], Package.coded
    monkeypatch.setattr(Package, "coded", lambda *given: held.append(coded(*given)) or held[-1])
    driver = Driver(packed(tiny("granitemoe")))
    assert len(driver.run(request(1))["r1"][0]) == 20
    for block, stored in zip(driver.runner._model.blocks[1::2], held, strict=True):
        size = sum(part.nbytes for part in block.sublayer.experts.experts.memory)
        assert stored.codes.nbytes < size < 1.1 * stored.codes.nbytes


@pytest.mark.parametrize(
    ("is_package", "settings", "message"),
    [
        (False, {"package_activations": "a8"}, "--package-activations needs a package"),
        (True, {"weights": "int8"}, "is a package, whose weights are fixed"),
        (True, {"load_format": "random"}, "only with its own weights"),
        (True, {"package_activations": "split", "deterministic": True}, "choose a16 or a8"),
        (True, {"kv_cache_tokens": 2**30}, "not enough memory.*; try a smaller"),
    ],
)
def test_settings_that_cannot_apply_are_refused(tiny, packed, is_package, settings, message):
    with pytest.raises(StartupError, match=message):
        Driver(packed(tiny()) if is_package else tiny(), **settings)
