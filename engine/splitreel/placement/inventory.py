"""A model's weights in the pieces that move together, sized from its configuration alone."""

from typing import NamedTuple

from splitreel.models.config import Part, TextEncoderConfig, TransformerConfig, VaeConfig
from splitreel.moe.config import GroupConfig

FLOAT32 = 4  # bytes


class Unit(NamedTuple):
    """Weights that are needed from the moment that one module is called until the next unit's is."""

    module: str  # "component.path"
    parts: tuple[str, ...]  # "component.path" of the modules that hold the weights
    kind: str  # units of one kind have the same shapes, and so can take turns in the same slots
    item_bytes: int
    experts: int = 0  # a group's experts can be resident or streamed one by one
    every_step: bool = True  # if not, once a job

    @property
    def items(self) -> int:
        return self.experts or 1

    @property
    def component(self) -> str:
        return self.module.partition(".")[0]


def _network(holders: tuple[str, ...], kind: str, inputs: int, hidden: int, outputs: int, gated: bool) -> Part:
    matrices = ((hidden, inputs),) * (1 + gated) + ((outputs, hidden),)
    return Part("ffn", holders, kind, matrices, 0 if gated else hidden + outputs)


def block_parts(config: TransformerConfig, layer: int) -> list[tuple[Part, GroupConfig | None]]:
    """In the order of use. A group's part is one of its experts."""
    width, moe = config.width, config.moe
    dense = config.attention_parts()
    if moe is None or layer not in moe.layers:
        dense.append(_network(("ffn",), f"FFN {width}×{config.ffn_dim}", width, config.ffn_dim, width, config.GATED))
        return [(part, None) for part in dense]
    if hidden := moe.shared_width:
        dense.append(_network(("ffn.shared",), f"shared expert {width}×{hidden}", width, hidden, width, moe.GATED))
    parts: list[tuple[Part, GroupConfig | None]] = [(part, None) for part in dense]
    for group in moe.groups:
        shape = group.inputs, group.width, group.outputs
        holders = tuple(f"ffn.groups.{group.name}.{part}" for part in ("up", "down", "gate")[: 2 + moe.GATED])
        name = f"{group.name} experts".replace("experts experts", "experts")
        parts.append((_network(holders, f"{name} {{}}×{'×'.join(map(str, shape))}", *shape, moe.GATED), group))
    return parts


def transformer_units(
    name: str, config: TransformerConfig, size: int, held: dict[str, range] | None = None, fp8: bool = False
) -> list[Unit]:
    """In the order of use, for `size` bytes a number: what a job uses once, and then a step.

    `held` are a rank's experts, by group, if it does not have them all. FP8 is for what every step uses.
    """
    units = []
    for layer in range(config.num_layers):
        block = f"{name}.blocks.{layer}"
        for part, group in block_parts(config, layer):
            experts = 0 if group is None else group.experts if held is None else len(held[group.name])
            rounded = fp8 and part.every_step
            item = sum(outputs * (inputs + FLOAT32 if rounded else inputs * size) for outputs, inputs in part.matrices)
            item += size * part.other_numbers + FLOAT32 * part.float32_numbers
            if group is None or experts:
                holders = tuple(f"{block}.{each}" for each in part.holders)
                units.append(
                    Unit(f"{block}.{part.module}", holders, part.kind.format(experts), item, experts, part.every_step)
                )
    return sorted(units, key=lambda unit: unit.every_step)


def transformer_fixed_bytes(config: TransformerConfig, size: int) -> int:
    """What never leaves the device: the embedders and the head, and each block's small float32 tensors."""
    (rounded, exact), moe = config.fixed_numbers(), config.moe
    if moe is not None:
        exact += len(set(moe.layers)) * sum(group.experts * (group.inputs + 1) for group in moe.groups)
    return rounded * size + exact * FLOAT32


def text_units(config: TextEncoderConfig, size: int) -> list[Unit]:
    """The vocabulary is not among them: a prompt's few rows are read from the file."""
    blocks = (f"text_encoder.{config.BLOCKS}.{layer}" for layer in range(config.depth))
    return [Unit(block, (block,), "text encoder", config.block_numbers() * size, every_step=False) for block in blocks]


class VaeLevel(NamedTuple):
    """One up-block of the decoder."""

    inputs: int
    channels: int
    outputs: int  # after its upsampler; 0 for the last level, which has none
    doubles_time: bool


def vae_levels(config: VaeConfig) -> list[VaeLevel]:
    widths = [(config.decoder_base_dim or config.base_dim) * multiple for multiple in reversed(config.dim_mult)]
    outputs = [width if config.is_residual else width // 2 for width in widths[:-1]]
    in_time = [*config.temperal_downsample[::-1][: len(outputs)], False]
    return [VaeLevel(*level) for level in zip([widths[0], *outputs], widths, [*outputs, 0], in_time, strict=False)]


def vae_bytes(config: VaeConfig, size: int) -> int:
    def residual(inputs: int, channels: int) -> int:
        shortcut = channels * (inputs + 1) if inputs != channels else 0
        return 27 * channels * (inputs + channels) + 3 * channels + inputs + shortcut

    levels, latent = vae_levels(config), config.z_dim
    first, last = levels[0].channels, levels[-1].channels
    numbers = latent * (latent + 1) + first * (27 * latent + 1) + 2 * residual(first, first) + first * (4 * first + 5)
    numbers += last + config.out_channels * (27 * last + 1)
    for inputs, channels, _, doubles_time in levels:
        numbers += residual(inputs, channels) + config.num_res_blocks * residual(channels, channels)
        numbers += doubles_time * 2 * channels * (3 * channels + 1)
    return numbers * size + sum(level.outputs * (9 * level.channels + 1) for level in levels) * FLOAT32
