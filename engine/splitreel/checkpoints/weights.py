"""Reads a component's weights one tensor at a time, from its mapped safetensors files and its LoRAs."""

import logging
import math
import mmap
import os
import tempfile
import warnings
import weakref
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import IO, Literal

import torch
from platformdirs import user_cache_path
from torch import Tensor, nn

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.checkpoints.header import StoredTensor, read_header
from splitreel.checkpoints.lora.changes import Change, read_lora
from splitreel.errors import CheckpointError, GenerationError
from splitreel_kernels.interface import FP8
from splitreel_kernels.reference.fp8 import quantize_rows

log = logging.getLogger(__name__)

Form = Literal["plain", "fp8", "scales"]
EVERY_ROW = slice(None)
QUANTIZED_AT_ONCE = 2**22  # numbers
ALIGNMENT = 64  # bytes
READ_AHEAD_BYTES = 2**19  # Linux cuts a larger request down to about this
FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class WatchedFile:
    """Notices writes to an open file. One that is replaced or deleted keeps its old content while it is open."""

    def __init__(self, path: Path) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self._opened = os.fstat(self.descriptor)

    @property
    def overwritten(self) -> bool:
        then, now = self._opened, os.fstat(self.descriptor)
        # A copy may restore the modification time. It cannot restore the change time, which a new link also moves.
        changed = now.st_ctime_ns != then.st_ctime_ns and now.st_nlink == then.st_nlink
        return changed or (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)


def _tensor_in(pages: mmap.mmap, offset: int, dtype: torch.dtype, shape: list[int]) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors, and says so
        return torch.frombuffer(pages, dtype=dtype, count=math.prod(shape), offset=offset).view(shape)


class WeightSource:
    """Gives the tensors of one component. Its files are mapped read-only, so its results must not be written to.

    safetensors' own mapping is writable, which Linux refuses for a file larger than memory, and it gives no way to
    let go of pages that have been read.
    """

    def __init__(self, checkpoint: Checkpoint, component: str) -> None:
        files = checkpoint.weight_files(component)
        self.folder = files[0].parent
        self._entries: dict[str, StoredTensor] = {}
        self._pages: dict[str, mmap.mmap] = {}  # for each key, the mapping of its file
        self._files: list[WatchedFile] = []
        for path in files:
            try:
                self._files.append(file := WatchedFile(path))
                _, tensors = read_header(path)
                self._pages |= dict.fromkeys(tensors, mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ))
            except OSError as error:
                raise CheckpointError(f"cannot read {path}: {error}") from error
            self._entries |= tensors
        self._changes: dict[str, list[Change]] = defaultdict(list)
        # These two caches need no rows in their keys, because a rank always reads the same rows of a tensor.
        self._spilled: dict[str, Tensor] = {}
        self._scales: dict[str, Tensor] = {}
        for lora in (lora for lora in checkpoint.loras if lora.transformer == component):
            self._files.append(WatchedFile(lora.path))
            shapes = {key: entry.shape for key, entry in self._entries.items()}
            for key, change in read_lora(lora, shapes, checkpoint.family.lora_names):
                self._changes[key].append(change)

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def check_unchanged(self) -> None:
        """Weights are read from the files for as long as the model is loaded, so a write would change the video."""
        for file in self._files:
            if file.overwritten:
                raise CheckpointError(f"{file.path} has changed since the model was loaded: load it again")

    def holds_as(self, key: str, dtype: torch.dtype) -> bool:
        """Tells whether the tensor can be used in place: it has this dtype, is aligned, and no LoRA changes it."""
        entry = self._entries[key]
        return FLOAT_TYPES[entry.dtype] == dtype and entry.start % dtype.itemsize == 0 and key not in self._changes

    def read_ahead(self, key: str) -> None:
        """Starts to read the tensor from the disk. Page faults alone would read it in small pieces, one at a time."""
        _, _, first, end = self._entries[key]
        for start in range(first - first % mmap.PAGESIZE, end, READ_AHEAD_BYTES):
            self._pages[key].madvise(mmap.MADV_WILLNEED, start, min(READ_AHEAD_BYTES, end - start))

    def view(self, key: str) -> Tensor:
        """Returns the tensor where it lies in the file."""
        entry = self._entries[key]
        return _tensor_in(self._pages[key], entry.start, FLOAT_TYPES[entry.dtype], entry.shape)

    def read(self, key: str, rows: slice = EVERY_ROW, form: Form = "plain") -> Tensor:
        """Returns these rows, with any LoRAs added in float32. `form` can ask for them in FP8, or for their scales."""
        if form == "scales":  # quantising gives these too, and they are small enough to keep
            return self._scales[key] if key in self._scales else self._quantize(key, rows)[1]
        if key in self._spilled:
            return self._spilled[key]
        if form == "fp8":
            return self._quantize(key, rows)[0]
        if key not in self._changes:
            return self.view(key)[rows]
        tensor = self.view(key).to(torch.float32, copy=True)
        for change in self._changes[key]:
            change.add_to(tensor)
        return tensor[rows]

    def _quantize(self, key: str, rows: slice) -> tuple[Tensor, Tensor]:
        tensor = self.read(key, rows)
        values, scales = torch.empty(tensor.shape, dtype=FP8), torch.empty(tensor.shape[:-1], dtype=torch.float32)
        count = max(1, QUANTIZED_AT_ONCE // tensor.shape[-1])
        parts = (each.split(count) for each in (tensor.flatten(0, -2), values.flatten(0, -2), scales.view(-1)))
        for part, *places in zip(*parts, strict=True):
            for place, result in zip(places, quantize_rows(part), strict=True):
                place.copy_(result)
        self._scales[key] = scales
        return values, scales

    def mapped(self, key: str, rows: slice, form: Form, dtype: torch.dtype) -> Tensor:
        """Is like `read`, but for use at every step. Costly results are made once, and kept in a temporary file."""
        if form == "scales" or (form == "plain" and key not in self._changes):
            return self.read(key, rows, form)
        if key not in self._spilled:
            self._spilled[key] = self._spill(self.read(key, rows, form).to(dtype))
        return self._spilled[key]

    @cached_property
    def _scratch(self) -> tuple[IO[bytes], mmap.mmap]:
        """Makes a sparse file that could hold every tensor. Only what is written takes space on the disk."""
        (folder := user_cache_path("splitreel")).mkdir(0o700, parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        file.truncate(sum(4 * math.prod(entry.shape) + ALIGNMENT for entry in self._entries.values()))
        return file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def _spill(self, tensor: Tensor) -> Tensor:
        start = sum(each.nbytes + -each.nbytes % ALIGNMENT for each in self._spilled.values())
        try:
            file, pages = self._scratch
            file.seek(start)
            file.write(tensor.flatten().view(torch.uint8).numpy().data)
            file.flush()
        except OSError as error:
            cause = f"cannot keep merged or quantised weights in {user_cache_path('splitreel')}: {error.strerror}"
            raise GenerationError(f"{cause}; set XDG_CACHE_HOME", "storage_error") from error
        return _tensor_in(pages, start, tensor.dtype, list(tensor.shape))

    def release_pages(self, key: str) -> None:
        """Takes the pages of the key's file out of this process's resident size. They are mapped again when read."""
        self._pages[key].madvise(mmap.MADV_DONTNEED)

    def check(self, module: nn.Module) -> None:
        """Refuses anything but exactly the module's tensors, and those whose key starts with one of its `UNUSED`."""
        unused, known = getattr(module, "UNUSED", ()), set()
        for parameter, names in tied_keys(module):
            known.update(keys := [stored_key(module, name) for name in names])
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
        strays = {key for key in self._entries.keys() - known if not key.startswith(unused)}
        for part, warning in getattr(module, "IGNORED", {}).items():
            if warning and any(part in key for key in strays):
                log.warning("%s %s", self.folder, warning)
            strays = {key for key in strays if part not in key}
        if strays:
            raise CheckpointError(f"{self.folder}: the tensor {min(strays)} has no place in the configured model")


def tied_keys(module: nn.Module) -> list[tuple[nn.Parameter, list[str]]]:
    """Lists each parameter with all of its names. A file may store a tied weight under any of them."""
    found: dict[int, tuple[nn.Parameter, list[str]]] = {}
    for key, parameter in module.named_parameters(remove_duplicate=False):
        found.setdefault(id(parameter), (parameter, []))[1].append(key)
    return list(found.values())


def stored_key(module: nn.Module, key: str) -> str:
    """Returns the checkpoint's name for one of the module's tensors."""
    for ours, theirs in getattr(module, "STORED_AS", ()):
        if key.endswith(f".{ours}"):
            return key.removesuffix(ours) + str(theirs)
    return key
