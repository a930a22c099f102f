"""The two sizes at which a GPU group runs: the real one, and a toy one for a CPU, whose timings mean nothing."""

from typing import NamedTuple

from synthetic import LINGBOT_30B, WAN_1_3B, WAN_14B


def video(width, height, frames):
    return {"width": width, "height": height, "num_frames": frames}


def channels(wan):
    """The width of a Wan transformer of this configuration."""
    return wan["num_attention_heads"] * wan.get("attention_head_dim", 128)


class Scale(NamedTuple):
    toy: bool
    device: str
    repeats: int
    wan: dict
    small_wan: dict
    lingbot: dict
    vae: dict
    expert_width: int  # of `role-split`
    wan_480p: dict
    wan_720p: dict
    lingbot_480p: dict


NARROW_VAE = {"base_dim": 4, "num_res_blocks": 1}
TOY_WAN = {"num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 48, "text_dim": 8}

REAL = Scale(
    toy=False,
    device="cuda",
    repeats=3,
    wan=WAN_14B,
    small_wan=WAN_1_3B,
    lingbot=LINGBOT_30B,
    vae={},
    expert_width=1536,
    wan_480p=video(832, 480, 81),
    wan_720p=video(1280, 720, 81),
    lingbot_480p=video(832, 480, 121),
)
TOY = Scale(
    toy=True,
    device="cpu",
    repeats=1,
    wan=WAN_14B | TOY_WAN,
    small_wan=TOY_WAN | {"num_layers": 2},
    lingbot=LINGBOT_30B | {"hidden_size": 128, "num_attention_heads": 1, "num_experts": 16, "moe_intermediate_size": 8},
    vae=NARROW_VAE,
    expert_width=8,
    wan_480p=video(32, 32, 5),
    wan_720p=video(128, 128, 9),  # more than one block of sparse attention
    lingbot_480p=video(32, 32, 1),
)
