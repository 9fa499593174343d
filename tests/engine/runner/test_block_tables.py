import random

import pytest
import torch

from tailrace.engine.plan import Grant
from tailrace.engine.runner import block_tables
from tailrace.kernels.reference.backend import ReferenceKernels


@pytest.mark.parametrize("width", [5, 16, 23])
def test_few_and_many_grants_change_only_their_own_blocks(width, monkeypatch):
    monkeypatch.setattr(block_tables, "_MOST_CELLS", 6)
    rng, expected = random.Random(width), torch.zeros(3, 7, width, dtype=torch.int32)
    tables = block_tables.BlockTables(ReferenceKernels(), *expected.shape)
    for count in [1, 9, 2, 3, 4, 20, 1, 5]:
        grants = []
        for _ in range(count):
            table, row, first = map(rng.randrange, expected.shape)
            blocks = rng.choices(range(1, 10**6), k=rng.randint(1, width - first))
            expected[table, row, first : first + len(blocks)] = torch.tensor(blocks)
            grants.append(Grant(row, first, blocks, table))
        tables.update(grants)
        assert tables.tables.equal(expected)
