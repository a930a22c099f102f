"""Convolutions over channels-last frames [F, H, W, C]."""

from functools import cache

import torch
from torch import Tensor

from splitreel_kernels.cpu import features

WINOGRAD_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)  # these keep float32's error near a direct convolution's
WINOGRAD_MIN_CHANNELS = 64  # below this, the transforms cost what they save
WINOGRAD_ROWS = 32  # in bands, the temporaries are small enough for malloc to recycle


def convolve(x: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    """A 2-D or 3-D convolution, with `padding` in space and none in time."""
    dtype = features.compute_dtype(x)
    wide = min(weight.shape[:2]) >= WINOGRAD_MIN_CHANNELS and weight.shape[2:] == (3, 3, 3) and padding == 1
    saves = wide and x.is_cpu and dtype == torch.float32 and 4 <= len(x) <= len(WINOGRAD_POINTS) + 1
    return (_winograd if saves else _direct)(x.to(dtype), weight.to(dtype), bias.to(dtype), padding).to(x.dtype)


def _direct(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    axes = weight.dim() - 2
    pads, ones = (0, padding, padding)[-axes:], (1,) * axes
    batch = (x if axes == 2 else x[None]).movedim(-1, 1)
    if x.is_cpu and features.HAS_ONEDNN:  # left to itself, torch sends narrow layers down a path that is 5 times slower
        out = torch.mkldnn_convolution(batch, weight, bias, pads, ones, ones, 1)
    else:  # the public call would round float32 to TF32
        cudnn = {"benchmark": False, "deterministic": True, "cudnn_enabled": True, "allow_tf32": False}
        out = torch.ops.aten._convolution(batch, weight, bias, ones, pads, ones, False, (0,) * axes, 1, **cudnn)
    return out.movedim(1, -1).flatten(0, -4)


@cache
def _transforms(frames: int) -> tuple[Tensor, Tensor, Tensor]:
    """Toom-Cook's matrices for the input frames, the three taps, and the products."""

    def evaluate(terms: int) -> Tensor:  # a polynomial at each point, and at infinity
        powers = [[point**power for power in range(terms)] for point in WINOGRAD_POINTS[: frames - 1]]
        return torch.tensor([*powers, [0] * (terms - 1) + [1]], dtype=torch.float64)

    return evaluate(frames).inverse().T.float(), evaluate(3).float(), evaluate(frames - 2).T.float()


def _winograd(x: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    """Winograd's minimal filtering along time: four frames from six 2-D convolutions, where the direct way takes 12."""
    of_frames, of_taps, of_products = _transforms(len(x))
    taps = torch.tensordot(of_taps, weight.permute(2, 0, 3, 4, 1), 1).movedim(-1, 2)
    out = x.new_empty(len(x) - 2, *x.shape[1:3], len(weight))
    for top in range(0, x.shape[1], WINOGRAD_ROWS):
        above = min(top, 1)
        band = torch.tensordot(of_frames, x[:, top - above : top + WINOGRAD_ROWS + 1], 1)
        # Every output frame takes the product at the point 1 exactly once, so that one carries the bias.
        products = [_direct(band[at, None], taps[at], bias if at == 1 else None, padding) for at in range(len(x))]
        kept = torch.cat([product[:, above : above + WINOGRAD_ROWS] for product in products])
        out[:, top : top + WINOGRAD_ROWS] = torch.tensordot(of_products, kept, 1)
    return out
