"""Denoising on a CPU beside diffusers, with attention as large a share of the work as it is in a real video."""

import tempfile
from functools import partial
from pathlib import Path

import torch

from extrapolation import extrapolate_contenders
from scales import NARROW_VAE, channels, video
from splitreel import Engine
from splitreel_kernels.cpu.features import NATIVE_BFLOAT16
from synthetic import WAN_1_3B, write_wan
from timing import race, row
from whole_video import GUIDED, diffusers_denoising, our_denoising

# Attention's share follows from the tokens over the width. Wan 1.3B has 32,760 tokens at 480p and 81 frames, so this
# is a quarter of its width, with heads as wide as its own, at a quarter of those tokens.
MODEL = WAN_1_3B | {"num_attention_heads": 3, "ffn_dim": 2240}
VIDEO = video(512, 512, 29)


def attention_share(model, size):
    """Self-attention's share of one layer's multiplications, against its six square projections and its FFN."""
    tokens = (size["num_frames"] // 4 + 1) * (size["height"] // 16) * (size["width"] // 16)
    width = channels(model)
    attention = 2 * tokens * width
    return attention / (attention + 6 * width**2 + 2 * width * model["ffn_dim"])


def rows(dtype, depths, repeats, model=MODEL, size=VIDEO):
    request = GUIDED | size | {"num_inference_steps": 1}
    contenders = {}
    with tempfile.TemporaryDirectory() as name:
        for depth in depths:
            folder = write_wan(Path(name, str(depth)), model | {"num_layers": depth}, NARROW_VAE, dtype=dtype)
            contenders["ours", depth] = our_denoising(Engine.load(folder, device="cpu", dtype=dtype), **request)
            contenders["diffusers", depth] = diffusers_denoising(folder, "cpu", dtype, **request)
        times = race(contenders, repeats, {key: partial(run, num_frames=1) for key, run in contenders.items()})
    seconds = extrapolate_contenders(times, "denoise", model["num_layers"])
    yield row(
        f"a guided step of {model['num_layers']} layers (extrapolated), {str(dtype).removeprefix('torch.')}",
        seconds.pop("ours"),
        seconds,
        attention_share=attention_share(model, size),
        measured_seconds={f"{name}, depth {depth}": stages["denoise"] for (name, depth), stages in times.items()},
    )


def float32():
    return rows(torch.float32, depths=(1, 5), repeats=7)


def bfloat16():
    if NATIVE_BFLOAT16:
        return rows(torch.bfloat16, depths=(1, 5), repeats=7)
    return rows(torch.bfloat16, depths=(1, 3), repeats=3)  # diffusers is about six times slower here than in float32
