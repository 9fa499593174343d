"""How published shapes divide into block tables, and what they hold for a long prompt."""

import pytest
import transformers

from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.models.caches import StateLayout
from tailrace.engine.models.families import FAMILIES
from tailrace.engine.scheduler import Scheduler
from tailrace.kernels.interface import BLOCK_SIZE
from tests.engine.test_fair_turns import Counting, ask
from tests.support.kernel_sets import best_kernels

GEMMA_3 = {  # Layers, KV heads, head size and window. Every sixth layer is global.
    "1B": (26, 1, 256, 512),
    "4B": (34, 4, 256, 1024),
    "12B": (48, 8, 256, 1024),
    "27B": (62, 16, 128, 1024),
}


@pytest.mark.parametrize("size", GEMMA_3)
@pytest.mark.parametrize("step_tokens", [256, 2048])
def test_gemma_3_at_32_000_tokens_holds_under_30_percent_of_full_attentions_kv(size, step_tokens):
    layers, kv_heads, head_dim, window = GEMMA_3[size]
    config = transformers.AutoConfig.for_model(
        "gemma3_text",
        num_hidden_layers=layers,
        num_attention_heads=2 * kv_heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        sliding_window=window,
    )
    layout = StateLayout(FAMILIES["gemma3_text"](config), best_kernels(1))
    simulation = Counting(budget=step_tokens)
    simulation.pool = pool = BlockPool(20_000, BLOCK_SIZE, True, layout.paging)
    simulation.scheduler = Scheduler(pool, 1, step_tokens)
    simulation.steps_of(ask("long", 31_900, 100))
    full = 32_000 * layers * kv_heads * head_dim * 2 * 2  # Keys and values, in 16 bits.
    share = pool.reached * layout.block_bytes / full  # Every block that was ever used.
    assert 1 / 7 < share <= 0.3
