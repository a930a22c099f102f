"""Collects the VAE's pixels as uint8 frames on the host."""

import numpy as np
import torch
from torch import Tensor

from splitreel.errors import GenerationError
from splitreel.media import Frames
from splitreel.request import ResolvedRequest


class FrameCollector:
    """Takes one strip of rows at a time, through all of the video's frames. Strips that overlap are blended."""

    def __init__(self, request: ResolvedRequest, latent_rows: int) -> None:
        self.frames = np.empty((request.num_frames, request.height, request.width, 3), np.uint8)
        self._scale = request.height // latent_rows
        self._next_frame = self._finished_rows = 0

    def add(self, strip: range, pixels: Tensor) -> Frames:
        """Stores the strip's next few frames, and returns those frames."""
        pixels = pixels.float()
        if not pixels.sum().isfinite():
            raise GenerationError(f"the VAE gave NaN or infinity from frame {self._next_frame + 1}", "nan")
        chunk = self.frames[self._next_frame : self._next_frame + len(pixels)]
        place = torch.from_numpy(chunk)[:, strip.start * self._scale : strip.stop * self._scale]
        levels = pixels.clamp_(-1, 1).add_(1).mul_(127.5)
        if overlap := (self._finished_rows - strip.start) * self._scale:
            fade = torch.linspace(1, 0, overlap, device=levels.device)[:, None, None]
            levels[:, :overlap].lerp_(place[:, :overlap].to(levels), fade)
        place.copy_(levels.round_().byte())
        self._next_frame += len(chunk)
        if self._next_frame == len(self.frames):
            self._next_frame, self._finished_rows = 0, strip.stop
        return chunk
