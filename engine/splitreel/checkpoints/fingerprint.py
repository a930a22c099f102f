"""Tells whether two models have the same files, without reading tens of gigabytes."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import RootModel

from splitreel.checkpoints.configuration import Configuration, read_configuration
from splitreel.checkpoints.header import StoredTensor, read_header
from splitreel.checkpoints.locate import locate
from splitreel.checkpoints.lora.files import LoraFile
from splitreel.errors import CheckpointError, HubUnreachable
from splitreel.files import content_digest
from splitreel.schema import read_json

HASHED_WHOLE_BYTES = 2**27  # a model up to this size is hashed completely
WINDOWS, WINDOW_BYTES = 8, 2**12  # of each tensor of a larger model
SAMPLES, SAMPLE_BYTES = 256, 2**16  # of each file in `digest_files`
PIPELINE_FILES = ("model_index.json", "scheduler/scheduler_config.json")
WRITER_KEYS = {"_diffusers_version", "transformers_version", "_name_or_path"}  # these only say who saved a file


class Fingerprint:
    """Identifies a model with its LoRAs and its rounding. A copy of the model has the same fingerprint.

    A hub model's is known before its weights are downloaded, and depends only on the files that are read.
    """

    def __init__(self, model: Configuration, loras: tuple[LoraFile, ...], fp8: bool) -> None:
        self._model, self._files_digest = model, _digest_model(model)
        self._changes = [lora.identity() for lora in loras] + (["fp8"] if fp8 else [])
        self._compared: dict[str, bool] = {}
        self.value = self._with_changes(self._files_digest)

    def matches(self, stored: str) -> bool:
        """Also recognises the 40 digits that Splitreel 0.1.0 stored for the same model."""
        if not re.fullmatch("[0-9a-f]{40}", stored):
            return stored == self.value
        if stored not in self._compared:
            self._compared[stored] = self._matches_short_form(stored)
        return self._compared[stored]

    def _matches_short_form(self, stored: str) -> bool:
        """The short form was made from samples of a local model's files, or from a hub model's commit."""
        model, folder, snapshot = self._model, self._model.location.folder, self._model.location.snapshot
        if snapshot is None:
            files = [*(folder / name for name in PIPELINE_FILES), model.stored_tokenizer]
            for component in model.components:
                files += [folder / component / "config.json", *model.weight_files(component)]
            return self._with_changes(digest_files(files)[:40])[:40] == stored
        # With LoRAs or FP8 the commit was hashed, so it can only be found among those in the cache.
        for commit in [snapshot.commit, stored, *snapshot.cached_commits()]:
            if self._with_changes(commit)[:40] == stored:
                try:
                    return _digest_model(read_configuration(locate(snapshot.repo_id, commit))) == self._files_digest
                except HubUnreachable:
                    raise
                except CheckpointError:  # it is no commit of this repository, or one that holds no model
                    return False
        return False

    def _with_changes(self, digest: str) -> str:
        return hashlib.sha256(repr([digest, *self._changes]).encode()).hexdigest() if self._changes else digest


def _digest_model(model: Configuration) -> str:
    location, tokenizer, weights = model.location, model.stored_tokenizer, model.all_weight_files()
    configs = [*PIPELINE_FILES, *(f"{component}/config.json" for component in model.components)]
    parts = [_digest_config(location.folder / name) for name in configs]
    if location.snapshot is not None:
        parts += [location.snapshot.files[location.name_of(path)].content_id for path in (tokenizer, *weights)]
    else:
        small = sum(map(location.size, weights)) <= HASHED_WHOLE_BYTES
        parts += [content_digest(tokenizer), *map(content_digest if small else digest_tensors, weights)]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def _digest_config(path: Path) -> str:
    config = read_json(path, RootModel[dict[str, Any]]).root
    settings = {key: value for key, value in config.items() if key not in WRITER_KEYS}
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


def digest_tensors(path: Path) -> str:
    """Hashes a safetensors file's header and samples of every tensor, so that retraining any one of them shows."""
    header, tensors = read_header(path)
    digest = hashlib.sha256(header)
    with path.open("rb") as file:
        for tensor in tensors.values():
            for offset, length in _windows(tensor):
                digest.update(os.pread(file.fileno(), length, offset))
    return digest.hexdigest()


def _windows(tensor: StoredTensor) -> Iterator[tuple[int, int]]:
    """Yields offsets and lengths, evenly spaced from the tensor's first byte to its last."""
    size, shape = tensor.end - tensor.start, tensor.shape
    count = max(WINDOWS, shape[0]) if len(shape) == 3 else WINDOWS  # a stack of experts gets one in each expert
    if size <= count * WINDOW_BYTES:
        yield tensor.start, size
        return
    for index in range(count):
        yield tensor.start + index * (size - WINDOW_BYTES) // (count - 1), WINDOW_BYTES


def digest_files(files: list[Path]) -> str:
    """Hashes up to 16 MiB of each file, evenly spaced. Stored digests are compared with it, so it must not change."""
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            for offset in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
                file.seek(offset)
                digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()
