"""Finds each LoRA's file and the transformer that it is for, without reading any weight."""

import re
from pathlib import Path
from typing import NamedTuple

from splitreel.errors import CheckpointError, OptionError
from splitreel.files import content_digest
from splitreel.options import Lora

HUB_FILE = re.compile(r"(?:hf://)?(?P<repo>\w[\w.-]*/[\w.-]+)(?:@(?P<revision>[\w.-]+))?(?:/(?P<file>.+))?")
PEFT_CONFIG = "adapter_config.json"
STANDARD_NAMES = ("adapter_model.safetensors", "pytorch_lora_weights.safetensors")  # PEFT's, and diffusers'


class LoraFile(NamedTuple):
    """Names a LoRA file on this machine, and the transformer that it changes."""

    path: Path
    transformer: str
    pinned: Lora  # names this very file for another process, or another machine

    @property
    def peft_config(self) -> Path | None:
        """Gives the file beside the weights in which PEFT keeps alpha, if there is one."""
        config = self.path.with_name(PEFT_CONFIG)
        return config if config.is_file() else None

    @property
    def on_hub(self) -> bool:
        return self.pinned.file.startswith("hf://")

    def neighbours(self) -> list[Path]:
        """Lists the other LoRAs that share its `peft_config`. Those on the hub are not fetched, and so are unknown."""
        if self.on_hub or self.peft_config is None:
            return []
        return [path for path in _weight_files(self.path.parent) if path != self.path]

    def identity(self) -> str:
        """Gives this LoRA's part of the model's fingerprint. Stored jobs are compared with it."""
        digests = [content_digest(path) for path in (self.path, self.peft_config) if path]
        return f"{digests}:{self.pinned.strength}@{self.transformer}"


def locate_lora(lora: Lora, transformers: list[str]) -> LoraFile:
    if len(transformers) == 2 and lora.aim is None:
        raise OptionError(f"this model has two transformers, so say which {lora.file} is for: add @high or @low")
    if len(transformers) == 1 and lora.aim is not None:
        raise OptionError(f"this model has one transformer, so {lora.file} cannot be for @{lora.aim}")
    path = Path(lora.file).expanduser().absolute()
    path = _file_in(path) if path.is_dir() else path
    name = str(path)
    if not path.is_file():
        hub = HUB_FILE.fullmatch(lora.file)
        if hub is None or Path(lora.file.partition("/")[0]).is_dir():  # It is a mistyped local path.
            raise CheckpointError(f"there is no LoRA file {path}; one on the hub is named owner/name/file.safetensors")
        path, name = _download(lora.file, hub["repo"], hub["revision"], hub["file"])
    if path.suffix.lower() != ".safetensors":
        raise CheckpointError(f"{path} is not a .safetensors file, and no other kind of LoRA is read")
    transformer = transformers[1] if lora.aim == "low" else transformers[0]
    return LoraFile(path, transformer, lora.model_copy(update={"file": name}))


def _weight_files(folder: Path) -> list[Path]:
    """Leaves out hidden files, such as the ._ ones of macOS."""
    return sorted(path for path in folder.iterdir() if path.suffix.lower() == ".safetensors" and path.name[0] != ".")


def _file_in(folder: Path) -> Path:
    files = _weight_files(folder)
    candidates = [path for path in files if path.name in STANDARD_NAMES] or files
    if not candidates:
        raise CheckpointError(f"there is no LoRA file in {folder}: only .safetensors files are read")
    if len(candidates) > 1:
        raise CheckpointError(f"{folder} holds both {candidates[0].name} and {candidates[1].name}: name the file")
    return candidates[0]


def _download(given: str, repo: str, revision: str | None, file: str | None) -> tuple[Path, str]:
    from splitreel.checkpoints.hub.snapshot import Snapshot  # local files need not import the hub's client

    if file is None or not file.lower().endswith(".safetensors"):
        raise CheckpointError(f"{given} is no file here; for one on the hub, name it: {repo}/FILE.safetensors")
    snapshot = Snapshot.open(repo, revision)
    if file not in snapshot.files:
        raise CheckpointError(f"the hub's {repo} has no file {file}")
    snapshot.fetch({file, Path(file).with_name(PEFT_CONFIG).as_posix()} & snapshot.files.keys())
    return snapshot.folder / file, f"hf://{repo}@{snapshot.commit}/{file}"
