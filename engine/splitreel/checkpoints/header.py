"""Reads where each tensor lies in a safetensors file, which that library does not tell."""

import json
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from splitreel.errors import CheckpointError


class StoredTensor(NamedTuple):
    """Describes one tensor in a file. `start` and `end` count bytes from the start of the file."""

    dtype: str
    shape: list[int]
    start: int
    end: int


def read_header(path: Path) -> tuple[bytes, dict[str, StoredTensor]]:
    """Returns the header as it is stored, and the tensors that it describes."""
    try:
        with safe_open(path, framework="numpy"), path.open("rb") as file:  # safe_open checks the header
            header = file.read(int.from_bytes(file.read(8), "little"))
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    return header, {
        key: StoredTensor(entry["dtype"], entry["shape"], *(8 + len(header) + at for at in entry["data_offsets"]))
        for key, entry in json.loads(header).items()
        if key != "__metadata__"
    }
