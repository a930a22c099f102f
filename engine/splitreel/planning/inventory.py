"""Lists a model's weights in the units that are offloaded together, with sizes from its configuration alone."""

from typing import NamedTuple

from splitreel.device.precision import FLOAT32
from splitreel.layers.moe.config import GroupConfig
from splitreel.models.config import BlockPart, TextEncoderConfig, TransformerConfig


class Unit(NamedTuple):
    """Weights that are offloaded together. They are needed from one module's call until the next unit's call."""

    component: str
    module: str  # the path, within the component, of the module whose call needs them
    parts: tuple[str, ...]  # the paths of the modules that hold them
    kind: str  # Units of one kind have the same shapes, so they can stream through the same buffers.
    item_bytes: int  # An item is one expert of a group, or the whole of any other unit.
    experts: int = 0  # Each of a group's experts can be resident or streamed.
    every_step: bool = True  # Otherwise it is used once a job.

    @property
    def items(self) -> int:
        return self.experts or 1


def _feed_forward(
    holders: tuple[str, ...], kind: str, inputs: int, hidden: int, outputs: int, gated: bool
) -> BlockPart:
    up, down = (hidden, inputs), (outputs, hidden)
    matrices, biases = ((up, up, down), 0) if gated else ((up, down), hidden + outputs)
    return BlockPart("ffn", holders, kind, matrices, biases)


def block_parts(config: TransformerConfig, layer: int) -> list[tuple[BlockPart, GroupConfig | None]]:
    """Returns a block's parts in their order of use. A part that comes with a group is one of its experts."""
    width, moe = config.width, config.moe
    dense = config.attention_parts()
    if moe is None or layer not in moe.layers:
        ffn = _feed_forward(("ffn",), f"FFN {width}×{config.ffn_dim}", width, config.ffn_dim, width, config.GATED)
        return [(part, None) for part in (*dense, ffn)]
    if hidden := moe.shared_width:
        kind = f"shared expert {width}×{hidden}"
        dense.append(_feed_forward(("ffn.shared",), kind, width, hidden, width, moe.GATED))
    parts: list[tuple[BlockPart, GroupConfig | None]] = [(part, None) for part in dense]
    for group in moe.groups:
        matrices = ("up", "down", "gate") if moe.GATED else ("up", "down")
        holders = tuple(f"ffn.groups.{group.name}.{matrix}" for matrix in matrices)
        name = "experts" if group.name == "experts" else f"{group.name} experts"
        kind = f"{name} {{}}×{group.inputs}×{group.width}×{group.outputs}"  # The blank is for a rank's expert count.
        parts.append((_feed_forward(holders, kind, group.inputs, group.width, group.outputs, moe.GATED), group))
    return parts


def transformer_units(
    name: str, config: TransformerConfig, size: int, local_experts: dict[str, range], fp8: bool
) -> list[Unit]:
    """Returns a rank's units in their order of use: first those that a job uses once, and then those of a step.

    `size` is the bytes of one number. `fp8` applies only to the matrices that every step uses.
    """
    units = []
    for layer in range(config.num_layers):
        for part, group in block_parts(config, layer):
            experts = 0 if group is None else len(local_experts[group.name])
            if group is not None and not experts:
                continue
            in_fp8 = fp8 and part.every_step  # Each row then has a byte a weight, and a scale.
            item = sum(outputs * (inputs + FLOAT32 if in_fp8 else inputs * size) for outputs, inputs in part.matrices)
            item += size * part.other_numbers + FLOAT32 * part.float32_numbers
            module, *holders = (f"blocks.{layer}.{path}" for path in (part.module, *part.holders))
            units.append(Unit(name, module, tuple(holders), part.kind.format(experts), item, experts, part.every_step))
    return sorted(units, key=lambda unit: unit.every_step)


def transformer_fixed_bytes(config: TransformerConfig, size: int) -> int:
    """Returns the bytes that never leave the device: the embedders, the head, the routers and the norms."""
    (in_dtype, float32), moe = config.fixed_numbers(), config.moe
    if moe is not None:
        float32 += len(set(moe.layers)) * sum(group.experts * (group.inputs + 1) for group in moe.groups)
    return in_dtype * size + float32 * FLOAT32


def text_units(config: TextEncoderConfig, size: int) -> list[Unit]:
    """Returns the text encoder's blocks. The vocabulary is left out, as a prompt's few rows are read from the file."""
    blocks = (f"{config.BLOCKS}.{layer}" for layer in range(config.depth))
    return [
        Unit("text_encoder", block, (block,), "text encoder", config.block_numbers() * size, every_step=False)
        for block in blocks
    ]
