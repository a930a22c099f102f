"""Defines the options that `Engine.load`, `generate` and `serve` share."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import ByteSize, Field, field_validator, model_validator

from splitreel.card import CardFile
from splitreel.schema import Caseless, Frozen

DTYPE_ALIASES = {"bf16": "bfloat16", "fp32": "float32"}


class Lora(Frozen):
    """A LoRA file to merge into the model. It can also be written as FILE[:STRENGTH][@high|@low]."""

    file: str = Field(min_length=1)
    strength: float = 1.0
    aim: Caseless[Literal["high", "low"] | None] = None

    @model_validator(mode="before")
    @classmethod
    def _read(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return {"file": str(given.absolute())} if isinstance(given, Path) else given
        strength, aim = r":([-+]?[0-9.,]+(?:e[-+]?[0-9]+)?)", "@(high|low)"
        match = re.fullmatch(rf"(.*?)(?:{strength}(?:{aim})?|{aim}(?:{strength})?)?", given.strip(), re.I | re.S)
        assert match is not None
        return {"file": match[1], "strength": match[2] or match[5] or 1, "aim": match[3] or match[4]}


class EngineOptions(Frozen):
    """Says which model to load and how to run it. These options hold for every video that an engine makes."""

    model: str = Field(default="demo", min_length=1, description="A folder or hub id in the diffusers layout, or demo.")
    revision: str | None = Field(default=None, description="A hub model's commit, tag or branch.")
    model_card: Path | CardFile | None = Field(
        default=None, description="A JSON file of defaults and limits, or lightx2v-4step or lingbot-dmd."
    )
    lora: tuple[Lora, ...] = Field(
        default=(), max_length=32, description="FILE[:STRENGTH][@high|@low], a path or on the hub. Repeatable."
    )
    devices: tuple[str, ...] = Field(
        default=("auto",), min_length=1, max_length=512, description="auto, cpu or cuda:N. Several share each video."
    )
    parallel: Caseless[Literal["auto", "experts", "sequence", "guidance"]] = Field(
        default="auto", description="How several devices share a video: experts, sequence or guidance."
    )
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        default="auto", description="float32 or bfloat16. auto is bfloat16 on CUDA."
    )
    quantize: Caseless[Literal["fp8"] | None] = Field(
        default=None, description="fp8 rounds the blocks' matrices and their inputs to 8 bits, which changes the video."
    )
    kernels: Caseless[Literal["auto", "triton", "torch"]] = Field(
        default="auto", description="triton or torch. auto is triton on CUDA."
    )

    memory_budget: ByteSize | None = Field(
        default=None, gt=0, description="The most memory to use on a device, such as 24GiB. Unset: what is free."
    )
    vae_strips: bool | None = Field(
        default=None,
        description="Decode in strips if whole frames do not fit, which changes pixels. Unset: with --memory-budget.",
    )

    @property
    def allows_strips(self) -> bool:
        return self.memory_budget is not None if self.vae_strips is None else self.vae_strips

    def dtype_on(self, device_type: str) -> str:
        return self.dtype if self.dtype != "auto" else "bfloat16" if device_type == "cuda" else "float32"

    @field_validator("memory_budget", mode="before")
    @classmethod
    def _read_budget(cls, budget: Any) -> Any:
        """pydantic alone would read `1,5GiB` as one byte."""
        if isinstance(budget, str) and not re.fullmatch(r"\s*[0-9]*\.?[0-9]+\s*([kmgt]i?b|b)?\s*", budget, re.I):
            raise ValueError(f"{budget!a} is not a size such as 24GiB, 500MB or a number of bytes")
        return budget

    @field_validator("lora", mode="before")
    @classmethod
    def _read_loras(cls, loras: Any) -> Any:
        """One string, as from the environment, may list several."""
        if isinstance(loras, str):
            return list(filter(None, re.split(r"\s*,(?![0-9]+(?:$|[@,]))\s*", loras)))
        return [loras] if isinstance(loras, Path) else loras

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
        if len({name.partition(":")[0] for name in names}) > 1:
            raise ValueError("the devices must be of one kind: all cpu, or all cuda:N")
        return names

    @field_validator("dtype", mode="before")
    @classmethod
    def _read_dtype(cls, dtype: Any) -> str:
        name = str(dtype).strip().lower().removeprefix("torch.")
        return DTYPE_ALIASES.get(name, name)
