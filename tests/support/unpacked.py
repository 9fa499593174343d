"""Reads a package as the docs specify, and writes it out as a plain checkpoint."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.models.layers.mixture import Mixture
from tailrace.engine.models.layers.mlp import Mlp
from tailrace.kernels.trellis import Code, CodedWeights
from tests.support.codes import dense
from tests.support.packages import MANIFEST


def save_unpacked(package, folder):
    """A plain float32 checkpoint with the package's weights, from safetensors' own reader."""
    shutil.copytree(package, folder, ignore=shutil.ignore_patterns("tailrace-*", "packed-*"))
    manifest, stored = json.loads((package / MANIFEST).read_bytes()), {}
    for path in package.glob("*.safetensors"):
        stored |= load_file(path)
    for name in [name for name, tensor in stored.items() if tensor.dtype == torch.int8]:
        scales = stored.pop(f"{name}.scales").float().repeat_interleave(32, 1)
        stored[name] = stored[name] * scales[:, : stored[name].shape[1]]
    spec = Checkpoint(str(folder)).spec
    for name, entry in manifest["contents"]["mlps"].items():
        weights = _coded(stored, name, Code(**manifest["code"]), entry["descriptor"])
        stored |= _matrices(name, weights, spec, entry["descriptor"])
    tensors = {name: tensor.float().contiguous().clone() for name, tensor in stored.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _coded(stored, name, code, mlp):
    atoms, matrices = stored.pop(f"{name}.atoms"), 2 + mlp["gated"]
    size = matrices * -(-mlp["hidden"] // 32) * code.bits * 128
    codes = atoms[..., :size].unflatten(2, (matrices, -1, code.bits, 128))
    floats = atoms[..., size:].contiguous().view(torch.float32).unflatten(2, (-1, 32))
    assert floats.shape[2] == matrices + mlp["biased"] * (matrices - 1)
    vectors = ("input_scales", "output_scales", "output_bias")
    vectors = (stored.pop(f"{name}.{part}", None) for part in vectors)
    return CodedWeights(code, codes, floats[:, :, :matrices], floats[:, :, matrices:], *vectors)


def _matrices(name, weights, spec, mlp):
    width, kinds = mlp["intermediate"], [getattr(kind, "experts", kind) for kind in spec.kinds]
    expand, reduce = dense(weights, mlp["hidden"])
    expand, reduce = expand[:, :, :width], reduce[..., :width]
    if name.endswith(".mlp.experts"):
        at = name.removesuffix("mlp.experts")
        names = next(kind.names for kind in kinds if isinstance(kind, Mixture))
        first, last, stacked = names.expand, names.reduce, expand.flatten(1, 2)
        if not first:
            return {
                f"{at}{names.fused}.gate_up_proj": stacked,
                f"{at}{names.fused}.down_proj": reduce,
            }
        if "{}" not in last:
            return {f"{at}{first[0]}.weight": stacked, f"{at}{last}.weight": reduce}
    else:
        dense_kinds = (kind.shared if isinstance(kind, Mixture) else kind for kind in kinds)
        kind = next(k for k in dense_kinds if isinstance(k, Mlp) and name.endswith(f".{k.module}"))
        at, first, last = f"{name}.", kind.expand, kind.reduce
    found = {}
    for expert in range(mlp["experts"]):
        matrices = *expand[expert].flatten(0, 1).chunk(len(first)), reduce[expert]
        for part, matrix in zip((*first, last), matrices, strict=True):
            found[f"{at}{part.format(expert)}.weight"] = (
                matrix.T if spec.names.transposed else matrix
            )
    if mlp["biased"]:
        biases = (
            *weights.biases[0].transpose(0, 1).flatten(1)[:, :width],
            weights.output_bias[: mlp["hidden"]],
        )
        found |= {f"{at}{part}.bias": b for part, b in zip((*first, last), biases, strict=True)}
    return found
