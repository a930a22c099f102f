"""The options of `upcycle` and `train`. They need no torch, so that the command line starts at once."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from splitreel.errors import OptionError
from splitreel.layers.moe.config import Recipe
from splitreel.request import Count, Fps, Seed
from splitreel.schema import LISTED, Caseless, Frozen

Which = Literal["high", "low", "both"]
PerGroup = Annotated[tuple[NonNegativeInt, ...] | None, LISTED]


def chosen_transformers(names: list[str], which: Which | None) -> list[str]:
    if which in (None, "both"):
        return names
    if len(names) == 1:
        raise OptionError(f"--transformer {which} needs a model with two transformers; this has one")
    return [names[0] if which == "high" else names[1]]


def _text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("it is no text encoding that Python knows, such as gbk, shift_jis or cp1252") from None
    return name


class UpcycleOptions(Frozen):
    """Says which layers of a dense model become sparse, and with which experts."""

    recipe: Caseless[Recipe] = Field(description="channel-split, role-split or top-k.")
    transformer: Caseless[Which | None] = Field(default=None, description="Wan2.2's high, low or both. Unset: low.")
    layers: str | None = Field(
        default=None, description="From 0: 1,3 or 16-34:2 or all. Unset: every second, from 40% to 85% of the depth."
    )
    split_ratio: float | None = Field(default=None, gt=0, lt=1, description="Share of spatial channels. Unset: 0.5.")
    experts: PerGroup = Field(default=None, description="One number, or one a group: 20,80. 0 leaves a group out.")
    top_k: PerGroup = Field(default=None, description="Experts that a token takes. One number, or one a group.")
    expert_width: PositiveInt | None = Field(default=None, description="An expert's hidden neurons.")
    shared_width: NonNegativeInt | None = Field(default=None, description="The shared expert's width, or 0.")
    capacity_factor: NonNegativeFloat | None = Field(default=None, description="0 drops nothing. Unset: 2 for top-k.")
    seed: Seed = Field(default=0, description="Seeds the routers and the noise added to the experts.")
    revision: str | None = Field(default=None, description="A hub model's commit, tag or branch.")


class RouterOptions(Frozen):
    """Holds the settings whose defaults depend on the recipe. None takes the recipe's value, and 0 turns one off."""

    balance_weight: NonNegativeFloat | None = Field(default=None, description="Weight of the load-balancing loss.")
    z_weight: NonNegativeFloat | None = Field(default=None, description="Weight of the router z-loss.")
    load_weight: NonNegativeFloat | None = Field(default=None, description="Weight of the load variance loss.")
    align_weight: NonNegativeFloat | None = Field(default=None, description="Weight of the router-prototype KL.")
    pull_weight: NonNegativeFloat | None = Field(default=None, description="Pulls prototypes to the features.")
    push_weight: NonNegativeFloat | None = Field(default=None, description="Pushes prototypes from each other.")
    bias_rate: NonNegativeFloat | None = Field(default=None, description="Step size of the balancing bias.")
    router_noise: NonNegativeFloat | None = Field(default=None, description="Logit noise, in units of 1/experts.")
    router_warmup: NonNegativeInt | None = Field(default=None, description="Steps of uniform routing.")
    clip_norm: NonNegativeFloat | None = Field(default=None, description="The gradient's largest norm.")


class TrainOptions(RouterOptions):
    """Holds every setting of a training run."""

    push_margin: float = Field(default=0.2, ge=-1, le=1, description="The cosine below which prototypes are apart.")
    steps: Count = Field(default=1000, description="Optimiser steps for each transformer.")
    batch_size: Count = Field(default=8, description="Clips a step, over all processes.")
    micro_batch: Count | None = Field(
        default=None, description="Clips at once on a device. Unset: 8,192 tokens' worth."
    )
    learning_rate: PositiveFloat = Field(default=1e-4, description="AdamW's peak learning rate.")
    weight_decay: NonNegativeFloat = Field(default=0.01, description="AdamW's weight decay, on matrices only.")
    caption_dropout: float = Field(default=0.1, ge=0, le=1, description="The share of clips shown with no caption.")
    seed: Seed = Field(default=0, description="Seeds the order of the clips, and all noise.")
    teacher: str | None = Field(default=None, description="Learn this model's velocities, rather than the clips'.")
    moe_only: bool = Field(default=False, description="Train the sparse layers alone.")
    transformer: Caseless[Which | None] = Field(default=None, description="Wan2.2's high, low or both. Unset: both.")

    width: Count | None = Field(default=None, description="Clips are scaled and cropped to this. Unset: the card's.")
    height: Count | None = Field(default=None, description="The height to go with --width, in pixels.")
    num_frames: Count | None = Field(default=None, description="A longer clip is cut into windows of this length.")
    fps: Fps | None = Field(default=None, description="Clips are resampled to this rate.")
    encoding: Annotated[str, AfterValidator(_text_encoding)] | None = Field(
        default=None, description="Of captions that are not UTF-8 or UTF-16: gbk, shift_jis or cp1252, for example."
    )
    truncate_captions: bool = Field(default=False, description="Cut captions that are too long for the text encoder.")
    validation_clips: NonNegativeInt = Field(default=0, description="Clips held out, for a validation loss.")

    gradient_checkpointing: bool = Field(default=False, description="Save memory by computing each block twice.")
    shard: Caseless[Literal["auto", "always", "never"]] = Field(
        default="auto", description="FSDP over the processes. auto shards a model that does not fit a device."
    )
    save_every: Count = Field(default=200, description="Steps between saves of the state, and validations.")
    cache_dir: Path | None = Field(default=None, description="Holds encoded clips. Unset: the user's cache.")
    revision: str | None = Field(default=None, description="A hub model's commit, tag or branch.")
