"""Reads and writes the files of the data folder, which holds:

jobs.sqlite3   the job database
videos/ID/     a completed job's files, which appear together by a rename
work/ID/       a running job's state and stream. Only a job with this folder can have files that disagree with its
               row, so a start cleans up only those jobs, however many videos there are
reserve        a few megabytes that are freed when the disk fills, so that jobs can still be failed and deleted
"""

import contextlib
import fcntl
import re
import shutil
from pathlib import Path
from typing import IO, Literal

from splitreel.errors import OptionError
from splitreel.files import atomically, sync
from splitreel.media.mp4 import finish_stream
from splitreel_server.storage.integrity import check_file, file_checksum
from splitreel_server.storage.record import ID_PATTERN

Variant = Literal["video", "thumbnail", "spritesheet"]
Keep = Literal["state", "video", "nothing"]
FILES: dict[Variant, str] = {"video": "video.mp4", "thumbnail": "thumbnail.jpg", "spritesheet": "spritesheet.jpg"}
RESERVE_BYTES = 2**22


class DataFolder:
    """Holds the jobs' files, and a lock that keeps a second server out of the folder."""

    def __init__(self, root: Path, min_free: int | None) -> None:
        self.root = root = root.expanduser().absolute()
        self.database, self._reserve = root / "jobs.sqlite3", root / "reserve"
        for folder in (root, root / "videos", root / "work"):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        self._lock = (root / "lock").open("a")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # The kernel releases it when this process ends.
        except BlockingIOError as error:
            raise OptionError(f"another server is using {root}: stop it, or give another --data-dir") from error
        self.min_free = min(2**30, shutil.disk_usage(root).total // 20) if min_free is None else min_free

    def close(self) -> None:
        self._lock.close()

    def holds_jobs(self) -> bool:
        """Says whether any file besides the database shows that jobs have been stored here."""
        log = self.database.with_name(f"{self.database.name}-wal")
        only_the_log_is_left = _size(log) > 0 and _size(self.database) == 0
        names = (path.name for folder in ("work", "videos") for path in (self.root / folder).iterdir())
        return only_the_log_is_left or any(re.fullmatch(ID_PATTERN, name) for name in names)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.root).free

    def has_room(self) -> bool:
        return self.free_bytes() >= self.min_free

    def keep_reserve(self) -> None:
        if not self._reserve.exists() and self.free_bytes() >= self.min_free + 2 * RESERVE_BYTES:
            with contextlib.suppress(OSError):  # The disk has filled again. The next call will retry.
                self._reserve.write_bytes(bytes(RESERVE_BYTES))

    def release_reserve(self) -> None:
        self._reserve.unlink(missing_ok=True)

    def content(self, job_id: str, variant: Variant) -> Path:
        return self.root / "videos" / job_id / FILES[variant]

    def _stream(self, job_id: str, attempt: int) -> Path:
        return self._work(job_id) / f"stream-{attempt}.mp4"

    def _work(self, job_id: str) -> Path:
        return self.root / "work" / job_id

    def _state(self, job_id: str) -> Path:
        return self._work(job_id) / "state.safetensors"

    def ids_with_work_folder(self) -> list[str]:
        return [path.name for path in (self.root / "work").iterdir() if re.fullmatch(ID_PATTERN, path.name)]

    def _make_work_folder(self, job_id: str) -> None:
        self._work(job_id).mkdir(0o700, parents=True, exist_ok=True)

    def remove_video(self, job_id: str) -> None:
        """Removes a job's video and leaves an empty work folder, which marks the delete. This needs no free space."""
        video = self.content(job_id, "video").parent
        if video.exists():
            work = self._work(job_id)
            _remove(work)
            work.parent.mkdir(0o700, exist_ok=True)
            for path in video.rename(work).glob("*"):
                _remove(path)

    def remove_empty_work_folder(self, job_id: str) -> None:
        """Removes the empty folder that a delete leaves if it is cut short, and nothing else."""
        with contextlib.suppress(OSError):
            self._work(job_id).rmdir()

    def read_state(self, job_id: str) -> bytes:
        path = self._state(job_id)
        return path.read_bytes() if path.exists() else b""

    def write_state(self, job_id: str, data: bytes | memoryview) -> None:
        self._make_work_folder(job_id)
        with atomically(self._state(job_id)) as partial:
            partial.write_bytes(data)

    def open_stream(self, job_id: str, attempt: int) -> IO[bytes]:
        return self._stream(job_id, attempt).open("rb")

    def append(self, job_id: str, attempt: int, data: bytes | memoryview) -> None:
        self._make_work_folder(job_id)
        with self._stream(job_id, attempt).open("ab") as file:
            file.write(data)

    def publish(self, job_id: str, attempt: int, frames: int, stream_checksum: str) -> dict[str, str]:
        """Makes the job's files from its stream, and gives the checksum of each."""
        stream, final = self._stream(job_id, attempt), self.content(job_id, "video").parent
        check_file(stream, stream_checksum)
        staging = self._work(job_id) / "staging"
        staging.mkdir(exist_ok=True)
        paths = [staging / name for name in FILES.values()]
        finish_stream(stream, frames, *paths)
        checksums: dict[str, str] = {variant: file_checksum(staging / name) for variant, name in FILES.items()}
        for path in (*paths, staging):
            sync(path)
        _remove(final)
        final.parent.mkdir(0o700, exist_ok=True)
        staging.rename(final)
        sync(final.parent)
        return checksums

    def clean_up(self, job_id: str, keep: Keep) -> None:
        if keep != "video":
            _remove(self.content(job_id, "video").parent)
        work, state = self._work(job_id), self._state(job_id)
        if keep == "state" and state.is_file():
            for path in set(work.iterdir()) - {state}:
                _remove(path)
        else:
            _remove(work)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _remove(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
