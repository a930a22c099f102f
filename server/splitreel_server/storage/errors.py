"""The ways in which stored data can fail. Each error has the code that a client or a failed job shows."""

from pathlib import Path


class StorageError(Exception):
    """The data folder cannot be read or written at present."""

    def __init__(self, cause: str, full: bool) -> None:
        super().__init__(f"the server's data folder cannot be used: {cause}")
        self.code = "disk_full" if full else "storage_error"


class DamagedFile(Exception):
    """A stored file no longer holds what was written."""

    code = "damaged"

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"the stored file {path.name} is damaged: {problem}")
