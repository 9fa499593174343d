"""Quantized checkpoints that are unsupported or broken."""

import copy
import json
import random

import pytest
import torch
from safetensors.torch import save_file

from tailrace import StartupError
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.loading.schemes.configs import read_scheme
from tailrace.engine.loading.tensors import TensorFiles
from tailrace.engine.models.sources import ALL, Cut
from tests.engine.loading.test_checkpoints import edit_tensors, refusal
from tests.support.checkpoints import copy_of
from tests.support.quantized_checkpoints import (
    FORMATS,
    FUSED_FORMATS,
    WEIGHTS,
    checkpoints,
    save_quantized,
    unquantized,
)

AT = "model.layers.0.self_attn.q_proj."
GPTQ, AWQ, FP8 = (FORMATS[name].config for name in ("gptq", "awq", "fp8-block"))
ROUND, COMPRESSED = FORMATS["auto-round"].config, FORMATS["ct-w4a16"].config


def compressed(stored="pack-quantized", **weights):
    group = {"weights": {"num_bits": 4, "strategy": "group", "group_size": 128} | weights}
    return COMPRESSED | {"format": stored, "config_groups": {"group_0": group}}


def refused_unopened(folder):
    (folder / WEIGHTS).unlink()
    with pytest.raises(StartupError) as raised:
        Checkpoint(str(folder))
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        *(
            ({"quant_method": method}, f"as '{method}'")
            for method in ("bitsandbytes", "exl2", "exl3", "marlin", "torchao", "quark", "hqq")
        ),
        ({"load_in_4bit": True}, "as 'bitsandbytes'"),
        ({"size": 3}, "with no quant_method"),
        (FP8 | {"fmt": "e5m2"}, "FP8 of type 'e5m2'"),
        (FP8 | {"fmt": "e4m3fnuz"}, "FP8 of type 'e4m3fnuz'"),
        (GPTQ | {"group_size": 8}, "groups of 8, not a multiple of 16"),
        (GPTQ | {"bits": 7}, "7-bit integers"),
        (GPTQ | {"dynamic": {"+:.*up_proj": {"bits": 1}}}, "1-bit integers"),
        (GPTQ | {"checkpoint_format": "marlin"}, "format 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "format 'marlin'"),
        (GPTQ | {"rotation": "hadamard"}, "`rotation`"),
        (GPTQ | {"adapter": {"rank": 32}}, "`adapter`"),
        (AWQ | {"version": "GEMV"}, "AWQ in the format 'gemv'"),
        (AWQ | {"backend": "llm-awq"}, "'llm-awq'"),
        (AWQ | {"bits": 8}, "8-bit integers, where bits must be one of [4]"),
        (ROUND | {"packing_format": "auto_round:mlx"}, "format 'auto_round:mlx'"),
        (ROUND | {"data_type": "mx_int"}, "data_type 'mx_int'"),
        (ROUND | {"rotation_config": {"block_size": 32}}, "`rotation_config`"),
        (COMPRESSED | {"transform_config": {"config_groups": {"u": {}}}}, "`transform_config`"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed("marlin-24"), "format 'marlin-24'"),
        (compressed("dense"), "format 'dense'"),
        (compressed(strategy="attn_head"), "strategy 'attn_head'"),
        (compressed(type="float", num_bits=6), "6-bit 'float'"),
        (compressed(type="float", num_bits=8, symmetric=False), "floats with zero points"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "ModelOpt as 'W4A8_AWQ'"),
        ({"quant_algo": "NVFP4", "pre_quant_scale": True}, "`pre_quant_scale`"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "INT8"}}},
            "ModelOpt as 'INT8'",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_scheme_is_refused_by_its_config_alone(tiny, tmp_path, config, words):
    message = refused_unopened(copy_of(tiny(), tmp_path, quantization_config=config))
    assert words in message
    assert "GPTQ, AWQ (GEMM)" in message


def test_mlx_is_named_although_its_config_names_nothing(tiny, tmp_path):
    bare = {"group_size": 64, "bits": 4}
    fields = {"quantization": bare, "quantization_config": bare}
    assert "for MLX" in refused_unopened(copy_of(tiny(), tmp_path, **fields))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("fp8", "`quantization_config` is 'fp8', but must be of type dict"),
        (GPTQ | {"bits": "4"}, "`bits` is '4', but must be of type int"),
        (GPTQ | {"group_size": 0}, "size [1, 0]"),
        (FP8 | {"weight_block_size": [128]}, "size [128]"),
    ],
)
def test_a_malformed_config_names_its_field(tiny, tmp_path, config, words):
    assert words in refused_unopened(copy_of(tiny(), tmp_path, quantization_config=config))


def without(key):
    return lambda t: t.pop(AT + key)


def changed(key, change):
    return lambda t: t.update({AT + key: change(t[AT + key]).contiguous()})


def with_first(key, value):
    def change(tensors):
        tensor = tensors[AT + key]
        (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).view(-1)[0] = value

    return change


def added(key, tensor):
    return lambda t: t.update({AT + key: tensor})


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("gptq", without("qzeros"), f"no tensor {AT}qzeros, which {AT}weight needs"),
        ("gptq", changed("qweight", lambda t: t[:-1]), "has shape [11, 96], but config.json"),
        ("gptq", changed("qweight", torch.Tensor.long), "is torch.int64, but must be I32"),
        ("gptq", changed("scales", lambda t: t.T), "[96, 3], but config.json implies [3, 96]"),
        ("gptq", changed("qzeros", lambda t: t + 0x11111111), "zero points are 9, not 8"),
        ("gptq", with_first("scales", torch.nan), "NaN or infinite"),
        ("gptq", with_first("bias", 0.5), f"has {AT}bias, but its config has none"),
        ("gptq", with_first("g_idx", 3), "names group 3, but there are 3 groups"),
        ("gptq", with_first("g_idx", -2), "names group -2"),
        ("gptq", with_first("g_idx", 1), "uneven groups; each must have 32 inputs"),
        ("gptq", added("weight", torch.ones(96, 96)), f"{AT}weight may change"),
        ("gptq-actorder", without("g_idx"), f"no tensor {AT}g_idx"),
        ("awq", without("scales"), f"no tensor {AT}scales"),
        ("awq", changed("qweight", lambda t: t.T), "implies [96, 12]"),
        ("ct-w4a16", with_first("weight_shape", 95), "is [95, 96], but config.json implies"),
        ("ct-w4a16-zeros", without("weight_zero_point"), "no tensor"),
        ("ct-w4a16-actorder", without("weight_g_idx"), "no tensor"),
        ("ct-w8a8", without("weight_scale"), f"no tensor {AT}weight_scale,"),
        ("ct-fp8-channel", added("weight_zero_point", torch.ones(96, 1)), "is not zero"),
        ("ct-nvfp4", without("weight_global_scale"), f"no tensor {AT}weight_global_scale"),
        ("ct-nvfp4", with_first("weight_global_scale", 0), "makes weights infinite"),
        ("ct-nvfp4", with_first("weight_global_scale", torch.inf), "NaN or infinite"),
        ("ct-nvfp4", with_first("weight_scale", 0xFF), "NaN or infinite"),
        ("ct-mxfp4", with_first("weight_scale", 0xFF), "NaN or infinite"),
        ("ct-mxfp4", with_first("weight_scale", 0xFE), "makes weights infinite"),
        ("modelopt-nvfp4", without("weight_scale_2"), f"no tensor {AT}weight_scale_2"),
        ("modelopt-nvfp4", added("pre_quant_scale", torch.ones(96)), "pre_quant_scale may change"),
        ("fp8-block", with_first("weight", 0xFF), "NaN or infinite"),
        ("fp8-block", changed("weight", torch.Tensor.float), "not quantized, but has"),
        ("fp8-block", changed("weight", lambda t: t.to(torch.float8_e4m3fnuz)), "FNUZ"),
        ("fp8-block", changed("weight_scale_inv", torch.Tensor.int), "is torch.int32"),
    ],
    ids=lambda value: value.replace(AT, "") if isinstance(value, str) else "",
)
def test_a_broken_matrix_is_refused_by_name(shared_folders, tmp_path, name, change, words):
    edit_tensors(copy_of(checkpoints(shared_folders, "moe", name)[0], tmp_path) / WEIGHTS, change)
    assert words in (message := refusal(tmp_path))
    assert AT in message


def test_quantized_tensors_without_their_config_say_so(shared_folders, tmp_path):
    copy_of(checkpoints(shared_folders, "moe", "gptq")[0], tmp_path, quantization_config=None)
    assert "qweight is torch.int32, but config.json has no quantization_config" in refusal(tmp_path)


def test_transposed_experts_are_not_mistaken_for_ordinary_ones(shared_folders, tmp_path):
    source = unquantized(shared_folders, "gpt-oss")
    save_quantized(source, tmp_path, FORMATS["fp8-fbgemm"], lambda name: name.endswith("_proj"))
    assert "gpt-oss's experts are served as MXFP4" in refusal(tmp_path / "quantized")


ODD_VALUES = [None, True, 0, -1, 3, 16, 10**30, 0.5, "", "x\n", "gptq", [], [0], [16, 16], {}]
ODD_VALUES += [{"a": 1}, {"a": {"bits": None}}, [[1]], "group", "block", "MIXED_PRECISION"]
ODD_TYPES = [torch.int8, torch.uint8, torch.int32, torch.int64, torch.int16, torch.float16]
ODD_TYPES += [torch.float32, torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.bool]


def damage_config(config, chance):
    place = config
    while place:
        key = chance.choice(list(place))
        if not isinstance(place[key], dict) or chance.random() < 0.2:
            place[key] = copy.deepcopy(chance.choice(ODD_VALUES))
            return
        place = place[key]


def damage_tensor(tensors, chance, every_key):
    tensor = tensors.pop(key := chance.choice(list(tensors)))
    shape, dtype, size = list(tensor.shape), tensor.dtype, tensor.numel()
    match chance.randrange(6):
        case 0:
            return
        case 1:
            key = chance.choice(every_key)
        case 2:
            dtype = chance.choice(ODD_TYPES)
        case 3:
            shape = chance.choice(
                [[], [0], [size], shape[::-1], [1, *shape], [*shape, 1], shape[1:]]
            )
        case 4:
            shape = [chance.choice([0, 1, 2, side, side, side + 1]) for side in shape]
    size = torch.Size(shape).numel() * dtype.itemsize
    noise = torch.tensor(list(chance.randbytes(size)), dtype=torch.uint8)
    tensors[key] = noise.view(dtype).view(shape) if size else torch.empty(shape, dtype=dtype)


def test_damaged_configs_and_tensors_are_refused_or_give_finite_weights(tmp_path):
    chance, forms = random.Random(0), [*FORMATS.values(), FUSED_FORMATS["gpt-oss"]]
    weight = torch.randn(32, 64, generator=torch.Generator().manual_seed(0))
    packed = [{key: t.contiguous() for key, t in form.pack(weight)[0].items()} for form in forms]
    every_key, served = sorted({key for tensors in packed for key in tensors}), 0
    for trial in range(2500):
        index = trial % len(forms)
        config, tensors = json.loads(json.dumps(forms[index].config)), dict(packed[index])
        fused = "blocks" in tensors
        if stacked := fused or chance.random() < 0.2:
            tensors = {key: torch.stack([t, t]) for key, t in tensors.items()}
        for _ in range(chance.randint(1, 2)):
            if chance.random() < 0.4:
                damage_config(config, chance)
            else:
                damage_tensor(tensors, chance, every_key)
        start = "a.down_proj_" if fused else "a."
        named = {start + key: tensor for key, tensor in tensors.items()} | {"n": torch.ones(1)}
        save_file(named, path := tmp_path / WEIGHTS)
        rows, name = chance.choice([ALL, slice(5, 20)]), "a.down_proj" if fused else "a.weight"
        cut = Cut(32, 64, rows, slice(7, 50), (1, 2) if stacked else None, fused)
        try:
            scheme = read_scheme({"quantization_config": config}, {}, "model")
            matrix = TensorFiles([path], None, scheme).matrix(name, cut)
        except StartupError as error:
            assert "\n" not in str(error)  # noqa: PT017
            continue
        decoded = matrix if isinstance(matrix, torch.Tensor) else matrix.decode()
        assert decoded.shape == weight[rows, 7:50].shape
        assert decoded.isfinite().all()
        served += 1
    assert 100 < served < 1500
