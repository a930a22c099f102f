"""Dense to sparse: each expert starts as some of the dense layer's neurons."""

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
from splitreel.training.options import Recipe, UpcycleOptions, chosen_transformers
from splitreel.training.recipes import SEMANTIC, sparse_config

NOISE = 0.01  # of a matrix's own spread: enough that experts with the same neurons part ways
Tensors = Iterator[tuple[str, Tensor]]


class Dense(NamedTuple):
    up: Tensor  # [F, D]
    up_bias: Tensor
    down: Tensor  # [F, D] too: a row for each neuron
    down_bias: Tensor

    def strength(self, reads: slice = slice(None), writes: slice = slice(None)) -> Tensor:
        """Each neuron's L2 norm, over its weights in and out."""
        return torch.hypot(self.up[:, reads].norm(dim=1), self.down[:, writes].norm(dim=1))


class Converted(NamedTuple):
    transformer: str
    moe: MoEConfig
    dense: int  # parameters
    total: int
    active: int  # for one token


def upcycle(dense: str, out: Path, options: UpcycleOptions) -> list[Converted]:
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
    assert upcycling is not None  # or `trainable` would have refused
    generator, results = torch.Generator().manual_seed(options.seed), []
    with new_folder(out) as folder:
        copy_checkpoint(checkpoint, folder, rewritten=configs)
        for name, (config, moe) in configs.items():
            component = Component(checkpoint, name, torch.float32)
            write_weights(folder / name, _convert(component, upcycling.dense_keys, moe, options.recipe, generator))
            update_json(folder / name / "config.json", {"_class_name": upcycling.sparse_class, "moe": moe.model_dump()})
            update_json(folder / "model_index.json", {name: ["splitreel", upcycling.sparse_class]})
            with torch.device("meta"):
                sparse = checkpoint.family.build_transformer(config.model_copy(update={"moe": moe}), name)
            before, total = (sum(map(Tensor.numel, model.parameters())) for model in (component.module, sparse))
            results.append(Converted(name, moe, before, total, total - _idle_parameters(moe)))
    return results


def _idle_parameters(moe: MoEConfig) -> int:
    sizes = ((g.experts - g.top_k) * (g.width * (g.inputs + 1) + g.outputs * (g.width + 1)) for g in moe.groups)
    return len(moe.layers) * sum(sizes)


def _convert(
    component: Component, dense_keys: tuple[str, ...], moe: MoEConfig, recipe: Recipe, generator: torch.Generator
) -> Tensors:
    source = component.source
    prefixes = tuple(f"blocks.{layer}.ffn." for layer in moe.layers)
    for key in tqdm([key for key in component.weights if not key.startswith(prefixes)], "copying", disable=None):
        yield key, source.view(key).clone()
        source.release_pages(key)
    for prefix in tqdm(prefixes, "sparse layers", disable=None):
        up, up_bias, down, down_bias = (source.view(prefix + key).float() for key in dense_keys)
        dense, dtype = Dense(up, up_bias, down.T.contiguous(), down_bias), source.view(prefix + dense_keys[0]).dtype
        yield from sparse_layer(prefix, dense, moe, recipe, dtype, generator)
        for key in dense_keys:
            source.release_pages(prefix + key)


def sparse_layer(
    prefix: str, dense: Dense, moe: MoEConfig, recipe: Recipe, dtype: torch.dtype, generator: torch.Generator
) -> Tensors:
    order = dense.strength().argsort(descending=True, stable=True)
    shared, others = order[: moe.shared_width], order[moe.shared_width :]
    if moe.shared_width:
        parts = dense.up[shared], dense.up_bias[shared], dense.down[shared].T, dense.down_bias
        for name, tensor in zip(("up.weight", "up.bias", "down.weight", "down.bias"), parts, strict=True):
            yield f"{prefix}shared.{name}", tensor.to(dtype, copy=True)

    taken = torch.zeros(len(order))  # by how many experts so far
    for group in moe.groups:
        pool = others if len(others) >= group.width else order
        neurons = _pick_neurons(dense, group, recipe, pool, taken, generator)
        taken += torch.bincount(neurons.flatten(), minlength=len(order))
        # A top-k token's weights sum to one, so each expert stands for all of the neurons.
        gain = len(pool) / group.width if recipe == "top-k" else 1
        noise = 0 if recipe == "top-k" or group.name == SEMANTIC else NOISE
        key, reads, writes = f"{prefix}groups.{group.name}", slice(*group.reads), slice(*group.writes)
        bias = dense.down_bias[writes] * (0 if moe.shared_width else 1 / moe.route_scale)
        yield f"{key}.router.weight", torch.randn(group.experts, group.inputs, generator=generator) / group.inputs**0.5
        yield f"{key}.router.bias", torch.zeros(group.experts)
        yield f"{key}.up.weight", _stack(dense.up[:, reads], neurons, noise, dtype, generator, flip=False)
        yield f"{key}.up.bias", dense.up_bias[neurons].to(dtype)
        yield f"{key}.down.weight", _stack(gain * dense.down[:, writes], neurons, noise, dtype, generator, flip=True)
        yield f"{key}.down.bias", bias.repeat(group.experts, 1).to(dtype)


def _pick_neurons(
    dense: Dense, group: GroupConfig, recipe: Recipe, pool: Tensor, taken: Tensor, generator: torch.Generator
) -> Tensor:
    """[E, W]: each expert's neurons, from `pool`, in the dense layer's order."""
    if recipe == "channel-split":
        merit = dense.strength(slice(*group.reads), slice(*group.writes))[pool].expand(group.experts, -1)
    elif group.name == SEMANTIC:  # its own cluster's, the nearest first, and then its neighbours'
        distances = centre_distances(torch.nn.functional.normalize(dense.up[pool]), group.experts, generator)
        merit = (4 * (distances == distances.amin(1, keepdim=True)) - distances).T
    else:  # at random from those that are left, which are the least taken half when none is
        left = taken[pool] <= taken[pool].sort().values[max(group.width, len(pool) // 2) - 1]
        merit = torch.rand(group.experts, len(pool), generator=generator) + left
    return pool[merit.topk(group.width).indices].sort().values


def _stack(
    rows: Tensor, neurons: Tensor, noise: float, dtype: torch.dtype, generator: torch.Generator, flip: bool
) -> Tensor:
    """An expert at a time, so that only the result is large."""
    shape = neurons.shape[1], rows.shape[1]
    out, spread = torch.empty(len(neurons), *(shape[::-1] if flip else shape), dtype=dtype), noise * rows.std().item()
    for place, chosen in zip(out, neurons, strict=True):
        matrix = rows[chosen]
        if noise:
            matrix.add_(torch.randn(shape, generator=generator), alpha=spread)
        place.copy_(matrix.T if flip else matrix)
    return out
