"""Turns a checkpoint's quantization config into a `Scheme`, or refuses it by name."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from types import UnionType
from typing import Any, Literal, NamedTuple, TypeVar, get_args, get_origin

from tailrace.engine.errors import StartupError, one_line
from tailrace.engine.loading.formats import QuantizedAs
from tailrace.engine.loading.schemes.scheme import (
    MX_BLOCK,
    PER_CHANNEL,
    PER_TENSOR,
    SERVED,
    WHOLE,
    Block,
    Scheme,
)
from tailrace.kernels.quantized import SMALLEST_GROUP

_MODELOPT_FILE, _GPTQ_FILE, _AWQ_FILE = QUANTIZATION_FILES = [
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
]
"""Some checkpoints state their quantization only in one of these."""

_INTEGER_BITS = 2, 3, 4, 5, 6, 8
_MXFP4_BYTES = 1 / 2 + 1 / MX_BLOCK.columns
_FP8_BLOCKS = Block(128, 128), PER_CHANNEL, PER_TENSOR
# Each of these changes what a layer computes, and we don't apply it.
_NOT_APPLIED = (
    *("transform_config", "rotation", "rotation_config", "spinquant_config", "hadamard_config"),
    *("pre_quant_scale", "adapter", "moe_sparsity_config"),
)
_MODELOPT_FORMATS = {
    **dict.fromkeys(["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "FP8_BLOCK_SCALES"], "fp8"),
    **dict.fromkeys(["NVFP4", "W4A16_NVFP4"], "nvfp4"),
    **dict.fromkeys(["MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"], "mxfp4"),
    "MXFP8": "mxfp8",
}
_COMPRESSED_FORMATS = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)

_Fields = Mapping[str, Any]
_T = TypeVar("_T")


class _UnsupportedError(Exception):
    """Its text follows "is quantized"."""


class _InvalidError(Exception):
    """Its text says what is wrong with a field."""


class _Format(NamedTuple):
    name: str
    bits: int


def read_scheme(config: _Fields, beside: Mapping[str, _Fields], model: str) -> Scheme | None:
    """`config` has config.json's fields, and `beside` the content of any `QUANTIZATION_FILES`."""
    try:
        stated = _stated(config, beside)
        outer = {"expert_dtype": config.get("expert_dtype")}  # DeepSeek-V4 states it there.
        scheme = _by_method({**outer, **stated}) if stated else None
        # ModelOpt may leave in config.json the quantization of the checkpoint that it began with.
        if _MODELOPT_FILE in beside and (own := _modelopt(beside[_MODELOPT_FILE])):
            return own
    except _UnsupportedError as error:
        raise StartupError(f"{model} is quantized {error}; {SERVED}") from None
    except _InvalidError as error:
        cause = one_line(error)
        raise StartupError(f"the quantization config of {model} is not valid: {cause}") from None
    return scheme


def _stated(config: _Fields, beside: Mapping[str, _Fields]) -> _Fields:
    """The quantization config, with a `quant_method` even if it is older than that field."""
    own = _field(config, "quantization_config", dict[str, Any], {})
    if not own and isinstance(older := config.get("compression_config"), dict):
        own = {"quant_method": "compressed-tensors"} | older
    mlx = config.get("quantization")
    if isinstance(mlx, dict) and "bits" in mlx and "quant_method" not in own:
        raise _UnsupportedError("for MLX")
    for name, method, mark in ((_GPTQ_FILE, "gptq", "bits"), (_AWQ_FILE, "awq", "w_bit")):
        if mark in (file := beside.get(name, {})):
            described = {"quant_method": method, **file}
            if own.get("quant_method") in (None, described["quant_method"]):
                return described | own
    if not own or "quant_method" in own:
        return own
    marks = {"desc_act": "gptq", "quant_algo": "modelopt", "quantization": "modelopt"}
    marks |= {"load_in_4bit": "bitsandbytes", "load_in_8bit": "bitsandbytes"}
    return own | {"quant_method": next((marks[key] for key in marks if key in own), None)}


def _by_method(fields: _Fields) -> Scheme | None:
    method = _field(fields, "quant_method", str, "").lower()
    for name in ("qsrt", "hybrid_bit_map"):  # Such a config claims ModelOpt's NVFP4.
        if name in fields:
            raise _UnsupportedError(f"with `{name}`, which only a sealed QSRT package may have")
    if method not in _METHODS:
        raise _UnsupportedError(f"as {_shown(method)}" if method else "with no quant_method")
    _refuse_transforms(fields)
    return _METHODS[method](fields)


def _fp8(fields: _Fields) -> Scheme:
    if (kind := _field(fields, "fmt", str, "e4m3")) not in ("e4m3", "e4m3fn", "float8_e4m3fn"):
        raise _UnsupportedError(f"as FP8 of type {_shown(kind)}")
    size = _field(fields, "weight_block_size", list[int], [])
    blocks = (_block(size, any_width=True),) if size else _FP8_BLOCKS
    micro = blocks == (MX_BLOCK,) or fields["quant_method"] == "mxfp8"
    formats = [_Format("mxfp8" if micro else "fp8", 8)]
    fp8_inputs = fields.get("activation_scheme") != "none"
    if fields.get("expert_dtype") == "fp4":
        name = _at_best([*formats, _Format("mxfp4", 4)]).name
        at_best = QuantizedAs(name, 1, bytes_per_routed_weight=_MXFP4_BYTES)
        return Scheme(at_best, blocks, fp8_inputs=fp8_inputs)
    return Scheme(_at_best(formats), blocks, fp8_inputs=fp8_inputs)


def _mxfp4(fields: _Fields) -> Scheme:
    return Scheme(_at_best([_Format("mxfp4", 4)]))


def _modelopt(fields: _Fields) -> Scheme | None:
    fields = _field(fields, "quantization", dict[str, Any], dict(fields))
    layers = [fields]
    if _field(fields, "quant_algo", str, "").upper() == "MIXED_PRECISION":
        layers += _field(fields, "quantized_layers", dict[str, dict[str, Any]], {}).values()
    formats, fp8_inputs = [], True
    for layer in layers:
        algorithm = _field(layer, "quant_algo", str, "").upper()
        fp8_inputs &= algorithm != "FP8_PB_WO"  # Its letters stand for "weight only".
        if name := _MODELOPT_FORMATS.get(algorithm):
            formats.append(_Format(name, int(name[-1])))
        elif algorithm not in ("", "MIXED_PRECISION"):
            raise _UnsupportedError(f"with ModelOpt as {_shown(algorithm)}")
        _refuse_transforms(layer)
    if not formats and fields.get("quant_algo"):  # It is mixed, and only the tensors say how.
        formats.append(_Format("modelopt", 4))
    return Scheme(_at_best(formats), _FP8_BLOCKS, fp8_inputs=fp8_inputs) if formats else None


def _compressed_tensors(fields: _Fields) -> Scheme | None:
    sparsity = _field(fields, "sparsity_config", dict[str, Any], {})
    if (sparse := _field(sparsity, "format", str, "dense")) != "dense":
        raise _UnsupportedError(f"in the sparse format {_shown(sparse)}")
    formats, blocks, integers, fp8_inputs = [], [], [], True
    for group in _field(fields, "config_groups", dict[str, dict[str, Any]], {}).values():
        if not (weights := _field(group, "weights", dict[str, Any], {})):
            continue
        stored = _field(group, "format", str, "") or _field(fields, "format", str, "dense")
        if stored not in _COMPRESSED_FORMATS:
            raise _UnsupportedError(f"in compressed-tensors' format {_shown(stored)}")
        block = _compressed_block(weights)
        formats.append(own := _compressed_format(group, weights, block))
        if own.name.startswith("w"):
            integers.append((weights, own.bits, block))
        if own.name.endswith("fp8"):
            inputs = _field(group, "input_activations", dict[str, Any], {})
            fp8_inputs &= (inputs.get("type"), inputs.get("num_bits")) == ("float", 8)
        if not own.name.endswith("fp4"):
            blocks.append(block)
    if not formats:  # Only activations or the KV cache are quantized.
        return None
    orders = [w.get("actorder") for w, _, block in integers if block != PER_CHANNEL]
    return Scheme(
        _at_best(formats),
        _distinct(blocks),
        "compressed-tensors",
        _distinct(bits for _, bits, _ in integers),
        _agreed(_field(weights, "symmetric", bool, True) for weights, _, _ in integers),
        bool(orders) and all(order in ("group", "dynamic", True) for order in orders),
        fp8_inputs,
    )


def _compressed_block(weights: _Fields) -> Block:
    group = _field(weights, "group_size", int, 0)
    match _field(weights, "strategy", str, "group" if group else "tensor"):
        case "tensor":
            return PER_TENSOR
        case "channel":
            return PER_CHANNEL
        case "group" | "tensor_group":
            return _group(group)
        case "block":
            return _block(_field(weights, "block_structure", list[int], []))
        case other:
            raise _UnsupportedError(f"with the strategy {_shown(other)}")


def _compressed_format(group: _Fields, weights: _Fields, block: Block) -> _Format:
    kind, bits = _field(weights, "type", str, "int").lower(), _field(weights, "num_bits", int, 8)
    if kind == "int":
        inputs = _field(group, "input_activations", dict[str, Any], {})
        _check_bits(bits, _INTEGER_BITS)
        return _Format(f"w{bits}a{_field(inputs, 'num_bits', int, 16)}", bits)
    if not _field(weights, "symmetric", bool, True):
        raise _UnsupportedError("as floats with zero points")
    match kind, bits, block:
        case "float", 8, _:
            return _Format("mxfp8" if block == MX_BLOCK else "fp8", 8)
        case "float", 4, (1, 16 | 32):
            return _Format("mxfp4" if block == MX_BLOCK else "nvfp4", 4)
    raise _UnsupportedError(f"as {bits}-bit {_shown(kind)} weights, in groups that have no kernel")


def _gptq(fields: _Fields) -> Scheme:
    stored = _field(fields, "checkpoint_format", str, "") or _field(fields, "format", str, "gptq")
    stored = "marlin" if fields.get("is_marlin_format") else stored.lower()
    if stored not in ("gptq", "gptq_v2"):
        raise _UnsupportedError(f"as GPTQ in the format {_shown(stored)}")
    return _packed(fields, "gptq" if stored == "gptq" else "gptq_v2", "dynamic")


def _awq(fields: _Fields) -> Scheme:
    for key in ("version", "format", "checkpoint_format"):
        if (stored := _field(fields, key, str, "gemm").lower()) != "gemm":
            raise _UnsupportedError(f"as AWQ in the format {_shown(stored)}")
    if fields.get("backend") == "llm-awq":
        raise _UnsupportedError("as AWQ in the format 'llm-awq'")
    older = {"bits": fields.get("w_bit", 4), "group_size": fields.get("q_group_size")}
    symmetric = not _field(fields, "zero_point", bool, True)
    return _packed({**older, **fields, "sym": symmetric}, "awq", "dynamic")


def _auto_round(fields: _Fields) -> Scheme:
    stored = _field(fields, "packing_format", str, "") or _field(fields, "backend", str, "auto")
    parts = set(stored.lower().split(":")) - {"auto_round", "exllamav2", "tritonv2"}
    if parts in ({"auto_awq"}, {"awq"}):
        return _packed(fields, "awq", "extra_config")
    if parts in ({"auto_gptq"}, {"gptq"}, {"auto"}):
        return _packed(fields, "gptq", "extra_config")
    if parts <= {"gptqmodel"}:
        return _packed(fields, "gptq_v2", "extra_config")
    raise _UnsupportedError(f"by auto-round in the format {_shown(stored)}")


def _packed(fields: _Fields, layout: Literal["gptq", "gptq_v2", "awq"], overrides: str) -> Scheme:
    """A scheme of `qweight` tensors. The field `overrides` gives some layers other settings."""
    changes = _field(fields, overrides, dict[str, dict[str, Any] | bool | None], {})
    layers = [fields, *({**fields, **own} for own in changes.values() if isinstance(own, dict))]
    layers[1:] = [layer for layer in layers[1:] if _field(layer, "bits", int, 0) < 16]
    for layer in layers:
        if layer.get("bits") is None:
            raise _InvalidError("it has no `bits`")
        _check_bits(_field(layer, "bits", int, 0), (4,) if layout == "awq" else _INTEGER_BITS)
        if not (kind := _field(layer, "data_type", str, "int")).startswith("int"):
            raise _UnsupportedError(f"with the data_type {_shown(kind)}")
    bits, method = _distinct(layer["bits"] for layer in layers), layout.removesuffix("_v2")
    scheme = Scheme(
        _at_best(_Format(f"{method}-int{each}", each) for each in bits),
        _distinct(_group(_field(layer, "group_size", int, 128)) for layer in layers),
        layout,
        bits,
        _agreed(_field(layer, "sym", bool, False) for layer in layers),
    )
    ordered = all(layer.get("desc_act") and not layer.get("static_groups") for layer in layers)
    return replace(scheme, act_order=ordered and layout != "awq")


_METHODS: dict[str, Callable[[_Fields], Scheme | None]] = {
    **dict.fromkeys(["fp8", "mxfp8", "fbgemm_fp8"], _fp8),
    **dict.fromkeys(["modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mixed"], _modelopt),
    **dict.fromkeys(["compressed-tensors", "compressed_tensors"], _compressed_tensors),
    **dict.fromkeys(["auto-round", "auto_round", "intel/auto-round"], _auto_round),
    "mxfp4": _mxfp4,
    "gptq": _gptq,
    "awq": _awq,
}


def _field(fields: _Fields, name: str, kind: type[_T], default: _T) -> _T:
    """A null is the same as a missing field."""
    value: _T | None = fields.get(name)
    if value is not None and not _is_a(value, kind):
        expected = kind.__name__ if get_origin(kind) is None else str(kind).replace("typing.", "")
        raise _InvalidError(f"`{name}` is {_shown(value)}, but must be of type {expected}")
    return default if value is None else value


def _is_a(value: Any, kind: Any) -> bool:
    origin, within = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return any(_is_a(value, option) for option in within)
    if origin and type(value) is origin:
        return all(
            _is_a(item, within[-1]) for item in (value.values() if origin is dict else value)
        )
    return kind is Any or type(value) is kind


def _refuse_transforms(fields: _Fields) -> None:
    for name in _NOT_APPLIED:
        if (value := fields.get(name)) and value != {"config_groups": {}}:
            raise _UnsupportedError(f"with `{name}`, which changes its layers and is not applied")


def _check_bits(bits: int, served: tuple[int, ...]) -> None:
    if bits not in served:
        raise _UnsupportedError(f"as {bits}-bit integers, where bits must be one of {list(served)}")


def _group(size: int) -> Block:
    return PER_CHANNEL if size == -1 else _block([1, size])


def _block(size: list[int], any_width: bool = False) -> Block:
    if len(size) != 2 or not all(0 < side < WHOLE for side in size):
        raise _InvalidError(f"no group or block can have the size {_shown(size)}")
    if size[1] % SMALLEST_GROUP and not any_width:
        raise _UnsupportedError(f"in groups of {size[1]}, not a multiple of {SMALLEST_GROUP}")
    return Block(*size)


def _at_best(formats: Iterable[_Format]) -> QuantizedAs:
    own = sorted(set(formats), key=lambda each: (each.bits, each.name))
    return QuantizedAs("+".join(each.name for each in own), own[0].bits / 8)


def _distinct(items: Iterable[_T]) -> tuple[_T, ...]:
    return tuple(dict.fromkeys(items))


def _agreed(answers: Iterable[bool]) -> bool | None:
    return distinct[0] if len(distinct := _distinct(answers)) == 1 else None


def _shown(value: object) -> str:
    return repr(value[:40]) if isinstance(value, str) else json.dumps(value)[:40]
