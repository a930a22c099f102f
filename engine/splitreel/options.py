"""How a model is run: the options that `Engine.load`, `generate` and `serve` share."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from splitreel.schema import Caseless, Frozen

DTYPE_ALIASES = {"bf16": "bfloat16", "fp32": "float32"}


class EngineOptions(Frozen):
    model: Annotated[str, Field(min_length=1, description="A folder or hub id in the diffusers layout, or 'demo'.")] = (
        "demo"
    )
    revision: Annotated[str | None, Field(description="A hub model's commit, tag or branch.")] = None
    model_card: Annotated[Path | None, Field(description="A JSON file that overrides defaults and limits.")] = None
    devices: Annotated[tuple[str, ...], Field(min_length=1, description="auto, cpu or cuda:N.")] = ("auto",)
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16"], Field(description="auto is bfloat16 on CUDA and float32 on a CPU.")
    ] = "auto"
    kernels: Annotated[
        Caseless[Literal["auto", "triton", "torch"]], Field(description="auto is triton on CUDA and torch on a CPU.")
    ] = "auto"

    @field_validator("model", mode="before")
    @classmethod
    def _read_model(cls, model: Any) -> Any:
        return str(model.absolute()) if isinstance(model, Path) else model

    @field_validator("devices", mode="before")
    @classmethod
    def _read_devices(cls, devices: Any) -> tuple[str, ...]:
        listed = devices if isinstance(devices, list | tuple) else [devices]
        names = tuple(re.findall(r"[^,;\s]+", ",".join(map(str, listed)).lower()))
        for name in names:
            if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", name):
                raise ValueError(f"{name!a} is not auto, cpu or cuda:N")
        return names

    @field_validator("dtype", mode="before")
    @classmethod
    def _read_dtype(cls, dtype: Any) -> str:
        name = str(dtype).strip().lower().removeprefix("torch.")
        return DTYPE_ALIASES.get(name, name)
