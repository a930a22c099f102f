"""Asks ffmpeg what a clip's metadata says, and refuses a file that is cut short."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from splitreel.errors import DataError, GenerationError
from splitreel.media.mp4 import ffmpeg

# ffmpeg reports these and still succeeds, with the frames that it found.
DAMAGE = re.compile(
    r"^\[.*\] \[(?:warning|error)\] (.*(?:ended prematurely|partial file|Packet corrupt|Truncating packet"
    r"|exceeds containing master|invalid as first byte of an EBML|CRC mismatch).*)",
    re.MULTILINE,
)
# imageio-ffmpeg has no ffprobe, so the facts come from the lines that the showinfo filter logs for each frame.
FRAME = re.compile(r"^\[Parsed_showinfo.*\] n: *\d+ .* fmt:(\S+) .* s:(\d+)x(\d+) ", re.MULTILINE)
COLOUR = re.compile(r"^\[Parsed_showinfo.* color_space:(\S+) color_primaries:(\S+) color_trc:(\S+)", re.MULTILINE)
VIDEO_STREAM = re.compile(r"^\[info\] +Stream #0:\d+.*?: Video: (\w+)(.*)", re.MULTILINE)
ALPHA_FORMATS = re.compile(r"^(yuva|ya\d|gbrap|pal8)|rgba|bgra|argb|abgr|ayuv|vuya")
LARGEST_OGG_PAGE = 65_307
ASF_HEADER, ASF_FILE_PROPERTIES = bytes.fromhex("3026b2758e66cf11"), bytes.fromhex("a1dcab8c47a9cf11")
MXF_HEADER = bytes.fromhex("060e2b34020501010d0102010102")


class ClipFacts(NamedTuple):
    """Describes the first frame. Colours have ffmpeg's names, and are "unknown" where the file does not say."""

    width: int
    height: int
    matrix: str
    primaries: str
    transfer: str
    has_alpha: bool
    single_frame: bool
    input_arguments: list[str]  # the arguments with which ffmpeg opens it


def unreadable(path: Path, cause: object) -> DataError:
    return DataError(f"cannot read the clip {path}: {cause}")


def probe(path: Path) -> ClipFacts:
    """Decodes two frames, and reads every packet of the file without decoding it."""
    source = ["-i", f"file:{path}"]
    report = _report(path, source)
    inputs = report.partition("\n[info] Stream mapping:")[0]
    codecs = [codec for codec, rest in VIDEO_STREAM.findall(inputs) if "(attached pic)" not in rest]
    frames, colours = FRAME.findall(report), COLOUR.findall(report)
    if damage := DAMAGE.search(report):
        raise unreadable(path, f"it is cut short or damaged: {damage[1]}")
    if not _has_its_end(path):
        raise unreadable(path, "it is cut short")
    if not codecs:
        raise unreadable(path, "it has cover art, and no video")
    if not frames or not colours:
        raise unreadable(path, "it has no frames")
    if re.search(r"DOVI configuration record: .*profile: 5\b", inputs):
        raise unreadable(path, "the colours of Dolby Vision profile 5 cannot be converted: export it as HDR10 or SDR")

    pixel_format, width, height = frames[0]
    has_alpha = bool(ALPHA_FORMATS.search(pixel_format))
    if codecs[0] in ("vp8", "vp9") and re.search(r"alpha_mode *: 1", inputs, re.IGNORECASE):
        # WebM stores alpha beside the frames, where only libvpx looks for it.
        source, has_alpha = ["-c:v", "libvpx" if codecs[0] == "vp8" else "libvpx-vp9", *source], True
    matrix, primaries, transfer = colours[0]
    return ClipFacts(int(width), int(height), matrix, primaries, transfer, has_alpha, len(frames) == 1, source)


@contextlib.contextmanager
def ffmpeg_on_clip(path: Path, *arguments: str) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Runs ffmpeg on a clip, and gives its output and log. A failure quotes the first error, which is the cause."""
    with tempfile.TemporaryFile() as log:
        try:
            with ffmpeg("-loglevel", "repeat+level+info", "-nostats", *arguments, log=log) as (_, output):
                yield output, log
        except GenerationError as error:
            log.seek(0)
            first = re.search(r"\[(?:error|fatal)\] (.*)", log.read().decode(errors="replace"))
            raise unreadable(path, first[1] if first else error) from error


def _report(path: Path, source: list[str]) -> str:
    describe = ["-an", "-sn", "-vf", "trim=end_frame=2,showinfo=checksum=0", "-f", "null", "-"]
    every_packet = ["-map", "0:v", "-map", "0:a?", "-c", "copy", "-f", "null", "-"]
    with ffmpeg_on_clip(path, *source, *describe, *every_packet) as (output, log):
        output.read()  # There is none, so this waits until ffmpeg ends.
        log.seek(0)
        return log.read().decode(errors="replace")


def _has_its_end(path: Path) -> bool:
    """Checks the containers in which ffmpeg takes the end of the file for the end of the video."""
    with path.open("rb") as file:
        head, size = file.read(2**16), file.seek(0, os.SEEK_END)
        file.seek(max(0, size - LARGEST_OGG_PAGE))
        tail = file.read()
    if head.startswith(b"GIF8"):  # It ends with an empty block and a semicolon.
        return tail.rstrip(b"\0\r\n ").endswith(b"\0;")
    if head.startswith(b"RIFF"):  # An AVI states its length, unless it was written to a pipe.
        stated = int.from_bytes(head[4:8], "little")
        return stated == 0xFFFFFFFF or stated + 8 <= size
    if head.startswith(b"OggS"):  # The last page has the end-of-stream flag, and lists its segments' lengths.
        page = tail[tail.rfind(b"OggS\0") :]
        return len(page) > 26 and bool(page[5] & 4) and len(page) >= 27 + page[26] + sum(page[27 : 27 + page[26]])
    if head.startswith(ASF_HEADER) and (at := head.find(ASF_FILE_PROPERTIES)) > 0:  # A WMV states its length too.
        return int.from_bytes(head[at + 40 : at + 48], "little") <= size
    if head.startswith(MXF_HEADER):  # The header says where the footer is, after a length of 1 to 9 bytes.
        value = 17 + (head[16] - 128 if head[16] > 128 else 0)
        return int.from_bytes(head[value + 24 : value + 32], "big") < size
    for start, packet in ((0, 188), (4, 192)):  # MPEG-TS and M2TS have packets of one size, each starting with G.
        if head[start::packet][:3] == b"GGG":
            return size % packet == 0
    return True
