"""Describes LingBot-Video as a `Family`."""

from typing import TYPE_CHECKING

from splitreel.models.family import DMD_SETTINGS, Family, ModelFacts
from splitreel.models.lingbot.caption import Caption
from splitreel.models.lingbot.config import PROMPTS, LingBotConfig, QwenConfig
from splitreel.request import VideoSettings

if TYPE_CHECKING:
    from torch import nn

BASE_ID, DISTILLED_ID = "robbyant/lingbot-video-moe-30b-a3b", "robbyant/lingbot-video-moe-dmd-30b-a3b"


class LingBot(Family):
    """LingBot-Video. The distilled model has the base model's configuration, so only its hub id tells them apart."""

    pipeline_classes = ("LingBotVideoPipeline",)
    transformer_config, text_encoder_config = LingBotConfig, QwenConfig
    prompt_schema = Caption

    def build_transformer(self, config: LingBotConfig, name: str) -> "nn.Module":
        from splitreel.models.lingbot.transformer import LingBotTransformer

        return LingBotTransformer(config, name)

    def build_text_encoder(self, config: QwenConfig) -> "nn.Module":
        from splitreel.models.lingbot.qwen import QwenEncoder

        return QwenEncoder(config.text_config.model_dump())

    def published_settings(self, model: ModelFacts) -> tuple[str, VideoSettings]:
        settings = VideoSettings(num_frames=121, fps=24, num_inference_steps=40, guidance_scale=3, flow_shift=3)
        return "LingBot-Video", settings.overlaid(VideoSettings(negative_prompt=PROMPTS["negative_prompt"]))

    def distilled_settings(self, model: ModelFacts) -> VideoSettings | None:
        return DMD_SETTINGS if model.hub_id == DISTILLED_ID else None

    def ambiguity(self, model: ModelFacts) -> str | None:
        if model.transformers[0].moe is None or model.scheduler.distilled or model.hub_id in (BASE_ID, DISTILLED_ID):
            return None
        return (
            "is taken for LingBot-Video's base model, which needs 40 guided steps. The distilled model has the same "
            "configuration: if this is that one, add --model-card lingbot-dmd"
        )
