"""The settings that each model's makers publish.

A model is known by its configuration. Only LingBot-Video's distilled model, which has its base model's, is known by its
hub id.
"""

from pathlib import Path
from typing import NamedTuple

from splitreel.card import CardFile
from splitreel.models.config import MODEL_PROMPTS, PipelineConfig, SchedulerConfig, TextEncoderConfig, TransformerConfig
from splitreel.models.lingbot_config import LingBotConfig, QwenConfig
from splitreel.models.wan_config import Umt5Config, WanConfig
from splitreel.request import VideoSettings
from splitreel.schema import read_json

SHIPPED_CARDS = Path(__file__).with_name("cards")
LINGBOT_BASE_ID, LINGBOT_DISTILLED_ID = "robbyant/lingbot-video-moe-30b-a3b", "robbyant/lingbot-video-moe-dmd-30b-a3b"


class Family(NamedTuple):
    name: str
    transformer: type[TransformerConfig]
    text_encoder: type[TextEncoderConfig]
    settings: VideoSettings


class Shape(NamedTuple):
    width: int
    ffn_width: int
    heads: int
    layers: int
    transformers: int


COMMON = VideoSettings(width=832, height=480, expert_budget=1, preset="exact", truncate_prompt=False)
WAN = Family(
    "the Wan family",
    WanConfig,
    Umt5Config,
    VideoSettings(
        negative_prompt=MODEL_PROMPTS["wan"]["negative_prompt"],
        num_frames=81,
        fps=16,
        num_inference_steps=50,
        guidance_scale=5,
    ),
)
LINGBOT = Family(
    "LingBot-Video",
    LingBotConfig,
    QwenConfig,
    VideoSettings(
        negative_prompt=MODEL_PROMPTS["lingbot"]["negative_prompt"],
        num_frames=121,
        fps=24,
        num_inference_steps=40,
        guidance_scale=3,
        flow_shift=3,
    ),
)
FAMILIES = dict.fromkeys(PipelineConfig.CLASSES, WAN) | {"LingBotVideoPipeline": LINGBOT}

WAN_MODELS = {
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
DMD = read_json(SHIPPED_CARDS / "lingbot-dmd.json", CardFile).defaults
FAST_WAN = VideoSettings(sampler="renoise", timesteps=(1000, 757, 522), guidance_scale=1)


def makers_settings(
    pipeline: PipelineConfig, transformers: list[TransformerConfig], scheduler: SchedulerConfig, hub_id: str | None
) -> tuple[str, VideoSettings]:
    """The defaults for a model, and where they come from."""
    family, config = FAMILIES[pipeline.class_name], transformers[0]
    shape = Shape(config.width, config.ffn_dim, config.num_attention_heads, config.num_layers, len(transformers))
    name, own = (WAN_MODELS if family is WAN else {}).get(shape, (family.name, VideoSettings()))
    saved = VideoSettings(sampler=scheduler.sampler, flow_shift=scheduler.saved_shift)
    settings = COMMON.overlaid(saved).overlaid(family.settings).overlaid(own)
    if scheduler.sampler == "scheduler":  # the makers' shift is for UniPC, and another class was somebody's choice
        name, settings = f"{name} with its {scheduler.class_name}", settings.overlaid(saved)
    if scheduler.distilled or (hub_id or "").lower() == LINGBOT_DISTILLED_ID:
        name, settings = f"{name}, distilled", settings.overlaid(DMD)
    elif pipeline.class_name == "WanDMDPipeline":
        name, settings = f"{name}, distilled", settings.overlaid(FAST_WAN)
    return f"the settings of {name}", settings


def may_be_distilled(config: TransformerConfig, scheduler: SchedulerConfig, hub_id: str | None) -> bool:
    """Whether nothing tells LingBot-Video's sparse base model from the distilled one."""
    known = scheduler.distilled or (hub_id or "").lower() in (LINGBOT_BASE_ID, LINGBOT_DISTILLED_ID)
    return isinstance(config, LingBotConfig) and config.moe is not None and not known
