"""Pinned staging buffers are reused, but never while a copy still needs them."""

import pytest
import torch

from tailrace.kernels.gpu import staging
from tests.conftest import ON_GPU


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(staging, "PAGE_BYTES", 256)


def test_a_page_is_never_rewritten_while_its_copy_is_pending(device):
    uploads, buffer = staging.Uploads(device), torch.zeros(3000, device=device.place).int()
    if ON_GPU:
        torch.cuda._sleep(10**10)  # Cycles: several seconds.
    first = device.event()
    for start in range(0, 2000, 5):
        uploads.upload(buffer, start, range(start, start + 5))
        # The device must still be busy when the four initial pages have been filled.
        assert start > 160 or not first.query()
    uploads.upload(buffer, 2000, range(2000, 3000))  # More than a page.
    device.wait(device.event())
    assert buffer.tolist() == list(range(3000))


def test_pages_are_reused_once_they_have_been_read(device, monkeypatch):
    uploads, downloads = staging.Uploads(device), staging.Downloads(device)
    monkeypatch.setattr(device, "pinned", lambda _: pytest.fail("a step pinned more memory"))
    buffer, reads = torch.zeros(30, device=device.place).int(), []
    for step in range(50):
        uploads.upload(buffer, 0, [step] * 30)
        reads.append(downloads.download(buffer))
        if step:
            assert reads[step - 1]() == [step - 1] * 30


def test_each_pending_read_keeps_the_values_of_its_own_step(device):
    uploads, downloads = staging.Uploads(device), staging.Downloads(device)
    buffer, reads = torch.zeros(1, device=device.place).int(), []
    for step in range(5):
        uploads.upload(buffer, 0, [step])
        reads.append(downloads.download(buffer))
    assert [read() for read in reversed(reads)] == [[4], [3], [2], [1], [0]]
