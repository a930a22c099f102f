"""Describes what a video cost, as plain data that JSON can hold."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict  # pydantic reads typing's own only from Python 3.12


class GroupLoad(TypedDict):
    """The routing statistics of one expert group in one layer, summed over steps and guidance branches."""

    transformer: str
    layer: int
    group: str
    tokens: list[int]  # choices that each expert ran
    dropped: int  # choices lost to capacity or to the expert budget
    entropy: float  # 0 for a router that is sure of every token, 1 for one with no opinion


class CacheUse(TypedDict):
    """The expert cache's hits and misses. Each use of an expert, or of a dense part of a block, is one item."""

    hits: int  # items that were resident
    misses: int  # items that were streamed
    bytes_streamed: int
    stalled_seconds: float  # the time that computation waited for streamed items


def add_cache_uses(uses: list[CacheUse]) -> CacheUse:
    """Sums the figures of several ranks. They wait for each other, so only the longest stall counts."""
    return CacheUse(
        hits=sum(use["hits"] for use in uses),
        misses=sum(use["misses"] for use in uses),
        bytes_streamed=sum(use["bytes_streamed"] for use in uses),
        stalled_seconds=max(use["stalled_seconds"] for use in uses),
    )


class Skipped(TypedDict):
    """The work that the `fast` preset left out. Steps count from 1."""

    steps: list[int]
    sparse_attention_steps: list[int]
    attention_density: float  # in those steps, from the second layer on


class Stats(TypedDict):
    """The time, memory and routing figures of one video."""

    seconds: dict[str, float]  # by stage
    peak_memory_bytes: int  # on CUDA, allocated during this video; on a CPU, the process's private memory
    planned_peak_bytes: int
    cache: CacheUse
    vae_tiles: int  # above 1, the budget made the VAE decode in strips, which changes pixels slightly
    expert_loads: list[GroupLoad]
    rank_peak_bytes: NotRequired[list[int]]  # by rank; the peaks above are then the highest rank's
    bytes_exchanged: NotRequired[int]  # between the ranks
    skipped: NotRequired[Skipped]
    quantize: NotRequired[str]


Stage = Literal["text", "denoise", "decode"]
