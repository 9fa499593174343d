"""Quantized checkpoints under speculation, between workers, on ranks and with `--weights`."""

import gguf
import numpy
import pytest
import torch

from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.loading.weights import WeightLoader
from tailrace.kernels.reference.backend import ReferenceKernels
from tests.engine.test_layer_state import Cribbing
from tests.support.drafts import Drafting, always_draft
from tests.support.engines import Driver, request
from tests.support.gguf_conventions import converted
from tests.support.gguf_files import save_llama, write_gguf
from tests.support.gguf_models import dequantized, recordable_model
from tests.support.oracles import FullPrecisionKernels
from tests.support.quantized_checkpoints import checkpoints
from tests.support.ranks import ranked
from tests.support.transfers import transferred

SMALL = {"max_num_seqs": 2, "threads": 1}
MODELS = [
    ("granitemoe", "Q4_0", "int8"),
    ("qwen3.5-moe", "Q8_0", "auto"),
    ("deepseek-v3", "Q8_0", "auto"),
    ("moe", "awq", "int8"),
    ("latent", "fp8-block", "auto"),
    ("gpt-oss", "gpt-oss", "int8"),
]


def subject():
    return request(7, prompt=70, max_tokens=24, temperature=0.9)


def contents_of(kind, type_name, folder):
    model = dequantized(recordable_model(kind, wide=True), type_name)
    model.save_pretrained(folder)
    return converted(folder, model.config)


def with_predictor(contents):
    """Adds an MTP layer, which is a copy of the last layer."""
    tensors, count = contents.tensors, contents.keys["block_count"]
    last, added = f"blk.{count - 1}.", f"blk.{count}."
    tensors |= {name.replace(last, added): t for name, t in tensors.items() if last in name}
    hidden, seeded = len(tensors["output_norm.weight"]), torch.Generator().manual_seed(0)
    own = {name: torch.ones(hidden) for name in ("enorm", "hnorm", "shared_head_norm")}
    own["eh_proj"] = torch.randn(hidden, 2 * hidden, generator=seeded) / hidden**0.5
    tensors |= {f"{added}nextn.{name}.weight": tensor for name, tensor in own.items()}
    contents.keys |= {"block_count": count + 1, "nextn_predict_layers": 1}
    return contents


@pytest.fixture(scope="module")
def quantized(shared_folders):
    """A GGUF file of a type such as "Q8_0", or a folder of safetensors in a named format."""

    def path_of(kind, name):
        if name not in gguf.GGMLQuantizationType.__members__:
            return checkpoints(shared_folders, kind, name)[0]

        def save(folder):
            contents = contents_of(kind, name, folder / "plain")
            contents = with_predictor(contents) if kind == "deepseek-v3" else contents
            contents.write(folder / "model.gguf", name)
            return folder

        return shared_folders.get(f"gguf-{kind}-{name}", save) / "model.gguf"

    return path_of


@pytest.mark.parametrize(("kind", "name", "cache"), MODELS)
def test_a_prefill_worker_and_drafts_change_no_bit(quantized, kind, name, cache):
    path, settings = quantized(kind, name), SMALL | {"kv_cache_dtype": cache}
    prefill = Driver(path, graphs="off", **settings)
    decode = Driver(path, speculate="ngram", **settings)
    alone = Driver(path, graphs="off", **settings).run(subject())["r7"]
    decode.scheduler.strategy.drafter = Cribbing({"r7": alone})
    always_draft(decode.scheduler)
    assert transferred(subject(), prefill, decode)[0] == alone
    counts = decode.scheduler.stats.tokens
    assert counts["prompt"] <= 32
    assert min(counts["accepted"], counts["rejected"]) > 0


def test_a_gguf_files_quantized_mtp_layer_drafts(quantized):
    path = quantized("deepseek-v3", "Q8_0")
    drafting = Drafting(path, speculate="mtp", **SMALL)
    assert drafting.run(subject()) == Driver(path, graphs="off", **SMALL).run(subject())
    assert drafting.accepted + drafting.rejected > 20


@pytest.mark.parametrize(
    ("kind", "name", "tensor", "expert"),
    [("granitemoe", "Q4_0", 1, 2), ("qwen3.5-moe", "Q8_0", 2, 1), ("deepseek-v3", "Q8_0", 2, 2)],
)
def test_ranks_give_the_logits_of_a_gguf_files_decoded_weights(
    quantized, kind, name, tensor, expert
):
    def first_logits(driver):
        served = driver.run(*(request(seed, 9, 1) for seed in range(24)))
        return numpy.stack([numpy.frombuffer(logits[0], "f4") for _, logits in served.values()])

    def in_floats(rank):
        return {"kernels": FullPrecisionKernels()}

    path, settings = quantized(kind, name), SMALL | {"graphs": "off"}
    exact = first_logits(Driver(path.with_name("plain"), FullPrecisionKernels(), **settings))
    with ranked(path, tensor, expert, differs=in_floats, **settings) as driver:
        assert abs(first_logits(driver) - exact).max() < 2e-4
    # The CPU kernels round activations to int8, which adds as much noise on ranks as on one.
    with ranked(path, tensor, expert, **settings) as driver:
        logits = first_logits(driver), first_logits(Driver(path, **settings))
    divided, whole = (numpy.median((ours - exact).std(1)) for ours in logits)
    assert divided < 1.3 * whole


class Recording(ReferenceKernels):
    def __init__(self):
        super().__init__()
        self.heads_in_int8, self.experts = [], []

    def pack_heads(self, weight, *, int8):
        self.heads_in_int8.append(int8)
        return super().pack_heads(weight, int8=int8)

    def pack_experts(self, shape, weights, **options):
        self.experts.append(weights := list(weights))
        return super().pack_experts(shape, weights, **options)


def recorded(path, weights):
    checkpoint, kernels = Checkpoint(str(path)), Recording()
    WeightLoader(checkpoint.tensors(), checkpoint.spec, kernels, weights, 64).load()
    return kernels


def test_a_decoded_latent_projection_is_not_rounded_again(quantized):
    for path in (quantized("deepseek-v3", "Q8_0"), quantized("latent", "fp8-block")):
        assert set(recorded(path, "int8").heads_in_int8) == {False}
        assert set(recorded(path.with_name("plain"), "int8").heads_in_int8) == {True}


def test_float16_experts_in_a_quantized_gguf_file_keep_their_bits(tmp_path):
    contents = contents_of("granitemoe", "Q8_0", tmp_path / "plain")
    stored = {}
    for name, tensor in contents.tensors.items():
        kind = "F16" if "_exps" in name else "Q8_0" if "attn_output" in name else "F32"
        content = gguf.quantize(tensor.contiguous().numpy(), gguf.GGMLQuantizationType[kind])
        stored[name] = kind, content.view(numpy.uint8)
    keys = {f"granitemoe.{key}": v for key, v in contents.keys.items() if v is not None}
    (path,) = write_gguf(tmp_path / "model.gguf", stored, keys, "granitemoe")
    reduce = torch.stack([reduce for _, reduce in recorded(path, "auto").experts[0]])
    assert reduce.float().equal(contents.tensors["blk.0.ffn_down_exps.weight"].half().float())


def test_the_format_and_size_count_what_weights_does_to_plain_matrices(quantized, tmp_path):
    def loaded(path, weights):
        engine = Driver(path, weights=weights, graphs="off", **SMALL).loaded
        return engine.resolved["weights"].value, engine.memory.weights

    path = quantized("dense", "awq")
    (name, size), (rounded_name, rounded) = loaded(path, "auto"), loaded(path, "int4")
    assert (name, rounded_name) == ("awq-int4", "awq-int4+int4")
    # Only the float32 embedding and head are plain, and they become a little over a byte each.
    assert size - rounded == pytest.approx(2 * 288 * 96 * 3, rel=0.05)
    (path,) = save_llama(tmp_path / "model.gguf")
    assert loaded(path, "int4")[1] == loaded(path, "auto")[1]
