"""The expanded form of latent attention compiles in the warm-up, and fits the GPU."""

from tests.gpu.test_compile import DEEPSEEK_V3, compile_all, kernels, pytestmark  # noqa: F401

EXPANDED = kernels("expand_latents attend_expanded")
DENSE_V3 = DEEPSEEK_V3 | {"first_k_dense_replace": 1}
GLM_5_HEADS = DENSE_V3 | {"qk_nope_head_dim": 192, "v_head_dim": 256}


def test_deepseek_v3_has_one_pipelined_variant_of_each_kernel_on_hopper(compile_all):  # noqa: F811
    variants = compile_all(90, DENSE_V3, *sorted(EXPANDED))
    assert sorted(variant["kernel"] for variant in variants) == sorted(EXPANDED)
    for variant in variants:
        assert variant["buffers"] == 3, variant
        assert not variant["spilled"], variant


def test_the_widest_heads_fit_the_least_shared_memory(compile_all):  # noqa: F811
    (variant,) = compile_all(80, GLM_5_HEADS, "attend_expanded_kernel")
    assert variant["pipelined"], variant
    assert not variant["spilled"], variant
