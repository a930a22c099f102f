"""Estimates the peak memory of a denoising step's activations, as counted from the code that makes them."""

import math
from typing import NamedTuple

from splitreel.device.precision import FLOAT32, Precision
from splitreel.models.config import TransformerConfig
from splitreel.planning.traffic import expert_channels
from splitreel.sampling.presets import Shortcuts
from splitreel_kernels.limits import ATTENTION_BLOCK, CPU_TILE_ELEMENTS, CPU_TILE_ROWS, GPU_CHUNK

LATENT_COPIES = 14  # the sampler's history and temporaries, two velocities, and a state being saved
STEP_CACHE_COPIES = 4  # of the latents
ROUTING_COPIES = 8  # of a group's float32 scores, mostly the int64 keys that `top_experts` ranks


class RankWork(NamedTuple):
    """Describes one rank's part of a denoising step."""

    branches: int  # the guidance branches that it computes
    sequence_ranks: int  # the ranks among which those branches' tokens are sharded
    expert_ranks: int  # the ranks that send tokens to its experts, itself included
    shortcuts: Shortcuts
    fp8: bool


def denoise_bytes(
    config: TransformerConfig,
    latent_shape: tuple[int, ...],
    text_tokens: int,
    work: RankWork,
    local_experts: dict[str, range] | None,
    precision: Precision,
) -> int:
    size, width, heads = precision.size, config.width, config.num_attention_heads
    branches, sequence_ranks, expert_ranks, shortcuts, fp8 = work
    tokens = math.ceil(config.branch_tokens(latent_shape, text_tokens) / sequence_ranks)
    rows = branches * tokens
    stream = rows * width  # numbers in the residual stream

    def feed_forward(hidden: int, rows: int) -> int:
        hidden = hidden * 3 // 2 if config.GATED else hidden
        if fp8 and not precision.cuda:  # a widened matrix, and each token's whole hidden row with its rounded copies
            return FLOAT32 * hidden * (width + 3 * min(rows, CPU_TILE_ROWS))
        if precision.cuda:  # before and after the activation
            return 2 * size * rows * hidden // math.ceil(rows * hidden / GPU_CHUNK)
        widened = 2 * hidden * width * FLOAT32 if size != FLOAT32 else 0
        return widened + FLOAT32 * min(min(rows, CPU_TILE_ROWS) * hidden, 2 * CPU_TILE_ELEMENTS)

    # Attention holds the input and its norm, then q, k and v, their norms, and the result.
    attention = (2 * size + 6 * precision.working) * stream
    if shortcuts.sparse:  # q, k, v and the result in another order, and a score for each pair of blocks
        attention += 4 * size * stream + 4 * FLOAT32 * rows * heads * tokens * sequence_ranks // ATTENTION_BLOCK**2
    if sequence_ranks > 1:  # q, k and v as they arrive and once joined, on the rank with the most heads
        attention += 6 * size * stream * sequence_ranks * math.ceil(heads / sequence_ranks) // heads
    ffn, received = feed_forward(config.ffn_dim, rows) + size * stream, rows * expert_ranks
    exchanged = 0
    if config.moe and local_experts and expert_ranks > 1:  # received tokens, their results, and a buffer
        reads, _, writes = expert_channels(config.moe, local_experts)
        exchanged = size * received * (reads + writes + max(reads, writes))
    for group in config.moe.groups if config.moe else ():
        routing = rows * FLOAT32 * (ROUTING_COPIES * group.experts + (group.inputs if size != FLOAT32 else 0))
        choices = received * group.top_k
        if precision.cuda:
            chunks = math.ceil(choices * max(group.width, group.outputs) / GPU_CHUNK)
            experts = choices * ((size + fp8) * group.width + size * group.outputs) // chunks
        else:  # one expert at a time, which every token may have chosen
            experts = feed_forward(group.width, received) + 2 * FLOAT32 * stream * expert_ranks
        ffn = max(ffn, routing, experts + exchanged + rows * group.experts * FLOAT32)

    layer = max(attention, (2 * size + 2 * precision.working) * stream + ffn)
    contexts = branches * config.context_numbers(text_tokens) * size + stream // heads * FLOAT32  # with the RoPE table
    latents = LATENT_COPIES + (STEP_CACHE_COPIES if shortcuts.skippable else 0)
    return layer + contexts + latents * math.prod(latent_shape) * FLOAT32
