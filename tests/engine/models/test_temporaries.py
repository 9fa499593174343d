"""A loading thread's memory is used again only once nothing refers to it."""

from concurrent.futures import ThreadPoolExecutor

import torch

from tailrace.engine.models.temporaries import reuse_on_this_thread, temporary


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
