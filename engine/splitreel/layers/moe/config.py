"""The `moe` entry of a SplitMoE checkpoint. Every key is required, so that a reader never has to guess one."""

from typing import Annotated, Any, ClassVar, Final, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationInfo, field_validator, model_validator

from splitreel.schema import Frozen

FORMAT: Final = 2
MAX_EXPERTS = 4096
_NOT_STORED = object()  # This stands for the recipe of a format 1 entry, until the router's keys have been read.

Channels = tuple[NonNegativeInt, PositiveInt]  # a half-open range
Recipe = Literal["channel-split", "role-split", "top-k"]


class GroupConfig(Frozen):
    """Describes a set of experts that share a router, and the channels that they read and write."""

    name: Annotated[str, Field(pattern=r"^[\w-]{1,64}$")]
    experts: Annotated[int, Field(ge=1, le=MAX_EXPERTS)]
    top_k: PositiveInt
    width: PositiveInt
    reads: Channels
    writes: Channels

    @property
    def inputs(self) -> int:
        return self.reads[1] - self.reads[0]

    @property
    def outputs(self) -> int:
        return self.writes[1] - self.writes[0]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.top_k > self.experts:
            raise ValueError(f"top_k {self.top_k} is more than the {self.experts} experts")
        if self.reads[0] >= self.reads[1] or self.writes[0] >= self.writes[1]:
            raise ValueError("reads and writes must each be [start, end), with the start below the end")
        return self


class MoEConfig(Frozen):
    """Describes a transformer's sparse layers. An entry of format 1 is converted to format 2 as it is read."""

    GATED: ClassVar[bool] = False  # Gated experts are SwiGLU with no biases, and the others are GELU with biases.
    format: Literal[2]
    layers: tuple[NonNegativeInt, ...]
    score: Literal["sigmoid", "softmax"]
    cosine_scale: float | None
    normalize: bool
    route_scale: float
    shared_width: NonNegativeInt
    capacity_factor: PositiveFloat | None
    batch_priority: bool
    groups: Annotated[tuple[GroupConfig, ...], Field(min_length=1)]
    recipe: Recipe | None  # It decides how the routers are trained, and has no effect on inference.

    @model_validator(mode="before")
    @classmethod
    def _read_format(cls, entry: Any) -> Any:
        """Runs before the keys are checked, since errors about a newer format's keys would hide the cause."""
        stated = entry.get("format") if isinstance(entry, dict) else None
        if isinstance(stated, int) and stated > FORMAT:
            raise ValueError(f"format {stated} is newer than the {FORMAT} that this release reads: upgrade")
        if stated != 1:
            return entry
        if "recipe" in entry:
            raise ValueError("format 1 has no recipe key: remove it, or set format to 2")
        return entry | {"format": FORMAT, "recipe": _NOT_STORED}

    @field_validator("recipe", mode="before")
    @classmethod
    def _infer_format_1_recipe(cls, recipe: Any, info: ValidationInfo) -> Any:
        """Format 1 does not name its recipe, but each of the three has a different router."""
        if recipe is not _NOT_STORED:
            return recipe
        if info.data.get("score") == "sigmoid":
            return "role-split"
        return "top-k" if info.data.get("normalize") else "channel-split"

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if len({group.name for group in self.groups}) < len(self.groups):
            raise ValueError("two groups have the same name")
        return self

    @property
    def bands(self) -> tuple[int, int]:
        """Gives the number of equal bands that a group's experts form, and how many of them a token may choose from."""
        return 1, 1

    def check_fits(self, width: int, layers: int) -> None:
        if max(self.layers, default=0) >= layers:
            raise ValueError(f"moe.layers names layer {max(self.layers)}, and the model has 0 to {layers - 1}")
        for group in self.groups:
            if max(group.reads[1], group.writes[1]) > width:
                raise ValueError(f"the group {group.name} reads or writes past the model's {width} channels")


class GatedMoEConfig(MoEConfig):
    """Describes gated experts with DeepSeek's group-limited routing. A SplitMoE entry has no keys for these."""

    GATED = True
    recipe: Recipe | None = None
    band_count: PositiveInt
    bands_kept: PositiveInt

    @property
    def bands(self) -> tuple[int, int]:
        return self.band_count, self.bands_kept

    @model_validator(mode="after")
    def _check_bands(self) -> Self:
        if self.band_count == 1:
            return self
        for group in self.groups:
            size, left = divmod(group.experts, self.band_count)
            if left or size < 2 or self.bands_kept > self.band_count or self.bands_kept * size < group.top_k:
                raise ValueError(
                    f"{self.bands_kept} of {self.band_count} bands cannot give top-{group.top_k} of {group.experts}"
                )
        return self
