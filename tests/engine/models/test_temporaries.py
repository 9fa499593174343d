"""A loading thread's memory is used again only once nothing refers to it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tailrace.engine.loading import reader
from tailrace.engine.models import temporaries
from tailrace.engine.models.temporaries import reuse_on_this_thread, temporary
from tailrace.kernels.cpu.memory import map_bytes
from tests.support.engines import Driver, request


def test_memory_is_reused_only_after_its_last_view_has_gone():
    def load():
        row = temporary(torch.bfloat16, 512, 512).fill_(1)[3]
        other = temporary(torch.bfloat16, 512, 512).fill_(2)
        assert row.eq(1).all()
        del row
        assert temporary(torch.bfloat16, 256, 512).eq(1).all()  # Fresh memory would hold zeros.
        assert other.eq(2).all()

    with ThreadPoolExecutor(1, initializer=reuse_on_this_thread) as pool:
        pool.submit(load).result()


@pytest.mark.parametrize("kind", ["gpt2", "deepseek-v3"])
def test_a_model_that_is_loaded_as_a_large_one_gives_the_same_bits(tiny, monkeypatch, kind):
    def reply():
        return Driver(tiny(kind), threads=2, graphs="off").run(request(1, 20, 4))

    expected, mapped = reply(), []
    monkeypatch.setattr(reader, "_LARGE_BYTES", 0)
    monkeypatch.setattr(temporaries, "_SMALLEST", 1)
    monkeypatch.setattr(temporaries, "map_bytes", lambda n: mapped.append(n) or map_bytes(n))
    assert reply() == expected
    assert mapped
