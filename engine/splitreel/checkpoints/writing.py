"""Writes a copy of a checkpoint with new transformers. The copy appears whole or not at all."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.checkpoints.locate import WEIGHT_STEMS
from splitreel.errors import OptionError
from splitreel.files import sync

SHARD_BYTES = 2**30
PROTOTYPES = "prototypes.safetensors"  # Training keeps it beside a transformer's weights, for later runs.


def refuse_existing(out: Path) -> None:
    if out.is_symlink() or (out.exists() and (not out.is_dir() or any(out.iterdir()))):
        raise OptionError(f"{out} exists already, and is never overwritten: name a new folder")
    if out.exists() and (os.path.ismount(out) or out.samefile(".")):
        raise OptionError(f"{out} is a mount or the working folder, so it cannot be replaced: name a new one inside it")


@contextlib.contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Gives a folder to fill, which becomes `out` if the block ends well, and is removed if not."""
    refuse_existing(out)
    partial = out.absolute().parent / f".{secrets.token_hex(8)}.partial"
    partial.mkdir(parents=True)
    try:
        yield partial
        for path in (*partial.rglob("*"), partial):
            sync(path)
        partial.rename(out.absolute())  # This fails if something has filled `out` meanwhile.
        sync(partial.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def copy_checkpoint(checkpoint: Checkpoint, folder: Path, rewritten: Iterable[str]) -> None:
    """Copies every file that Splitreel reads, except the weights of the `rewritten` components."""
    source = checkpoint.location.folder
    files = [*source.glob("*.json"), *source.glob("scheduler/*.json"), *checkpoint.stored_tokenizer.parent.iterdir()]
    for component in checkpoint.components:
        files.append(source / component / "config.json")
        if component not in rewritten:
            files += [*checkpoint.weight_files(component), *source.glob(f"{component}/*.index*.json")]
            files.append(source / component / PROTOTYPES)
    for path in filter(Path.is_file, files):
        (copy := folder / path.relative_to(source)).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)


def update_json(path: Path, changes: dict[str, Any]) -> None:
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes, indent=2) + "\n")


def save_tensors(tensors: dict[str, Tensor], path: Path, header: dict[str, str] | None = None) -> None:
    try:
        save_file(tensors, path, {"format": "pt"} | (header or {}))
    except SafetensorError as error:  # The disk may be full.
        raise OSError(f"cannot write {path.name}: {error}") from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # The library makes files that only their owner can read.


def write_weights(component: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Writes sharded weights as diffusers does. It holds one shard at a time, so `tensors` should be lazy."""
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        save_tensors(held, component / str(len(shards)))
        shards.append(list(held))
        held.clear()

    for key, tensor in tensors:
        held[key], total = tensor.contiguous(), total + tensor.nbytes
        del tensor  # Otherwise it would stay in memory while the next one is made.
        if sum(each.nbytes for each in held.values()) >= SHARD_BYTES:
            flush()
    if held:
        flush()

    stem, weight_map = WEIGHT_STEMS[0], dict[str, str]()
    for index, keys in enumerate(shards):
        name = f"{stem}-{index + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else f"{stem}.safetensors"
        (component / str(index)).rename(component / name)
        weight_map |= dict.fromkeys(keys, name)
    if len(shards) > 1:
        listing = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (component / f"{stem}.safetensors.index.json").write_text(json.dumps(listing, indent=2))
