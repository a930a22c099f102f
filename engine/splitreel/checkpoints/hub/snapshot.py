"""Finds a commit of a repository on the Hugging Face hub, and fetches its files into the hub client's cache.

The cache is shared with every other program that uses the client. A repository's folder in it holds `refs/BRANCH`,
which names a commit; `blobs/ID`, a file's content; and `snapshots/COMMIT/NAME`, a link to a blob.
"""

import contextlib
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from glob import escape
from pathlib import Path
from typing import NamedTuple

from filelock import Timeout
from huggingface_hub import constants

# The public get_cached_repo_tree leaves out the SHA-256 of large files, which is what names their blobs.
from huggingface_hub._tree_cache import read_tree_cache

from splitreel.checkpoints.hub.download import POLL_SECONDS, Retries, run_client
from splitreel.checkpoints.hub.process import HubFailure, cache_lock, partial_files, remove_abandoned_files
from splitreel.checkpoints.progress import byte_progress
from splitreel.errors import CheckpointError, NoSuchRevision
from splitreel.units import in_decimal_units

log = logging.getLogger(__name__)

COMMIT = re.compile(r"[0-9a-f]{40}")
REQUEST_TIMEOUT_SECONDS = 10
# A machine with no network is told so in 15 seconds. A download that has begun waits out two minutes.
LOOKUP_TRIES, DOWNLOAD_TRIES = 5, 8


class HubFile(NamedTuple):
    """Describes one file in a commit's listing."""

    size: int
    content_id: str  # Git's hash of a small file, or the SHA-256 of a large one


@dataclass(frozen=True)
class Snapshot:
    """Lists the files of one commit, whether or not they have been downloaded."""

    repo_id: str
    commit: str
    files: dict[str, HubFile]
    listed: bool  # whether `files` is the hub's own listing, and not only what the cache happens to hold

    @classmethod
    def open(cls, repo_id: str, revision: str | None) -> "Snapshot":
        """Finds the revision's commit and lists its files. If the hub does not answer, the cached commit is used."""
        name = repo_id if revision is None else f"{repo_id} at {revision}"
        revision = revision or "main"
        cached = cls.cached(repo_id, revision)
        if cached is not None and (constants.HF_HUB_OFFLINE or (cached.listed and cached.commit == revision)):
            return cached
        retries = Retries(name, LOOKUP_TRIES if cached is None else 1)
        try:
            commit = _look_up_commit(repo_id, revision, retries)
            if cached is not None and cached.listed and cached.commit == commit:
                return cached
            listing_only = {"repo_id": repo_id, "revision": revision, "allow_patterns": []}
            while failure := run_client(_repository(repo_id), listing_only, retries):
                retries.pause_or_raise(failure)
        except CheckpointError as error:
            if cached is None or (isinstance(error, NoSuchRevision) and cached.commit != revision):
                raise
            log.warning("%s; using the cached commit %s", error, cached.commit)
            return cached
        snapshot = cls.cached(repo_id, revision)
        if snapshot is None:
            cache = _repository(repo_id).parent
            raise CheckpointError(f"cannot write to {cache}, which may be full or read-only: mend that, or set HF_HOME")
        return snapshot

    @classmethod
    def cached(cls, repo_id: str, revision: str) -> "Snapshot | None":
        repository = _repository(repo_id)
        reference = repository / "refs" / revision
        commit = reference.read_text().strip() if reference.is_file() else revision
        if not COMMIT.fullmatch(commit):
            return None
        if (listing := read_tree_cache(str(repository), commit)) is not None:
            files = {name: HubFile(entry.size, entry.lfs_sha256 or entry.blob_id) for name, entry in listing.items()}
            return cls(repo_id, commit, files, listed=True)
        # An older client, or a copy of the cache, has left the files without their listing.
        folder = repository / "snapshots" / commit
        files = {
            path.relative_to(folder).as_posix(): HubFile(path.stat().st_size, _blob_name(path, commit))
            for path in folder.rglob("*")
            if path.is_file()
        }
        return cls(repo_id, commit, files, listed=False) if files else None

    @property
    def folder(self) -> Path:
        return _repository(self.repo_id) / "snapshots" / self.commit

    def cached_commits(self) -> list[str]:
        """Lists every commit of this repository that has been used on this machine."""
        return sorted(path.name for path in self.folder.parent.glob("*") if COMMIT.fullmatch(path.name))

    def fetch(self, names: Iterable[str]) -> None:
        """Downloads those of the named files that the cache lacks. Processes that ask at once download them once."""
        repository = _repository(self.repo_id)
        remove_abandoned_files(repository)
        missing = self._missing(names)
        if not missing:
            return
        total, lock = self._size(missing), cache_lock(repository, "splitreel")
        done, bar_allowed = self._bytes_on_disk(missing), not constants.HF_HUB_DISABLE_PROGRESS_BARS

        def advanced() -> bool:
            nonlocal done
            before, done = done, min(self._bytes_on_disk(missing), total)
            show_progress(done - before)
            return done > before

        log.info("downloading %s of %s to %s", in_decimal_units(total), self.repo_id, repository.parent)
        with byte_progress(f"downloading {self.repo_id}", total, done, bar_allowed) as show_progress:
            try:
                while not lock.is_locked:
                    try:
                        lock.acquire(timeout=POLL_SECONDS)
                    except Timeout:
                        advanced()  # this shows the progress of the process that holds the lock
                self._download(missing, advanced)
            except OSError as error:
                raise CheckpointError(f"cannot download {self.repo_id} to {repository.parent}: {error}") from error
            finally:
                lock.release()

    def _bytes_on_disk(self, names: list[str]) -> int:
        done = self._size(name for name in names if (self.folder / name).exists())
        for path in partial_files(_repository(self.repo_id)):
            with contextlib.suppress(FileNotFoundError):  # it has just been completed
                done += path.stat().st_size
        return done

    def _download(self, names: list[str], advanced: Callable[[], bool]) -> None:
        repository, retries = _repository(self.repo_id), Retries(self.repo_id, DOWNLOAD_TRIES)
        remove_abandoned_files(repository)  # the process that held the lock may have been killed
        missing = self._missing(names)
        while missing:
            self._check_room(missing)
            wanted = {"repo_id": self.repo_id, "revision": self.commit, "allow_patterns": list(map(escape, missing))}
            failure = run_client(repository, wanted, retries, advanced)
            before, missing = missing, self._missing(missing)
            if len(missing) < len(before):
                retries.reset()
            if missing:
                retries.pause_or_raise(failure or HubFailure("temporary", f"{missing[0]} did not arrive"))

    def _check_room(self, names: list[str]) -> None:
        cache = _repository(self.repo_id).parent
        needed = sum(file.size for file in {self.files[name] for name in names})  # equal files are stored once
        free = shutil.disk_usage(cache).free
        if needed > free:
            raise CheckpointError(
                f"{self.repo_id} needs {in_decimal_units(needed)} more in {cache}, which has "
                f"{in_decimal_units(free)} free: make room there, or set HF_HOME to a folder on a larger disk"
            )

    def _missing(self, names: Iterable[str]) -> list[str]:
        """Lists the files to download. One that another commit has too is linked here, which needs no hub."""
        missing = []
        for name in names:
            if name.startswith("/") or ".." in name.split("/"):
                raise CheckpointError(f"{self.repo_id} lists a file outside its folder: {name!a}")
            path = self.folder / name
            blob = _repository(self.repo_id) / "blobs" / Path(self.files[name].content_id).name
            if not path.exists() and blob.is_file():
                with contextlib.suppress(OSError):  # another process was first, or the client will report the cause
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.symlink_to(os.path.relpath(blob, path.parent))
            if not path.exists():
                missing.append(name)
        return missing

    def _size(self, names: Iterable[str]) -> int:
        return sum(self.files[name].size for name in names)


def _repository(repo_id: str) -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / f"models--{repo_id.replace('/', '--')}"


def _look_up_commit(repo_id: str, revision: str, retries: Retries) -> str | None:
    from huggingface_hub import HfApi  # slow to import, and a worker that is given a commit does not need it

    while True:
        try:
            return HfApi().model_info(repo_id, revision=revision, timeout=REQUEST_TIMEOUT_SECONDS).sha
        except Exception as error:  # the client lets its HTTP library's own errors through
            retries.pause_or_raise(HubFailure.of(error))


def _blob_name(path: Path, commit: str) -> str:
    """A cache without links does not record a file's id, so the commit stands in for it."""
    return path.readlink().name if path.is_symlink() else f"{commit}-{path.name}"
