"""Defines the result that the engine returns."""

from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from splitreel.files import atomically
from splitreel.media import Frames
from splitreel.media.mp4 import check_mp4_name, write_mp4
from splitreel.request import ResolvedRequest
from splitreel.stats import Stats

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Video:
    """Holds a generated video's frames and latents, with the request that made it and its statistics."""

    frames: Frames = field(repr=False)
    latents: "Tensor" = field(repr=False)  # float32 [1, C, T, H, W], on the CPU
    request: ResolvedRequest
    stats: Stats

    def save(self, path: str | PathLike[str]) -> None:
        """Writes an MP4. A file already at `path` is replaced only once the new one is whole."""
        path = Path(path).expanduser()
        check_mp4_name(path)
        with atomically(path) as partial:
            write_mp4(partial, self.frames, self.request.fps)
