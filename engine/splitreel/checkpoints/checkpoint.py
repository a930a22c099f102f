"""Everything about a model that its configuration files tell. No weight is read, and torch is not imported."""

import hashlib
import logging
import re
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from splitreel.card import Abilities, CardFile, Limits, ModelCard
from splitreel.checkpoints.fingerprint import digest_model
from splitreel.checkpoints.locate import Location, digest_files, locate
from splitreel.checkpoints.lora.files import LoraFile, locate_lora
from splitreel.errors import CheckpointError, HubUnreachable, RequestError
from splitreel.models.config import TextEncoderConfig, TransformerConfig
from splitreel.models.family import SHIPPED_CARDS, Family, ModelFacts
from splitreel.models.prompts import check_prompts
from splitreel.models.registry import PipelineConfig
from splitreel.models.tokenizer import PromptTokenizer
from splitreel.models.vae.config import VaeConfig
from splitreel.options import EngineOptions
from splitreel.request import ResolvedRequest, VideoRequest
from splitreel.sampling.config import SchedulerConfig
from splitreel.sampling.presets import Shortcuts
from splitreel.schema import describe, read_json

if TYPE_CHECKING:
    from torch import nn

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    location: Location
    family: Family
    transformers: dict[str, TransformerConfig]  # by folder, the high-noise one first
    boundary: float | None  # the second transformer takes the timesteps below this
    text_encoder: TextEncoderConfig
    vae: VaeConfig
    scheduler: SchedulerConfig
    card: ModelCard
    loras: tuple[LoraFile, ...]
    fp8: bool
    _compared: dict[str, bool] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def open(cls, options: EngineOptions) -> "Checkpoint":
        location = locate(options.model, options.revision)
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

        hub_id = None if location.snapshot is None else options.model.lower()
        facts = ModelFacts(pipeline.class_name, list(transformers.values()), scheduler, hub_id)
        source, defaults = family.defaults(facts)
        abilities = _abilities(facts.transformers, text_encoder, vae)
        card = makers_card = ModelCard(defaults=defaults, limits=Limits(), abilities=abilities, sources=(source,))
        own_card = folder / "splitreel.json"
        if own_card.exists():
            card = card.overlaid(read_json(own_card, CardFile), str(own_card))
        given = options.model_card
        overrides = read_json(_card_file(given), CardFile) if isinstance(given, Path) else given
        if overrides is not None:
            card = card.overlaid(overrides, str(given) if isinstance(given, Path) else "the given card")
        _check_defaults(card)
        if card is makers_card and (ambiguity := family.ambiguity(facts)):
            _warn_once(f"{options.model} {ambiguity}")

        boundary = None if ratio is None else round(ratio * scheduler.num_train_timesteps, 6)
        if boundary is not None and len(names) == 1:
            if names == ["transformer"]:
                scheduler = scheduler.model_copy(update={"lowest_timestep": boundary})
            boundary = None
        loras = tuple(locate_lora(lora, names) for lora in options.lora)
        fp8 = options.quantize == "fp8"
        return cls(location, family, transformers, boundary, text_encoder, vae, scheduler, card, loras, fp8)

    def build(self, component: str) -> "nn.Module":
        """Builds a component's network, on the current device and with no weights."""
        if component in self.transformers:
            return self.family.build_transformer(self.transformers[component], component)
        return (
            self.family.build_vae(self.vae) if component == "vae" else self.family.build_text_encoder(self.text_encoder)
        )

    @property
    def stored_tokenizer(self) -> Path:
        """The file in the model's own folder that holds the vocabulary."""
        folder = self.location.folder / self.text_encoder.TOKENIZER
        for name in ("tokenizer.json", "spiece.model"):
            if name in self.location.file_names(folder.name):
                return folder / name
        raise CheckpointError(f"{folder / 'tokenizer.json'} is missing")

    @cached_property
    def tokenizer(self) -> PromptTokenizer:
        path = self.stored_tokenizer
        if path.suffix != ".json":
            from splitreel.checkpoints.spiece import converted_tokenizer

            self.location.fetch([path])
            path = converted_tokenizer(path)
        return PromptTokenizer(path, self.text_encoder)

    def pinned(self, options: EngineOptions) -> EngineOptions:
        """Options that open this very model in another process, even if a branch moves or a card's file changes."""
        folder, commit = self.location.folder, self.location.commit
        fields = {name: getattr(options, name) for name in EngineOptions.model_fields}
        model = options.model if commit or options.model == "demo" else folder
        card = CardFile(defaults=self.card.defaults, limits=self.card.limits)
        fields |= {"model": model, "revision": commit, "model_card": card, "lora": [lora.pinned for lora in self.loras]}
        return EngineOptions.model_validate(fields)

    @property
    def components(self) -> list[str]:
        """Those that have weights."""
        return [*self.transformers, "text_encoder", "vae"]

    @property
    def diffusers_runs_it(self) -> bool:
        dense = all(each.moe is None for each in self.transformers.values())
        return dense and self.family.diffusers_pipeline is not None and self.scheduler.by_diffusers and not self.loras

    def trainable(self, transformer: str) -> TransformerConfig:
        if "transformer" not in self.transformers:
            raise CheckpointError(
                f"{self.location.folder} has only a transformer_2, so it cannot be trained or upcycled"
            )
        if self.family.upcycling is None:
            raise CheckpointError(
                f"{self.location.folder} is no Wan or SplitMoE model, and only those can be trained or upcycled"
            )
        return self.transformers[transformer]

    def download_weights(self) -> None:
        """Fetches the files of a hub model that `open` has not. A local model needs nothing."""
        if self.location.snapshot is not None:
            self.location.fetch([self.stored_tokenizer, *self._all_weight_files()])

    def weight_files(self, component: str) -> list[Path]:
        return self.location.weights(component).files

    def _all_weight_files(self) -> list[Path]:
        return [path for component in self.components for path in self.weight_files(component)]

    @cached_property
    def fingerprint(self) -> str:
        """The same for a copy of the model, and different once its weights, configuration, LoRAs or rounding differ.

        A hub model's is known before its weights are downloaded, and depends only on the files that are read.
        """
        return self._with_changes(self._files_digest)

    def same_model(self, stored_fingerprint: str) -> bool:
        """Whether a job that was stored with this fingerprint can be finished by this checkpoint.

        Raises `HubUnreachable` if only the hub could tell, and it does not answer.
        """
        if stored_fingerprint == self.fingerprint:
            return True
        if not re.fullmatch("[0-9a-f]{40}", stored_fingerprint):
            return False
        if stored_fingerprint not in self._compared:
            self._compared[stored_fingerprint] = self._matches_short_fingerprint(stored_fingerprint)
        return self._compared[stored_fingerprint]

    def _matches_short_fingerprint(self, stored: str) -> bool:
        """Splitreel 0.1.0 stored 40 digits, made from a hub model's commit or from samples of a local model's files."""
        folder, snapshot = self.location.folder, self.location.snapshot
        if snapshot is None:
            files = [folder / "model_index.json", folder / "scheduler/scheduler_config.json", self.stored_tokenizer]
            for component in self.components:
                files += [folder / component / "config.json", *self.weight_files(component)]
            return self._with_changes(digest_files(files)[:40])[:40] == stored
        # With LoRAs or FP8 the commit was hashed, so it can only be found among those in the cache.
        for commit in dict.fromkeys([snapshot.commit, stored, *snapshot.cached_commits()]):
            if self._with_changes(commit)[:40] == stored:
                try:
                    earlier = Checkpoint.open(EngineOptions(model=snapshot.repo_id, revision=commit))
                    return earlier._files_digest == self._files_digest
                except HubUnreachable:
                    raise
                except CheckpointError:  # it is no commit of this repository, or one that holds no model
                    return False
        return False

    @cached_property
    def _files_digest(self) -> str:
        folder = self.location.folder
        configs = [folder / "model_index.json", folder / "scheduler/scheduler_config.json"]
        configs += [folder / component / "config.json" for component in self.components]
        return digest_model(self.location, configs, self.stored_tokenizer, self._all_weight_files())

    def _with_changes(self, digest: str) -> str:
        """Adds the LoRAs and the rounding to the digest of the model's files."""
        changes = self._lora_identities + (["fp8"] if self.fp8 else [])
        return hashlib.sha256(repr([digest, *changes]).encode()).hexdigest() if changes else digest

    @cached_property
    def _lora_identities(self) -> list[str]:
        return [lora.identity() for lora in self.loras]

    def resolve(self, request: VideoRequest) -> ResolvedRequest:
        """Everything that `Engine.generate` would refuse, refused without the engine."""
        resolved = self.card.resolve(request)
        check_prompts(resolved, self.card, self.text_encoder, self.tokenizer.count)
        return resolved

    def shortcuts(self, request: ResolvedRequest) -> Shortcuts:
        tokens = next(iter(self.transformers.values())).video_tokens(self.latent_shape(request))
        return Shortcuts.allowed(request, self.card.defaults.num_inference_steps, tokens)

    def latent_shape(self, request: ResolvedRequest) -> tuple[int, int, int, int, int]:
        frames, scale = (request.num_frames - 1) // self.vae.temporal_scale + 1, self.vae.spatial_scale
        return 1, self.vae.z_dim, frames, request.height // scale, request.width // scale


@cache
def _warn_once(message: str) -> None:
    """A command opens its model more than once."""
    log.warning("%s", message)


def _transformer_names(location: Location, pipeline: PipelineConfig) -> list[str]:
    """The transformers that `WanPipeline` would run. It needs only one, if no timestep falls to the other."""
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
    _warn_once(f"{disagreement}; {scheduler.class_name} is used")
    return scheduler


def _card_file(given: Path) -> Path:
    shipped = SHIPPED_CARDS / f"{str(given).lower()}.json"
    return shipped if len(given.parts) == 1 and not given.exists() and shipped.is_file() else given.expanduser()


def _abilities(transformers: list[TransformerConfig], text: TextEncoderConfig, vae: VaeConfig) -> Abilities:
    config = transformers[0]
    _, tall, wide = (patch * vae.spatial_scale for patch in config.patch_size)
    return Abilities(
        width_multiple=wide,
        height_multiple=tall,
        frame_multiple=vae.temporal_scale,
        max_side=min(config.rope_max_seq_len * min(tall, wide), 16384),  # the latter is x264's limit
        max_prompt_tokens=text.MAX_TOKENS,
        structured_prompts=text.JSON_EXAMPLE is not None,
        two_transformers=len(transformers) == 2,
        routed_experts=any(each.moe is not None and each.moe.layers for each in transformers),
    )


def _check_defaults(card: ModelCard) -> None:
    """A card that its own limits refuse would fail every plain request, with an error that blames the client."""
    try:
        card.resolve(VideoRequest(prompt="any"))
    except RequestError as error:
        raise CheckpointError(f"the defaults from {card.sources[-1]} are not a valid request: {error}") from error
