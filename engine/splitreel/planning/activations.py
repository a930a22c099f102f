"""The most memory that each stage's tensors take at one time, counted from the code that makes them."""

import math
from typing import NamedTuple

from splitreel.device.precision import FLOAT32, Precision
from splitreel.models.config import TransformerConfig
from splitreel.planning.traffic import expert_channels
from splitreel.sampling.presets import Shortcuts
from splitreel_kernels.limits import ATTENTION_BLOCK, CPU_TILE_ELEMENTS, CPU_TILE_ROWS, GPU_CHUNK

LATENT_COPIES = 14  # the sampler's history and temporaries, two velocities, and a state being saved
ROUTING_COPIES = 8  # of a group's float32 scores, mostly the int64 keys that `top_experts` ranks


class RankWork(NamedTuple):
    """One rank's part of a step."""

    branches: int
    team: int  # ranks among which the tokens are shared out
    expert_team: int  # ranks that send their tokens to this one's experts
    shortcuts: Shortcuts
    fp8: bool
    held: dict[str, range] | None = None


def denoise_bytes(
    config: TransformerConfig, latent_shape: tuple[int, ...], text_tokens: int, share: RankWork, numbers: Precision
) -> int:
    size, width, (branches, team, expert_team, shortcuts, fp8, held) = numbers.size, config.width, share
    tokens = math.ceil(config.branch_tokens(latent_shape, text_tokens) / team)
    rows = branches * tokens
    stream = rows * width  # numbers in the residual stream

    def feed_forward(hidden: int, rows: int) -> int:
        hidden = hidden * 3 // 2 if config.GATED else hidden
        if fp8 and not numbers.cuda:  # a widened matrix, and each token's whole hidden row with its rounded copies
            return FLOAT32 * hidden * (width + 3 * min(rows, CPU_TILE_ROWS))
        if numbers.cuda:  # before and after the activation
            return 2 * size * rows * hidden // math.ceil(rows * hidden / GPU_CHUNK)
        widened = 2 * hidden * width * FLOAT32 if size != FLOAT32 else 0
        return widened + FLOAT32 * min(min(rows, CPU_TILE_ROWS) * hidden, 2 * CPU_TILE_ELEMENTS)

    attention = (2 * size + 6 * numbers.working) * stream  # the input and its norm; q, k, v; their norms; the result
    if shortcuts.sparse:  # q, k, v and the result in another order, and each pair of blocks' merit
        attention += (
            4 * size * stream + 4 * FLOAT32 * rows * config.num_attention_heads * tokens * team // ATTENTION_BLOCK**2
        )
    if team > 1:  # q, k and v as they arrive and once joined, on the rank with the most heads
        heads = config.num_attention_heads
        attention += 6 * size * stream * team * math.ceil(heads / team) // heads
    ffn, visiting = feed_forward(config.ffn_dim, rows) + size * stream, rows * expert_team
    exchanged = 0
    if config.moe and held and expert_team > 1:  # the visiting tokens, their results, and a buffer for either
        reads, _, writes = expert_channels(config.moe, held)
        exchanged = size * visiting * (reads + writes + max(reads, writes))
    for group in config.moe.groups if config.moe else ():
        routing = rows * FLOAT32 * (ROUTING_COPIES * group.experts + (group.inputs if size != FLOAT32 else 0))
        choices = visiting * group.top_k
        if numbers.cuda:
            chunks = math.ceil(choices * max(group.width, group.outputs) / GPU_CHUNK)
            experts = choices * ((size + fp8) * group.width + size * group.outputs) // chunks
        else:  # one expert at a time, which every token may have chosen
            experts = feed_forward(group.width, visiting) + 2 * FLOAT32 * stream * expert_team
        ffn = max(ffn, routing, experts + exchanged + rows * group.experts * FLOAT32)

    rope = rows * width // config.num_attention_heads * FLOAT32
    contexts = branches * config.context_numbers(text_tokens) * size + rope
    return (
        max(attention, (2 * size + 2 * numbers.working) * stream + ffn)
        + contexts
        + (LATENT_COPIES + 4 * bool(shortcuts.skippable)) * math.prod(latent_shape) * FLOAT32
    )
