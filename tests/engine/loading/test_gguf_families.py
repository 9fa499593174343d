import copy
import functools
from typing import NamedTuple

import pytest
import torch

from tailrace.engine.errors import StartupError
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.models.shard import Shard
from tailrace.engine.models.sources import Cut
from tailrace.kernels.quantized import Quantized
from tailrace.kernels.weights import decode
from tests.support.checkpoints import byte_tokenizer
from tests.support.gguf_conventions import converted
from tests.support.gguf_models import (
    assert_gives,
    assert_loads_like,
    dequantized,
    loader_of,
    logits_of,
    recordable_model,
)

KINDS = ["llama-tied-biased", "rope-llama3", "rope-linear", "rope-yarn", "mixtral", "ministral3"]
KINDS += ["qwen2", "qwen3", "qwen3-moe", "qwen3-next", "qwen3.5-moe", "smollm3", "olmo3", "phi3"]
KINDS += ["granite", "granitemoe", "granite4-moe", "nemotron-h-moe", "lfm2-moe", "gpt2", "gpt-oss"]
KINDS += ["gemma2", "gemma3", "gemma4", "gemma4-moe", "deepseek-v3", "glm4-moe", "glm5", "mimo"]
KINDS += ["minimax-m2", "hunyuan-moe"]


class Original(NamedTuple):
    folder: object
    model: object
    contents: object


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    @functools.cache
    def saved(kind, type_name):
        model, folder = recordable_model(kind, wide=bool(type_name)), tmp_path_factory.mktemp(kind)
        (dequantized(model, type_name) if type_name else model).save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        return Original(folder, model, converted(folder, model.config))

    def with_own_contents(kind, type_name=None):
        return (found := saved(kind, type_name))._replace(contents=copy.deepcopy(found.contents))

    return with_own_contents


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("kind", KINDS)
def test_logits_match_transformers(original, path, kind):
    _, model, contents = original(kind)
    assert_gives(contents.write(path), logits_of(model))


QUANTIZED = [("llama", "Q4_0"), ("granitemoe", "Q8_0"), ("gpt-oss", "MXFP4")]
QUANTIZED += [("deepseek-v3", "Q8_0"), ("qwen3.5-moe", "Q4_0")]


@pytest.mark.parametrize(("kind", "type_name"), QUANTIZED)
def test_logits_match_transformers_on_the_dequantized_weights(original, path, kind, type_name):
    _, model, contents = original(kind, type_name)
    assert_gives(contents.write(path, type_name), logits_of(model))


@pytest.mark.parametrize(("kind", "type_name"), QUANTIZED)
def test_a_rank_loads_its_shard_of_the_original(original, path, kind, type_name):
    folder, _, contents = original(kind, type_name)
    assert_loads_like(contents.write(path, type_name), folder, Shard(rank=1, tensor=2))


@pytest.mark.parametrize("rows", [slice(None), slice(21, 70), torch.tensor([50, 3, 17, 95])])
@pytest.mark.parametrize("columns", [slice(None), slice(32, 96), slice(40, 50)])
@pytest.mark.parametrize(
    ("kind", "name"),
    [("llama", "self_attn.q_proj"), ("qwen3.5-moe", "linear_attn.out_proj")],
)
def test_a_cut_of_a_permuted_matrix_stays_quantized(original, path, kind, name, rows, columns):
    _, model, contents = original(kind, "Q4_0")
    name, files = f"model.layers.0.{name}.weight", Checkpoint(str(contents.write(path, "Q4_0")))
    whole = model.get_parameter(name).data
    cut = files.tensors().matrix(name, Cut(*whole.shape, rows, columns))
    assert isinstance(cut, Quantized)
    assert decode(cut).equal(whole[rows, columns])


@pytest.mark.parametrize(
    ("kind", "type_name", "name"),
    [("granitemoe", "Q8_0", "block_sparse_moe"), ("gpt-oss", "MXFP4", "mlp")],
)
def test_only_the_wanted_expert_is_read(original, path, kind, type_name, name):
    _, model, contents = original(kind, type_name)
    tensors, sizes = Checkpoint(str(contents.write(path, type_name))).tensors(), []
    whole = model.get_parameter(name := f"model.layers.1.{name}.experts.gate_up_proj").data
    tensors.on_read, part = sizes.append, (slice(3, 4), slice(None), slice(None))
    assert tensors.read(name, *whole.shape, part=part).equal(whole[part])
    assert sum(sizes) == whole[3].numel() // 32 * {"Q8_0": 34, "MXFP4": 17}[type_name]


def with_separate_experts(contents):
    for name in [name for name in contents.tensors if "_exps" in name]:
        for expert, matrix in enumerate(contents.tensors.pop(name)):
            contents.tensors[name.replace("_exps", f".{expert}")] = matrix


def with_fused_projections(contents):
    for name in [name for name in contents.tensors if ".attn_q." in name]:
        parts = [contents.tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        contents.tensors[name.replace("attn_q", "attn_qkv")] = torch.cat(parts)


def with_whole_latent_projections(contents):
    for name in [name for name in contents.tensors if "attn_k_b" in name]:
        keys, values = (contents.tensors.pop(name.replace("k_b", part)) for part in ("k_b", "v_b"))
        contents.tensors[name.replace("k_b", "kv_b")] = torch.cat([keys.mT, values], 1).flatten(
            0, 1
        )
    for key in ("attention.key_length", "attention.value_length"):
        contents.keys[key] = contents.keys.pop(f"{key}_mla")


def with_only_the_first_keys(contents):
    for key in ("attention.key_length", "rope.freq_base"):
        del contents.keys[key]


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("mixtral", with_separate_experts),
        ("llama-tied-biased", with_fused_projections),
        ("llama-tied-biased", with_only_the_first_keys),
        ("deepseek-v3", with_whole_latent_projections),
    ],
)
def test_other_converters_layouts_load(original, path, kind, change):
    _, model, contents = original(kind)
    change(contents)
    assert_gives(contents.write(path), logits_of(model))


def test_the_block_after_the_last_layer_is_the_mtp_layer(original, path):
    _, model, contents = original("glm4-moe")
    tensors, merge = contents.tensors, torch.randn(72, 144)
    tensors |= {n.replace("blk.2.", "blk.3."): t for n, t in tensors.items() if "blk.2." in n}
    contents.keys |= {"block_count": 4, "nextn_predict_layers": 1}
    assert not loader_of(contents.write(path)).has_predictor
    gains = {name: torch.randn(72) for name in ("enorm", "hnorm", "shared_head_norm")}
    tensors |= {f"blk.3.nextn.{n}.weight": t for n, t in (gains | {"eh_proj": merge}).items()}
    loader = loader_of(contents.write(path))
    predictor = loader.load_predictor(loader.load())
    assert predictor.final_norm.weight.equal(gains["shared_head_norm"])
    read = Checkpoint(str(path)).tensors().read
    assert read("model.layers.3.eh_proj.weight", 72, 144).equal(merge)
    assert read("model.layers.3.enorm.weight", 72).equal(gains["enorm"])
    assert_gives(path, logits_of(model))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("block_count", 2**31, "block_count = 2147483648, but it must be a whole number from 1"),
        ("block_count", None, "has no llama.block_count"),
        ("block_count", 1, "has the tensor blk.1."),
        ("block_count", 3, "has no tensor blk.2.attn_norm.weight"),
        ("embedding_length", "72", "embedding_length = '72', but it must be a whole number"),
        ("embedding_length", 144, "attn_norm.weight of shape .72., but its metadata implies .144."),
        ("attention.head_count", 4, "attn_q.weight of shape .72, 72., but its metadata implies"),
        ("attention.head_count", 0, "head_count = 0, but it must be above 0"),
        ("attention.head_count_kv", [2, 3], "the same in all layers"),
        ("attention.head_count_kv", [2], "one for each layer"),
        ("attention.key_length", 2**30, "key_length = 1073741824"),
        ("attention.layer_norm_rms_epsilon", float("nan"), "must be a finite number"),
        ("attention.causal", False, "causal = False, but it must be True"),
        ("pooling_type", 3, "pooling_type = 3"),
        ("rope.freq_base", 0.0, "freq_base = 0.0, but it must be above 0"),
        ("rope.dimension_count", 6, "takes no partial_rotary_factor"),
        ("rope.scaling.type", "cubic", "must be none, linear, yarn or longrope"),
    ],
)
def test_bad_metadata_is_refused_by_name(original, path, key, value, message):
    contents = original("llama-tied-biased").contents
    contents.keys[key] = value
    with pytest.raises(StartupError, match=message):
        loader_of(contents.write(path)).load()


@pytest.mark.parametrize(
    ("kind", "name", "tensor", "message"),
    [
        ("qwen2", "blk.1.attn_q_norm.weight", torch.ones(12), "has the tensor blk.1.attn_q_norm"),
        ("qwen2", "blk.0.ffn_up.scale", torch.ones(1), "has the tensor blk.0.ffn_up.scale"),
        ("qwen2", "blk.1.ffn_gate.weight", None, "has no tensor blk.1.ffn_gate.weight"),
        ("qwen2", "token_embd.weight", None, "has no tensor token_embd.weight"),
        ("qwen2", "output_norm.weight", torch.ones(5), "output_norm.weight of shape .5."),
        ("rope-llama3", "rope_freqs.weight", torch.ones(5), "rope_freqs.weight of shape .5."),
        ("rope-llama3", "rope_freqs.weight", torch.zeros(6), "values that are not above 0"),
        ("granite4-moe", "blk.0.ssm_a", torch.ones(8), "ssm_a in .* holds impossible"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(original, path, kind, name, tensor, message):
    contents = original(kind).contents
    contents.tensors = {
        n: t for n, t in (contents.tensors | {name: tensor}).items() if t is not None
    }
    with pytest.raises(StartupError, match=message):
        loader_of(contents.write(path)).load()


def test_an_unknown_architecture_is_refused_with_those_that_work(original, path):
    contents = original("qwen2").contents
    contents.architecture = "rwkv7"
    with pytest.raises(StartupError, match=r"'rwkv7' .* is not supported; these are: .*qwen3moe"):
        Checkpoint(str(contents.write(path)))
