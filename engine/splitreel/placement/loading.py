"""Building a checkpoint's networks on the meta device, checking their files, and handing their weights to the cache."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.checkpoints.weights import WeightSource, stored_key, tied_keys
from splitreel.errors import CheckpointError
from splitreel.models.layers import Transformer
from splitreel.models.text import TextEncoder
from splitreel.models.vae import VaeDecoder
from splitreel.moe.layer import ExpertGroup
from splitreel.placement.banks import Bank, ExpertBank, MappedBank, Weight
from splitreel.placement.cache import WeightCache
from splitreel.placement.fp8 import round_to_fp8
from splitreel.placement.fusion import fuse_projections
from splitreel.placement.inventory import Unit
from splitreel.placement.planner import Planner
from splitreel.placement.target import Target
from splitreel.placement.transport import CpuTransport, CudaTransport
from splitreel_kernels.twins import TORCH

M = TypeVar("M", bound=nn.Module)
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Networks:
    encoder: TextEncoder | None  # the first rank's alone
    transformers: dict[str, Transformer]
    vae: VaeDecoder
    cache: WeightCache
    sources: list[WeightSource]

    @property
    def text(self) -> TextEncoder:
        assert self.encoder is not None
        return self.encoder


def load_networks(checkpoint: Checkpoint, target: Target, planner: Planner) -> Networks:
    """Loads what is always resident. The units' weights stay in their files until the cache is arranged."""
    components = nn.ModuleDict()
    weights: dict[str, Weight] = {}
    sources: list[WeightSource] = []

    def build(component: str, make: Callable[[], M]) -> M:
        sources.append(source := WeightSource(checkpoint, component))
        try:
            with torch.device("meta"):
                components[component] = module = make().eval()
        except (AssertionError, LookupError, TypeError, ValueError) as error:
            raise CheckpointError(f"{source.folder}/config.json does not describe a model: {error!r}") from error
        source.check(module)
        weights.update((f"{component}.{key}", weight) for key, weight in _weights_of(module, source, target).items())
        return module

    text = None
    if planner.rank == 0:
        encoder = build("text_encoder", checkpoint.text_encoder.build)
        vocabulary = weights.pop(f"text_encoder.{checkpoint.text_encoder.VOCABULARY}")

        def embed(ids: list[int]) -> Tensor:
            return vocabulary.source.view(*vocabulary.keys)[ids].to(target.device, target.dtype)

        text = TextEncoder(checkpoint.text_encoder, encoder, embed, checkpoint.tokenizer.parent)
    transformers = {name: build(name, partial(c.build, name)) for name, c in checkpoint.transformers.items()}
    vae = build("vae", partial(VaeDecoder, checkpoint.vae))
    for name, held in planner.held.items():
        _keep_experts(transformers[name], name, held, weights)
    if checkpoint.fp8:
        round_to_fp8([unit for unit in planner.units if unit.every_step], components, weights, target)
    cache = _attach_cache(components, planner.units, weights, target.device)
    for weight in weights.values():
        weight.bind(weight.read_into(weight.allocate(target.device)))
    return Networks(text, transformers, vae, cache, sources)


def _weights_of(module: nn.Module, source: WeightSource, target: Target) -> dict[str, Weight]:
    """Fuses the module, and says how each of its parameters is made: read, concatenated and cast."""
    # With torch's kernels on a CPU, fusing saves no time, and would copy weights that can stay in their file.
    fused = {} if target.device.type == "cpu" and target.kernels is TORCH else fuse_projections(module)
    float32 = set(getattr(module, "FLOAT32", ()))
    weights = {}
    for parameter, keys in tied_keys(module):
        path, _, name = keys[0].rpartition(".")
        dtype = torch.float32 if float32 & set(keys[0].split(".")) else target.dtype
        layout = CHANNELS_LAST.get(parameter.dim()) if isinstance(module, VaeDecoder) else None
        template = torch.empty(parameter.shape, dtype=dtype, device="meta", memory_format=layout)
        stored = fused.get(keys[0]) or [next(filter(source.__contains__, (stored_key(module, key) for key in keys)))]
        weights[keys[0]] = Weight(module.get_submodule(path), name, template, source, stored)
    return weights


def _keep_experts(model: nn.Module, name: str, held: dict[str, range], weights: dict[str, Weight]) -> None:
    """Narrows `weights` to this rank's experts. The others are never read."""
    for path, group in model.named_modules(prefix=name):
        if isinstance(group, ExpertGroup):
            group.held = some = held[group.config.name]
            for key in (key for key, _ in group.named_parameters(path) if ".router." not in key):
                if (weight := weights.pop(key)) and some:
                    weights[key] = weight._replace(
                        template=weight.template[: len(some)], rows=slice(some.start, some.stop)
                    )


def _attach_cache(
    components: nn.Module, units: list[Unit], weights: dict[str, Weight], device: torch.device
) -> WeightCache:
    """Takes the units' weights out of `weights`."""
    kinds: dict[str, dict[Unit, list[Weight]]] = defaultdict(dict)
    for unit in units:
        keys = [key for part in unit.parts for key, _ in components.get_submodule(part).named_parameters(part)]
        kinds[unit.kind][unit] = [weights.pop(key) for key in keys]
    banks: dict[str, Bank] = {}
    for kind, members in kinds.items():
        groups = {unit: components.get_submodule(unit.parts[0].rpartition(".")[0]) for unit in members if unit.experts}
        if device.type == "cpu" and all(weight.usable_as_stored for some in members.values() for weight in some):
            banks[kind] = MappedBank(members)
            for unit, group in groups.items():
                group.slots = torch.arange(unit.experts, dtype=torch.int32)
        else:
            banks[kind] = ExpertBank(members, groups, device) if groups else Bank(members, device)

    calls = [tuple(call) for _, call in itertools.groupby(units, lambda unit: unit.module)]
    cache = WeightCache(banks, calls, CudaTransport(device) if device.type == "cuda" else CpuTransport())
    for first, *_ in calls:
        components.get_submodule(first.module).register_forward_pre_hook(partial(cache.enter, first.module))
    return cache
