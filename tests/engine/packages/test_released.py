"""Packages of every released format stay as they were written, and must go on being served."""

import pytest
import torch

from tests.support.drafts import Drafting
from tests.support.engines import Driver, request, scorer
from tests.support.packages import RELEASED, run

TOKENS = list(range(5, 200, 10))
# The first logits after TOKENS, from transformers on the weights that docs/packages.md defines.
PINNED = {
    "v1-experts": (
        "1e8fcf85e8a0b147176e8cb471ec6e8352f31a397cf600d5d820e253bca121ad",
        [-0.193, 0.356, 0.366, 0.317, 0.387, -1.293, -1.041, -0.462, -0.516, 0.255, -0.546, -1.01],
    ),
    "v1-dense": (
        "1f7cec47d48b94b05b53119f621f74bd25ff2db499431438e733dbc219edc7d8",
        [1.329, -2.532, -0.482, 0.592, -0.324, -2.73, -0.54, 2.124, -1.762, 0.0, -1.38, 0.198],
    ),
}


@pytest.mark.parametrize("name", PINNED)
def test_it_verifies_with_its_digest(name):
    assert run("verify", RELEASED / name).stdout == PINNED[name][0] + "\n"


# At these sizes, int8 products move a plain model's logits too, by a deviation of 0.04.
@pytest.mark.parametrize(
    ("int8", "path", "most"), [(False, "a16", 0.015), (False, "a8", 0.06), (True, "a8", 0.2)]
)
@pytest.mark.parametrize("name", PINNED)
def test_it_gives_the_same_logits(kernels, name, int8, path, most):
    logits = scorer(RELEASED / name, kernels, int8, path)(TOKENS)[-1, :12]
    torch.testing.assert_close(logits, torch.tensor(PINNED[name][1]), atol=most, rtol=0)


def test_its_mtp_layer_drafts():
    drafting = Drafting(RELEASED / "v1-experts", speculate="mtp")
    assert drafting.run(request(1)) == Driver(RELEASED / "v1-experts").run(request(1))
    assert drafting.rejected
