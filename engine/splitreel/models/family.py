"""Defines what the engine must know about a family of models. Whatever differs between families is reached from here.

A family imports torch only when it builds a network, so the API process and the planner can use it.
"""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import BaseModel

from splitreel.card import CardFile
from splitreel.models.config import TextEncoderConfig, TransformerConfig
from splitreel.models.vae.config import VaeConfig
from splitreel.request import VideoSettings
from splitreel.sampling.config import SchedulerConfig
from splitreel.schema import read_json

if TYPE_CHECKING:
    from torch import nn

LoraNames = tuple[tuple[str, str], ...]  # substitutions that give a module's other name in LoRA files
SHIPPED_CARDS = Path(__file__).with_name("cards")
COMMON_SETTINGS = VideoSettings(width=832, height=480, expert_budget=1, preset="exact", truncate_prompt=False)
DMD_SETTINGS = read_json(SHIPPED_CARDS / "lingbot-dmd.json", CardFile).defaults


class ModelFacts(NamedTuple):
    """Holds the facts by which a family tells its published models apart."""

    pipeline_class: str
    transformers: list[Any]  # their configurations
    scheduler: SchedulerConfig
    hub_id: str | None  # in lower case


class Upcycling(NamedTuple):
    """Says where a dense transformer's feed-forward weights are, and names the class of the sparse result."""

    sparse_class: str
    dense_keys: tuple[str, str, str, str]  # under `blocks.N.ffn.`: the weight and bias of up, and then of down


class Family(ABC):
    """Builds the networks of one architecture, and gives its default settings. `registry.py` lists the families."""

    pipeline_classes: tuple[str, ...]  # a checkpoint is recognised by the `_class_name` in its model_index.json
    transformer_config: type[TransformerConfig]
    text_encoder_config: type[TextEncoderConfig]
    vae_config: type[VaeConfig] = VaeConfig
    scheduler_config: type[SchedulerConfig] = SchedulerConfig
    lora_names: LoraNames = ()
    prompt_schema: type[BaseModel] | None = None  # what a prompt rewriter fills in; None if prompts are plain text
    upcycling: Upcycling | None = None  # None for a family that cannot be upcycled or trained
    diffusers_pipeline: str | None = None  # the class that runs its dense models, which `doctor` compares with

    @abstractmethod
    def build_transformer(self, config: Any, name: str) -> "nn.Module":
        """Returns a `Transformer`. `name` is its folder, which labels its routing statistics."""

    @abstractmethod
    def build_text_encoder(self, config: Any) -> "nn.Module":
        """Returns a module that takes embedded prompts and a heartbeat, and gives each prompt's hidden states."""

    def build_vae(self, config: VaeConfig) -> "nn.Module":
        from splitreel.models.vae.decoder import VaeDecoder

        return VaeDecoder(config)

    @abstractmethod
    def published_settings(self, model: ModelFacts) -> tuple[str, VideoSettings]:
        """Returns the model's name, and the settings that its makers publish."""

    @abstractmethod
    def distilled_settings(self, model: ModelFacts) -> VideoSettings | None:
        """Returns the settings that replace the published ones, if this is a few-step model."""

    def ambiguity(self, model: ModelFacts) -> str | None:
        """Returns a warning that completes "MODEL ...", if the model could be one of two with different settings."""
        return None

    def defaults(self, model: ModelFacts) -> tuple[str, VideoSettings]:
        """Returns the source of the model's default settings, and those settings."""
        (name, published), scheduler = self.published_settings(model), model.scheduler
        saved = VideoSettings(sampler=scheduler.sampler, flow_shift=scheduler.saved_shift)
        settings = COMMON_SETTINGS.overlaid(saved).overlaid(published)
        if scheduler.sampler == "scheduler":  # The published shift is for UniPC, so another scheduler keeps its own.
            name, settings = f"{name} with its {scheduler.class_name}", settings.overlaid(saved)
        if distilled := DMD_SETTINGS if scheduler.distilled else self.distilled_settings(model):
            name, settings = f"{name}, distilled", settings.overlaid(distilled)
        return f"the settings of {name}", settings
