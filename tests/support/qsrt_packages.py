"""Writes QSRT packages with random codes, and decodes them, from the format's description.

Nothing here uses the product, so it can be the product's oracle.
"""

import contextlib
import functools
import hashlib
import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import VOCAB, byte_tokenizer

SHARED = Path(__file__).parents[3] / "shared" / "qsrt"
needs_shared = pytest.mark.skipif(
    not SHARED.is_dir(), reason=f"the package that QSRT's own packer wrote is not in {SHARED}"
)

MARKER, CHECKSUMS, MANIFEST = "QSRT_COMPLETE.json", "MANIFEST.sha256", "qsrt-manifest.json"
CONFIG, INDEX = "config.json", "model.safetensors.index.json"
RATES, SCALES, ATOMS = "_qsrt_format_section", "_qsrt_shared_scale_section", "qsrt_atoms"
SCHEMA = "kquant_fruit_qsrt_atoms_v1"
_CODE = {"encoding": "qsrt_sqg_e4m3", "codebook": "sqg_xor_cheb_t12", "profile_id": 1}
_SOURCE, _PRODUCER, _ENCODER, _BASE = (digit * 64 for digit in "1234")
_ALIGNMENT, _ROTATION = 4096, 5


@dataclass(frozen=True)
class Geometry:
    hidden: int = 128
    intermediate: int = 512
    experts: int = 6
    active: int = 2
    layers: int = 3
    dense_layers: int = 1
    mtp: bool = True
    config: dict = field(default_factory=dict)  # Other fields of config.json, to replace ours.

    @property
    def coded_layers(self):
        return range(self.dense_layers, self.layers + self.mtp)

    @property
    def bundle(self):
        return 3 * 12 * self.hidden + 3 * 32 * 2


def layer_file(layer):
    return f"qsrt-layer-{layer:03d}.safetensors"


def digest_of(path):
    with (path / MARKER if path.is_dir() else path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_package(folder, geometry=None, runtime="w4a8"):
    """It has the kinds of file that a published package has, hidden and nested ones among them."""
    geometry, random = geometry or Geometry(), torch.Generator().manual_seed(0)
    (folder / "evaluation").mkdir(parents=True, exist_ok=True)
    for name in ("evaluation/sweep.json", ".qsrt-source-evidence.json", "README.md"):
        (folder / name).write_text("{}\n")
    byte_tokenizer().save_pretrained(folder)
    config, index = _config(geometry), {}
    for shard, shapes in _shards(geometry, config):
        save_file({n: _random_tensor(n, s, random) for n, s in shapes.items()}, folder / shard)
        index |= dict.fromkeys(shapes, shard)
    for layer in geometry.coded_layers:
        tensors = _layer_tensors(geometry, layer, random)
        save_file(tensors, folder / layer_file(layer), _layer_metadata(geometry, layer))
    identities = {"producer_fingerprint": _PRODUCER, "encoder_fingerprint": _ENCODER}
    source = {"source_kind": "safetensors_manifest", "source_sha256": _SOURCE}
    config["quantization_config"] = {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "hybrid_bit_map": {str(layer): [3] * geometry.experts for layer in geometry.coded_layers},
        "qsrt": {"schema": SCHEMA, "storage_format": "qsrt_atoms_v1", "runtime": runtime}
        | {"artifact_manifest": MANIFEST, **_CODE, **identities, **source},
    }
    manifest = {"schema": "kquant_qsrt_model_manifest_v1", "version": 1, "complete": True}
    manifest |= {"storage_schema": SCHEMA, **_CODE, "source": source}
    manifest |= {
        "producer": {"fingerprint": _PRODUCER, "encoder": {"fingerprint": _ENCODER}},
        "base_model": {"manifest_sha256": _BASE},
        "geometry": {"hidden_size": geometry.hidden, "topk": geometry.active},
        "layers": {str(n): {"qsrt_atoms": layer_file(n)} for n in geometry.coded_layers},
    }
    marker = {"schema": "kquant_qsrt_complete_v2", "base_manifest_sha256": _BASE, **identities}
    marker["source"] = {"kind": "safetensors_manifest", "sha256": _SOURCE}
    documents = {CONFIG: config, INDEX: {"weight_map": index}, MANIFEST: manifest, MARKER: marker}
    for name, content in documents.items():
        (folder / name).write_text(json.dumps(content, indent=1))
    seal(folder)
    return folder


def seal(folder, start=0):
    """Makes the hashes fit the files: from the manifest (0), checksums (1) or marker (2) on."""
    if start < 1:
        with edited(folder / MANIFEST) as manifest:
            for layer in manifest["layers"].values():
                path = folder / layer["qsrt_atoms"]
                layer |= {"bytes": path.stat().st_size, "sha256": digest_of(path)}
    if start < 2:
        paths = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
        names = sorted(paths.keys() - {MARKER, CHECKSUMS})
        (folder / CHECKSUMS).write_text("".join(f"{digest_of(paths[n])}  {n}\n" for n in names))
    with edited(folder / MARKER) as marker:
        marker["checksum_manifest_sha256"] = digest_of(folder / CHECKSUMS)
        marker["package_manifest_sha256"] = digest_of(folder / MANIFEST)
        marker["model_index_sha256"] = digest_of(folder / INDEX)


@contextlib.contextmanager
def edited(path):
    """Yields a JSON file's content, or a safetensors file's tensors and metadata, and saves it."""
    if path.suffix == ".json":
        yield (content := json.loads(path.read_bytes()))
        path.write_text(json.dumps(content, indent=1))
    else:
        tensors, metadata = _read_layer(path)
        yield tensors, metadata
        save_file(tensors, path, metadata)


def _config(geometry):
    dense, layers = geometry.dense_layers, geometry.layers
    return {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "dtype": "bfloat16",
        "vocab_size": VOCAB,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "max_position_embeddings": 512,
        "tie_word_embeddings": False,
        "hidden_size": geometry.hidden,
        "intermediate_size": 48,
        "moe_intermediate_size": geometry.intermediate,
        "n_routed_experts": geometry.experts,
        "num_experts_per_tok": geometry.active,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 2.5,
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": int(geometry.mtp),
        "first_k_dense_replace": dense,
        "mlp_layer_types": ["dense"] * dense + ["sparse"] * (layers - dense),
        "indexer_types": ["full"] * layers,
        **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "index_n_heads"], 4),
        **dict.fromkeys(["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], 16),
        **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "index_head_dim"], 32),
        "index_topk": 256,
    } | geometry.config


def _shards(geometry, config):
    """Yields each file of plain tensors, and the shapes of what it holds."""
    hidden, table = geometry.hidden, (config["vocab_size"], geometry.hidden)
    outer = {"model.embed_tokens.weight": table, "lm_head.weight": table}
    yield "model-outer.safetensors", outer | {"model.norm.weight": (hidden,)}
    heads, query, latent, plain, rotary, value, indexers, indexed = (
        config[name]
        for name in (
            *("num_attention_heads", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim"),
            *("qk_rope_head_dim", "v_head_dim", "index_n_heads", "index_head_dim"),
        )
    )
    attention = {
        "q_a_proj": (query, hidden),
        "q_a_layernorm": (query,),
        "q_b_proj": (heads * (plain + rotary), query),
        "kv_a_proj_with_mqa": (latent + rotary, hidden),
        "kv_a_layernorm": (latent,),
        "kv_b_proj": (heads * (plain + value), latent),
        "o_proj": (hidden, heads * value),
        "indexer.wq_b": (indexers * indexed, query),
        "indexer.wk": (indexed, hidden),
        "indexer.k_norm": (indexed,),
        "indexer.weights_proj": (indexers, hidden),
    }
    for layer in range(geometry.layers + geometry.mtp):
        weights = {f"self_attn.{name}": shape for name, shape in attention.items()}
        weights |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (hidden,))
        others = {"self_attn.indexer.k_norm.bias": (indexed,)}
        mlp, width = "mlp", config["intermediate_size"]
        if layer in geometry.coded_layers:
            mlp, width = "mlp.shared_experts", geometry.intermediate
            weights["mlp.gate"] = geometry.experts, hidden
            others["mlp.gate.e_score_correction_bias"] = (geometry.experts,)
        weights |= {f"{mlp}.{name}_proj": (width, hidden) for name in ("gate", "up")}
        weights[f"{mlp}.down_proj"] = hidden, width
        if layer == geometry.layers:
            weights |= dict.fromkeys(["enorm", "hnorm", "shared_head.norm"], (hidden,))
            weights["eh_proj"] = hidden, 2 * hidden
        shapes = {f"{name}.weight": shape for name, shape in weights.items()} | others
        named = {f"model.layers.{layer}.{name}": shape for name, shape in shapes.items()}
        yield f"model-layer-{layer:03d}.safetensors", named


def _random_tensor(name, shape, random):
    noise = torch.randn(shape, generator=random)
    if len(shape) == 1:
        return (name.endswith("weight") + 0.05 * noise).bfloat16()
    return (noise if "embed_tokens" in name else noise * shape[1] ** -0.5).bfloat16()


def _padded(rows):
    return torch.nn.functional.pad(rows, (0, -rows.shape[-1] % _ALIGNMENT))


def _layer_tensors(geometry, layer, random):
    """The experts go through every mix of rates, and their outputs are about as large as inputs."""
    hidden, experts, slots = geometry.hidden, geometry.experts, geometry.intermediate // 32

    def scales(size, *shape):
        signs = torch.randint(2, shape, generator=random) * 2 - 1
        values = signs * size * (0.5 + torch.rand(shape, generator=random))
        return values.half().view(torch.uint8)

    modes, turns = min(3, slots // 8 + 1), torch.arange(experts) + 4 * layer
    rates = (turns % modes << 4 | turns // modes % modes).to(torch.uint8)
    codes = torch.randint(256, (slots, experts, 36 * hidden), generator=random, dtype=torch.uint8)
    bundles = torch.cat([codes, scales(0.5, slots, experts, 96)], 2)
    hidden_scales = scales(hidden**-0.5, 3 * experts * hidden)
    return {
        RATES: _padded(rates),
        SCALES: _padded(hidden_scales),
        ATOMS: _padded(bundles.flatten(1)),
    }


def _layer_metadata(geometry, layer):
    fields = {"format": "pt", "schema": SCHEMA, "version": 1, **_CODE, "layer": layer}
    fields |= {"source_sha256": _SOURCE, "encoder_fingerprint": _ENCODER}
    fields |= {"experts": geometry.experts, "x4t_experts": 0, "latent_channels": geometry.hidden}
    fields |= {"intermediate_channels": geometry.intermediate, "atom_channels": 32}
    fields |= {"atom_slots": geometry.intermediate // 32, "atom_bundle_bytes": geometry.bundle}
    fields |= {"alignment_bytes": _ALIGNMENT, "rotation_multiplier": _ROTATION}
    return {name: str(value) for name, value in fields.items()}


def _read_layer(path):
    with safe_open(path, "pt") as file:
        names = file.keys()
        return {name: file.get_tensor(name).clone() for name in names}, file.metadata()


@functools.cache
def _values(bits):
    """The value of each of the 65,536 codes."""
    exact = 1.5 * torch.special.ndtri((torch.arange(65536, dtype=torch.float64) + 0.5) / 65536)
    rounded = exact.to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    groups = numpy.where(rounded == 0x80, 0, rounded).reshape(4096, 16)
    table = torch.tensor([numpy.bincount(group).argmax() for group in groups], dtype=torch.uint8)
    t, w = numpy.arange(65536), 16 - bits
    h, b, m = t >> bits, t % 2**bits, 2**w - 1
    x = h ^ (h >> 11)
    x ^= (x << 11) & m
    p = (0x3FA7D929 * x + 0xC928FD8E) % 2**32
    mirrored = numpy.array([int(f"{symbol:0{bits}b}"[::-1], 2) for symbol in range(2**bits)])
    rank = ((mirrored[b] ^ (p >> (32 - bits))) << w) | (p & m)
    return table.view(torch.float8_e4m3fn).double().numpy()[rank >> 4]


def _tiles(content, bits):
    """A record's bytes in one atom, as [tiles, inputs, outputs]."""
    words = numpy.frombuffer(content, "<u4").astype(">u4")
    string = numpy.unpackbits(words.view(numpy.uint8)).reshape(-1, 256 * bits)
    n = numpy.arange(256)
    places = ((n[:, None] + 1) * bits - 16 + numpy.arange(16)) % (256 * bits)
    codes = string[:, places] @ (1 << numpy.arange(15, -1, -1))
    tiles, (u, v) = numpy.empty((len(string), 16, 16)), divmod(n, 8)
    tiles[:, 2 * (u % 4) + v % 2 + 8 * (v // 2 % 2), u // 4 + 8 * (v // 4)] = _values(bits)[codes]
    return tiles


def _transformed(matrix):
    """Applies the Hadamard transform to each block of 128 along both axes."""
    block = functools.reduce(numpy.kron, [numpy.array([[1, 1], [1, -1]]) / 2**0.5] * 7)
    rows, columns = matrix.shape
    blocks = matrix.reshape(rows // 128, 128, -1, 128).swapaxes(1, 2)
    return (block @ blocks @ block).swapaxes(1, 2).reshape(rows, columns)


def decode_layer(path):
    """Yields each expert's gate, up and down projections by name, as [outputs, inputs]."""
    tensors, metadata = _read_layer(path)
    names = "experts", "latent_channels", "atom_slots", "atom_bundle_bytes", "layer"
    experts, hidden, slots, size, layer = (int(metadata[name]) for name in names)
    shared = tensors[SCALES].numpy().view("<f2")[: 3 * experts * hidden].reshape(3, experts, hidden)
    for expert in range(experts):
        values, scales = numpy.empty((3, 32 * slots, hidden)), numpy.empty((3, 32 * slots))
        modes = divmod(int(tensors[RATES][expert]), 16)
        turn = (int(metadata["rotation_multiplier"]) * expert + layer) % (slots // 8)
        for atom in range(slots):
            row = tensors[ATOMS][(atom + 8 * turn) % slots].numpy()
            bundle, (pair, strip) = row[expert * size :][:size], divmod(atom, 8)
            own_scales = bundle[36 * hidden :].view("<f2").reshape(3, 2, 16)
            for matrix in range(3):
                codes = bundle[12 * hidden * matrix :]
                for record, bits in enumerate((2, 4) if pair < modes[matrix == 2] else (3, 3)):
                    tiles = _tiles(codes[: 2 * bits * hidden].tobytes(), bits)
                    codes, first = (
                        codes[2 * bits * hidden :],
                        256 * pair + 128 * record + 16 * strip,
                    )
                    by_channel = tiles if matrix == 2 else tiles.swapaxes(1, 2)
                    values[matrix, first : first + 16] = numpy.concatenate(by_channel, 1)
                    scales[matrix, first : first + 16] = own_scales[matrix, record]
        gate, up, down = (
            torch.tensor(scales[m, :, None] * _transformed(values[m]) * shared[m, expert]).float()
            for m in range(3)
        )
        yield {"gate": gate, "up": up, "down": down.T.contiguous()}


def save_decoded(package, folder):
    """An ordinary float32 checkpoint of the model that the package defines."""
    for name in ("tokenizer.json", "tokenizer_config.json", CONFIG):
        shutil.copyfile(package / name, folder / name)
    with edited(folder / CONFIG) as config:
        layers = config.pop("quantization_config")["hybrid_bit_map"]
    tensors = {}
    for shard in package.glob("model*.safetensors"):
        tensors |= {name: tensor.float() for name, tensor in load_file(shard).items()}
    for layer in layers:
        for expert, matrices in enumerate(decode_layer(package / layer_file(int(layer)))):
            at = f"model.layers.{layer}.mlp.experts.{expert}"
            tensors |= {f"{at}.{name}_proj.weight": matrix for name, matrix in matrices.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
