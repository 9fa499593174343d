"""Checkpoints as they are really published, and as they really break."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tailrace import StartupError
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.kernels.cpu.backend import CpuKernels
from tests.engine.models.test_families import TOKENS, assert_matches_transformers
from tests.support.batches import randn, same_bits
from tests.support.checkpoints import VOCAB, copy_of, edit_json, save_tiny
from tests.support.engines import Driver, scorer

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


def logits(folder):
    return scorer(folder, CpuKernels("portable", 1))(TOKENS[:80])


def edit_tensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, metadata={"format": "pt"})


def refusal(folder):
    with pytest.raises(StartupError) as raised:
        Driver(folder)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.pop(HEAD),
        lambda t: t.pop(EMBEDDING),
        lambda t: t.update({HEAD: t[EMBEDDING].clone()}),
        lambda t: None,
    ],
    ids=["no head", "no embedding", "an equal head", "a different head"],
)
def test_tied_embeddings_load_as_in_transformers(tiny, tmp_path, change):
    folder = copy_of(tiny(), tmp_path, tie_word_embeddings=True)
    edit_tensors(folder / "model.safetensors", change)
    assert_matches_transformers(folder, CpuKernels("portable", 1))


def test_tensor_names_may_lack_the_prefix(tiny, tmp_path):
    def strip(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)

    edit_tensors(copy_of(tiny("gpt2"), tmp_path) / "model.safetensors", strip)
    assert same_bits(logits(tmp_path), logits(tiny("gpt2")))


def test_the_older_rope_fields_give_the_same_logits(tiny, tmp_path):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    old = {"rope_parameters": None, "rope_theta": 500, "rope_scaling": scaling}
    assert same_bits(logits(copy_of(tiny("rope-yarn"), tmp_path, **old)), logits(tiny("rope-yarn")))


def test_yarn_extends_the_context_as_model_cards_describe(tiny, tmp_path):
    folder = copy_of(tiny("rope-yarn"), tmp_path, max_position_embeddings=64)
    assert Checkpoint(str(folder)).spec.context == 4 * 64


def test_the_index_decides_between_duplicates_and_a_missing_shard_is_named(tiny, tmp_path):
    save_tiny(tmp_path, "llama", max_shard_size="100KB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    tensor = "model.layers.0.input_layernorm.weight"
    others = sorted(set(index.values()) - {index[tensor]})
    for shard in others:
        edit_tensors(tmp_path / shard, lambda t: t.update({tensor: randn(72)}))
    assert same_bits(logits(tmp_path), logits(tiny()))
    (tmp_path / others[-1]).unlink()
    assert f"{others[-1]} is missing" in refusal(tmp_path)


def test_end_tokens_come_from_both_configs(tiny, tmp_path):
    edit_json(
        copy_of(tiny(), tmp_path, eos_token_id=[5, 6]) / "generation_config.json", eos_token_id=7
    )
    assert Checkpoint(str(tmp_path)).end_tokens() == {5, 6, 7}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba'"),
        ({"model_type": None}, "architecture None"),
        ({"rope_parameters": {"rope_type": "axial"}}, "rope type 'axial'"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ({"hidden_act": "relu"}, "activation 'relu'"),
        ({"quantization_config": {"quant_method": "exl2"}}, "is quantized as 'exl2'"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 4}, "can't share evenly"),
        ({"intermediate_size": 128}, "has shape [100, 72], but config.json implies [128, 72]"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2."),
        ({"num_hidden_layers": 1}, "has model.layers.1.input_layernorm.weight, but its config"),
        ({"num_hidden_layers": 0}, "size for `layers` is below 1"),
        ({"max_position_embeddings": -5}, "size for `context` is below 1"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "does not generate text"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_served_is_refused_in_one_line(tiny, tmp_path, config, words):
    assert words in refusal(copy_of(tiny(), tmp_path, **config))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t.pop(HEAD), f"no tensor {HEAD}"),
        (lambda t: t.pop(NORM), f"no tensor {NORM}"),
        (lambda t: t.update({HEAD: torch.zeros(VOCAB, 72, dtype=torch.int8)}), "torch.int8"),
        (lambda t: t.update({"model.layers.0.mlp.up_proj.bias": randn(100)}), "up_proj.bias"),
        (lambda t: t.update({"lm_head.bias": randn(VOCAB)}), "has lm_head.bias"),
        (lambda t: t[HEAD][7, 3:4].fill_(float("nan")), "holds NaN or infinite"),
        (lambda t: t[NORM][:1].fill_(-float("inf")), "holds NaN or infinite"),
    ],
    ids=[
        "untied without a head",
        "no norm",
        "integers",
        "a stray bias",
        "a head's bias",
        "NaN",
        "infinity",
    ],
)
def test_an_unloaded_parameter_is_never_served(tiny, tmp_path, change, words):
    edit_tensors(copy_of(tiny(), tmp_path) / "model.safetensors", change)
    assert words in refusal(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_truncated_or_missing_file_is_named(tiny, tmp_path, name):
    path = copy_of(tiny(), tmp_path) / name
    path.write_bytes(path.read_bytes()[:-20])
    assert str(path) in refusal(tmp_path)
    path.unlink()
    assert f"{path} is missing" in refusal(tmp_path)


def test_a_path_that_is_no_folder_is_refused(tiny, tmp_path):
    assert "neither a folder nor a hub name" in refusal(tmp_path / "absent")
    for address in ("hf.co/owner/repo:Q4_K_M", "https://huggingface.co/owner/repo/tree/main"):
        assert "write owner/repo, without the site" in refusal(address)
    assert "give the folder" in refusal(tiny() / "config.json")


def test_only_the_needed_files_are_fetched_from_the_hub(tmp_path, monkeypatch):
    published = save_tiny(tmp_path / "hub", "llama", max_shard_size="100KB")
    needed = {path.name for path in published.iterdir()}
    for name in ("pytorch_model.bin", "consolidated.safetensors", "README.md"):
        (published / name).write_text("unneeded")
    (snapshot := tmp_path / "revision").mkdir()

    def download(name, revision, allow_patterns, local_files_only, local_dir, tqdm_class):
        for pattern in allow_patterns:
            for path in published.glob(pattern):
                (snapshot / path.name).write_bytes(path.read_bytes())
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.model_info", lambda name, timeout: None)
    checkpoint = Checkpoint("someone/tiny")
    assert not list(snapshot.glob("*.safetensors")), "weights came before the config was accepted"
    checkpoint.tensors()
    assert {path.name for path in snapshot.iterdir()} == needed


def test_a_silent_hub_leaves_cached_models_usable_and_refuses_the_others(tiny, tmp_path):
    cached, revision = tmp_path / "models--someone--cached", "a" * 40
    copy_of(tiny(), cached / "snapshots" / revision)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(revision)
    code = (
        "from tailrace.engine.loading import checkpoint as c, hub; hub._HUB_SECONDS = 0.2;"
        "print(c.Checkpoint('someone/cached').tensors().dtype); c.Checkpoint('someone/other')"
    )
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}", "NO_PROXY": "*"}
        env = os.environ | hub | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.stdout == "torch.float32\n"
    assert done.stderr.endswith("or in the cache, and the hub is out of reach\n")


@pytest.mark.parametrize("kind", ["qwen3.5", "nemotron-h-moe"])
def test_float32_tensors_beside_bfloat16_ones_keep_their_precision(tiny, tmp_path, kind):
    wide = load_file(tiny(kind) / "model.safetensors")
    kept = "A_log", "dt_bias", ".D", "norm.weight", ".gate.weight", "correction_bias"
    wide = {name: tensor for name, tensor in wide.items() if name.endswith(kept)}
    edit_tensors(
        save_tiny(tmp_path, kind, torch.bfloat16) / "model.safetensors", lambda t: t.update(wide)
    )
    assert Checkpoint(str(tmp_path)).tensors().dtype == torch.bfloat16
    assert_matches_transformers(tmp_path, CpuKernels("portable", 1))


@pytest.mark.parametrize(
    "kind",
    [
        *("mixtral", "qwen3-moe", "granitemoe", "deepseek-v3", "glm4-moe", "qwen3-next"),
        *("lfm2-moe", "nemotron-h-latent", "granite4-moe", "minimax-m2", "hy3", "mimo"),
    ],
)
def test_experts_saved_fused_give_the_same_logits(tiny, tmp_path, kind):
    save_tiny(tmp_path, kind, save_original_format=False)
    assert any(name.endswith("up_proj") for name in load_file(tmp_path / "model.safetensors"))
    assert same_bits(logits(tmp_path), logits(tiny(kind)))


@pytest.mark.parametrize("change", ["cut short", "rewritten"])
def test_a_file_that_is_overwritten_while_it_loads_is_named(tiny, tmp_path, change):
    tensors = Checkpoint(str(copy_of(tiny(), tmp_path))).tensors()
    tensors.read(NORM, 72)
    size = (path := tmp_path / "model.safetensors").stat().st_size
    path.write_bytes(bytes(size) if change == "rewritten" else b"")
    os.utime(path, ns=(0, 0))  # The file system's clock may be coarser than this test.
    with pytest.raises(StartupError, match=r"model.safetensors changed while it was being read"):
        tensors.read(HEAD, VOCAB, 72)


def test_every_slice_of_a_tensor_is_what_safetensors_reads(tiny):
    tensors, saved = Checkpoint(str(tiny())).tensors(), load_file(tiny() / "model.safetensors")
    for name, tensor in saved.items():
        for part in ((), (slice(3, 9),), (slice(None), slice(5, 7))[: tensor.ndim]):
            assert torch.equal(tensors.read(name, *tensor.shape, part=part), tensor[part])


def test_a_quantization_that_only_modelopts_file_states_is_refused(tiny, tmp_path):
    stated = json.dumps({"quantization": {"quant_algo": "W4A16_AWQ"}})
    (copy_of(tiny(), tmp_path) / "hf_quant_config.json").write_text(stated)
    with pytest.raises(StartupError, match="quantized with ModelOpt as 'W4A16_AWQ'"):
        Checkpoint(str(tmp_path))
