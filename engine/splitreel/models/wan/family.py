"""Describes Wan as a `Family`."""

from typing import TYPE_CHECKING

from splitreel.models.family import Family, ModelFacts, Upcycling
from splitreel.models.wan.config import PROMPTS, SPARSE_CLASS, Umt5Config, WanConfig
from splitreel.request import VideoSettings

if TYPE_CHECKING:
    from torch import nn

SETTINGS = VideoSettings(
    negative_prompt=PROMPTS["negative_prompt"], num_frames=81, fps=16, num_inference_steps=50, guidance_scale=5
)
HD = VideoSettings(width=1280, height=720, flow_shift=5)
# By width, FFN width, heads, layers and the number of transformers.
PUBLISHED: dict[tuple[int, ...], tuple[str, VideoSettings]] = {
    (1536, 8960, 12, 30, 1): ("Wan2.1 T2V 1.3B", VideoSettings(guidance_scale=6, flow_shift=8)),
    (5120, 13824, 40, 40, 1): ("Wan2.1 T2V 14B", HD),
    (3072, 14336, 24, 30, 1): ("Wan2.2 TI2V 5B", HD.overlaid(VideoSettings(height=704, num_frames=121, fps=24))),
    (5120, 13824, 40, 40, 2): (
        "Wan2.2 T2V A14B",
        HD.overlaid(VideoSettings(num_inference_steps=40, guidance_scale=4, guidance_scale_2=3, flow_shift=12)),
    ),
}
FAST_WAN = VideoSettings(sampler="renoise", timesteps=(1000, 757, 522), guidance_scale=1)
# From a module's name in diffusers' layout to the one that Wan's makers, ComfyUI and Kohya use.
MAKERS_NAMES = (
    (r"attn1\.", "self_attn."),
    (r"attn2\.", "cross_attn."),
    (r"to_out\.0$", "o"),
    (r"to_([qkv])$", r"\1"),
    (r"ffn\.net\.(\d)(\.proj)?$", r"ffn.\1"),
    (r"norm2$", "norm3"),
    (r"^scale_shift_table$", "head.modulation"),
    (r"scale_shift_table$", "modulation"),
    (r"^proj_out$", "head.head"),
    (r"^condition_embedder\.(text|time)_embedder\.linear_1$", r"\1_embedding.0"),
    (r"^condition_embedder\.(text|time)_embedder\.linear_2$", r"\1_embedding.2"),
    (r"^condition_embedder\.time_proj$", "time_projection.1"),
)


class Wan(Family):
    """Wan 2.1 and 2.2, dense or sparse. The published models are told apart by their sizes, never by their names."""

    # A text-to-video model may have been saved by one of Wan's other pipelines, and WanPipeline loads it all the same.
    pipeline_classes = ("WanPipeline", "WanDMDPipeline", "WanVideoToVideoPipeline", "WanImageToVideoPipeline")
    transformer_config, text_encoder_config = WanConfig, Umt5Config
    lora_names = MAKERS_NAMES
    upcycling = Upcycling(SPARSE_CLASS, ("net.0.proj.weight", "net.0.proj.bias", "net.2.weight", "net.2.bias"))
    diffusers_pipeline = "WanPipeline"

    def build_transformer(self, config: WanConfig, name: str) -> "nn.Module":
        from splitreel.models.wan.transformer import WanTransformer

        return WanTransformer(config, name)

    def build_text_encoder(self, config: Umt5Config) -> "nn.Module":
        from splitreel.models.wan.umt5 import Umt5Encoder

        return Umt5Encoder(config)

    def published_settings(self, model: ModelFacts) -> tuple[str, VideoSettings]:
        config = model.transformers[0]
        sizes = config.width, config.ffn_dim, config.num_attention_heads, config.num_layers, len(model.transformers)
        name, own = PUBLISHED.get(sizes, ("the Wan family", VideoSettings()))
        return name, SETTINGS.overlaid(own)

    def distilled_settings(self, model: ModelFacts) -> VideoSettings | None:
        return FAST_WAN if model.pipeline_class == "WanDMDPipeline" else None
