"""Splitreel's engine: checkpoint in, video out. torch is imported on first use of `Engine`."""

from typing import TYPE_CHECKING, Any

from splitreel.errors import CheckpointError, GenerationError, OptionError, RequestError, SplitreelError
from splitreel.execution.observer import Observer
from splitreel.media.video import Video
from splitreel.request import VideoRequest
from splitreel.version import __version__

if TYPE_CHECKING:
    from splitreel.engine import Engine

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
    "__version__",
]


def __getattr__(name: str) -> Any:
    if name == "Engine":
        from splitreel.engine import Engine

        return Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
