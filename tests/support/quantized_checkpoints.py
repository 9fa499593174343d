"""Tiny quantized checkpoints. Other libraries pack them, and say which weights they stand for."""

import functools
import importlib
import importlib.util
import sys
import types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.checkpoints import KINDS, built, byte_tokenizer, copy_of, randomize

WEIGHTS = "model.safetensors"
# Every side is a multiple of 32, as the packers need, but a head is not a multiple of 16.
_SIZES = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2, "vocab_size": 288}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 24}
_SIZES |= {"bos_token_id": 0, "eos_token_id": 1, "max_position_embeddings": 256}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 64, "qk_nope_head_dim": 16, "qk_rope_head_dim": 32}
_LATENT |= {"v_head_dim": 24, "head_dim": None, "moe_intermediate_size": 32}
_LATENT |= {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
MODELS = {
    "dense": ("llama", _SIZES),
    "biased": ("qwen2", _SIZES | {"tie_word_embeddings": True}),
    "moe": ("qwen3_moe", _SIZES | _EXPERTS | {"mlp_only_layers": [0]}),
    "fused": (
        "qwen3_moe",
        _SIZES | _EXPERTS | {"mlp_only_layers": [0]},
    ),  # As transformers holds it.
    "stacked": ("granitemoe", _SIZES | {"num_local_experts": 3, "intermediate_size": 64}),
    "latent": ("deepseek_v3", _SIZES | _LATENT | {"num_experts_per_tok": 2}),
    "gpt-oss": ("gpt_oss", _SIZES | KINDS["gpt-oss"][1] | {"intermediate_size": 64}),
    "gpt2": ("gpt2", {"n_embd": 96, "n_layer": 1, "n_head": 4, "vocab_size": 288}),
}


class Format(NamedTuple):
    config: dict
    # From a matrix to the tensors of its module, and to the float32 weights that they stand for.
    pack: Callable


@functools.cache
def _auto_round():
    """auto-round's packers, without its `__init__` files, which patch transformers for everyone."""
    root = Path(importlib.util.find_spec("auto_round").origin).parent
    for folder in ("", "utils", "export", "export/export_to_awq"):
        package = types.ModuleType(f"auto_round/{folder}".strip("/").replace("/", "."))
        package.__path__, package.get_packing_device = [str(root / folder)], lambda _: "cpu"
        sys.modules[package.__name__] = package
    try:
        return {
            "gptq": importlib.import_module("auto_round_extension.torch.qlinear_torch_zp"),
            "gptq_v2": importlib.import_module("auto_round_extension.torch.qlinear_torch"),
            "awq": importlib.import_module("auto_round.export.export_to_awq.utils"),
        }
    finally:
        for name in [name for name in sys.modules if name.startswith("auto_round")]:
            del sys.modules[name]


def _over_blocks(weight, rows, columns, reduce):
    bands = [reduce(band, 0) for band in weight.split(rows)]
    return torch.stack([reduce(part, 1) for part in torch.stack(bands).split(columns, 1)], 1)


def _shuffled(inputs):
    """The same for matrices of one width, as for those that share their inputs."""
    return torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))


def _rounding(weight, bits, group, symmetric):
    """A linear layer with a bias of zeros, and its [outputs, groups] scales and zero points."""
    linear = torch.nn.Linear(*weight.shape[::-1])
    linear.weight.data, linear.bias.data = weight, torch.zeros(len(weight))
    size = weight.shape[1] if group == -1 else group
    low, high = (_over_blocks(weight, 1, size, reduce) for reduce in (torch.amin, torch.amax))
    if symmetric:
        low, high = -torch.maximum(-low, high), torch.maximum(-low, high)
    scales = ((high - low) / (2**bits - 1)).half().float()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    return linear, scales, zeros.clamp(1, 2**bits - 1)


def gptq(bits=4, group=32, sym=False, desc_act=False, layout="gptq"):
    def pack(weight):
        inputs = weight.shape[1]
        layer = _auto_round()[layout].QuantLinear(
            bits, group, inputs, len(weight), True, g_idx=True
        )
        layer.device = "cpu"
        with warnings.catch_warnings(action="ignore"):  # Its 3-bit packer copies in an old way.
            layer.pack(*_rounding(weight, bits, group, sym))
        if desc_act:
            layer.g_idx = layer.g_idx[_shuffled(inputs)]
        tensors, decoded = dict(layer.state_dict()), []
        # With a g_idx, its forward pass takes no more outputs than inputs.
        for first in range(0, len(weight), inputs):
            rows, words = (slice(first * b // 32, (first + inputs) * b // 32) for b in (32, bits))
            layer.qweight, layer.qzeros = tensors["qweight"][:, rows], tensors["qzeros"][:, words]
            layer.scales, layer.bias = tensors["scales"][:, rows].float(), None
            layer.outfeatures = layer.scales.shape[1]
            decoded.append(layer(torch.eye(inputs)).T)
        return tensors, torch.cat(decoded)

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym}
    return Format(config | {"desc_act": desc_act, "checkpoint_format": layout}, pack)


def awq(group=32, sym=False):
    def pack(weight):
        linear, scales, zeros = _rounding(weight, 4, group, sym)
        library = _auto_round()["awq"]
        layer = library.WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T)
        scales = layer.scales.float()
        decoded = library.dequantize_gemm(layer.qweight, layer.qzeros, scales, 4, layer.group_size)
        return dict(layer.state_dict()), decoded.T

    config = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": not sym}
    return Format(config | {"version": "gemm"}, pack)


def auto_round(packing_format, like):
    def pack(weight):
        tensors, decoded = like.pack(weight)
        return {key: tensor for key, tensor in tensors.items() if key != "g_idx"}, decoded

    config = {"quant_method": "auto-round", "packing_format": packing_format, "data_type": "int"}
    return Format(config | {key: like.config[key] for key in ("bits", "group_size")}, pack)


def compressed(stored, activations=None, **weights):
    arguments = QuantizationArgs(**weights)
    inputs = activations and QuantizationArgs(strategy="token", dynamic=True, **activations)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments, input_activations=inputs)
    compressor, strategy = BaseCompressor.get_value_from_registry(stored), arguments.strategy

    def pack(weight):
        block = {"tensor": weight.shape, "channel": (1, weight.shape[1])}.get(strategy)
        block = block or arguments.block_structure or (1, arguments.group_size)
        low, high = (_over_blocks(weight, *block, reduce) for reduce in (torch.amin, torch.amax))
        if strategy == "tensor":
            low, high = low[0], high[0]
        overall = generate_gparam(low.min(), high.max()) if strategy == "tensor_group" else None
        scale, zero = calculate_qparams(low, high, arguments, overall)
        given = {"weight": weight, "weight_scale": scale.bfloat16().float()}
        given |= {} if arguments.symmetric else {"weight_zero_point": zero}
        given |= {} if overall is None else {"weight_global_scale": overall}
        tensors = compressor.compress(given, scheme)
        if overall is None:
            decoded = compressor.decompress(tensors, scheme)["weight"].float()
        else:  # Its compressor would round the weights to bfloat16.
            codes = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, torch.float32)
            scale = tensors["weight_scale"].float()
            decoded = dequantize(codes, scale, args=arguments, global_scale=overall)
            tensors["input_global_scale"] = torch.tensor([3.0])
        if tensors["weight_scale"].dtype == torch.float32:
            tensors["weight_scale"] = tensors["weight_scale"].bfloat16()
        return tensors, decoded

    group = scheme.model_dump(mode="json") | {"format": stored}
    config = {"quant_method": "compressed-tensors", "format": stored, "ignore": ["lm_head"]}
    config |= {"config_groups": {"group_0": group}, "sparsity_config": {}, "transform_config": {}}
    return Format(config, pack)


def _with_actorder(like):
    """As compressed-tensors wrote it until it dropped `actorder: group`."""
    weights = like.config["config_groups"]["group_0"]["weights"]
    weights["actorder"] = "group"

    def pack(weight):
        places = _shuffled(weight.shape[1])
        tensors, decoded = like.pack(weight[:, places.argsort()])
        codes = unpack_from_int32(tensors["weight_packed"], 4, weight.shape)
        tensors["weight_packed"] = pack_to_int32(codes[:, places], 4)
        return tensors | {"weight_g_idx": (places // weights["group_size"]).int()}, decoded[
            :, places
        ]

    return Format(like.config, pack)


def fp8(config, block, name="weight_scale_inv", shaped=lambda scales: scales, exponents=None):
    """A side of `block` may be a function of the matrix's side."""

    def pack(weight):
        sides = [b(n) if callable(b) else b for b, n in zip(block, weight.shape, strict=True)]
        scales = _over_blocks(weight.abs(), *sides, torch.amax) / 448
        scales = scales.log2().ceil().exp2() if exponents else scales
        each = scales.repeat_interleave(sides[0], 0).repeat_interleave(sides[1], 1)
        codes = (weight / each).to(torch.float8_e4m3fn)
        scales = scales.to(torch.float8_e8m0fnu).view(exponents) if exponents else scales
        decoded = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes, name: shaped(scales), "input_scale": torch.tensor(2.0)}, decoded

    return Format(config, pack)


def _deepseek_fp4(weight):
    tensors, _ = FORMATS["ct-mxfp4"].pack(weight)
    codes = tensors["weight_packed"].view(torch.int8)
    scales = tensors["weight_scale"].view(torch.float8_e8m0fnu)
    decoded = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    return {"weight": codes, "scale": scales}, decoded


def _gpt_oss_fp4(weight):
    tensors, _ = FORMATS["ct-mxfp4"].pack(weight)
    blocks, scales = tensors["weight_packed"].unflatten(1, (-1, 16)), tensors["weight_scale"]
    decoded = convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float32)
    return {"blocks": blocks, "scales": scales}, decoded[0].T


def _modelopt_fp4(weight):
    tensors, _ = FORMATS["ct-nvfp4"].pack(weight)
    codes, scales = tensors["weight_packed"], tensors["weight_scale"]
    second = 1 / tensors["weight_global_scale"].reshape(())
    values = unpack_fp4_from_uint8(codes, *weight.shape, torch.float32)
    decoded = values * (scales.float() * second).repeat_interleave(16, 1)
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": second}, decoded


def mixed(config, narrow, wide):
    """Matrices with 96 outputs take the `wide` format, and the others the `narrow` one."""
    return Format(config, lambda weight: (wide if len(weight) == 96 else narrow).pack(weight))


def _modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **more}


def _whole(side):
    return side


_FP8, _E8M0 = {"quant_method": "fp8"}, torch.float8_e8m0fnu
_BLOCKS = _FP8 | {"fmt": "e4m3", "weight_block_size": [16, 32]}
_MISTRAL = _FP8 | {"activation_scheme": "static", "weight_block_size": None}
_TENSOR, _CHANNEL, _PACK = (_whole, _whole), (1, _whole), "pack-quantized"
_FLOAT8, _FLOAT4 = ({"type": "float", "num_bits": bits} for bits in (8, 4))
_MX = {"group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
_NV = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
FORMATS = {
    "fp8-block": fp8(_BLOCKS, (16, 32)),
    "fp8-e8m0": fp8(_BLOCKS | {"scale_fmt": "ue8m0"}, (16, 32), "scale", exponents=_E8M0),
    "fp8-mx": fp8({"quant_method": "mxfp8"}, (1, 32), exponents=torch.uint8),
    "fp8-tensor": fp8(_FP8, _TENSOR, "weight_scale", torch.squeeze),
    "fp8-mistral": fp8(_MISTRAL, _TENSOR),
    "fp8-fbgemm": fp8({"quant_method": "fbgemm_fp8"}, _CHANNEL, "weight_scale"),
    "modelopt-fp8": fp8(_modelopt("FP8"), _TENSOR, "weight_scale", torch.squeeze),
    "modelopt-channel": fp8(
        _modelopt("FP8_PER_CHANNEL_PER_TOKEN"), _CHANNEL, "weight_scale", torch.flatten
    ),
    "modelopt-nvfp4": Format(_modelopt("NVFP4", group_size=16), _modelopt_fp4),
    "deepseek-mxfp4": Format(_BLOCKS | {"expert_dtype": "fp4"}, _deepseek_fp4),
    "ct-fp8-tensor": compressed("float-quantized", strategy="tensor", **_FLOAT8),
    "ct-fp8-channel": compressed("float-quantized", _FLOAT8, strategy="channel", **_FLOAT8),
    "ct-fp8-block": compressed(
        "float-quantized", strategy="block", block_structure=[40, 64], **_FLOAT8
    ),
    "ct-mxfp8": compressed("mxfp8-quantized", **_FLOAT8, **_MX),
    "ct-mxfp4": compressed("mxfp4-pack-quantized", **_FLOAT4, **_MX),
    "ct-nvfp4": compressed("nvfp4-pack-quantized", **_FLOAT4, **_NV),
    "ct-w4a16": compressed(_PACK, num_bits=4, group_size=32),
    "ct-w4a16-zeros": compressed(_PACK, num_bits=4, group_size=16, symmetric=False),
    "ct-w4a16-actorder": _with_actorder(compressed(_PACK, num_bits=4, group_size=32)),
    "ct-w5a16": compressed(_PACK, num_bits=5, group_size=32, symmetric=False),
    "ct-w8a16": compressed(_PACK, num_bits=8, strategy="channel", symmetric=False),
    "ct-w8a8": compressed("int-quantized", {"num_bits": 8}, strategy="channel"),
    "ct-w8a8-zeros": compressed("int-quantized", {"num_bits": 8}, group_size=32, symmetric=False),
    "awq": awq(),
    "awq-symmetric": awq(-1, sym=True),
    "gptq": gptq(sym=True),
    "gptq-actorder": gptq(group=64, desc_act=True),  # The last group is partial.
    "gptq-v2": gptq(layout="gptq_v2"),
    "gptq-8": gptq(8, -1, desc_act=True),
    "gptq-v2-8": gptq(8, sym=True, layout="gptq_v2"),
    "gptq-3": gptq(3),
    "gptq-2": gptq(2),
    "auto-round": auto_round("auto_round", gptq(layout="gptq_v2")),
    "auto-round-gptq": auto_round("auto_round:auto_gptq", gptq(sym=True)),
    "auto-round-awq": auto_round("auto_round:auto_awq", awq()),
}
_LAYERS = {"a": {"quant_algo": "NVFP4", "group_size": 16}, "b": {"quant_algo": "FP8"}}
_BOTH = {
    name: FORMATS[name].config["config_groups"]["group_0"] for name in ("ct-w4a16", "ct-w8a16")
}
FORMATS |= {
    "modelopt-mixed": mixed(
        _modelopt("MIXED_PRECISION", quantized_layers=_LAYERS),
        FORMATS["modelopt-nvfp4"],
        FORMATS["modelopt-fp8"],
    ),
    "ct-mixed": mixed(
        FORMATS["ct-w4a16"].config | {"format": "mixed-precision", "config_groups": _BOTH},
        FORMATS["ct-w4a16"],
        FORMATS["ct-w8a16"],
    ),
    "gptq-mixed": mixed(
        gptq().config | {"dynamic": {"+:.*(self_attn|down).*": {"bits": 8, "group_size": -1}}},
        gptq(),
        gptq(8, -1),
    ),
}
# These exist only for experts that share a tensor.
FUSED_FORMATS = {
    "gpt-oss": Format({"quant_method": "mxfp4"}, _gpt_oss_fp4),
    "fp8-halves": fp8(_MISTRAL, (lambda rows: rows // 2 if rows == 128 else rows, _whole)),
}


def in_layers(name):
    """Exporters leave out the embedding, the head and the routers."""
    layered = ".layers." in name or ".h." in name
    return layered and not name.endswith(("gate.weight", "bias")) and "router" not in name


def _stored_name(name, key):
    if name.endswith(".weight"):
        return name.removesuffix("weight") + key
    return name + (key.removeprefix("weight") if key.startswith("weight") else f"_{key}")


def save_quantized(source, folder, form, chosen=in_layers):
    """Writes `folder`/quantized, and `folder`/plain with the weights that it stands for."""
    plain = load_file(source / WEIGHTS)
    quantized, transposed = dict(plain), "transformer.wte.weight" in plain
    transposed |= form is FUSED_FORMATS["gpt-oss"]
    for name, weight in plain.items():
        if weight.ndim < 2 or not chosen(name):
            continue
        weight = weight.mT if transposed else weight
        matrices = weight if weight.ndim == 3 else [weight]
        parts, decoded = zip(*(form.pack(one.contiguous()) for one in matrices), strict=True)
        join = torch.stack if weight.ndim == 3 else lambda each: each[0]
        plain[name] = (join(decoded).mT if transposed else join(decoded)).contiguous()
        del quantized[name]
        for key in parts[0]:
            own = join([part[key] for part in parts]).clone(memory_format=torch.contiguous_format)
            quantized.setdefault(_stored_name(name, key), own)  # A real bias stays.
    copy_of(source, folder / "quantized", quantization_config=form.config)
    save_file(quantized, folder / "quantized" / WEIGHTS, metadata={"format": "pt"})
    save_file(plain, copy_of(source, folder / "plain") / WEIGHTS, metadata={"format": "pt"})
    return folder


def unquantized(shared_folders, model):
    def save(folder):
        family, fields = MODELS[model]
        fields = {"bos_token_id": 0, "eos_token_id": 1} | fields
        given = {name: value for name, value in fields.items() if value is not None}
        random = randomize(built(transformers.AutoConfig.for_model(family, **given)))
        random.save_pretrained(folder, save_original_format=model != "fused")
        byte_tokenizer().save_pretrained(folder)
        return folder

    return shared_folders.get(f"to-quantize-{model}", save)


def checkpoints(shared_folders, model, name):
    """The folders of a quantized checkpoint and of its decoded twin. Copy them to change them."""
    source, form = unquantized(shared_folders, model), (FORMATS | FUSED_FORMATS)[name]
    chosen = (lambda tensor: tensor.endswith("_proj")) if name == "gpt-oss" else in_layers
    folder = shared_folders.get(
        f"quantized-{model}-{name}", lambda folder: save_quantized(source, folder, form, chosen)
    )
    return folder / "quantized", folder / "plain"
