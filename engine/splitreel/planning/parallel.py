"""Decides how several ranks share one video, from the model and their number."""

import itertools
from dataclasses import dataclass
from functools import cache
from typing import Self

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.errors import OptionError
from splitreel.layers.moe.config import MoEConfig
from splitreel.options import EngineOptions


@dataclass(frozen=True)
class ParallelMode:
    """Says which kinds of parallelism are on. Ranks with the same guidance branches always shard the tokens."""

    ranks: int = 1
    cfg_parallel: bool = False  # each guidance branch has half of the ranks
    expert_parallel: bool = False  # each expert is on only one of a branch's ranks

    @classmethod
    def choose(cls, options: EngineOptions, checkpoint: Checkpoint) -> Self:
        """Resolves `--parallel`. `auto` takes the evenly balanced mode that exchanges the fewest bytes.

        That is never `experts`, which adds its own exchange to that of `sequence`. It saves only the streaming of
        weights, which a video's computation hides. The memory budget plays no part, because the choice changes
        rounding.
        """
        ranks, mode = len(options.devices), options.parallel
        if mode == "experts" and not checkpoint.card.abilities.routed_experts:
            raise OptionError("--parallel experts needs routed experts, and this model has none: use sequence or auto")
        if mode == "auto" and ranks % 2 == 0 and (checkpoint.card.defaults.guidance_scale or 0) > 1:
            mode = "guidance"
        return cls(ranks, mode == "guidance", mode == "experts") if ranks > 1 else cls()

    def branch_ranks(self, rank: int) -> range:
        """Returns the ranks with the same guidance branches. If the count is odd, rank 0's group is the smaller."""
        middle = self.ranks // 2 if self.cfg_parallel else 0
        return range(middle) if rank < middle else range(middle, self.ranks)

    def sequence_ranks(self, rank: int, guided: bool) -> range:
        """Returns the sequence-parallel ranks. A request with no guidance shards its one branch over all ranks."""
        return self.branch_ranks(rank) if guided else range(self.ranks)

    def local_experts(self, moe: MoEConfig, rank: int) -> dict[str, range]:
        """Returns the experts that the rank holds, by group."""
        ranks = self.branch_ranks(rank) if self.expert_parallel else range(rank, rank + 1)
        return partition_experts(moe, len(ranks))[ranks.index(rank)]

    def __str__(self) -> str:
        modes = ["guidance"] if self.cfg_parallel else []
        if self.ranks > (2 if self.cfg_parallel else 1):
            modes.append("experts" if self.expert_parallel else "sequence")
        return " × ".join(modes) or "one device"


@cache
def partition_experts(moe: MoEConfig, ranks: int) -> list[dict[str, range]]:
    """Divides all groups' experts, in order, into ranges of equal work. Equal groups get ranks of their own."""
    costs = [group.top_k * group.width * (group.inputs + group.outputs) for group in moe.groups]
    by_rank: list[dict[str, range]] = [{} for _ in range(ranks)]
    for group, cost, before in zip(moe.groups, costs, itertools.accumulate([0, *costs]), strict=False):
        # An expert goes to the rank on which the middle of its work falls.
        cuts = ((rank * sum(costs) / ranks - before) / cost * group.experts for rank in range(ranks + 1))
        edges = [min(max(int(cut + 0.5), 0), group.experts) for cut in cuts]
        for experts, (first, end) in zip(by_rank, itertools.pairwise(edges), strict=True):
            experts[group.name] = range(first, end)
    return by_rank


def even_parts(count: int, ranks: int) -> list[range]:
    return [range(count * rank // ranks, count * (rank + 1) // ranks) for rank in range(ranks)]
