"""The settings that each model's makers publish. A model is known by its shape, never by its name."""

import json
from pathlib import Path
from typing import NamedTuple

from splitreel.models.config import WanConfig
from splitreel.request import VideoSettings


class Shape(NamedTuple):
    width: int
    ffn_width: int
    heads: int
    layers: int
    transformers: int


FAMILY = VideoSettings(
    negative_prompt=json.loads(Path(__file__).with_name("model_prompts.json").read_bytes())["wan"]["negative_prompt"],
    width=832,
    height=480,
    num_frames=81,
    fps=16,
    num_inference_steps=50,
    guidance_scale=5,
    sampler="unipc",
    expert_budget=1,
    preset="exact",
    truncate_prompt=False,
)

MODELS = {
    Shape(1536, 8960, 12, 30, 1): ("Wan2.1 T2V 1.3B", VideoSettings(guidance_scale=6, flow_shift=8)),
    Shape(5120, 13824, 40, 40, 1): ("Wan2.1 T2V 14B", VideoSettings(width=1280, height=720, flow_shift=5)),
    Shape(3072, 14336, 24, 30, 1): (
        "Wan2.2 TI2V 5B",
        VideoSettings(width=1280, height=704, num_frames=121, fps=24, flow_shift=5),
    ),
    Shape(5120, 13824, 40, 40, 2): (
        "Wan2.2 T2V A14B",
        VideoSettings(
            width=1280, height=720, num_inference_steps=40, guidance_scale=4, guidance_scale_2=3, flow_shift=12
        ),
    ),
}


def makers_settings(config: WanConfig, transformers: int, scheduler_shift: float) -> tuple[str, VideoSettings]:
    """The defaults for a model, and where they come from."""
    shape = Shape(config.width, config.ffn_dim, config.num_attention_heads, config.num_layers, transformers)
    name, settings = MODELS.get(shape, ("the Wan family", VideoSettings(flow_shift=scheduler_shift)))
    return f"the settings of {name}", FAMILY.overlaid(settings)
