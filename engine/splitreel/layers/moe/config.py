"""The `moe` entry of a SplitMoE checkpoint. Every key is required, so no reader ever guesses one."""

from typing import Annotated, Any, ClassVar, Final, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from splitreel.schema import Frozen

FORMAT: Final = 1
MAX_EXPERTS = 4096

Channels = tuple[NonNegativeInt, PositiveInt]  # half-open


class GroupConfig(Frozen):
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
    GATED: ClassVar[bool] = False  # experts are GELU with biases, or SwiGLU with none
    format: Literal[1]
    layers: tuple[NonNegativeInt, ...]
    score: Literal["sigmoid", "softmax"]
    cosine_scale: float | None
    normalize: bool
    route_scale: float
    shared_width: NonNegativeInt
    capacity_factor: PositiveFloat | None
    batch_priority: bool
    groups: Annotated[tuple[GroupConfig, ...], Field(min_length=1)]

    @model_validator(mode="before")
    @classmethod
    def _refuse_newer(cls, entry: Any) -> Any:
        """Comes first, since a newer format's unknown keys would hide the cause."""
        if isinstance(entry, dict) and isinstance(entry.get("format"), int) and entry["format"] > FORMAT:
            raise ValueError(f"format {entry['format']} is newer than the {FORMAT} that this release reads: upgrade")
        return entry

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if len({group.name for group in self.groups}) < len(self.groups):
            raise ValueError("two groups have the same name")
        return self

    @property
    def bands(self) -> tuple[int, int]:
        """Into how many equal runs a group's experts fall, and from how many of them a token may choose."""
        return 1, 1

    def check_fits(self, width: int, layers: int) -> None:
        if max(self.layers, default=0) >= layers:
            raise ValueError(f"moe.layers names layer {max(self.layers)}, and the model has 0 to {layers - 1}")
        for group in self.groups:
            if max(group.reads[1], group.writes[1]) > width:
                raise ValueError(f"the group {group.name} reads or writes past the model's {width} channels")


class GatedMoEConfig(MoEConfig):
    """LingBot's kind, which format 1 has no keys for."""

    GATED = True
    band_count: PositiveInt
    bands_kept: PositiveInt

    @property
    def bands(self) -> tuple[int, int]:
        return self.band_count, self.bands_kept

    @model_validator(mode="after")
    def _check_bands(self) -> Self:
        for group in self.groups if self.band_count > 1 else ():
            size, left = divmod(group.experts, self.band_count)
            if left or size < 2 or self.bands_kept > self.band_count or self.bands_kept * size < group.top_k:
                raise ValueError(
                    f"{self.bands_kept} of {self.band_count} bands cannot give top-{group.top_k} of {group.experts}"
                )
        return self
