"""The three recipes: the sparse layer that each makes of a dense one, and how each is trained."""

import re
from typing import NamedTuple

from pydantic import ValidationError

from splitreel.errors import OptionError
from splitreel.layers.moe.config import FORMAT, GroupConfig, MoEConfig
from splitreel.models.config import TransformerConfig
from splitreel.schema import describe
from splitreel.training.options import Recipe, RouterOptions, TrainOptions, UpcycleOptions

SEMANTIC = "semantic"  # the group that prototypes guide, and that nothing balances
COSINE_SCALE = 10.0


class Groups(NamedTuple):
    names: tuple[str, ...]
    experts: tuple[int, ...]
    top_k: tuple[int, ...]
    shared: float  # the shared expert's width, in experts' widths


GROUPS: dict[Recipe, Groups] = {
    "channel-split": Groups(("spatial", "temporal"), (4, 4), (1, 1), 0.5),
    "role-split": Groups((SEMANTIC, "generic"), (20, 80), (2, 6), 2),
    "top-k": Groups(("experts",), (8,), (2,), 0),
}


def sparse_config(dense: TransformerConfig, options: UpcycleOptions) -> MoEConfig:
    recipe, width, usual = options.recipe, dense.width, GROUPS[options.recipe]
    if options.split_ratio is not None and recipe != "channel-split":
        raise OptionError("--split-ratio is for channel-split; the other recipes' experts read all channels")
    counts = _per_group("--experts", options.experts or usual.experts, usual.names)
    top_k = _per_group("--top-k", options.top_k or tuple(map(min, usual.top_k, counts)), usual.names)
    cut = round((options.split_ratio or 0.5) * width)
    channels = [(0, cut), (cut, width)] if recipe == "channel-split" else [(0, width)] * len(counts)
    groups = [group for group in zip(usual.names, counts, top_k, channels, strict=True) if group[1]]

    # The work of a token's routed experts, in experts that read all channels.
    routed = sum(k * (end - start) / width for _, _, k, (start, end) in groups) or 1
    if options.expert_width or recipe == "top-k":
        hidden = options.expert_width or max(1, dense.ffn_dim - (options.shared_width or 0))
    elif options.shared_width is None:
        hidden = _tidy(dense.ffn_dim / (routed + usual.shared))
    else:
        hidden = _tidy((dense.ffn_dim - options.shared_width) / routed)
    shared = options.shared_width if options.shared_width is not None else usual.shared and _tidy(usual.shared * hidden)
    if max(hidden, shared + 1) > dense.ffn_dim:
        raise OptionError(f"experts are made of the dense layer's {dense.ffn_dim} neurons, so they cannot be wider")

    if recipe != "channel-split" and sum(k for _, _, k, _ in groups) == 1:
        raise OptionError(f"{recipe} normalises a token's weights, so with one choice its router could never learn")

    capacity = 2.0 if options.capacity_factor is None and recipe == "top-k" else options.capacity_factor
    try:
        return MoEConfig(
            format=FORMAT,
            layers=_layers(options.layers, dense.num_layers),
            score="sigmoid" if recipe == "role-split" else "softmax",
            cosine_scale=COSINE_SCALE if recipe == "role-split" else None,
            normalize=recipe != "channel-split",
            route_scale=routed if recipe == "role-split" else 1,  # so that a neuron weighs what it did
            shared_width=int(shared),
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


def _tidy(width: float) -> int:
    """Near `width`, and a whole number of the matmuls' tiles."""
    multiple = 128 if width >= 640 else 8 if width >= 32 else 1
    return max(1, round(width / multiple)) * multiple


def _layers(text: str | None, depth: int) -> tuple[int, ...]:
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


class Weights(NamedTuple):
    """`RouterOptions` with every value filled in."""

    balance_weight: float = 0
    z_weight: float = 0
    load_weight: float = 0
    align_weight: float = 0
    pull_weight: float = 0
    push_weight: float = 0
    bias_rate: float = 0
    router_noise: float = 0
    router_warmup: int = 0
    clip_norm: float = 1


def habits(moe: MoEConfig | None, options: TrainOptions) -> Weights:
    """A recipe is known by its router, since the format does not name it."""
    if moe is None:
        usual = Weights()
    elif moe.score == "sigmoid":
        usual = Weights(align_weight=0.01, pull_weight=0.01, push_weight=0.01, bias_rate=0.001)
    elif not moe.normalize:
        usual = Weights(balance_weight=0.01, z_weight=0.001, router_warmup=options.steps // 20, clip_norm=0.5)
    else:
        usual = Weights(load_weight=0.01, router_noise=1)
    return usual._replace(**options.model_dump(include=set(RouterOptions.model_fields), exclude_none=True))
