"""Assembles one rank's networks, and hands the weights that may stream to the expert cache."""

from dataclasses import dataclass

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.checkpoints.loader import Component
from splitreel.checkpoints.weights import WeightSource
from splitreel.device.target import Target
from splitreel.models.text_encoder import TextEncoder
from splitreel.models.transformer import Transformer
from splitreel.models.vae.decoder import VaeDecoder
from splitreel.offload.cache import ExpertCache
from splitreel.planning.planner import Planner
from splitreel_kernels.reference import TORCH


@dataclass(frozen=True)
class Networks:
    """Holds one rank's loaded networks, the cache that streams their weights, and the files that they read."""

    text: TextEncoder | None  # only the leader has one
    transformers: dict[str, Transformer]
    vae: VaeDecoder
    cache: ExpertCache
    sources: list[WeightSource]


def load_networks(checkpoint: Checkpoint, target: Target, planner: Planner) -> Networks:
    """Loads what is always resident. The units' weights stay in their files until the cache is arranged."""
    # With torch's kernels on a CPU, fusing saves no time, and would copy weights that can stay in their file.
    fuse = target.device.type == "cuda" or target.kernels is not TORCH
    names = [name for name in checkpoint.components if planner.rank == 0 or name != "text_encoder"]
    components = {name: Component(checkpoint, name, target.dtype, fuse) for name in names}
    text = components["text_encoder"].text_encoder(target.device) if planner.rank == 0 else None
    for name, experts in planner.local_experts.items():
        components[name].keep_experts(experts)
    if checkpoint.fp8:
        for unit in filter(lambda unit: unit.every_step, planner.units):
            components[unit.component].round_to_fp8(unit.parts, target)
    cache = ExpertCache.attach(components, planner.units, target.device)
    for component in components.values():
        component.load(target.device)
    transformers = {name: components[name].module for name in checkpoint.transformers}
    return Networks(text, transformers, components["vae"].module, cache, [each.source for each in components.values()])
