"""Opens a model with the user's options. No weight is loaded, and torch is not imported."""

from dataclasses import dataclass
from functools import cached_property

from splitreel.card import CardFile, ModelCard
from splitreel.checkpoints.cards import read_card
from splitreel.checkpoints.configuration import Configuration, read_configuration
from splitreel.checkpoints.fingerprint import Fingerprint
from splitreel.checkpoints.locate import locate
from splitreel.checkpoints.lora.files import LoraFile, locate_lora
from splitreel.errors import CheckpointError
from splitreel.models.config import TransformerConfig
from splitreel.models.prompts import check_prompts
from splitreel.models.tokenizer import PromptTokenizer
from splitreel.options import EngineOptions
from splitreel.request import ResolvedRequest, VideoRequest
from splitreel.sampling.presets import Shortcuts


@dataclass(frozen=True)
class Checkpoint(Configuration):
    """Describes a model as it will run: its stored configuration, with its card, its LoRAs and its rounding."""

    card: ModelCard
    loras: tuple[LoraFile, ...]
    fp8: bool

    @classmethod
    def open(cls, options: EngineOptions) -> "Checkpoint":
        stored = read_configuration(locate(options.model, options.revision))
        card = read_card(stored, options)
        loras = tuple(locate_lora(lora, list(stored.transformers)) for lora in options.lora)
        return cls(**vars(stored), card=card, loras=loras, fp8=options.quantize == "fp8")

    @cached_property
    def tokenizer(self) -> PromptTokenizer:
        path = self.stored_tokenizer
        if path.suffix != ".json":
            from splitreel.checkpoints.spiece import converted_tokenizer

            self.location.fetch([path])
            path = converted_tokenizer(path)
        return PromptTokenizer(path, self.text_encoder)

    def pinned(self, options: EngineOptions) -> EngineOptions:
        """Returns options that open this very model in another process, even if a branch or a card changes."""
        folder, commit = self.location.folder, self.location.commit
        fields = {name: getattr(options, name) for name in EngineOptions.model_fields}
        model = options.model if commit or options.model == "demo" else folder
        card = CardFile(defaults=self.card.defaults, limits=self.card.limits)
        fields |= {"model": model, "revision": commit, "model_card": card, "lora": [lora.pinned for lora in self.loras]}
        return EngineOptions.model_validate(fields)

    @property
    def diffusers_runs_it(self) -> bool:
        dense = all(each.moe is None for each in self.transformers.values())
        return dense and self.family.diffusers_pipeline is not None and self.scheduler.by_diffusers and not self.loras

    def trainable(self, transformer: str) -> TransformerConfig:
        """Returns the transformer's configuration, or raises if this model cannot be trained."""
        folder = self.location.folder
        if "transformer" not in self.transformers:
            raise CheckpointError(f"{folder} has only a transformer_2, so it cannot be trained or upcycled")
        if self.family.upcycling is None:
            raise CheckpointError(f"{folder} is no Wan or SplitMoE model, and only those can be trained or upcycled")
        return self.transformers[transformer]

    def download_weights(self) -> None:
        """Fetches the files of a hub model that `open` has not. A local model needs nothing."""
        if self.location.snapshot is not None:
            self.location.fetch([self.stored_tokenizer, *self.all_weight_files()])

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        return Fingerprint(self, self.loras, self.fp8)

    @property
    def fingerprint(self) -> str:
        """Differs between two models if their weights, configuration, LoRAs or rounding do."""
        return self._fingerprint.value

    def same_model(self, stored_fingerprint: str) -> bool:
        """Tells whether this model can finish a job that was stored with this fingerprint. It may ask the hub."""
        return self._fingerprint.matches(stored_fingerprint)

    def resolve(self, request: VideoRequest) -> ResolvedRequest:
        """Fills in the defaults, and refuses a request that the model cannot make."""
        resolved = self.card.resolve(request)
        check_prompts(resolved, self.card, self.text_encoder, self.tokenizer.count)
        return resolved

    def shortcuts(self, request: ResolvedRequest) -> Shortcuts:
        tokens = next(iter(self.transformers.values())).video_tokens(self.latent_shape(request))
        return Shortcuts.allowed(request, self.card.defaults.num_inference_steps, tokens)

    def latent_shape(self, request: ResolvedRequest) -> tuple[int, int, int, int, int]:
        frames, scale = (request.num_frames - 1) // self.vae.temporal_scale + 1, self.vae.spatial_scale
        return 1, self.vae.z_dim, frames, request.height // scale, request.width // scale
