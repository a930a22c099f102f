"""The one source of weights: a component's mapped safetensors files, read a tensor at a time."""

import json
import math
import mmap
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from splitreel.errors import CheckpointError

FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Entry(NamedTuple):
    pages: mmap.mmap
    offset: int
    dtype: str
    shape: list[int]


class WeightSource:
    """The files are mapped read-only. safetensors' own mapping is writable, which Linux refuses for a file larger
    than memory, and gives no way to let go of pages that have been read."""

    def __init__(self, files: list[Path]) -> None:
        self.folder = files[0].parent
        self._entries: dict[str, Entry] = {}
        for path in files:
            try:
                with safe_open(path, framework="numpy"), path.open("rb") as file:  # the first checks the header
                    pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"cannot read {path}: {error}") from error
            data = 8 + int.from_bytes(pages[:8], "little")
            for key, entry in json.loads(pages[8:data]).items():
                if key != "__metadata__":
                    self._entries[key] = Entry(pages, data + entry["data_offsets"][0], entry["dtype"], entry["shape"])

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def view(self, key: str) -> Tensor:
        """The tensor where it lies in the file. It must not be written to."""
        pages, offset, dtype, shape = self._entries[key]
        with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors, and says so
            return torch.frombuffer(pages, dtype=FLOAT_TYPES[dtype], count=math.prod(shape), offset=offset).view(shape)

    def let_go(self, key: str) -> None:
        """Takes the pages of the key's file out of this process's resident size. They are mapped again when read."""
        self._entries[key].pages.madvise(mmap.MADV_DONTNEED)

    def check(self, module: nn.Module, unused: tuple[str, ...] = ()) -> None:
        """Refuse anything but exactly the module's tensors, and those whose key starts with one of `unused`."""
        for parameter, keys in tied_keys(module):
            if not any(key in self for key in keys):
                raise CheckpointError(f"{self.folder}: the tensor {keys[0]} is missing")
            for key in filter(self.__contains__, keys):
                stored = self._entries[key]
                if stored.shape != list(parameter.shape):
                    found = f"has shape {stored.shape}, and the configuration needs {list(parameter.shape)}"
                    raise CheckpointError(f"{self.folder}: the tensor {key} {found}")
                if stored.dtype not in FLOAT_TYPES:
                    found = f"is stored as {stored.dtype}, and quantised checkpoints are not read"
                    raise CheckpointError(f"{self.folder}: the tensor {key} {found}")
        for key in sorted(self._entries.keys() - module.state_dict().keys()):
            # Some published text-to-video checkpoints carry norm_added_q, which no version of the model reads.
            if not key.startswith(unused) and ".norm_added_q." not in key:
                raise CheckpointError(f"{self.folder}: the tensor {key} has no place in the configured model")


def tied_keys(module: nn.Module) -> list[tuple[nn.Parameter, list[str]]]:
    """Each parameter with all of its names. A file may store a tied weight under any of them."""
    found: dict[int, tuple[nn.Parameter, list[str]]] = {}
    for key, parameter in module.named_parameters(remove_duplicate=False):
        found.setdefault(id(parameter), (parameter, []))[1].append(key)
    return list(found.values())
