"""Checks that a stored file still holds what was written, before anything uses it."""

import errno
import functools
from pathlib import Path

from splitreel.errors import GenerationError
from splitreel.files import content_digest
from splitreel.media.mp4 import ffmpeg
from splitreel_server.storage.errors import DamagedFile

TRANSIENT_ERRORS = (errno.EMFILE, errno.ENFILE, errno.EINTR)
ALWAYS_READ_BYTES = 2**20  # A larger file is read again only after it changes, since a player asks for many ranges.
END_OF_JPEG = b"\xff\xd9"


def file_checksum(path: Path) -> str:
    try:
        stat = path.stat()
        if stat.st_size <= ALWAYS_READ_BYTES:
            return content_digest(path)
        return _remembered_sha256(path, (stat.st_ino, stat.st_size, stat.st_ctime_ns))
    except OSError as error:
        if error.errno in TRANSIENT_ERRORS:
            raise
        problem = "it is missing" if error.errno == errno.ENOENT else f"it cannot be read ({error.strerror})"
        raise DamagedFile(path, problem) from error


def check_file(path: Path, checksum: str) -> None:
    if file_checksum(path) != checksum:
        raise DamagedFile(path, "it differs from what was written")


def check_by_decoding(path: Path, frames: int) -> str:
    """Checks a file that was stored without a checksum, and gives the checksum to keep from now on."""
    checksum = file_checksum(path)
    strictly = ("-xerror", "-err_detect", "explode+bitstream+buffer", "-threads", "1")
    line_per_frame = ("-fps_mode", "passthrough", "-f", "framecrc", "pipe:1")
    try:
        with ffmpeg(*strictly, "-i", f"file:{path}", *line_per_frame) as (_, output):
            decoded = sum(not line.startswith(b"#") for line in output.read().splitlines())
    except GenerationError as error:
        raise DamagedFile(path, "it cannot be decoded") from error
    # ffmpeg accepts a JPEG whose end is cut off.
    if decoded != frames or (path.suffix == ".jpg" and not path.read_bytes().endswith(END_OF_JPEG)):
        raise DamagedFile(path, "a part of it is missing")
    return checksum


@functools.lru_cache(maxsize=1024)
def _remembered_sha256(path: Path, version: tuple[int, ...]) -> str:
    return content_digest(path)
