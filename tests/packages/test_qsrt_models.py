"""A QSRT package computes the model that its bytes define, with its experts still coded."""

import gc
import weakref

import pytest
import torch
from safetensors.torch import load_file

from tailrace import StartupError
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.loading.qsrt.package import QsrtPackage
from tailrace.engine.models.sources import MlpSource
from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.reference.qsrt import project
from tests.engine.test_same_tokens import subject
from tests.support.batches import randn
from tests.support.drafts import Drafting
from tests.support.engines import Driver, crowd, request, scorer
from tests.support.oracles import Choices, FullPrecisionKernels, load_oracle
from tests.support.products import relative_error
from tests.support.qsrt_packages import (
    SHARED,
    Geometry,
    decode_layer,
    layer_file,
    needs_shared,
    write_package,
)

MATRICES = "gate", "up", "down"


def products(package, layer, probes, experts=None, channels=None):
    """Yields each expert's three matrices, as the reader gives them, times the probes."""
    with Checkpoint(str(package)) as checkpoint:
        shape, source = checkpoint.spec.experts, checkpoint.tensors()
    own = experts or range(shape.count), channels or range(shape.intermediate)
    name = f"model.layers.{layer}.mlp.experts"
    weights = source.coded(MlpSource(name, shape, True, False, None, *own))
    for expert in range(len(own[0])):
        yield {
            name: project(probes[matrix == 2], weights, expert, matrix, a8=False)
            for matrix, name in enumerate(MATRICES)
        }


@pytest.fixture(scope="module")
def expected():
    return load_file(SHARED / "expected.safetensors")


@needs_shared
def test_every_matrix_is_what_qsrts_own_decoder_gives(expected):
    """The tests' decoder is checked here too, since it is the oracle for the other packages."""
    probes = [expected[f"probe.{name}"].view(1, -1) for name in ("hidden", "intermediate")]
    decoded, errors = decode_layer(SHARED / "package" / layer_file(1)), {}
    for expert, ours in enumerate(products(SHARED / "package", 1, probes)):
        for name, matrix in next(decoded).items():
            theirs = expected[key := f"expert.{expert}.{name}"].view(1, -1)
            errors[key] = relative_error(ours[name], theirs)
            assert relative_error(probes[name == "down"] @ matrix.T, theirs) < 1e-5
    assert errors.keys() == {key for key in expected if key.startswith("expert.")}
    assert max(errors.values()) < 1e-5


def logprob_errors(expected, kernels, path):
    ids = expected["ids"].flatten()
    logits = scorer(SHARED / "package", kernels, path=path)(ids.tolist())
    ours = logits.log_softmax(1)[:-1].gather(1, ids[1:, None])
    return (ours.flatten() - expected["logprobs"].flatten()).abs()


@needs_shared
def test_reference_logprobs_are_those_of_transformers_on_qsrts_own_decoding(expected):
    assert logprob_errors(expected, FullPrecisionKernels(), "a16").max() < 1e-4


@needs_shared
@pytest.mark.parametrize(("path", "most"), [("a16", 1e-3), ("a8", 0.08)])
def test_cpu_logprobs_are_near_those(expected, kernels, path, most):
    assert logprob_errors(expected, kernels, path).max() < most


@pytest.mark.parametrize(
    ("layer", "experts", "channels"),
    [(1, range(9), range(768)), (2, range(3, 8), range(256, 768)), (2, range(9), range(256))],
)
def test_any_experts_and_pairs_are_read_as_the_description_says(tmp_path, layer, experts, channels):
    """With three pairs, a rotation differs from its inverse. Layer 2 is the MTP layer."""
    package = write_package(tmp_path, Geometry(intermediate=768, experts=9, layers=2))
    probes, own = (randn(4, 128), randn(4, len(channels))), slice(channels.start, channels.stop)
    dense = list(decode_layer(package / layer_file(layer)))
    read = products(package, layer, probes, experts, channels)
    for expert, ours in zip(experts, read, strict=True):
        for name, matrix in dense[expert].items():
            part = matrix[:, own] if name == "down" else matrix[own]
            assert relative_error(ours[name], probes[name == "down"] @ part.T) < 1e-5


def test_logits_are_those_of_transformers_on_the_decoded_weights(qsrt_package, qsrt_decoded):
    tokens, choices = list(request(1, 40).prompt), Choices(kernels := FullPrecisionKernels())
    ours = scorer(qsrt_package, kernels)(tokens)
    with choices.favoured():
        theirs = load_oracle(qsrt_decoded)(torch.tensor([tokens])).logits[0]
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)


def test_the_mtp_layer_drafts_what_it_does_with_decoded_experts(qsrt_package, qsrt_decoded):
    coded = Drafting(qsrt_package, depth=2, speculate="mtp", package_activations="a16")
    dense = Drafting(qsrt_decoded, depth=2, speculate="mtp")
    for driver in (coded, dense):
        driver.run(request(1, 9, 30))
    assert len({tuple(tokens) for tokens in dense.drafts.values()}) > 10
    assert coded.drafts == dense.drafts


@pytest.mark.parametrize("path", ["auto", "a16"])
def test_tokens_are_the_same_alone_in_a_crowd_and_with_mtp(qsrt_package, path):
    def driver(kind=Driver, **settings):
        return kind(qsrt_package, package_activations=path, **settings)

    alone = driver(threads=1, graphs="off", prefix_cache=False).run(subject())["r7"]
    assert len(set(alone[0])) > 20, "a repetitive reply would hide differences"
    cramped = driver(kv_cache_tokens=384, max_num_batched_tokens=33)
    assert cramped.run(*crowd(9), subject())["r7"] == alone
    assert cramped.scheduler.preemptions
    assert cramped.runner.replayed_steps
    drafting = driver(Drafting, speculate="mtp")
    assert drafting.run(*crowd(4), subject())["r7"] == alone
    assert min(drafting.accepted, drafting.rejected) > 10


@pytest.mark.parametrize("speculate", ["off", "mtp"])
def test_experts_stay_coded_and_are_read_a_layer_at_a_time(qsrt_package, monkeypatch, speculate):
    read, packed, coded, pack = [], [], QsrtPackage.coded, CpuKernels.pack_coded

    def reading(*given):
        gc.collect()
        assert not any(earlier() is not None for earlier in read)
        read.append(weakref.ref((weights := coded(*given)).codes))
        return weights

    monkeypatch.setattr(QsrtPackage, "coded", reading)
    monkeypatch.setattr(CpuKernels, "pack_coded", lambda *a: packed.append(pack(*a)) or packed[-1])
    monkeypatch.setattr(CpuKernels, "pack_experts", None)
    reported = Driver(qsrt_package, speculate=speculate, graphs="off").loaded.memory.weights
    layers = [1, 2, 3] if speculate == "mtp" else [1, 2]
    assert len(packed) == len(layers)
    files = [qsrt_package / layer_file(layer) for layer in layers]
    resident = sum(part.nbytes for layer in packed for part in layer.memory)
    assert resident < 1.05 * sum(file.stat().st_size for file in files)
    plain = [qsrt_package / f"model-layer-{layer:03d}.safetensors" for layer in (0, *layers)]
    plain.append(qsrt_package / "model-outer.safetensors")
    assert reported == pytest.approx(resident + sum(p.stat().st_size for p in plain), rel=0.03)


def test_weights_rounds_the_rest_and_leaves_the_experts_coded(qsrt_package, monkeypatch):
    monkeypatch.setattr(CpuKernels, "pack_experts", None)
    plain, int8 = (Driver(qsrt_package, weights=weights) for weights in ("auto", "int8"))
    assert int8.loaded.resolved["weights"].value == "qsrt3+int8"
    assert int8.loaded.memory.weights < 0.85 * plain.loaded.memory.weights
    ours, exact = (
        torch.frombuffer(bytearray(d.run(request(1, 1, 1))["r1"][1][0]), dtype=torch.float32)
        for d in (int8, plain)
    )
    assert 0 < relative_error(ours, exact) < 0.05


def test_it_may_draft_for_another_model(qsrt_package, qsrt_decoded):
    driver = Drafting(qsrt_decoded, speculate="draft", draft_model=str(qsrt_package))
    assert driver.run(request(1)) == Driver(qsrt_decoded).run(request(1))
    assert driver.accepted > driver.rejected


def test_settings_that_it_rules_out(tmp_path):
    package = write_package(tmp_path, Geometry(layers=2, mtp=False))
    with pytest.raises(StartupError, match="has no multi-token-prediction layer"):
        Driver(package, speculate="mtp")
    with pytest.raises(StartupError, match="served only with its own weights"):
        Driver(package, load_format="random")
