"""Building a checkpoint's networks on the meta device, checking their files, and giving them their weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import nn

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.checkpoints.weights import WeightSource, tied_keys
from splitreel.errors import CheckpointError
from splitreel.models.text import TextEncoder, build_umt5
from splitreel.models.vae import VaeDecoder
from splitreel.models.wan import WanTransformer
from splitreel.placement.fusion import fuse_projections
from splitreel.placement.target import Target

M = TypeVar("M", bound=nn.Module)
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Networks:
    text: TextEncoder
    transformers: list[WanTransformer]
    vae: VaeDecoder


def load_networks(checkpoint: Checkpoint, target: Target) -> Networks:
    """Every file is checked before any is loaded, so a broken checkpoint fails in seconds."""
    pending: list[tuple[nn.Module, WeightSource]] = []

    def build(component: str, make: Callable[[], M]) -> M:
        source = WeightSource(checkpoint.weight_files(component))
        try:
            with torch.device("meta"):
                module = make()
        except (AssertionError, LookupError, TypeError, ValueError) as error:
            raise CheckpointError(f"{source.folder}/config.json does not describe a model: {error!r}") from error
        source.check(module, getattr(module, "UNUSED", ()))
        pending.append((module, source))
        return module

    networks = Networks(
        TextEncoder(build("text_encoder", partial(build_umt5, checkpoint.text_encoder)), checkpoint.tokenizer.parent),
        [build(name, partial(WanTransformer, config, name)) for name, config in checkpoint.transformers.items()],
        build("vae", partial(VaeDecoder, checkpoint.vae)),
    )
    while pending:  # popped, so that each source's mapping is released as soon as it has been read
        fill(*pending.pop(), target)
    return networks


def fill(module: nn.Module, source: WeightSource, target: Target) -> None:
    """Read, fuse and cast, a tensor at a time, straight into its place on the device."""
    fused = fuse_projections(module)
    float32 = set(getattr(module, "FLOAT32", ()))
    state: dict[str, nn.Parameter] = {}
    for parameter, keys in tied_keys(module):
        parts = fused.get(keys[0]) or [next(key for key in keys if key in source)]
        dtype = torch.float32 if float32 & set(keys[0].split(".")) else target.dtype
        layout = CHANNELS_LAST.get(parameter.dim()) if isinstance(module, VaeDecoder) else None
        tensor = torch.empty(parameter.shape, dtype=dtype, device=target.device, memory_format=layout)
        for place, part in zip(tensor.chunk(len(parts)), parts, strict=True):
            place.copy_(source.read(part))
        state |= dict.fromkeys(keys, nn.Parameter(tensor, requires_grad=False))
    module.load_state_dict(state, assign=True)
    module.to(target.device).eval().requires_grad_(False)
