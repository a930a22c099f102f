"""Reads the configuration files in a model's folder, and checks that its components fit together."""

import logging
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from splitreel.checkpoints.locate import Location
from splitreel.errors import CheckpointError
from splitreel.models.config import TextEncoderConfig, TransformerConfig
from splitreel.models.family import Family
from splitreel.models.registry import PipelineConfig
from splitreel.models.vae.config import VaeConfig
from splitreel.sampling.config import SchedulerConfig
from splitreel.schema import describe, read_json

if TYPE_CHECKING:
    from torch import nn

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Configuration:
    """Describes a model as it is stored: which components it has, their shapes, and their files."""

    location: Location
    pipeline: PipelineConfig
    transformers: dict[str, TransformerConfig]  # by folder, the high-noise one first
    boundary: float | None  # the second transformer takes the timesteps below this
    text_encoder: TextEncoderConfig
    vae: VaeConfig
    scheduler: SchedulerConfig

    @property
    def family(self) -> Family:
        return self.pipeline.family

    @property
    def components(self) -> list[str]:
        """Names the components that have weights."""
        return [*self.transformers, "text_encoder", "vae"]

    def build(self, component: str) -> "nn.Module":
        """Builds a component's network, on the current device and with no weights."""
        if component == "vae":
            return self.family.build_vae(self.vae)
        if component == "text_encoder":
            return self.family.build_text_encoder(self.text_encoder)
        return self.family.build_transformer(self.transformers[component], component)

    @property
    def stored_tokenizer(self) -> Path:
        """Finds the file in the model's own folder that holds the vocabulary."""
        folder = self.location.folder / self.text_encoder.TOKENIZER
        for name in ("tokenizer.json", "spiece.model"):
            if name in self.location.file_names(folder.name):
                return folder / name
        raise CheckpointError(f"{folder / 'tokenizer.json'} is missing")

    def weight_files(self, component: str) -> list[Path]:
        return self.location.weights(component).files

    def all_weight_files(self) -> list[Path]:
        return [path for component in self.components for path in self.weight_files(component)]


def read_configuration(location: Location) -> Configuration:
    folder = location.folder
    pipeline = read_json(folder / "model_index.json", PipelineConfig)
    family, ratio = pipeline.family, pipeline.boundary_ratio
    names = _transformer_names(location, pipeline)
    transformers = {name: read_json(folder / name / "config.json", family.transformer_config) for name in names}
    text_encoder = read_json(folder / "text_encoder/config.json", family.text_encoder_config)
    vae = read_json(folder / "vae/config.json", family.vae_config)
    scheduler = _read_scheduler(folder, pipeline)
    for name, config in transformers.items():
        if (config.in_channels, config.text_dim) != (vae.z_dim, text_encoder.width):
            raise CheckpointError(
                f"{folder / name} takes {config.in_channels} latent and {config.text_dim} text channels, "
                f"but the VAE has {vae.z_dim} and the text encoder {text_encoder.width}"
            )
    boundary = None if ratio is None else round(ratio * scheduler.num_train_timesteps, 6)
    if boundary is not None and len(names) == 1:  # a lone transformer never hands over
        if names == ["transformer"]:
            scheduler = scheduler.model_copy(update={"lowest_timestep": boundary})
        boundary = None
    return Configuration(location, pipeline, transformers, boundary, text_encoder, vae, scheduler)


@cache
def warn_once(message: str) -> None:
    """Logs a warning only the first time, because a command may open its model several times."""
    log.warning("%s", message)


def _transformer_names(location: Location, pipeline: PipelineConfig) -> list[str]:
    """Names the transformers that `WanPipeline` would run. It needs only one, if no timestep falls to the other."""
    names = [
        name
        for name in ("transformer", "transformer_2")
        if pipeline.library_and_class(name) or "config.json" in location.file_names(name)
    ]
    ratio = pipeline.boundary_ratio
    if names == ["transformer_2"] and (ratio is None or ratio < 1):
        raise CheckpointError(
            f"{location.folder} has only a transformer_2, and its boundary_ratio gives the first steps to a "
            "transformer that is missing: add that one, or set boundary_ratio to 1 in model_index.json"
        )
    return ["transformer"] if ratio is None or not names else names


def _read_scheduler(folder: Path, pipeline: PipelineConfig) -> SchedulerConfig:
    """diffusers takes the scheduler's class from model_index.json, and only its settings from its own file."""
    scheduler = read_json(folder / "scheduler/scheduler_config.json", pipeline.family.scheduler_config)
    library, name = pipeline.library_and_class("scheduler") or (None, None)
    if library != "diffusers" or not scheduler.by_diffusers or name == scheduler.class_name:
        return scheduler
    disagreement = f"{folder}: model_index.json names {name}, and the scheduler's file {scheduler.class_name}"
    # Settings that were written for UniPC keep it, because another class would silently drop their shift.
    if scheduler.sampler != "unipc":
        try:
            scheduler = SchedulerConfig.model_validate(scheduler.saved_settings() | {"_class_name": name})
        except ValidationError as error:
            raise CheckpointError(f"{disagreement}: {describe(error)}") from error
    warn_once(f"{disagreement}; {scheduler.class_name} is used")
    return scheduler
