"""Every GGUF tensor type decodes to exactly what the `gguf` package decodes."""

import gguf
import numpy as np
import pytest
import torch

from tailrace import StartupError
from tailrace.engine.loading.gguf import blocks
from tailrace.engine.loading.gguf.files import GgufFiles
from tailrace.kernels.weights import decode
from tests.support.gguf_files import Type, random_blocks, write_gguf

KINDS = [
    *("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K"),
    *("Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4"),
]
kinds = pytest.mark.parametrize("kind", KINDS)


def opened(tmp_path, kind, content):
    return GgufFiles(*write_gguf(tmp_path / "model.gguf", {"w": (kind, content)}))


def expected(kind, content):
    return torch.tensor(gguf.dequantize(content, Type[kind])).flatten(0, -2)


@kinds
def test_any_range_of_stacked_rows_decodes_exactly(tmp_path, kind):
    content = random_blocks(kind, 3, 131, 768)  # More than is unpacked at once.
    tensor, whole = opened(tmp_path, kind, content).tensors["w"], expected(kind, content)
    assert (tensor.type_name, tensor.shape) == (kind, (3, 131, 768))
    for first, end in ((0, 393), (130, 133), (392, 393), (7, 7)):
        assert torch.equal(decode(tensor.rows(first, end)).float(), whole[first:end])


@kinds
def test_a_single_block_decodes_exactly(tmp_path, kind):
    content = random_blocks(kind, 1, gguf.GGML_QUANT_SIZES[Type[kind]][0])
    row = opened(tmp_path, kind, content).tensors["w"].rows(0, 1)
    assert torch.equal(decode(row).float(), expected(kind, content))


def test_scales_are_unpacked_past_the_first_slice():
    content = random_blocks("Q3_K", 70, 4096 * 16)
    last = blocks.unpack("Q3_K", content.reshape(-1), 4096 * 16)[-1:]
    assert torch.equal(last.decode(), expected("Q3_K", content[-1:]))


@pytest.mark.parametrize("kind", KINDS[3:])
def test_memory_stays_near_the_files_size(tmp_path, kind):
    files = opened(tmp_path, kind, content := random_blocks(kind, 4, 512))
    in_file = content.size / (4 * 512)
    assert in_file <= files.quantized.bytes_per_weight < 1.2 * in_file
    assert files.quantized.bytes_per_weight == files.tensors["w"].rows(0, 4).packed_bits / 8


@pytest.mark.parametrize(
    ("kind", "at", "value"),
    [
        ("F32", 8, np.float32("nan")),
        ("F16", 8, np.float16("-inf")),
        ("Q8_0", 34, np.float16("inf")),
        ("Q4_1", 2, np.float16("-inf")),
        ("Q4_K", 2, np.float16("nan")),
        ("Q6_K", 208, np.float16("nan")),
        ("MXFP4", 17, np.uint8(255)),
        ("NVFP4", 3, np.uint8(255)),
    ],
)
def test_a_value_or_scale_that_is_no_number_is_named(tmp_path, kind, at, value):
    content = random_blocks(kind, 3, 256)
    content[2, at : at + value.itemsize] = list(value.tobytes())
    tensor = opened(tmp_path, kind, content).tensors["w"]
    assert len(tensor.rows(0, 2)) == 2
    with pytest.raises(StartupError, match=r"w in .*model.gguf holds NaN or infinite"):
        tensor.rows(1, 3)
