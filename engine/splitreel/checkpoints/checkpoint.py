"""Everything about a model that its configuration files tell. No weight is read, and torch is not imported."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from splitreel.card import Abilities, CardFile, Limits, ModelCard
from splitreel.checkpoints.locate import Location, digest_files, locate, weight_files
from splitreel.checkpoints.lora_files import LoraFile, locate_lora
from splitreel.checkpoints.makers import FAMILIES, makers_settings
from splitreel.errors import CheckpointError, RequestError
from splitreel.models.config import PipelineConfig, SchedulerConfig, TextEncoderConfig, TransformerConfig, VaeConfig
from splitreel.models.wan_config import WanConfig
from splitreel.options import EngineOptions
from splitreel.prompts import TokenCounter, check_prompts, load_token_counter
from splitreel.request import ResolvedRequest, VideoRequest
from splitreel.schema import read_json


@dataclass(frozen=True)
class Checkpoint:
    location: Location
    transformers: dict[str, TransformerConfig]  # by folder, the high-noise one first
    boundary: float | None  # the second transformer takes the timesteps below this
    text_encoder: TextEncoderConfig
    vae: VaeConfig
    scheduler: SchedulerConfig
    card: ModelCard
    loras: tuple[LoraFile, ...]
    fp8: bool

    @classmethod
    def open(cls, options: EngineOptions) -> "Checkpoint":
        location = locate(options.model, options.revision)
        folder = location.folder
        pipeline = read_json(folder / "model_index.json", PipelineConfig)
        family, ratio = FAMILIES[pipeline.class_name], pipeline.boundary_ratio
        names = ["transformer"] if ratio is None else ["transformer", "transformer_2"]
        transformers = {name: read_json(folder / name / "config.json", family.transformer) for name in names}
        text_encoder = read_json(folder / "text_encoder/config.json", family.text_encoder)
        vae = read_json(folder / "vae/config.json", VaeConfig)
        scheduler = read_json(folder / "scheduler/scheduler_config.json", SchedulerConfig)
        for name, config in transformers.items():
            if (config.in_channels, config.text_dim) != (vae.z_dim, text_encoder.width):
                raise CheckpointError(
                    f"{folder / name} takes {config.in_channels} latent and {config.text_dim} text channels, "
                    f"but the VAE has {vae.z_dim} and the text encoder {text_encoder.width}"
                )

        card = _makers_card(pipeline, list(transformers.values()), text_encoder, vae, scheduler)
        own_card = folder / "splitreel.json"
        if own_card.exists():
            card = card.overlaid(read_json(own_card, CardFile), str(own_card))
        given = options.model_card
        overrides = read_json(_card_file(given), CardFile) if isinstance(given, Path) else given
        if overrides is not None:
            card = card.overlaid(overrides, str(given) if isinstance(given, Path) else "the given card")
        _check_defaults(card)

        boundary = None if ratio is None else round(ratio * scheduler.num_train_timesteps, 6)
        loras = tuple(locate_lora(lora, names) for lora in options.lora)
        return cls(
            location, transformers, boundary, text_encoder, vae, scheduler, card, loras, options.quantize == "fp8"
        )

    @property
    def tokenizer(self) -> Path:
        path = self.location.folder / self.text_encoder.TOKENIZER / "tokenizer.json"
        if not path.is_file():
            raise CheckpointError(f"{path} is missing")
        return path

    def pinned(self, options: EngineOptions) -> EngineOptions:
        """Options that open this very model in another process, even if a branch moves or a card's file changes."""
        folder, commit = self.location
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
        dense_wan = all(isinstance(each, WanConfig) and each.moe is None for each in self.transformers.values())
        return dense_wan and self.scheduler.by_diffusers and not self.loras

    def trainable(self, transformer: str) -> WanConfig:
        if not isinstance(config := self.transformers[transformer], WanConfig):
            raise CheckpointError(
                f"{self.location.folder} is no Wan or SplitMoE model, and only those can be trained or upcycled"
            )
        return config

    def download_weights(self, options: EngineOptions) -> None:
        if self.location.commit is not None:
            locate(options.model, self.location.commit, self.components)

    def weight_files(self, component: str) -> list[Path]:
        return weight_files(self.location.folder / component)

    @cached_property
    def fingerprint(self) -> str:
        """The same for a copy of the model, and different once its weights, configuration, LoRAs or rounding differ."""
        if not self.loras and not self.fp8:
            return self._base_fingerprint()
        identities = [self._base_fingerprint(), *(lora.identity() for lora in self.loras), *["fp8"] * self.fp8]
        return hashlib.sha256(repr(identities).encode()).hexdigest()[:40]

    def same_model(self, stored_fingerprint: str) -> bool:
        """Whether a job that was stored with this fingerprint can be finished by this checkpoint."""
        return stored_fingerprint == self.fingerprint

    def _base_fingerprint(self) -> str:
        if self.location.commit is not None:
            return self.location.commit
        folder = self.location.folder
        files = [folder / "model_index.json", folder / "scheduler/scheduler_config.json", self.tokenizer]
        for component in self.components:
            files += [folder / component / "config.json", *self.weight_files(component)]
        return digest_files(files)[:40]

    @cached_property
    def count_tokens(self) -> TokenCounter:
        return load_token_counter(self.tokenizer)

    def resolve(self, request: VideoRequest) -> ResolvedRequest:
        """Everything that `Engine.generate` would refuse, refused without the engine."""
        resolved = self.card.resolve(request)
        check_prompts(resolved, self.card, self.text_encoder, self.count_tokens)
        return resolved

    def latent_shape(self, request: ResolvedRequest) -> tuple[int, int, int, int, int]:
        frames, scale = (request.num_frames - 1) // self.vae.temporal_scale + 1, self.vae.spatial_scale
        return 1, self.vae.z_dim, frames, request.height // scale, request.width // scale


def _card_file(given: Path) -> Path:
    shipped = Path(__file__).with_name("cards") / f"{str(given).lower()}.json"
    return shipped if len(given.parts) == 1 and not given.exists() and shipped.is_file() else given.expanduser()


def _makers_card(
    pipeline: PipelineConfig,
    transformers: list[TransformerConfig],
    text: TextEncoderConfig,
    vae: VaeConfig,
    scheduler: SchedulerConfig,
) -> ModelCard:
    config = transformers[0]
    _, tall, wide = (patch * vae.spatial_scale for patch in config.patch_size)
    abilities = Abilities(
        width_multiple=wide,
        height_multiple=tall,
        frame_multiple=vae.temporal_scale,
        max_side=min(config.rope_max_seq_len * min(tall, wide), 16384),  # the latter is x264's limit
        max_prompt_tokens=text.MAX_TOKENS,
        structured_prompts=text.STRUCTURED,
        two_transformers=len(transformers) == 2,
        routed_experts=any(each.moe is not None and each.moe.layers for each in transformers),
    )
    source, defaults = makers_settings(pipeline, transformers, scheduler)
    return ModelCard(defaults=defaults, limits=Limits(), abilities=abilities, sources=(source,))


def _check_defaults(card: ModelCard) -> None:
    """A card that its own limits refuse would fail every plain request, with an error that blames the client."""
    try:
        card.resolve(VideoRequest(prompt="any"))
    except RequestError as error:
        raise CheckpointError(f"the defaults from {card.sources[-1]} are not a valid request: {error}") from error
