"""H.264 in MP4, by ffmpeg: yuv420p, converted as BT.709 and tagged so."""

import contextlib
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, cast

from splitreel.errors import GenerationError
from splitreel.observer import Frames

COLOUR = (
    "scale=out_color_matrix=bt709:out_range=tv:flags=accurate_rnd+full_chroma_int,format=yuv420p,"
    "setparams=colorspace=bt709:color_primaries=bt709:color_trc=bt709:range=tv"
)
# zerolatency holds no frame back for look-ahead or reordering. A fixed thread count makes the bytes the same anywhere.
CODEC = ["-vf", COLOUR, "-c:v", "libx264", "-preset", "fast", "-crf", "16", "-tune", "zerolatency", "-threads", "4"]
SEEKABLE = ["-movflags", "+faststart", "-f", "mp4"]
FRAGMENTED = ["-movflags", "+empty_moov+default_base_moof+frag_every_frame", "-flush_packets", "1", "-f", "mp4"]


@contextlib.contextmanager
def ffmpeg(*arguments: str) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Runs ffmpeg for the length of the block, which gets its input and output. An exception kills it."""
    from imageio_ffmpeg import get_ffmpeg_exe  # here, so that an engine that writes no file does not need it

    command = [get_ffmpeg_exe(), "-nostdin", "-hide_banner", "-loglevel", "error", "-y", *arguments]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
        with process:
            try:
                with contextlib.suppress(BrokenPipeError):  # ffmpeg has stopped, and its log says why
                    yield cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
                cast(IO[bytes], process.stdin).close()
                process.wait()
            finally:
                process.kill()
        if process.returncode:
            log.seek(0)
            cause = " ".join(log.read()[-400:].decode(errors="replace").split())
            raise GenerationError(f"ffmpeg ended with status {process.returncode}: {cause}", "encoding_failed")


def _raw_input(width: int, height: int, fps: int) -> list[str]:
    source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{width}x{height}", "-framerate", str(fps)]
    return [*source, "-probesize", "32", "-i", "pipe:0"]


def _write(pipe: IO[bytes], frames: Frames) -> None:
    for frame in frames:
        pending = memoryview(frame.tobytes())
        while pending:
            pending = pending[pipe.write(pending) :]


def write_mp4(path: Path, frames: Frames, fps: int) -> None:
    _, height, width, _ = frames.shape
    with ffmpeg(*_raw_input(width, height, fps), *CODEC, *SEEKABLE, f"file:{path}") as (pipe, _output):
        _write(pipe, frames)


def stream_mp4(chunks: Iterator[Frames], width: int, height: int, fps: int, sink: Callable[[bytes], None]) -> None:
    """Encodes frames as they come, handing fragmented MP4 to `sink` from another thread."""

    def forward(output: IO[bytes]) -> None:
        with output:  # closed on a failure too, so that ffmpeg stops rather than blocks
            while data := output.read(2**20):
                sink(data)

    with (
        ThreadPoolExecutor(1) as reader,
        ffmpeg(*_raw_input(width, height, fps), *CODEC, *FRAGMENTED, "pipe:1") as (pipe, output),
    ):
        forwarding = reader.submit(forward, output)
        for frames in chunks:
            _write(pipe, frames)
        pipe.close()
        forwarding.result()


def make_seekable(fragmented: Path, path: Path) -> None:
    """The same encoded frames, with an index in front."""
    with ffmpeg("-i", f"file:{fragmented}", "-c", "copy", *SEEKABLE, f"file:{path}"):
        pass
