import pytest

from tailrace.kernels.reference.backend import ReferenceKernels
from tests.support.sampling import assert_broken_rows_list_real_ids, assert_ranks_match_torch

SIZES = [(2, 2), (21, 64), (259, 259), (5003, 5120)]  # The vocabulary, and the logits' width.


@pytest.mark.parametrize(("vocab", "width"), SIZES)
def test_ranks_and_logprobs_match_torch(kernels, vocab, width):
    assert_ranks_match_torch(kernels, vocab, width)


@pytest.mark.parametrize(("vocab", "width"), SIZES)
def test_the_reference_matches_torch(vocab, width):
    assert_ranks_match_torch(ReferenceKernels(), vocab, width)


def test_logits_that_are_not_finite_leave_no_stale_ids(kernels):
    assert_broken_rows_list_real_ids(kernels)
