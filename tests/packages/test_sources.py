"""`tailrace pack` on checkpoints that are already quantized."""

import json

import pytest

from tests.support.gguf_files import save_llama
from tests.support.packages import files_of, run
from tests.support.quantized_checkpoints import checkpoints


def layers_of(package):
    return {name: content for name, content in files_of(package).items() if "packed" in name}


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text("A few words to calibrate on. " * 5)
    return path


def assert_packs_and_warns(model, out, text):
    result = run("pack", model, out, "--calibration", text, "--threads", 1)
    assert result.stderr.count("is already quantized, so packing it rounds its weights twice") == 1
    assert run("verify", out).stdout == result.stdout
    report = run("fidelity", model, out, "--text", text, "--context", 64, "--threads", 1, "--json")
    assert report.exit_code == 0, report.stderr
    return json.loads(report.stdout)


@pytest.mark.parametrize("name", ["awq", "ct-w4a16-zeros", "modelopt-nvfp4", "fp8-block"])
def test_quantized_safetensors_pack_as_their_decoded_weights_do(
    shared_folders, packed, tmp_path, text, name
):
    model, decoded = checkpoints(shared_folders, "moe", name)
    assert layers_of(packed(model)) == layers_of(packed(decoded))
    assert_packs_and_warns(model, out := tmp_path / "out", text)
    # Earlier releases refuse a config that names any other quantization.
    config = json.loads((out / "config.json").read_bytes())
    assert ("quantization_config" in config) == (name == "fp8-block")


def test_a_gguf_file_becomes_a_package_with_its_own_config_and_tokenizer(tmp_path, text):
    model = save_llama(tmp_path / "tiny-Q4_0.gguf", "Q4_0")[0]
    report = assert_packs_and_warns(model, tmp_path / "out", text)
    assert report["mean_kl"] < 0.1
