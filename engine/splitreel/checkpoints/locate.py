"""Finds a model by its name, and the files in it that are read."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pydantic import BaseModel

from splitreel.errors import CheckpointError
from splitreel.schema import read_json

if TYPE_CHECKING:
    from splitreel.checkpoints.hub.snapshot import Snapshot

DEMO = Path(__file__).parents[1] / "demo"
WEIGHT_STEMS = ("diffusion_pytorch_model", "model")
PRECISION_VARIANTS = ("fp32", "fp16", "bf16")  # the most precise first
# One file, an index of shards, or an index as older versions of diffusers named it. Each may name a variant.
WEIGHT_FILE_ENDING = (
    r"(?:(?:\.(\w+))?\.safetensors|\.safetensors\.index(?:\.(\w+))?\.json|\.safetensors\.(\w+)\.index\.json)"
)
PICKLE_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin")
# The files that describe a model. All are small, and those that a hub model has are downloaded together.
CONFIG_FILE = re.compile(
    r"model_index\.json|splitreel\.json|scheduler/scheduler_config\.json|(tokenizer|processor)/[^/]+\.json"
    r"|(transformer|transformer_2|text_encoder|vae)/(config|[^/]+\.safetensors[^/]*\.index[^/]*)\.json"
)
LAYOUT = "Splitreel runs a folder or hub id in the diffusers layout, such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
CONVERSION = (
    "To run a Wan transformer of your own, load it with diffusers' WanTransformer3DModel.from_single_file, give it to "
    "WanPipeline.from_pretrained(BASE_MODEL, transformer=...), and name the folder that save_pretrained writes"
)


class ShardIndex(BaseModel):
    """Says which file holds each tensor of a sharded component."""

    weight_map: dict[str, str]


class StoredWeights(NamedTuple):
    """Lists the safetensors files of one component."""

    files: list[Path]
    variant: str | None  # such as fp16, in diffusion_pytorch_model.fp16.safetensors


@dataclass(frozen=True)
class Location:
    """Says where a model's files are. A hub model's folder holds only the files that have been fetched so far."""

    folder: Path
    snapshot: "Snapshot | None" = None

    @property
    def commit(self) -> str | None:
        return None if self.snapshot is None else self.snapshot.commit

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def file_names(self, subfolder: str) -> set[str]:
        if self.snapshot is None:
            return {path.name for path in (self.folder / subfolder).glob("*") if path.is_file()}
        return {Path(name).name for name in self.snapshot.files if Path(name).parent == Path(subfolder)}

    def size(self, path: Path) -> int:
        return path.stat().st_size if self.snapshot is None else self.snapshot.files[self.name_of(path)].size

    def fetch(self, paths: Iterable[Path]) -> None:
        if self.snapshot is not None:
            self.snapshot.fetch([self.name_of(path) for path in paths])

    def weights(self, component: str) -> StoredWeights:
        """Finds the safetensors files of one component, sharded or not. They need not have been fetched."""
        folder, present = self.folder / component, self.file_names(component)
        stem = WEIGHT_STEMS[1] if component == "text_encoder" else WEIGHT_STEMS[0]
        stored: dict[str | None, list[str]] = {}
        for name in sorted(present):
            if match := re.fullmatch(stem + WEIGHT_FILE_ENDING, name):
                stored.setdefault(match[1] or match[2] or match[3], []).append(name)
        if not stored:
            raise CheckpointError(f"{folder / stem}.safetensors is missing (only safetensors weights are read)")
        variant = _choose_variant(folder, list(stored))
        indexes = [folder / name for name in stored[variant] if name.endswith(".json")]
        whole = [name for name in stored[variant] if not name.endswith(".json")]
        names = _shard_names(indexes[0]) if indexes else whole
        if whole and not present.issuperset(names):
            names = whole  # saving a model whole over its shards removes the shards, but leaves their index
        for name in names:
            if name not in present:
                raise CheckpointError(f"{folder / name} is missing (only safetensors weights are read)")
        return StoredWeights([folder / name for name in names], variant)


def _choose_variant(folder: Path, variants: list[str | None]) -> str | None:
    if len(variants) == 1:
        return variants[0]
    for variant in (None, *PRECISION_VARIANTS):
        if variant in variants:
            return variant
    listed = " and ".join(map(str, variants))
    raise CheckpointError(f"{folder} holds the variants {listed} of its weights: keep only the one that is to run")


def _shard_names(index: Path) -> list[str]:
    names = sorted(set(read_json(index, ShardIndex).weight_map.values()))
    if not names:
        raise CheckpointError(f"{index} names no shard")
    for name in names:
        if Path(name).name != name:
            raise CheckpointError(f"{index} names a shard outside its folder: {name!a}")
    return names


def locate(model: str, revision: str | None) -> Location:
    """Finds the model with this name. For a hub model, this downloads only the configuration files."""
    path = DEMO if model == "demo" else Path(model).expanduser()
    if path.is_dir():
        if revision is not None:
            raise CheckpointError(f"a revision is for hub models, and {model} is a local one")
        location = Location(Path(os.path.abspath(path)))  # noqa: PTH100 (a link keeps its name)
    elif path.exists():
        raise CheckpointError(_advice_for_file(path))
    elif re.fullmatch(r"\w[\w.-]*/[\w.-]+", model):
        from splitreel.checkpoints.hub.snapshot import Snapshot  # local models need not import the hub's client

        snapshot = Snapshot.open(model, revision)
        location = Location(snapshot.folder, snapshot)
    else:
        raise CheckpointError(f"{model} is not a folder, a hub id such as owner/name, or 'demo'")
    if "model_index.json" not in location.file_names(""):
        raise CheckpointError(f"{model} has no model_index.json. {_advice_for_folder(location)}")
    if location.snapshot is not None:
        location.snapshot.fetch(list(filter(CONFIG_FILE.fullmatch, location.snapshot.files)))
    return location


def _enclosing_model(path: Path) -> Path | None:
    """Finds the model that a file or folder is a part of."""
    return next((folder for folder in path.absolute().parents[:2] if (folder / "model_index.json").is_file()), None)


def _advice_for_file(path: Path) -> str:
    problem, suffix = f"{path} is a single file, and {LAYOUT}", path.suffix.lower()
    if suffix == ".gguf":
        return f"{problem}. GGUF is not read: to save memory, give such a model --quantize fp8 or --memory-budget"
    if suffix in PICKLE_SUFFIXES:
        return f"{problem}. It is also a pickle, which can run code and is never loaded: use a safetensors release"
    if (model := _enclosing_model(path)) is not None:
        return f"{problem}. It lies in such a folder: give --model {model}"
    return f"{problem}. If it is a LoRA, give it as --lora. {CONVERSION}"


def _advice_for_folder(location: Location) -> str:
    folder, names = location.folder, location.file_names("")
    if (model := _enclosing_model(folder)) is not None:
        return f"It is a part of a model: give --model {model}"
    if location.file_names("high_noise_model") or any(re.fullmatch(r"(Wan.*_VAE|models_t5.*)\.pth", n) for n in names):
        return (
            "It is in the layout of Wan's makers, whose text encoder and VAE are pickles, which are never loaded. "
            f"{LAYOUT}: each of their models has one, whose name ends in -Diffusers"
        )
    if location.snapshot is None:
        for pattern in ("*/model_index.json", "snapshots/*/model_index.json"):
            if inside := sorted(folder.glob(pattern)):
                return f"A folder inside it has one: give --model {inside[0].parent}"
    return f"{LAYOUT}. If it holds a LoRA, give that as --lora. {CONVERSION}"
