"""Clips of one shape that moves in a straight line: what the demo is trained on."""

import argparse
import itertools
from pathlib import Path

import numpy as np

from splitreel.checkpoints.writing import new_folder
from splitreel.media.mp4 import ffmpeg

COLOURS = {"red": (1, 0.1, 0.1), "green": (0.1, 1, 0.1), "blue": (0.15, 0.25, 1), "yellow": (1, 1, 0.1)}
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
RADIUS, TRAVEL, SIDE, FRAMES = 10, 30, 64, 81
# Each outline as a signed distance in pixels, so that its edge can be antialiased.
OUTLINES = {
    "circle": lambda x, y: np.hypot(x, y) - RADIUS,
    "square": lambda x, y: np.maximum(abs(x), abs(y)) - RADIUS,
    "triangle": lambda x, y: np.maximum(y - RADIUS, (2 * abs(x) - y - RADIUS) / 5**0.5),
}
PROMPTS = [f"a {c} {o} moving {d}" for c, o, d in itertools.product(COLOURS, OUTLINES, DIRECTIONS)]


def draw(prompt, random, frames=FRAMES):
    _, colour, outline, _, direction = prompt.split()
    way = np.array(DIRECTIONS[direction])
    middle = SIDE / 2 + random.uniform(-6, 6) * way + random.uniform(-20, 20) * way[::-1]
    x, y = (middle + np.linspace(-0.5, 0.5, frames)[:, None] * TRAVEL * way).T[..., None, None]
    pixels = np.arange(SIDE) + 0.5
    cover = np.clip(0.5 - OUTLINES[outline](pixels - x, pixels[:, None] - y), 0, 1)
    return ((0.1 + 0.8 * cover[..., None] * COLOURS[colour]) * 255).round().astype(np.uint8)


def write_clips(out, count, frames=FRAMES):
    """Lossless, each with its caption beside it."""
    random = np.random.default_rng(0)
    source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{SIDE}x{SIDE}", "-framerate", "16", "-i", "pipe:0"]
    with new_folder(out) as folder:
        for index, prompt in zip(range(count), itertools.cycle(PROMPTS)):
            (folder / f"{index:04}.txt").write_text(prompt)
            with ffmpeg(*source, "-c:v", "ffv1", "-bitexact", f"file:{folder}/{index:04}.mkv") as (pipe, _):
                pipe.write(draw(prompt, random, frames).tobytes())
    return out


def psnr(frames, exact):
    return float(10 * np.log10(255**2 / max(np.mean((frames.astype(float) - exact) ** 2), 1e-9)))


def describe(frames):
    """The colour, outline and direction of the one bright shape in a video, from its pixels."""
    masks = frames.max(-1) > 128
    if not masks.any((1, 2)).all():
        return "a dark nothing moving nowhere"
    lit = tuple(frames[masks].mean(0) > 128)
    colour = {(1, 0, 0): "red", (0, 1, 0): "green", (0, 0, 1): "blue", (1, 1, 0): "yellow"}.get(lit)
    spots = [np.argwhere(mask) for mask in masks]
    filled = np.median([len(spot) / np.prod(np.ptp(spot, axis=0) + 1) for spot in spots])
    outline = "triangle" if filled < 0.65 else "circle" if filled < 0.88 else "square"
    down, right = spots[-1].mean(0) - spots[0].mean(0)
    direction = ("left", "right")[int(right > 0)] if abs(right) > abs(down) else ("up", "down")[int(down > 0)]
    return f"a {colour} {outline} moving {direction if max(abs(down), abs(right)) > 15 else 'nowhere'}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=12 * len(PROMPTS))
    arguments = parser.parse_args()
    write_clips(arguments.folder, arguments.count)
