"""Sparse attention and FP8, against references in float64."""

import sys
import types

import pytest
import torch

from compare import TOLERANCE, error
from splitreel.layers.embeddings import grid_positions
from splitreel.layers.sparse_attention import SparseAttention, morton_order
from splitreel_kernels import attention
from splitreel_kernels.dense import feed_forward, fp8_linear
from splitreel_kernels.interface import DROPPED, FP8, Choices, FeedForwardWeights
from splitreel_kernels.reference import TORCH

pytestmark = pytest.mark.gpu
needs_fp8 = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9), reason="no FP8"
)


def masked(query, key, value, allowed):
    """[..., tokens, width]."""
    logits = query.double() @ key.double().mT / query.shape[-1] ** 0.5
    return logits.masked_fill(~allowed, -torch.inf).softmax(-1) @ value.double()


@pytest.mark.parametrize(("tokens", "width", "kept"), [(1, 12, 1), (260, 32, 2), (384, 128, 1)])
def test_sparse_attention_is_a_masked_reference(kernels, device, dtype, tokens, width, kept):
    count = -(-tokens // 128)
    query, key, value = (2 * torch.randn(3, 2, 128 * count, width, device=device)).to(dtype)
    blocks = torch.rand(2, count, count, device=device).topk(kept).indices
    allowed = torch.zeros(2, count, count, dtype=torch.bool, device=device).scatter(2, blocks, True)
    allowed = allowed.repeat_interleave(128, 1).repeat_interleave(128, 2)[..., :tokens]
    expected = masked(query, key[:, :tokens], value[:, :tokens], allowed)
    assert error(kernels.sparse_attention(query, key, value, blocks, tokens), expected) < TOLERANCE[dtype]


def test_at_full_density_it_is_dense_attention(kernels, device):
    query, key, value = torch.randn(3, 2, 3 * 7 * 7 + 9, 1, 16, device=device)  # nine tokens of text
    sparse = SparseAttention(grid_positions((1, 1, 3, 7, 7), (1, 1, 1)), 1, kernels, device)
    assert error(sparse(query, key, value), attention.sdpa(query, key, value)) < 1e-5


def test_blocks_are_compact_and_those_that_matter_are_chosen():
    positions = grid_positions((1, 1, 8, 16, 16), (1, 1, 1))
    pieces = positions[morton_order(positions)].view(-1, 128, 3)
    assert (pieces.amax(1) - pieces.amin(1) + 1).prod(1).tolist() == [128] * 16
    corner = (positions[:, 1] < 8) * 2 + (positions[:, 2] < 8)  # each quarter of the picture looks at the opposite one
    query, key = (6 * torch.eye(16)[each][None, :, None] for each in (corner, 3 - corner))
    query, key = (torch.cat([each, torch.zeros(1, 5, 1, 16)], 1) for each in (query, key))
    value = torch.randn_like(query)
    result = SparseAttention(positions, 5 / 16, TORCH, "cpu")(query, key, value)
    assert error(result[:, :2048], attention.sdpa(query, key, value)[:, :2048]) < 0.01
    assert (
        (SparseAttention(positions, 0.01, TORCH, "cpu").choose(*torch.randn(2, 1, 17 * 128, 16), 2053) == 16)
        .any(2)
        .all()
    )


def rounded(x):
    """To the nearest of FP8's values, found by search, with a scale for each row."""
    grid = torch.arange(256, dtype=torch.uint8).view(FP8).double().nan_to_num().to(x.device)
    scale = x.double().abs().amax(-1, keepdim=True).clamp_min(1e-30) / 448
    return grid[((x / scale)[..., None] - grid).abs().argmin(-1)] * scale


def network(x, up, up_bias, down, down_bias, gate):
    hidden = rounded(x) @ rounded(up).T
    if gate is None:
        return rounded(torch.nn.functional.gelu(hidden + up_bias, approximate="tanh")) @ rounded(down).T + down_bias
    return rounded(hidden * torch.nn.functional.silu(rounded(x) @ rounded(gate).T)) @ rounded(down).T


@needs_fp8
@pytest.mark.parametrize("gated", [False, True])
def test_fp8_matches_a_quantise_and_multiply_reference(kernels, device, gated):
    dtype, tolerance = (torch.bfloat16, 0.03) if device == "cuda" else (torch.float32, 1e-4)
    x = (torch.randn(21, 48) * torch.logspace(-3, 1, 21)[:, None]).to(device, dtype)
    up, down, gate = (torch.randn(3, *shape, device=device) / 6 for shape in ((160, 48), (48, 160), (160, 48)))
    biases = (None, None) if gated else [torch.randn(3, size).to(device, dtype) for size in (160, 48)]
    plain = FeedForwardWeights(up, biases[0], down, biases[1], gate if gated else None)
    matrices = {name: TORCH.quantize_rows(getattr(plain, name)) for name in ("up", "down", "gate")[: 2 + gated]}
    pool = plain._replace(
        **{name + end: each for name, pair in matrices.items() for end, each in zip(("", "_scale"), pair, strict=True)}
    )

    assert (
        error(fp8_linear(x, pool.up[0], pool.up_scale[0], None, kernels.quantize_rows), rounded(x) @ rounded(up[0]).T)
        < tolerance
    )
    expected = torch.stack([network(x, *plain.apply(lambda tensor, slot=slot: tensor[slot])[:5]) for slot in range(3)])
    assert error(feed_forward(x, pool.apply(lambda tensor: tensor[1]), kernels.quantize_rows), expected[1]) < tolerance

    experts, out = torch.randint(DROPPED, 3, (21, 1), device=device), torch.zeros_like(x)
    slots = torch.tensor([2, 0, 1], dtype=torch.int32, device=device)
    kernels.add_experts(out, x, Choices(experts, torch.ones(21, 1, device=device)), pool, slots)
    assert error(out, expected[slots[experts[:, 0]].long(), range(21)] * (experts != DROPPED)) < tolerance


@pytest.mark.parametrize(
    ("installed", "capability", "head", "name"),
    [
        (["flash_attn_3", "flash-attn-4"], 9, 128, "FlashAttention 4"),
        (["flash_attn_3"], 9, 128, "FlashAttention 3"),
        (["flash_attn_3"], 10, 128, "SDPA on cuDNN"),
        (["flash-attn-4"], 9, 32, "SDPA on cuDNN"),
        (["flash-attn-4"], 8, 128, "SDPA"),
    ],
)
def test_the_fastest_attention_that_is_installed_and_fits_is_picked(monkeypatch, installed, capability, head, name):
    monkeypatch.setattr(attention, "packages_distributions", lambda: {"flash_attn": installed})
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91900)
    functions = {"flash_attn.cute": lambda *qkv: (attention.sdpa(*qkv), None), "flash_attn_interface": attention.sdpa}
    for module, function in functions.items():
        monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(flash_attn_func=function))
    picked, attend = attention.pick_attention(capability, torch.bfloat16, {head})
    qkv = torch.randn(3, 1, 5, 2, head)
    assert picked == name and error(attend(*qkv), attention.sdpa(*qkv)) < 1e-5
