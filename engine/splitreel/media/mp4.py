"""Runs ffmpeg to write H.264 in MP4, as yuv420p that is converted to BT.709 and tagged as such."""

import contextlib
import errno
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, cast

from splitreel.errors import GenerationError, OptionError
from splitreel.media import Frames

COLOUR = (
    "scale=out_color_matrix=bt709:out_range=tv:flags=accurate_rnd+full_chroma_int,format=yuv420p,"
    "setparams=colorspace=bt709:color_primaries=bt709:color_trc=bt709:range=tv"
)
# zerolatency holds no frame back for look-ahead or reordering. A fixed thread count makes the bytes the same anywhere.
CODEC = ["-vf", COLOUR, "-c:v", "libx264", "-preset", "fast", "-crf", "16", "-tune", "zerolatency", "-threads", "4"]
SPRITES = 10
MP4_SUFFIXES = (".mp4", ".m4v", ".tmp", ".part", ".partial")  # The last three are names for a file being written.
STOPPED_FROM_OUTSIDE = (-signal.SIGINT, -signal.SIGTERM, -signal.SIGKILL, 255)  # 255 means that it caught a signal.
SEEKABLE = ["-movflags", "+faststart", "-f", "mp4"]
FRAGMENTED = ["-movflags", "+empty_moov+default_base_moof+frag_every_frame", "-flush_packets", "1", "-f", "mp4"]


@contextlib.contextmanager
def ffmpeg(*arguments: str, log: IO[bytes] | None = None) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Runs ffmpeg for the length of the block, which gets its input and output. An exception kills it.

    ffmpeg's messages go to the file `log`, if one is given.
    """
    from imageio_ffmpeg import get_ffmpeg_exe  # here, so that an engine that writes no file does not need it

    command = [get_ffmpeg_exe(), "-nostdin", "-hide_banner", "-loglevel", "error", "-y", *arguments]
    with contextlib.nullcontext(log) if log else tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
        with process:
            try:
                with contextlib.suppress(BrokenPipeError):  # ffmpeg has stopped, and its log says why
                    yield cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
                cast(IO[bytes], process.stdin).close()
                process.wait()
            finally:
                process.kill()
        if process.returncode in STOPPED_FROM_OUTSIDE:
            raise InterruptedError(errno.EINTR, "ffmpeg was stopped by a signal")
        if process.returncode:
            log.seek(0)
            cause = " ".join(log.read()[-400:].decode(errors="replace").split())
            if os.strerror(errno.ENOSPC) in cause:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            raise GenerationError(f"ffmpeg ended with status {process.returncode}: {cause}", "encoding_failed")


def _raw_input(width: int, height: int, fps: int) -> list[str]:
    source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{width}x{height}", "-framerate", str(fps)]
    return [*source, "-probesize", "32", "-i", "pipe:0"]


def _write(pipe: IO[bytes], frames: Frames) -> None:
    for frame in frames:
        pending = memoryview(frame.tobytes())
        while pending:
            pending = pending[pipe.write(pending) :]


def check_mp4_name(path: Path) -> None:
    """Refuses a name that promises another format. One with no extension, such as "take 1.5", promises none."""
    if re.fullmatch(r"\.[a-z0-9]*[a-z][a-z0-9]*", path.suffix.lower()) and path.suffix.lower() not in MP4_SUFFIXES:
        raise OptionError(f"the output is an MP4, so its name must end in .mp4: {path}")


def write_mp4(path: Path, frames: Frames, fps: int) -> None:
    _, height, width, _ = frames.shape
    with ffmpeg(*_raw_input(width, height, fps), *CODEC, *SEEKABLE, f"file:{path}") as (pipe, _output):
        _write(pipe, frames)


class Mp4Stream(contextlib.ExitStack):
    """Encodes frames as they come, and hands fragmented MP4 to `sink` from another thread.

    ffmpeg starts with the first frame. Leaving the `with` block waits for the last byte.
    """

    def __init__(self, width: int, height: int, fps: int, sink: Callable[[bytes], None]) -> None:
        super().__init__()
        self._arguments = [*_raw_input(width, height, fps), *CODEC, *FRAGMENTED, "pipe:1"]
        self._sink = sink
        self._pipe: IO[bytes] | None = None

    def write(self, frames: Frames) -> None:
        self._pipe = self._pipe or self.enter_context(self._encoder())
        _write(self._pipe, frames)

    @contextlib.contextmanager
    def _encoder(self) -> Iterator[IO[bytes]]:
        with ThreadPoolExecutor(1) as reader, ffmpeg(*self._arguments) as (pipe, output):
            forwarding = reader.submit(self._forward, output)
            yield pipe
            pipe.close()
            forwarding.result()

    def _forward(self, output: IO[bytes]) -> None:
        with output:  # closed on a failure too, so that ffmpeg stops rather than blocks
            while data := output.read(2**20):
                self._sink(data)


def finish_stream(stream: Path, frames: int, video: Path, thumbnail: Path, spritesheet: Path) -> None:
    """Turns a fragmented MP4 into a seekable one without encoding again, and makes its thumbnail and spritesheet."""
    tiles = min(frames, SPRITES)
    spaced = "+".join(f"eq(n,{tile * (frames - 1) // max(tiles - 1, 1)})" for tile in range(tiles))

    def picture(select: str, side: int, then: str, path: Path) -> list[str]:
        fit = ":".join(f"'ceil({length}*min(1,{side}/max(iw,ih)))'" for length in ("iw", "ih"))
        as_jpeg = f"scale={fit}:out_color_matrix=bt601:out_range=pc,format=yuv444p"  # the colours that JFIF implies
        filters = f"select='{select}',{as_jpeg},{then}"
        return ["-vf", filters, "-frames:v", "1", "-q:v", "3", "-f", "mjpeg", f"file:{path}"]

    pictures = picture(f"eq(n,{frames // 2})", 640, "null", thumbnail)
    pictures += picture(spaced, 256, f"tile={tiles}x1", spritesheet)
    with ffmpeg("-i", f"file:{stream}", "-c", "copy", *SEEKABLE, f"file:{video}", *pictures):
        pass


def copy_as_fragments(video: Path, out: IO[bytes]) -> None:
    """Writes the same encoded frames to `out`, as a fragmented MP4."""
    with ffmpeg("-i", f"file:{video}", "-c", "copy", *FRAGMENTED, "pipe:1") as (_, output):
        shutil.copyfileobj(output, out)
