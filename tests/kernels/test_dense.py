import pytest
import torch
import torch.nn.functional as F

from compare import TOLERANCE, error
from splitreel_kernels import dense
from splitreel_kernels.convolution import convolve
from splitreel_kernels.cpu import features, routines
from splitreel_kernels.interface import FeedForwardWeights


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("tokens", [1, 100, 2300])
def test_every_route_through_feed_forward_gives_the_plain_result(monkeypatch, dtype, onednn, gated, tokens):
    monkeypatch.setattr(features, "ONEDNN_LINEAR", onednn and features.HAS_ONEDNN)
    monkeypatch.setattr(routines, "ONEDNN_MIN_PRODUCTS", 1000)
    monkeypatch.setattr(dense, "CPU_TILE_ELEMENTS", 20_000)
    x = torch.randn(2, tokens, 24).to(dtype)
    shapes = [(50, 24), (50,), (30, 50), (30,), (50, 24)][: 4 + gated]
    weights = FeedForwardWeights(*(torch.randn(shape).mul(0.4).to(dtype) for shape in shapes))
    wide = weights.apply(torch.Tensor.double)
    up = F.linear(x.double(), wide.up, wide.up_bias)
    hidden = F.silu(F.linear(x.double(), wide.gate)) * up if gated else F.gelu(up, approximate="tanh")
    with torch.inference_mode():
        assert error(dense.linear(x, weights.up, weights.up_bias), up) < TOLERANCE[dtype]
        assert error(dense.feed_forward(x, weights), F.linear(hidden, wide.down, wide.down_bias)) < TOLERANCE[dtype]


@pytest.mark.parametrize("frames", [3, 4, 5, 6, 7])
@pytest.mark.parametrize(("channels", "height"), [(5, 9), (64, 1), (64, 32), (64, 65)])
@pytest.mark.parametrize("onednn", [False, True])  # without it, the call is the one that a GPU makes
def test_direct_and_winograd_convolutions_give_the_plain_result(monkeypatch, frames, channels, height, onednn):
    monkeypatch.setattr(features, "HAS_ONEDNN", onednn and features.HAS_ONEDNN)
    x, weight, bias = torch.randn(frames, height, 3, channels), torch.randn(70, channels, 3, 3, 3), torch.randn(70) * 9
    expected = F.conv3d(x.movedim(-1, 0).double(), weight.double(), bias.double(), padding=(0, 1, 1)).movedim(0, -1)
    assert error(convolve(x, weight, bias, 1), expected) < 1e-5
