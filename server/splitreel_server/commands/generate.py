"""`splitreel generate`: makes one video, with a progress bar."""

import asyncio
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TimeRemainingColumn

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.errors import OptionError
from splitreel.execution.observer import Observer
from splitreel.files import atomically
from splitreel.media.mp4 import check_mp4_name
from splitreel.options import EngineOptions
from splitreel.request import VideoRequest
from splitreel.startup import long_lived
from splitreel.stats import Stage
from splitreel_server import logs
from splitreel_server.settings import RewriterSettings


class ProgressBars(Observer):
    """Shows a progress bar for each stage of a video."""

    def __init__(self, bars: Progress) -> None:
        self._bars = bars
        self._tasks: dict[Stage, TaskID] = {}

    def progress(self, stage: Stage, done: int, total: int) -> None:
        if stage not in self._tasks:
            self._tasks[stage] = self._bars.add_task(stage, total=total)
        self._bars.update(self._tasks[stage], completed=done)


@contextlib.contextmanager
def progress_bars() -> Iterator[Observer]:
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True)
    with Progress(*columns, console=Console(stderr=True)) as bars:
        yield ProgressBars(bars)


def generate(
    options: EngineOptions, request: VideoRequest, rewriting: RewriterSettings, output: Path, latents: Path | None
) -> None:
    """Checks the request and the output paths before the model loads, and then makes and saves the video."""
    checkpoint = Checkpoint.open(options)
    check_mp4_name(output)
    if latents is not None and latents.resolve() == output.resolve():
        raise OptionError("--save-latents and --output name the same file")
    for path in filter(None, (output, latents)):
        with contextlib.suppress(InterruptedError), atomically(path):
            raise InterruptedError  # This only tests that the path can be written, and leaves it as it is.

    if rewriting.prompt_rewriter is not None:
        from splitreel_server.jobs.rewriter import PromptRewriter

        request = asyncio.run(PromptRewriter(rewriting, checkpoint).rewrite(request))
        print("prompt:", request.prompt, file=sys.stderr)
    resolved = checkpoint.resolve(request)

    logs.configure_plain()
    with long_lived():
        from safetensors.torch import save

        from splitreel.engine import Engine

        engine = Engine(options, resolved, checkpoint=checkpoint)
    with engine, progress_bars() as bars:
        video = engine.generate(resolved, bars)
    video.save(output)
    if latents is not None:
        with atomically(latents) as partial:
            partial.write_bytes(save({"latents": video.latents}))
    size, seconds = f"{resolved.width}x{resolved.height}", sum(video.stats["seconds"].values())
    print(f"{output}: {resolved.num_frames} frames of {size}, seed {resolved.seed}, {seconds:.1f} s")
