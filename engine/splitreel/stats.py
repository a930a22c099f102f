"""What a video cost, as plain data that JSON can hold."""

from typing_extensions import TypedDict  # pydantic reads typing's own only from Python 3.12


class GroupLoad(TypedDict):
    """One expert group of one layer, summed over steps and guidance branches."""

    transformer: str
    layer: int
    group: str
    tokens: list[int]  # choices that each expert ran
    dropped: int  # choices lost to capacity or to the expert budget
    entropy: float  # 0 for a router that is sure of every token, 1 for one with no opinion


class Stats(TypedDict):
    seconds: dict[str, float]  # by stage
    peak_memory_bytes: int  # on CUDA, allocated during this video; on a CPU, the process's peak resident size
    expert_loads: list[GroupLoad]
