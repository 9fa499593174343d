import torch

from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.runner.pages import Pages
from tailrace.engine.runner.prefault import Prefaulter


def test_it_touches_the_next_64_mib_and_no_block_that_was_ever_given_out():
    memory, pool = torch.ones(13, 16 << 20, dtype=torch.uint8), BlockPool(12, 4, True)
    prefault = Prefaulter(pool, Pages([memory], 13))

    def touched():
        while prefault():
            pass
        blocks = (memory[:, ::4096] == 0).all(1).nonzero().flatten().tolist()
        memory.fill_(1)
        return blocks

    assert touched() == [1, 2, 3, 4]
    table = pool.open(range(24))
    pool.publish(table, range(24), 24)
    pool.release(table)
    assert touched() == [7, 8, 9, 10]
    assert pool.open(range(100, 116)).blocks == [7, 8, 9, 10]
    assert touched() == [11, 12]
    assert touched() == []
