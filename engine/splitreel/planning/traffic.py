"""Counts the bytes that all ranks send each other in one step, from the configuration alone."""

import math

from splitreel.device.precision import FLOAT32
from splitreel.layers.moe.config import MoEConfig
from splitreel.models.config import TransformerConfig
from splitreel.planning.parallel import ParallelMode

CHOICE_BYTES = 2 + FLOAT32  # an expert's number, and its weight


def expert_channels(moe: MoEConfig, local_experts: dict[str, range]) -> tuple[int, int, int]:
    """Returns how many channels and choices a token sends to these experts, and how many channels come back."""
    groups = [group for group in moe.groups if local_experts[group.name]]
    reads, writes = ({getattr(group, side) for group in groups} for side in ("reads", "writes"))
    return sum(b - a for a, b in reads), sum(group.top_k for group in groups), sum(b - a for a, b in writes)


def step_traffic(config: TransformerConfig, parallel: ParallelMode, lengths: list[int], size: int) -> dict[str, int]:
    """Returns the bytes by purpose. `lengths` are the branches' token counts, and `size` is the bytes of a number."""
    sent = {"attention": 0, "experts": 0, "velocities": 0}
    patch, moe, guided, tokens = config.patch_numbers, config.moe, len(lengths) == 2, max(lengths)
    split = parallel.cfg_parallel and guided
    for rank in range(parallel.ranks):
        shards = len(parallel.sequence_ranks(rank, guided))
        rows = math.ceil(tokens / shards) * (1 if split else len(lengths))
        # Query, key and value go out, and the result comes back.
        sent["attention"] += config.num_layers * 4 * rows * config.width * size * (shards - 1) // shards
        sent["velocities"] += rows * patch * size * (shards - 1)
        if split:  # The rank also gets the other branch's whole velocity.
            sent["velocities"] += tokens * patch * FLOAT32
        if parallel.expert_parallel and moe is not None:
            reads, choices, writes = expert_channels(moe, parallel.local_experts(moe, rank))
            each = (reads + writes) * size + choices * CHOICE_BYTES
            sent["experts"] += len(set(moe.layers)) * rows * each * (len(parallel.branch_ranks(rank)) - 1)
    return sent
