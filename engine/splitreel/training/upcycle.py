"""Turns a dense model into a sparse one, in which each expert starts as some of the dense layer's neurons."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from splitreel.analysis.clusters import centre_distances
from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.checkpoints.loader import Component
from splitreel.checkpoints.writing import copy_checkpoint, new_folder, refuse_existing, update_json, write_weights
from splitreel.errors import OptionError
from splitreel.layers.moe.config import GroupConfig, MoEConfig
from splitreel.options import EngineOptions
from splitreel.training.options import UpcycleOptions, chosen_transformers
from splitreel.training.recipes import SEMANTIC, sparse_config

NOISE = 0.01  # Noise of this share of a matrix's standard deviation lets experts with the same neurons diverge.
Tensors = Iterator[tuple[str, Tensor]]


class DenseNeurons(NamedTuple):
    """Holds a dense feed-forward layer, with a row for each of its F neurons."""

    up: Tensor  # [F, D]
    up_bias: Tensor
    down: Tensor  # [F, D]
    down_bias: Tensor

    def norms(self, reads: slice = slice(None), writes: slice = slice(None)) -> Tensor:
        """Gives each neuron's L2 norm, over its input and output weights in these channels."""
        return torch.hypot(self.up[:, reads].norm(dim=1), self.down[:, writes].norm(dim=1))


class UpcycledTransformer(NamedTuple):
    """Describes an upcycled transformer, and counts its parameters."""

    transformer: str
    moe: MoEConfig
    dense: int  # before upcycling
    total: int
    active: int  # for one token


def upcycle(dense: str, out: Path, options: UpcycleOptions) -> list[UpcycledTransformer]:
    refuse_existing(out)
    engine_options = EngineOptions(model=dense, revision=options.revision)
    checkpoint = Checkpoint.open(engine_options)
    names = list(checkpoint.transformers)
    configs = {}
    for name in chosen_transformers(names, options.transformer) if options.transformer else names[-1:]:
        config = checkpoint.trainable(name)
        if config.moe is not None:
            raise OptionError(f"the {name} of {dense} is sparse already")
        configs[name] = config, sparse_config(config, options)
    checkpoint.download_weights()

    upcycling = checkpoint.family.upcycling
    assert upcycling is not None  # `trainable` refuses a family that has none.
    generator, results = torch.Generator().manual_seed(options.seed), []
    with new_folder(out) as folder:
        copy_checkpoint(checkpoint, folder, rewritten=configs)
        for name, (config, moe) in configs.items():
            component = Component(checkpoint, name, torch.float32)
            write_weights(folder / name, _convert(component, upcycling.dense_keys, moe, generator))
            update_json(folder / name / "config.json", {"_class_name": upcycling.sparse_class, "moe": moe.model_dump()})
            update_json(folder / "model_index.json", {name: ["splitreel", upcycling.sparse_class]})
            with torch.device("meta"):
                sparse = checkpoint.family.build_transformer(config.model_copy(update={"moe": moe}), name)
            before, total = (sum(map(Tensor.numel, model.parameters())) for model in (component.module, sparse))
            results.append(UpcycledTransformer(name, moe, before, total, total - _idle_parameters(moe)))
    return results


def _idle_parameters(moe: MoEConfig) -> int:
    sizes = ((g.experts - g.top_k) * (g.width * (g.inputs + 1) + g.outputs * (g.width + 1)) for g in moe.groups)
    return len(moe.layers) * sum(sizes)


def _convert(component: Component, dense_keys: tuple[str, ...], moe: MoEConfig, generator: torch.Generator) -> Tensors:
    source = component.source
    prefixes = tuple(f"blocks.{layer}.ffn." for layer in moe.layers)
    for key in tqdm([key for key in component.weights if not key.startswith(prefixes)], "copying", disable=None):
        yield key, source.view(key).clone()
        source.release_pages(key)
    for prefix in tqdm(prefixes, "sparse layers", disable=None):
        up, up_bias, down, down_bias = (source.view(prefix + key).float() for key in dense_keys)
        dense = DenseNeurons(up, up_bias, down.T.contiguous(), down_bias)
        dtype = source.view(prefix + dense_keys[0]).dtype
        yield from _sparse_layer(prefix, dense, moe, dtype, generator)
        for key in dense_keys:
            source.release_pages(prefix + key)


def _sparse_layer(
    prefix: str, dense: DenseNeurons, moe: MoEConfig, dtype: torch.dtype, generator: torch.Generator
) -> Tensors:
    order = dense.norms().argsort(descending=True, stable=True)
    shared, others = order[: moe.shared_width], order[moe.shared_width :]
    if moe.shared_width:
        parts = dense.up[shared], dense.up_bias[shared], dense.down[shared].T, dense.down_bias
        for name, tensor in zip(("up.weight", "up.bias", "down.weight", "down.bias"), parts, strict=True):
            yield f"{prefix}shared.{name}", tensor.to(dtype, copy=True)

    taken = torch.zeros(len(order))  # This counts the experts that have each neuron so far.
    for group in moe.groups:
        pool = others if len(others) >= group.width else order
        neurons = _pick_neurons(dense, group, moe, pool, taken, generator)
        taken += torch.bincount(neurons.flatten(), minlength=len(order))
        # A top-k token's weights sum to one, so each expert stands for all of the neurons.
        gain = len(pool) / group.width if moe.recipe == "top-k" else 1
        noise = 0 if moe.recipe == "top-k" or group.name == SEMANTIC else NOISE
        key, reads, writes = f"{prefix}groups.{group.name}", slice(*group.reads), slice(*group.writes)
        bias = dense.down_bias[writes] * (0 if moe.shared_width else 1 / moe.route_scale)
        yield f"{key}.router.weight", torch.randn(group.experts, group.inputs, generator=generator) / group.inputs**0.5
        yield f"{key}.router.bias", torch.zeros(group.experts)
        yield f"{key}.up.weight", _stack(dense.up[:, reads], neurons, noise, dtype, generator)
        yield f"{key}.up.bias", dense.up_bias[neurons].to(dtype)
        down = gain * dense.down[:, writes]
        yield f"{key}.down.weight", _stack(down, neurons, noise, dtype, generator, transpose=True)
        yield f"{key}.down.bias", bias.repeat(group.experts, 1).to(dtype)


def _pick_neurons(
    dense: DenseNeurons, group: GroupConfig, moe: MoEConfig, pool: Tensor, taken: Tensor, generator: torch.Generator
) -> Tensor:
    """Picks each expert's neurons [E, W] from `pool`, and keeps them in the dense layer's order."""
    if moe.recipe == "channel-split":
        priority = dense.norms(slice(*group.reads), slice(*group.writes))[pool].expand(group.experts, -1)
    elif group.name == SEMANTIC:  # An expert takes its own cluster's neurons, nearest first, and then others.
        distances = centre_distances(torch.nn.functional.normalize(dense.up[pool]), group.experts, generator)
        # Unit vectors are at most 2 apart, so a bonus of 4 puts a cluster's own neurons before all others.
        priority = (4 * (distances == distances.amin(1, keepdim=True)) - distances).T
    else:  # An expert draws at random from the half of the neurons that the fewest experts have taken.
        least_taken = taken[pool] <= taken[pool].sort().values[max(group.width, len(pool) // 2) - 1]
        priority = torch.rand(group.experts, len(pool), generator=generator) + least_taken
    return pool[priority.topk(group.width).indices].sort().values


def _stack(
    rows: Tensor, neurons: Tensor, noise: float, dtype: torch.dtype, generator: torch.Generator, transpose: bool = False
) -> Tensor:
    """Stacks the experts' rows, with noise. It works on one expert at a time, so that only the result is large."""
    shape = neurons.shape[1], rows.shape[1]
    out, std = torch.empty(len(neurons), *(shape[::-1] if transpose else shape), dtype=dtype), noise * rows.std().item()
    for place, chosen in zip(out, neurons, strict=True):
        matrix = rows[chosen]
        if noise:
            matrix.add_(torch.randn(shape, generator=generator), alpha=std)
        place.copy_(matrix.T if transpose else matrix)
    return out
