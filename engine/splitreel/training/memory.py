"""Estimates the memory that training takes on one device, before any weight is read."""

from typing import NamedTuple

from splitreel.device.precision import FLOAT32
from splitreel.training.trainable import TrainableTransformer
from splitreel.units import in_units

# For a token in one block, autograd keeps this many times the model's width, and the active hidden width.
KEPT_WIDTHS, KEPT_HIDDEN = 30, 3


class TrainingMemory(NamedTuple):
    """Holds the bytes that training a transformer needs, before any sharding."""

    weights: int  # including the teacher's
    optimizer: int  # gradients, and AdamW's two moments
    activations: int
    largest_block: int

    def total(self, shards: int) -> int:
        gathered = 3 * self.largest_block if shards > 1 else 0  # FSDP holds a block, its gradient and the next block.
        return (self.weights + self.optimizer) // shards + gathered + self.activations

    def describe(self, shards: int) -> str:
        text = (
            f"about {in_units(self.total(shards))} a device (weights {in_units(self.weights // shards)}, "
            f"gradients and optimiser {in_units(self.optimizer // shards)}, activations {in_units(self.activations)})"
        )
        return f"{text}, in {shards} shards" if shards > 1 else text


def estimate_memory(
    transformer: TrainableTransformer, teacher: TrainableTransformer | None, tokens: int, checkpointing: bool
) -> TrainingMemory:
    """`tokens` is the number in one forward pass."""
    config, parameters = transformer.model.config, list(transformer.parameters())
    hidden = config.ffn_dim
    if config.moe is not None:  # Each of a token's choices also keeps its input and its result.
        routed = sum(group.top_k * (group.width + group.inputs) for group in config.moe.groups)
        hidden = max(hidden, config.moe.shared_width + routed)
    block = KEPT_WIDTHS * config.width + KEPT_HIDDEN * hidden
    kept = block + config.num_layers * (config.width if checkpointing else block)
    return TrainingMemory(
        FLOAT32 * sum(each.numel() for each in (*parameters, *(teacher.parameters() if teacher else ()))),
        3 * FLOAT32 * sum(each.numel() for each in parameters if each.requires_grad),
        FLOAT32 * tokens * kept,
        FLOAT32 * max(sum(each.numel() for each in block.parameters()) for block in transformer.model.blocks),
    )
