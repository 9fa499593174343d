"""The compiled loops of a package's matmuls, on which their speed at one row depends."""

from tests.gpu.test_compile import GRANITE, compile_all, pytestmark  # noqa: F401


def test_hopper_prefetches_every_load_and_keeps_levels_in_registers(compile_all):  # noqa: F811
    sample = "coded_expand_kernel TILE_M=16", "coded_reduce_kernel TILE_M=16"
    variants = compile_all(90, GRANITE, "bits3", *sample)
    assert {variant["kernel"] for variant in variants} == {name.split()[0] for name in sample}
    for variant in variants:
        assert variant["loop"] == {"waits_for_loads": False, "changes_layout": False}, variant
        assert not variant["spilled"], variant
        # Four programs of 128 threads fit a multiprocessor.
        assert variant["registers"] <= 128, variant
        assert variant["shared"] <= 48 * 1024, variant
