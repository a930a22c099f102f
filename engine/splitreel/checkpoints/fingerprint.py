"""Tells whether two models have the same files, without reading tens of gigabytes."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import RootModel
from safetensors import SafetensorError, safe_open

from splitreel.checkpoints.locate import Location
from splitreel.errors import CheckpointError
from splitreel.schema import read_json

HASHED_WHOLE_BYTES = 2**27  # a model up to this size is hashed completely
WINDOWS, WINDOW_BYTES = 8, 2**12  # of each tensor of a larger model
WRITER_KEYS = {"_diffusers_version", "transformers_version", "_name_or_path"}  # these only say who saved a file


def digest_model(location: Location, configs: list[Path], tokenizer: Path, weights: list[Path]) -> str:
    parts = [_digest_config(path) for path in configs]
    if location.snapshot is not None:
        parts += [location.snapshot.files[location.name_of(path)].content_id for path in (tokenizer, *weights)]
    else:
        small = sum(path.stat().st_size for path in weights) <= HASHED_WHOLE_BYTES
        parts += [_digest_whole(tokenizer), *map(_digest_whole if small else digest_tensors, weights)]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def _digest_config(path: Path) -> str:
    config = read_json(path, RootModel[dict[str, Any]]).root
    settings = {key: value for key, value in config.items() if key not in WRITER_KEYS}
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


def _digest_whole(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_tensors(path: Path) -> str:
    """Hashes a safetensors file's header and samples of every tensor, so that retraining any one of them shows."""
    try:
        with safe_open(path, framework="numpy"), path.open("rb") as file:  # the first checks the header
            header = file.read(int.from_bytes(file.read(8), "little"))
            digest, data_start = hashlib.sha256(header), 8 + len(header)
            for key, entry in json.loads(header).items():
                if key != "__metadata__":
                    for offset, length in _windows(entry["data_offsets"], entry["shape"]):
                        digest.update(os.pread(file.fileno(), length, data_start + offset))
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    return digest.hexdigest()


def _windows(data_offsets: list[int], shape: list[int]) -> Iterator[tuple[int, int]]:
    """Offsets and lengths, evenly spread from the tensor's first byte to its last."""
    start, end = data_offsets
    count = max(WINDOWS, shape[0]) if len(shape) == 3 else WINDOWS  # a stack of experts gets one in each expert
    if end - start <= count * WINDOW_BYTES:
        yield start, end - start
        return
    for index in range(count):
        yield start + index * (end - start - WINDOW_BYTES) // (count - 1), WINDOW_BYTES
