"""A model's weights in the pieces that move together, sized from its configuration alone."""

from typing import NamedTuple

from splitreel.device.precision import FLOAT32
from splitreel.layers.moe.config import GroupConfig
from splitreel.models.config import Part, TextEncoderConfig, TransformerConfig


class Unit(NamedTuple):
    """Weights that are needed from the moment that one module is called until the next unit's is."""

    component: str
    module: str  # the path, within the component, of the module whose call needs them
    parts: tuple[str, ...]  # the paths of the modules that hold them
    kind: str  # units of one kind have the same shapes, and so can take turns in the same slots
    item_bytes: int
    experts: int = 0  # a group's experts can be resident or streamed one by one
    every_step: bool = True  # if not, once a job

    @property
    def items(self) -> int:
        return self.experts or 1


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
        block = f"blocks.{layer}"
        for part, group in block_parts(config, layer):
            experts = 0 if group is None else group.experts if held is None else len(held[group.name])
            rounded = fp8 and part.every_step
            item = sum(outputs * (inputs + FLOAT32 if rounded else inputs * size) for outputs, inputs in part.matrices)
            item += size * part.other_numbers + FLOAT32 * part.float32_numbers
            if group is None or experts:
                holders = tuple(f"{block}.{each}" for each in part.holders)
                units.append(
                    Unit(
                        name,
                        f"{block}.{part.module}",
                        holders,
                        part.kind.format(experts),
                        item,
                        experts,
                        part.every_step,
                    )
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
    blocks = (f"{config.BLOCKS}.{layer}" for layer in range(config.depth))
    return [
        Unit("text_encoder", block, (block,), "text encoder", config.block_numbers() * size, every_step=False)
        for block in blocks
    ]
