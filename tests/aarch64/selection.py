"""A pytest plugin that keeps the tests which `make test-aarch64` has time for.

Emulated floats are very slow, so each kernel gets its small, awkward shapes. A pattern is searched
for in a test's id.
"""

import re

import pytest

TUNED = [
    r"test_linear.*(products_match.*(45-7|33-1100)|rows_bits.*)-int8",
    r"test_linear.*test_(int8|damping)",
    r"test_quantized.*(products_match.*45-96|never_overflow|nan_is_passed_on)",
    r"test_quantized.*rows_bits(?!.*fp8)",
    r"test_streamed.*few_rows.*512-(our int8|int4 offset|int6)\]",
    r"test_kernel_sets.*check_at_start",
    r"test_experts.*mixtures_match.*narrow-int8",
    r"test_coded.*(mixtures_match.*narrow|overflow_no_sum)",
    r"test_quantized.*experts_match.*False-int4 offset-int6",
    r"test_streamed.*busy_expert.*(our int8|int4 offset)",
    r"test_linear.*(products_match.*(45-7|64-96)|embeddings.*72|widens_exactly)",
    r"test_quantized.*(changes_no_weight.*True|every_fp8_code)",
    r"test_attention.*((ragged_steps|querys_bits|hold_nan).*45-\(2, 2, 12\)|saturate|later_nan)",
    r"test_int8_cache.*((plain|45)-\(13, 1, 13\)|saturate|overflow|later_nan)",
    r"test_latent.*(\(6, 40, 8\)|48-37-16|whatever_the_scores)",
    r"test_compressed.*(ragged_steps.*odd groups|a thread each-3-6|3-40-10)",
    r"test_recurrent.*ragged_steps.*(convolution|odd)",
    r"test_encoder.*(attention_within.*\(2, 1, 5|pooling)",
    r"test_qsrt.*mixtures_match.*small",
    r"test_streams.*streams_match.*20-2-48",
    r"test_experts.*(routes_match|whatever_the_logits)",
    r"test_sampler.*(-259\]|tiny_temperature|greedy_ties|not_finite)",
    r"test_(elementwise|rowwise|rank|drafts|low_rank)\.py(?!.*(17001|300-64|5003))",
]
PATTERNS = {
    "i8mm": [*TUNED, r"test_same_tokens.*from_a_warm_cache.*qwen3', 'int8"],
    "dotprod": [*TUNED, r"test_families.*test_logits_match_transformers.*-llama\]"],
    "portable": [
        r"test_linear.*products_match.*45-7",
        r"test_quantized.*products_match.*45-96-int4\]",
        r"test_(attention.*ragged_steps.*45|int8_cache.*plain)-\(2, 2, 12\)",
        r"test_families.*test_logits_match_transformers.*-gpt2\]",
        r"test_sampler.*(filters.*-259\]|not_finite)",
    ],
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    kept = {item for item in items if item.nodeid.startswith("tests/aarch64/")}
    for name, patterns in PATTERNS.items():
        own = [item for item in items if name in item.name.partition("[")[2]]
        for pattern in patterns:
            if not (found := {item for item in own if re.search(pattern, item.nodeid)}):
                raise pytest.UsageError(f"no test of the {name} set matches {pattern}")
            kept |= found
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
