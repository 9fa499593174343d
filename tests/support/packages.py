"""Packages: making one, changing one under a fresh seal, and reading one as the docs specify."""

import contextlib
import hashlib
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.pack import pack
from tailrace.kernels.trellis import Code, CodedWeights
from tests.support.codes import dense

MANIFEST, MARKER = "tailrace-manifest.json", "tailrace-complete"
RELEASED = Path(__file__).parents[1] / "packages" / "released"


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def digest_of(folder):
    return sha256((folder / MANIFEST).read_bytes())


def files_of(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def pack_into(model, folder, bits=4, progress=lambda _: None, threads=2):
    pack(Checkpoint(str(model)), folder, bits, threads, progress)
    return folder


def run(*arguments, **env):
    """A command, in this process. The GPU's tests import this module without the web stack."""
    from click.testing import CliRunner

    from tailrace.service.cli.main import main

    return CliRunner().invoke(main, list(map(str, arguments)), env=env, catch_exceptions=False)


def refusal(*arguments, **env):
    result = run(*arguments, **env)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1), result.output
    return result.stderr


def seal(folder, content):
    (folder / MANIFEST).write_bytes(content)
    (folder / MARKER).write_text(f"{sha256(content)}  {MANIFEST}\n")


@contextlib.contextmanager
def resealed(folder):
    """Yields the manifest. Afterwards, the files' hashes and the marker are made to fit."""
    manifest = json.loads((folder / MANIFEST).read_bytes())
    listed = dict(manifest["contents"]["files"])
    yield manifest
    for name, entry in listed.items():
        content = (folder / name).read_bytes()
        entry |= {"size": len(content), "sha256": sha256(content)}
    seal(folder, json.dumps(manifest).encode())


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
    layer, _, kind = name.rpartition("mlp")
    width, names, found = mlp["intermediate"], spec.names, {}
    expand, reduce = dense(weights, mlp["hidden"])
    expand, reduce, first, last = (
        expand[:, :, :width],
        reduce[..., :width],
        names.mlp_in,
        names.mlp_out,
    )
    if kind == ".shared_experts":
        *first, last = (f"mlp{kind}.{part}_proj" for part in ("gate", "up", "down"))
    elif kind:
        first, last = spec.mixture.names.expand, spec.mixture.names.reduce
        if "{}" not in last:
            return {
                f"{layer}{first[0]}.weight": expand.flatten(1, 2),
                f"{layer}{last}.weight": reduce,
            }
    for expert in range(mlp["experts"]):
        for part, matrix in zip((*first, last), (*expand[expert], reduce[expert]), strict=True):
            found[f"{layer}{part.format(expert)}.weight"] = matrix.T if names.transposed else matrix
    if mlp["biased"]:
        biases = (
            *weights.biases[0].transpose(0, 1).flatten(1)[:, :width],
            weights.output_bias[: mlp["hidden"]],
        )
        found |= {
            f"{layer}{part}.bias": bias for part, bias in zip((*first, last), biases, strict=True)
        }
    return found
