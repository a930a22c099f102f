"""Splitreel's engine: checkpoint in, video out. torch is imported on first use of `Engine`."""

from typing import TYPE_CHECKING, Any

from splitreel.errors import CheckpointError, GenerationError, OptionError, RequestError, SplitreelError
from splitreel.observer import Observer
from splitreel.request import VideoRequest
from splitreel.video.result import Video

if TYPE_CHECKING:
    from splitreel.engine import Engine

__version__ = "0.1.0"
__all__ = [
    "CheckpointError",
    "Engine",
    "GenerationError",
    "Observer",
    "OptionError",
    "RequestError",
    "SplitreelError",
    "Video",
    "VideoRequest",
]


def __getattr__(name: str) -> Any:
    if name == "Engine":
        from splitreel.engine import Engine

        return Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
