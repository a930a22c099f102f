import torch

from splitreel_kernels.cpu import interruptible
from splitreel_kernels.reference import TORCH


def test_attention_in_slices_pauses_and_gives_the_whole_ones_result(monkeypatch):
    monkeypatch.setattr(interruptible, "SLICE_PRODUCTS", 1)
    pauses = []
    sliced = interruptible.interruptible(TORCH, lambda: pauses.append(1))
    inputs = torch.randn(3, 2, 1600, 2, 8)
    torch.testing.assert_close(sliced.attention(*inputs), TORCH.attention(*inputs))
    assert len(pauses) == 3
    inputs = *torch.randn(3, 4, 256, 8), torch.randint(2, (4, 2, 1)), 250
    torch.testing.assert_close(sliced.sparse_attention(*inputs), TORCH.sparse_attention(*inputs))
    assert len(pauses) == 3 + 4
