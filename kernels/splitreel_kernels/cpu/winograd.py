"""Applies Winograd's minimal filtering along time: four frames take six 2-D convolutions instead of twelve."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)  # These interpolation points keep float32's error near a direct convolution's.
MIN_CHANNELS = 64  # With fewer channels, the transforms cost as much as they save.
BAND_ROWS = 32  # Working in bands of rows keeps the temporaries small enough for malloc to reuse.


def is_faster(x: Tensor, weight: Tensor) -> bool:
    wide = min(weight.shape[:2]) >= MIN_CHANNELS and weight.shape[2:] == (3, 3, 3)
    return wide and x.is_cpu and x.dtype == torch.float32 and 4 <= len(x) <= len(POINTS) + 1


@cache
def _transforms(frames: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the Toom-Cook matrices that transform the input frames, the three taps, and their products."""

    def evaluate(terms: int) -> Tensor:  # This matrix evaluates a polynomial at each point and at infinity.
        powers = [[point**power for power in range(terms)] for point in POINTS[: frames - 1]]
        return torch.tensor([*powers, [0] * (terms - 1) + [1]], dtype=torch.float64)

    return evaluate(frames).inverse().T.float(), evaluate(3).float(), evaluate(frames - 2).T.float()


def convolve(convolve_2d: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Applies a 3×3×3 convolution to x [F, H, W, C]. `convolve_2d` must pad each frame by one pixel."""
    frame_transform, tap_transform, output_transform = _transforms(len(x))
    taps = torch.tensordot(tap_transform, weight.permute(2, 0, 3, 4, 1), 1).movedim(-1, 2)
    out = x.new_empty(len(x) - 2, *x.shape[1:3], len(weight))
    for top in range(0, x.shape[1], BAND_ROWS):
        above = min(top, 1)
        band = torch.tensordot(frame_transform, x[:, top - above : top + BAND_ROWS + 1], 1)
        # Every output frame takes the product at the point 1 exactly once, so that product carries the bias.
        products = [convolve_2d(band[at, None], taps[at], bias if at == 1 else None) for at in range(len(x))]
        kept = torch.cat([product[:, above : above + BAND_ROWS] for product in products])
        out[:, top : top + BAND_ROWS] = torch.tensordot(output_transform, kept, 1)
    return out
