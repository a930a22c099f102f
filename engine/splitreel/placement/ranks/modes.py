"""How the ranks share the work: a function of the model and their number. It needs no torch."""

import itertools
from dataclasses import dataclass
from functools import cache

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.errors import OptionError
from splitreel.moe.config import MoEConfig
from splitreel.options import EngineOptions


@dataclass(frozen=True)
class Parallel:
    """Tokens are always shared out, among the ranks that work on the same guidance branches."""

    ranks: int = 1
    halves: bool = False  # each guidance branch has half of the ranks
    spread: bool = False  # an expert is on one rank only, of each half

    @classmethod
    def choose(cls, options: EngineOptions, checkpoint: Checkpoint) -> "Parallel":
        """`auto` takes the mode that exchanges the fewest bytes among those that share the work evenly.

        That is never `experts`, which adds its own exchange to that of `sequence`. It saves only streaming, which a
        video's computation hides. The budget has no say, since the choice changes rounding.
        """
        ranks, mode = len(options.devices), options.parallel
        if mode == "experts" and not checkpoint.card.abilities.routed_experts:
            raise OptionError("--parallel experts needs routed experts, and this model has none: use sequence or auto")
        if ranks == 1 or mode != "auto":
            return cls(ranks, halves=ranks > 1 and mode == "guidance", spread=ranks > 1 and mode == "experts")
        guided = (checkpoint.card.defaults.guidance_scale or 0) > 1
        return cls(ranks, halves=guided and ranks % 2 == 0)

    def half(self, rank: int) -> range:
        """Of an odd number, the leader is in the smaller half, which has no long wait for the other."""
        middle = self.ranks // 2 if self.halves else 0
        return range(middle) if rank < middle else range(middle, self.ranks)

    def team(self, rank: int, guided: bool) -> range:
        """The ranks that share out the tokens. With one branch, that is all of them."""
        return self.half(rank) if guided else range(self.ranks)

    def held(self, moe: MoEConfig, rank: int) -> dict[str, range]:
        """The rank's experts, by group."""
        half = self.half(rank)
        return spread_experts(moe, len(half))[rank - half.start] if self.spread else spread_experts(moe, 1)[0]

    def __str__(self) -> str:
        shared = self.ranks > (2 if self.halves else 1)
        modes = ["guidance"] * self.halves + ["experts" if self.spread else "sequence"] * shared
        return " × ".join(modes) or "one device"


@cache
def spread_experts(moe: MoEConfig, ranks: int) -> list[dict[str, range]]:
    """Lines the experts up, and cuts the line into runs of equal work. Equal groups get ranks of their own."""
    costs = [group.top_k * group.width * (group.inputs + group.outputs) for group in moe.groups]
    held: list[dict[str, range]] = [{} for _ in range(ranks)]
    for group, cost, before in zip(moe.groups, costs, itertools.accumulate([0, *costs]), strict=False):
        # An expert goes to the rank on which the middle of its work falls.
        cuts = ((rank * sum(costs) / ranks - before) / cost * group.experts for rank in range(ranks + 1))
        edges = [min(max(int(cut + 0.5), 0), group.experts) for cut in cuts]
        for mine, (first, end) in zip(held, itertools.pairwise(edges), strict=True):
            mine[group.name] = range(first, end)
    return held


def even_parts(count: int, ranks: int) -> list[range]:
    return [range(count * rank // ranks, count * (rank + 1) // ranks) for rank in range(ranks)]
