"""Writes and reads safetensors files with a checksum for each tensor, so that damage is found on reading."""

import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from splitreel.checkpoints.writing import save_tensors
from splitreel.errors import DataError
from splitreel.files import atomically


def save_checked(tensors: dict[str, Tensor], path: Path) -> None:
    tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
    with atomically(path) as file:
        save_tensors(tensors, file, {key: _checksum(path, tensor) for key, tensor in tensors.items()})


def read_checked(path: Path, keys: Iterable[str]) -> Iterator[Tensor]:
    """Reads these tensors one at a time. Raises DataError if the file is missing or damaged."""
    try:
        with safe_open(path, "pt") as file:
            checksums = file.metadata() or {}
            for key in keys:
                tensor = file.get_tensor(key)
                if checksums.get(key) != _checksum(path, tensor):
                    raise DataError(f"{path} is damaged: {key} does not match its checksum")
                yield tensor
    except (SafetensorError, OSError) as error:
        raise DataError(f"{path} is missing or damaged: {error}") from error


def _checksum(path: Path, tensor: Tensor) -> str:
    """Covers the file's name too, so that a file copied over another is noticed."""
    description = zlib.crc32(f"{path.name} {tensor.dtype} {list(tensor.shape)}".encode())
    return f"{zlib.crc32(tensor.cpu().flatten().view(torch.uint8).numpy().data, description):08x}"
