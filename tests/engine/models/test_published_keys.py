"""Our modules hold exactly the tensors of the published checkpoints.

DiffSynth-Studio recognises a checkpoint by an MD5 of its keys and shapes. The digests here are the ones that it lists.
"""

import hashlib
import re

import pytest
import torch

from splitreel.checkpoints.weights import stored_key
from splitreel.models.lingbot.config import LingBotConfig
from splitreel.models.lingbot.family import LingBot
from splitreel.models.wan.config import WanConfig
from splitreel.models.wan.family import MAKERS_NAMES, Wan
from synthetic import LINGBOT_30B, WAN_1_3B, WAN_5B, WAN_14B


def name_by_wans_makers(key):
    module, parameter = re.fullmatch(r"(.+?)(\.weight|\.bias|)", key).groups()
    for ours, theirs in MAKERS_NAMES:
        module = re.sub(ours, theirs, module)
    return module + parameter


@pytest.mark.parametrize(
    ("config", "digest"),
    [
        pytest.param(WanConfig(**WAN_1_3B), "9269f8db9040a9d860eaca435be61814", id="Wan2.1 T2V 1.3B"),
        pytest.param(WanConfig(**WAN_14B), "aafcfd9672c3a2456dc46e1cb6e52c70", id="Wan2.1 T2V 14B"),
        pytest.param(WanConfig(**WAN_5B), "1f5ab7703c6fc803fdded85ff040c316", id="Wan2.2 TI2V 5B"),
        pytest.param(LingBotConfig(**LINGBOT_30B), "65b83aa625cd362ff5ff3409fb367a6f", id="LingBot-Video 30B"),
    ],
)
def test_the_keys_and_shapes_are_the_published_ones(config, digest):
    with torch.device("meta"):
        model = (LingBot() if isinstance(config, LingBotConfig) else Wan()).build_transformer(config, "transformer")
    entries = []
    for key, parameter in model.named_parameters():
        name = name_by_wans_makers(key) if isinstance(config, WanConfig) else stored_key(model, key)
        entries += [name, f"{name}:{'_'.join(map(str, parameter.shape))}"]
    assert hashlib.md5(",".join(sorted(entries)).encode()).hexdigest() == digest
