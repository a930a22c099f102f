"""Saves a training run so that it can be resumed.

torch.distributed.checkpoint is not used: its ranks exchange pickles, and its files have no checksums.
"""

import contextlib
import fcntl
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import Tensor

from splitreel.checkpoints.writing import new_folder
from splitreel.errors import DataError, OptionError
from splitreel.files import atomically, content_digest, sync
from splitreel.training.checked import read_checked, save_checked

FORMAT = 2  # Format 1 did not state itself. Its runs saw only the start of each clip, and some in wrong colours.
DIGESTS = "digests.json"  # in a finished transformer's folder


class RunFolder:
    """Manages OUT.training, which holds a run's settings, saved state, curves and finished transformers."""

    def __init__(self, out: Path, accelerator: Accelerator) -> None:
        self.folder, self._accelerator = out.with_name(f"{out.name}.training"), accelerator
        self.logs = self.folder / "logs"

    @contextlib.contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        advice = f"restore it from a copy, or delete {self.folder} to start again"
        try:
            yield
        except DataError as error:
            raise DataError(f"the saved run cannot go on: {error}; {advice}") from error
        except (OSError, ValueError, TypeError) as error:
            raise DataError(f"the saved run cannot go on: {path} is missing or damaged; {advice}") from error

    def _has_saves(self) -> bool:
        return any(self.folder.glob("transformer*"))

    def _settings(self) -> dict[str, Any]:
        with self._reading(path := self.folder / "settings.json"):
            return dict(json.loads(path.read_bytes()))

    def check_format(self) -> None:
        """Refuses a run that another release saved, before any time is spent on encoding."""
        if self._has_saves() and self._settings().get("format") != FORMAT:
            raise OptionError(
                f"{self.folder} holds a run of another release of Splitreel, which read other frames and colours "
                "from the clips: finish it with that release, or delete that folder to start again"
            )

    @contextlib.contextmanager
    def claim(self, settings: dict[str, Any]) -> Iterator[None]:
        """Locks the folder, to start a run or to resume one that had the same settings."""
        path, settings = self.folder / "settings.json", settings | {"format": FORMAT}
        with contextlib.ExitStack() as stack:
            if self._accelerator.is_main_process:
                if not path.exists():
                    with new_folder(self.folder) as folder:
                        (folder / path.name).write_text(json.dumps(settings, indent=2))
                lock = stack.enter_context(path.open("r+"))  # NFS locks only a file that is open for writing.
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError as error:
                    raise OptionError(f"another run is using {self.folder}") from error
            self._accelerator.wait_for_everyone()
            if self._has_saves():
                saved = self._settings()  # It lacks any setting that is newer than the run.
                if changed := [name for name, value in settings.items() if saved.get(name, value) != value]:
                    advice = "run it as it was, or delete that folder to start again"
                    raise OptionError(f"{self.folder} holds a run with another {', '.join(changed)}: {advice}")
            elif self._accelerator.is_main_process:  # An earlier try may have run out of memory before any save.
                path.write_text(json.dumps(settings, indent=2))  # It is written in place, since the lock is on it.
                sync(path)
            yield

    @contextlib.contextmanager
    def finishing(self, transformer: str) -> Iterator[Path]:
        """Gives a folder for the trained weights, which may then wait for days while the other transformer trains."""
        with new_folder(self.finished(transformer)) as folder:
            yield folder
            (folder / DIGESTS).write_text(json.dumps({path.name: content_digest(path) for path in folder.iterdir()}))

    def finished_files(self, transformer: str) -> list[Path]:
        """Lists a finished transformer's files, after checking that none is damaged."""
        folder = self.finished(transformer)
        with self._reading(folder / DIGESTS):
            digests = dict(json.loads((folder / DIGESTS).read_bytes()))
        for name, digest in digests.items():
            with self._reading(folder / name):
                if content_digest(folder / name) != digest:
                    raise DataError(f"{folder / name} is damaged: it does not match its checksum")
        return [folder / name for name in digests]

    def finished(self, transformer: str) -> Path:
        return self.folder / transformer

    def _marker(self, transformer: str) -> Path:
        return self.folder / f"{transformer}.step"

    def _shard_file(self, transformer: str, step: int, shards: int) -> Path:
        rank = self._accelerator.process_index % shards
        return self.folder / "state" / f"{transformer}-{step}-{rank + 1}-of-{shards}.safetensors"

    def save(self, transformer: str, step: int, state: dict[str, Tensor], shards: int) -> None:
        """Writes each shard, and only then points the marker file at this step and deletes the earlier save."""
        if self._accelerator.process_index < shards:
            (path := self._shard_file(transformer, step, shards)).parent.mkdir(exist_ok=True)
            save_checked(state, path)
        self._accelerator.wait_for_everyone()
        if self._accelerator.is_main_process:
            with atomically(self._marker(transformer)) as file:
                file.write_text(f"{step} {shards}")
            for path in (self.folder / "state").iterdir():
                if not path.name.startswith(f"{transformer}-{step}-"):
                    path.unlink()
        self._accelerator.wait_for_everyone()

    def restore(self, transformer: str, state: dict[str, Tensor], shards: int) -> int:
        """Copies the last save, if there is one, into `state`. Gives the number of steps done."""
        if not self._marker(transformer).exists():
            return 0
        with self._reading(self._marker(transformer)):
            step, saved_shards = map(int, self._marker(transformer).read_text().split())
        if saved_shards != shards:
            raise OptionError(f"{self.folder} holds a state in {saved_shards} shards, and this run has {shards}")
        with self._reading(path := self._shard_file(transformer, step, shards)):
            for tensor, saved in zip(state.values(), read_checked(path, state), strict=True):
                tensor.copy_(saved)
        return step

    def remove(self) -> None:
        """Deletes the folder. Call it after `claim` has ended, since NFS cannot delete a file that is open."""
        if self._accelerator.is_main_process:
            shutil.rmtree(self.folder)
        self._accelerator.wait_for_everyone()
