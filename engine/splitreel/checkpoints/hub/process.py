"""Runs the hub's client in a process of its own, so that a transfer that hangs can be ended.

The client sets no timeout on a listing, and its Xet library can wait for ever in native code, where no thread can be
interrupted. This file is run by its path and imports nothing of Splitreel, so that it starts quickly.

It prints a newline whenever bytes arrive. If it fails, it prints a `HubFailure` as JSON and exits with status 1.
"""

import contextlib
import errno
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any, Literal, NamedTuple

from filelock import FileLock

COMMAND = [sys.executable, "-P", __file__]
PARALLEL_FILES = 4
DISK_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS}


class HubFailure(NamedTuple):
    """Says why a call to the hub failed, and whether another try could succeed."""

    kind: Literal["temporary", "stalled", "refused", "no revision"]
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "HubFailure":
        """Classifies an error of the client, which often wraps the error that tells the cause."""
        from huggingface_hub import constants, errors

        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ is not None:
            return cls.of(error.__cause__)
        cause = str(error).partition("For more information")[0]  # httpx adds a link to a page about the status
        message = " ".join(f"{type(error).__name__}: {cause}".split())[:300]
        match error:
            case errors.OfflineModeIsEnabled():
                return cls("refused", "HF_HUB_OFFLINE is set, and the cache does not hold all of it")
            case errors.GatedRepoError():
                return cls("refused", "it is gated: accept its terms on the hub, and set HF_TOKEN to your token")
            case errors.RepositoryNotFoundError():
                return cls("refused", "there is no such repository or local path: check the name, or set HF_TOKEN")
            case errors.RevisionNotFoundError():
                return cls("no revision", "it has no such branch, tag or commit")
            case errors.HFValidationError():
                return cls("refused", message)
            case errors.HfHubHTTPError(response=response):
                # A refusal by the hub's storage only means that a signed address has expired.
                by_hub = str(response.url).startswith(constants.ENDPOINT)
                if by_hub and response.is_client_error and response.status_code not in (408, 429):
                    return cls("refused", message)
            case OSError() if error.errno in DISK_ERRORS:
                return cls("refused", message)
        return cls("temporary", message)


def cache_lock(repository: Path, name: str) -> FileLock:
    """Returns one of the locks that the client keeps for this repository's folder. A group may share the cache."""
    return FileLock(repository.parent / ".locks" / repository.name / f"{name}.lock", timeout=0, mode=0o664)


def partial_files(repository: Path) -> list[Path]:
    return list(repository.glob("blobs/*.incomplete"))


def remove_abandoned_files(repository: Path) -> None:
    """Removes partial files, which the client never resumes. One that is being written is locked, and so stays."""
    for path in partial_files(repository):
        lock = cache_lock(repository, path.name.partition(".")[0])
        with contextlib.suppress(OSError), lock:  # the lock is held, or the cache is read-only
            path.unlink()


def _download(arguments: dict[str, Any]) -> None:
    from huggingface_hub import auth_check, errors, get_cached_repo_tree, snapshot_download
    from tqdm import tqdm

    class Heartbeat(tqdm):
        def update(self, n: float | None = 1) -> None:
            if n:
                os.write(sys.stdout.fileno(), b"\n")

    snapshot_download(**arguments, max_workers=PARALLEL_FILES, tqdm_class=Heartbeat)
    try:
        get_cached_repo_tree(arguments["repo_id"], revision=arguments["revision"], cache_dir=arguments["cache_dir"])
    except errors.CachedRepoTreeNotFoundError:
        # The client keeps no listing of a gated repository that we may not read, nor in a cache that it cannot write.
        try:
            auth_check(arguments["repo_id"])
        except errors.HfHubHTTPError as error:  # a mirror may lack this route
            if isinstance(error, errors.GatedRepoError):
                raise


def _leave_with_parent(repository: str) -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent has ended, however it ended
    # Replacing the process stops the client's threads and frees their locks. With no download given, it cleans up.
    os.execv(COMMAND[0], [*COMMAND, repository])


def main(repository: str, arguments: str | None = None) -> None:
    if arguments is None:
        remove_abandoned_files(Path(repository))
        return
    threading.Thread(target=_leave_with_parent, args=[repository], daemon=True).start()
    try:
        _download(json.loads(arguments))
    except Exception as error:  # the client lets the errors of its HTTP and Xet libraries through
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(HubFailure.of(error)), flush=True)
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
