"""The three recipes: the sparse layer that each makes of a dense one, and how each is trained."""

import re
from typing import NamedTuple

from pydantic import ValidationError

from splitreel.errors import OptionError
from splitreel.layers.moe.config import FORMAT, GroupConfig, MoEConfig, Recipe
from splitreel.models.config import TransformerConfig
from splitreel.schema import describe
from splitreel.training.options import RouterOptions, TrainOptions, UpcycleOptions

SEMANTIC = "semantic"  # Prototypes guide the group of this name, and no bias balances its loads.
COSINE_SCALE = 10.0


class RecipeGroups(NamedTuple):
    """Holds a recipe's default groups of experts."""

    names: tuple[str, ...]
    experts: tuple[int, ...]
    top_k: tuple[int, ...]
    shared: float  # the shared expert's width, in experts' widths


GROUPS: dict[Recipe, RecipeGroups] = {
    "channel-split": RecipeGroups(("spatial", "temporal"), (4, 4), (1, 1), 0.5),
    "role-split": RecipeGroups((SEMANTIC, "generic"), (20, 80), (2, 6), 2),
    "top-k": RecipeGroups(("experts",), (8,), (2,), 0),
}


def sparse_config(dense: TransformerConfig, options: UpcycleOptions) -> MoEConfig:
    """Gives the `moe` entry that these options make of a dense transformer."""
    recipe, width, defaults = options.recipe, dense.width, GROUPS[options.recipe]
    if options.split_ratio is not None and recipe != "channel-split":
        raise OptionError("--split-ratio is for channel-split; the other recipes' experts read all channels")
    counts = _per_group("--experts", options.experts or defaults.experts, defaults.names)
    top_k = _per_group("--top-k", options.top_k or tuple(map(min, defaults.top_k, counts)), defaults.names)
    cut = round((options.split_ratio or 0.5) * width)
    channels = [(0, cut), (cut, width)] if recipe == "channel-split" else [(0, width)] * len(counts)
    groups = [group for group in zip(defaults.names, counts, top_k, channels, strict=True) if group[1]]

    # This is the work that a token's routed experts do, where an expert that reads all channels counts as 1.
    routed = sum(k * (end - start) / width for _, _, k, (start, end) in groups) or 1
    if options.expert_width or recipe == "top-k":
        hidden = options.expert_width or max(1, dense.ffn_dim - (options.shared_width or 0))
    elif options.shared_width is None:
        hidden = _round_to_tile(dense.ffn_dim / (routed + defaults.shared))
    else:
        hidden = _round_to_tile((dense.ffn_dim - options.shared_width) / routed)
    shared = options.shared_width
    if shared is None:
        shared = _round_to_tile(defaults.shared * hidden) if defaults.shared else 0
    if max(hidden, shared + 1) > dense.ffn_dim:
        raise OptionError(f"experts are made of the dense layer's {dense.ffn_dim} neurons, so they cannot be wider")

    if recipe != "channel-split" and sum(k for _, _, k, _ in groups) == 1:
        raise OptionError(f"{recipe} normalises a token's weights, so with one choice its router could never learn")

    capacity = 2.0 if options.capacity_factor is None and recipe == "top-k" else options.capacity_factor
    try:
        return MoEConfig(
            format=FORMAT,
            recipe=recipe,
            layers=_layers(options.layers, dense.num_layers),
            score="sigmoid" if recipe == "role-split" else "softmax",
            cosine_scale=COSINE_SCALE if recipe == "role-split" else None,
            normalize=recipe != "channel-split",
            route_scale=routed if recipe == "role-split" else 1,  # A neuron keeps its weight in the dense layer.
            shared_width=shared,
            capacity_factor=capacity or None,
            batch_priority=True,
            groups=tuple(
                GroupConfig(name=name, experts=count, top_k=k, width=hidden, reads=span, writes=span)
                for name, count, k, span in groups
            ),
        )
    except ValidationError as error:
        raise OptionError(describe(error)) from error


def _per_group(option: str, values: tuple[int, ...], names: tuple[str, ...]) -> tuple[int, ...]:
    if len(values) not in (1, len(names)):
        raise OptionError(f"{option} takes one number, or one for each group: {', '.join(names)}")
    return values * (len(names) // len(values))


def _round_to_tile(width: float) -> int:
    """Rounds to a multiple of a matmul's tile, which is smaller for a narrow layer."""
    multiple = 8 if width >= 32 else 1
    if width >= 640:
        multiple = 128
    return max(1, round(width / multiple)) * multiple


def _layers(text: str | None, depth: int) -> tuple[int, ...]:
    """Parses --layers."""
    if text is None:
        first = min(round(0.4 * depth), depth - 1)
        return tuple(range(first, max(first, int(0.85 * depth)) + 1, 2))
    if text.strip().lower() == "all":
        return tuple(range(depth))
    layers: set[int] = set()
    for part in re.findall(r"[^,;\s]+", text) or [text]:
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < depth:
            raise OptionError(
                f"--layers {part!a} is not a layer from 0 to {depth - 1}, or a range such as 0-{depth - 1}:2"
            )
        layers.update(range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)))
    return tuple(sorted(layers))


def router_settings(recipe: Recipe | None, options: TrainOptions) -> dict[str, float]:
    """Gives a value for each field of `RouterOptions`: the user's, or else the recipe's."""
    settings: dict[str, float] = dict.fromkeys(RouterOptions.model_fields, 0.0) | {"clip_norm": 1}
    if recipe == "channel-split":
        settings.update(balance_weight=0.01, z_weight=0.001, router_warmup=options.steps // 20, clip_norm=0.5)
    elif recipe == "role-split":
        settings.update(align_weight=0.01, pull_weight=0.01, push_weight=0.01, bias_rate=0.001)
    elif recipe == "top-k":
        settings.update(load_weight=0.01, router_noise=1)
    return settings | options.model_dump(include=set(settings), exclude_none=True)
