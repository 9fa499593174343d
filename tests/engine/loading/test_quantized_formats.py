"""Each quantized safetensors format, against the libraries that write it and transformers."""

import itertools
import json

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file, save_file

from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.loading.schemes import bits
from tailrace.engine.loading.schemes.configs import read_scheme
from tailrace.engine.loading.tensors import TensorFiles
from tailrace.engine.models.sources import ALL, Cut
from tailrace.kernels.quantized import Quantized
from tests.engine.loading.test_checkpoints import edit_tensors
from tests.engine.models.test_families import TOKENS
from tests.support.checkpoints import copy_of, edit_json
from tests.support.drafts import Drafting
from tests.support.engines import Driver, crowd, request, scorer
from tests.support.kernel_sets import best_kernels
from tests.support.oracles import Choices, FullPrecisionKernels, divergences, load_oracle
from tests.support.packages import pack_into
from tests.support.quantized_checkpoints import (
    FORMATS,
    WEIGHTS,
    checkpoints,
    fp8,
    gptq,
    in_layers,
    save_quantized,
    unquantized,
)

PROMPT = TOKENS[:24]
UP, DOWN = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"
OTHER_LAYOUTS = [
    *(("fused", name) for name in ("fp8-block", "fp8-mistral", "fp8-halves", "modelopt-nvfp4")),
    *(("stacked", name) for name in ("ct-w4a16-zeros", "ct-fp8-channel")),
    *(("latent", name) for name in ("fp8-block", "awq", "gptq-actorder")),
    ("gpt-oss", "gpt-oss"),
    ("gpt2", "gptq"),
    ("biased", "awq"),
]
# The model has a dense layer and a layer of experts.
every_case = pytest.mark.parametrize(
    ("model", "name"), [*(("moe", name) for name in FORMATS), *OTHER_LAYOUTS]
)


def opened(folder):
    return Checkpoint(str(folder)).tensors()


def assert_decodes_to(folder, plain):
    files = opened(folder)
    for name, expected in load_file(plain / WEIGHTS).items():
        assert name in files
        assert torch.equal(files.read(name, *expected.shape), expected), name


def assert_logits_match(folder, plain):
    with torch.no_grad():
        expected = load_oracle(plain)(torch.tensor([PROMPT])).logits[0]
    ours = scorer(folder, FullPrecisionKernels())(PROMPT)
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=0)


@every_case
def test_decoded_weights_are_exactly_the_oracles(shared_folders, model, name):
    assert_decodes_to(*checkpoints(shared_folders, model, name))


@pytest.mark.parametrize(
    ("name", "changes", "declared"),
    [
        *((name, {}, True) for name in ("fp8-block", "fp8-fbgemm", "modelopt-fp8")),
        ("ct-fp8-channel", {}, True),
        ("ct-fp8-tensor", {}, False),
        ("fp8-block", {"activation_scheme": "none"}, False),
        ("modelopt-fp8", {"quant_algo": "FP8_PB_WO"}, False),
    ],
)
def test_fp8_matrices_know_whether_the_config_declares_fp8_activations(
    shared_folders, name, changes, declared
):
    path = checkpoints(shared_folders, "moe", name)[0] / WEIGHTS
    scheme = read_scheme({"quantization_config": FORMATS[name].config | changes}, {}, name)
    cut = Cut(*load_file(path)[f"{UP}.weight"].shape)
    assert TensorFiles([path], None, scheme).matrix(f"{UP}.weight", cut).fp8_inputs == declared


@pytest.mark.parametrize(
    ("model", "name"), [*itertools.product(["dense", "moe"], FORMATS), *OTHER_LAYOUTS]
)
def test_logits_match_transformers_on_those_weights(shared_folders, model, name):
    assert_logits_match(*checkpoints(shared_folders, model, name))


@pytest.mark.parametrize("name", FORMATS)
def test_any_rows_and_columns_stay_quantized_in_about_their_stored_size(shared_folders, name):
    folder, plain = checkpoints(shared_folders, "moe", name)
    files, expected = opened(folder), load_file(plain / WEIGHTS)[f"{DOWN}.weight"]
    scattered = torch.tensor([3, 4, 5, 50, 51, 95, 9])
    for rows in (ALL, slice(13, 70), scattered):
        for columns in (ALL, slice(48, 100), slice(53, 107)):
            part = files.matrix(f"{DOWN}.weight", Cut(96, 160, rows, columns))
            assert isinstance(part, Quantized)
            assert torch.equal(part.decode(), expected[rows, columns])
    if "actorder" not in name:
        assert part.codes.shape == (7, 107 - 48)
    stored = sum(t.nbytes for n, t in load_file(folder / WEIGHTS).items() if n.startswith(DOWN))
    # The narrow rows repeat their scales more than a real model's, and offsets need them twice.
    assert files.matrix(f"{DOWN}.weight", Cut(96, 160)).packed_bits < 1.25 * 8 * stored / 96 / 160


@every_case
def test_the_config_gives_a_lower_bound_of_the_size_that_the_files_give(
    shared_folders, model, name
):
    folder, plain = checkpoints(shared_folders, model, name)
    checkpoint = Checkpoint(str(folder))
    weights = sum(t.numel() for t in load_file(plain / WEIGHTS).values() if t.ndim > 1)
    stored = sum(t.nbytes for t in load_file(folder / WEIGHTS).values())
    found, routed = checkpoint.tensors().quantized, checkpoint.spec.layer_parameters.routed
    assert found.name == checkpoint.quantized.name
    assert checkpoint.quantized.bytes_of(weights, routed) < found.bytes_of(weights, routed)
    assert found.bytes_of(weights, routed) == pytest.approx(stored, rel=0.1)


@pytest.mark.parametrize(
    ("model", "name", "tensor", "cut"),
    [
        ("moe", "ct-w4a16", f"{UP}.weight", Cut(160, 96, slice(40, 60))),
        (
            "moe",
            "fp8-block",
            f"{UP}.weight",
            Cut(160, 96, torch.tensor([*range(10), *range(80, 90)])),
        ),
        (
            "gpt-oss",
            "gpt-oss",
            "model.layers.0.mlp.experts.gate_up_proj",
            Cut(128, 96, slice(20), ALL, (5, 7), True),
        ),
    ],
)
def test_only_the_wanted_rows_of_the_wanted_expert_are_read(
    shared_folders, model, name, tensor, cut
):
    files, sizes = opened(checkpoints(shared_folders, model, name)[0]), []
    files.on_read = sizes.append
    codes = 20 * 96 * files.matrix(tensor, cut).codebook.bits // 8
    assert codes < sum(sizes) < 1.15 * codes


@pytest.mark.parametrize("width", [2, 3, 4, 5, 6, 8])
def test_every_code_is_unpacked_at_every_place(monkeypatch, width):
    monkeypatch.setattr(bits, "_SLICE", 1000)
    codes = torch.randint(1 << width, (300, 77), generator=torch.Generator().manual_seed(0))
    packed = pack_to_int32((codes - (1 << width - 1)).to(torch.int8), width)
    assert torch.equal(bits.unpack(packed, width, 77), codes.byte())


@pytest.mark.parametrize("name", ["gptq", "awq", "ct-w4a16", "ct-fp8-channel", "ct-nvfp4"])
def test_the_tables_may_be_quantized_and_layers_left_out(shared_folders, tmp_path, name):
    def chosen(tensor):
        return "k_proj" not in tensor and "layers.1.mlp.up_proj" not in tensor

    save_quantized(unquantized(shared_folders, "dense"), tmp_path, FORMATS[name], chosen)
    assert isinstance(
        opened(tmp_path / "quantized").matrix("lm_head.weight", Cut(288, 96)), Quantized
    )
    assert_logits_match(tmp_path / "quantized", tmp_path / "plain")


def test_a_multimodal_checkpoints_tower_counts_for_nothing(shared_folders, tmp_path):
    def nest(tensors):
        for name in list(tensors):
            tensors[f"language_model.{name}"] = tensors.pop(name)
        tensors["vision_tower.dense.weight"] = torch.zeros(200, 200)

    source, plain = checkpoints(shared_folders, "dense", "awq")
    edit_tensors(copy_of(source, tmp_path) / WEIGHTS, nest)
    text = json.loads((source / "config.json").read_text())
    outer = {"model_type": "mistral3", "quantization_config": text.pop("quantization_config")}
    (tmp_path / "config.json").write_text(json.dumps(outer | {"text_config": text}))
    assert opened(tmp_path).quantized == opened(source).quantized
    assert_logits_match(tmp_path, plain)


@pytest.mark.parametrize(
    ("name", "file", "content", "in_config"),
    [
        ("gptq-actorder", "quantize_config.json", {"bits": 4, "group_size": 64}, None),
        (
            "gptq-v2",
            "quantize_config.json",
            FORMATS["gptq-v2"].config,
            {"quant_method": "gptq", "bits": 4},
        ),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}, None),
        ("modelopt-fp8", "hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}, None),
        (
            "modelopt-nvfp4",
            "hf_quant_config.json",
            {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}},
            FORMATS["fp8-block"].config,
        ),
    ],
)
def test_the_config_may_be_in_a_file_of_its_own(
    shared_folders, tmp_path, name, file, content, in_config
):
    source, plain = checkpoints(shared_folders, "moe", name)
    (copy_of(source, tmp_path, quantization_config=in_config) / file).write_text(
        json.dumps(content)
    )
    assert_decodes_to(tmp_path, plain)


@pytest.mark.parametrize(
    "config",
    [
        {
            "quant_method": "compressed-tensors",
            "format": "dense",
            "kv_cache_scheme": {"num_bits": 8},
        },
        {"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"},
        FORMATS["gptq"].config,  # It was left behind when the weights were decoded.
    ],
)
def test_plain_weights_are_served_whatever_else_is_quantized(shared_folders, tmp_path, config):
    source = unquantized(shared_folders, "dense")
    assert opened(copy_of(source, tmp_path, quantization_config=config)).quantized is None
    assert_decodes_to(tmp_path, source)


def test_modelopts_blocks_have_four_dimensions(tmp_path):
    weight = torch.randn(256, 384, generator=torch.Generator().manual_seed(0))
    form = fp8({}, (128, 128), "weight_scale", lambda scales: scales[:, None, :, None])
    tensors, expected = form.pack(weight)
    named = {f"a.{key}": tensor for key, tensor in tensors.items()}
    save_file(named | {"norm": torch.ones(1)}, path := tmp_path / WEIGHTS)
    scheme = read_scheme({}, {"hf_quant_config.json": {"quant_algo": "FP8_PB_WO"}}, "m")
    assert torch.equal(TensorFiles([path], None, scheme).read("a.weight", 256, 384), expected)


def test_a_gptq_zero_point_of_0_borrows_from_its_neighbour(shared_folders, tmp_path):
    """GPTQModel writes the older format by subtracting from whole words."""
    source, _ = checkpoints(shared_folders, "moe", "gptq-v2")
    newer, name = copy_of(source, tmp_path / "newer"), f"{UP}.qzeros"
    edit_tensors(newer / WEIGHTS, lambda t: t[name].bitwise_and_(0x0FF0F0F0))
    older = copy_of(newer, tmp_path / "older", quantization_config=FORMATS["gptq"].config)
    edit_tensors(older / WEIGHTS, lambda t: t[name].sub_(0x11111111))
    assert torch.equal(*(opened(each).read(f"{UP}.weight", 160, 96) for each in (older, newer)))


def test_an_expert_that_calibration_never_reached_keeps_the_others_layout(shared_folders, tmp_path):
    """Its columns are in order, and its zero points are all in the middle."""
    source, idle = unquantized(shared_folders, "moe"), gptq(group=64, sym=True)
    save_quantized(source, tmp_path / "first", idle, lambda name: ".experts.1." in name)
    for kind in ("quantized", "plain"):
        own = load_file(tmp_path / "first" / kind / WEIGHTS)
        own = {name: tensor for name, tensor in own.items() if ".experts.1." in name}
        others = checkpoints(shared_folders, "moe", "gptq-actorder")[kind == "plain"]
        edit_tensors(copy_of(others, tmp_path / kind) / WEIGHTS, lambda t, own=own: t.update(own))
    assert_logits_match(tmp_path / "quantized", tmp_path / "plain")


def test_the_precision_is_that_of_the_unquantized_tensors(shared_folders, tmp_path):
    source, plain = checkpoints(shared_folders, "moe", "fp8-block")

    def narrow(tensors):
        tensors.update({n: t.bfloat16() for n, t in tensors.items() if not in_layers(n)})

    edit_tensors(copy_of(source, tmp_path) / WEIGHTS, narrow)
    edit_json(tmp_path / "config.json", dtype="float16")
    expected = load_file(plain / WEIGHTS)[f"{UP}.weight"].bfloat16()
    ours = opened(tmp_path).read(f"{UP}.weight", 160, 96)
    assert ours.dtype == torch.bfloat16
    assert torch.equal(ours, expected)


def test_a_package_is_made_of_the_decoded_weights_without_the_added_biases(
    shared_folders, tmp_path
):
    folders = checkpoints(shared_folders, "dense", "gptq-actorder")
    packages = [pack_into(folder, tmp_path / folder.name) for folder in folders]
    ours, expected = ({p.name: p.read_bytes() for p in at.glob("packed-*")} for at in packages)
    assert len(ours) == 3
    assert ours == expected


ON_THE_CPU = [
    *(("moe", name) for name in ("fp8-block", "gptq-actorder", "ct-nvfp4", "ct-w8a8-zeros")),
    ("gpt-oss", "gpt-oss"),
]


@pytest.mark.parametrize(("model", "name"), ON_THE_CPU)
def test_the_cpu_kernels_stay_near_transformers(shared_folders, model, name):
    folder, plain = checkpoints(shared_folders, model, name)
    choices = Choices(kernels := best_kernels(1))
    ours, oracle = scorer(folder, kernels)(PROMPT), load_oracle(plain)
    with choices.favoured(near=0.5):
        expected = oracle(torch.tensor([PROMPT])).logits[0]
    # Activations are rounded to int8, except for FP8 weights.
    assert divergences(expected, ours).mean() < (1e-5 if "fp8" in name else 0.005)


@pytest.mark.parametrize(("model", "name"), ON_THE_CPU)
def test_a_crowd_and_speculation_change_no_bit(shared_folders, model, name):
    folder, subject = checkpoints(shared_folders, model, name)[0], request(7, 30, 12)
    alone = Driver(folder, graphs="off", max_num_seqs=1, threads=1).run(subject)["r7"]
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 24, "threads": 1}
    assert Driver(folder, **sizes).run(*crowd(5, longest=12), subject)["r7"] == alone
    drafting = Drafting(folder, speculate="draft", draft_model=str(folder), **sizes)
    assert drafting.run(subject)["r7"] == alone
    assert drafting.accepted > 0
