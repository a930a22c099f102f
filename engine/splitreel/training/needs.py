"""The memory that training takes on one device, estimated before any weight is read."""

from typing import NamedTuple

from splitreel.device.precision import FLOAT32
from splitreel.training.student import Student
from splitreel.units import in_units

# Precision that autograd keeps for a token in one block: so many times the width, and the active hidden width.
KEPT_WIDTHS, KEPT_HIDDEN = 30, 3


class Needs(NamedTuple):
    weights: int  # the teacher's too
    learning: int  # gradients, and AdamW's two moments
    activations: int
    largest_block: int

    def total(self, shards: int) -> int:
        gathered = 3 * self.largest_block if shards > 1 else 0  # a block, its gradient, and the next
        return (self.weights + self.learning) // shards + gathered + self.activations

    def describe(self, shards: int) -> str:
        parts = {"weights": self.weights // shards, "gradients and optimiser": self.learning // shards}
        listed = ", ".join(
            f"{name} {in_units(size)}" for name, size in (parts | {"activations": self.activations}).items()
        )
        return f"about {in_units(self.total(shards))} a device ({listed})" + (f", in {shards} shards" * (shards > 1))


def estimate(student: Student, teacher: Student | None, tokens: int, checkpointing: bool) -> Needs:
    """For `tokens` at once."""
    config, parameters = student.model.config, list(student.parameters())
    hidden = config.ffn_dim
    if config.moe is not None:  # each choice also keeps its input and its result
        routed = sum(group.top_k * (group.width + group.inputs) for group in config.moe.groups)
        hidden = max(hidden, config.moe.shared_width + routed)
    block = KEPT_WIDTHS * config.width + KEPT_HIDDEN * hidden
    kept = block + config.num_layers * (config.width if checkpointing else block)
    return Needs(
        FLOAT32 * sum(each.numel() for each in (*parameters, *(teacher.parameters() if teacher else ()))),
        3 * FLOAT32 * sum(each.numel() for each in parameters if each.requires_grad),
        FLOAT32 * tokens * kept,
        FLOAT32 * max(sum(each.numel() for each in block.parameters()) for block in student.model.blocks),
    )
