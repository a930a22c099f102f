"""What a request's preset allows. It needs no torch."""

import math
from typing import NamedTuple

from splitreel.request import ResolvedRequest
from splitreel.stats import Skipped

FEW_STEPS = 12  # up to which a skipped step or block ruins the picture
EXACT_SHARE = 0.2  # of the steps: the first ones, which settle the layout
DENSITY = 0.25
MIN_SPARSE_TOKENS = 8192  # below this, attention is cheap and its blocks are too coarse


class Shortcuts(NamedTuple):
    skippable: range = range(0)  # steps
    sparse: range = range(0)

    @classmethod
    def allowed(cls, request: ResolvedRequest, default_steps: int | None, tokens: int) -> "Shortcuts":
        steps = request.num_inference_steps
        few = min(steps, default_steps or steps) <= FEW_STEPS
        if request.preset == "exact" or few or request.sampler in ("dmd", "renoise"):
            return cls()
        later = range(math.ceil(EXACT_SHARE * steps), steps)
        return cls(later[:-1], later if tokens >= MIN_SPARSE_TOKENS else range(0))

    def report(self, skipped: tuple[int, ...]) -> Skipped:
        """What a job's statistics say, given the steps that it skipped."""
        sparse = [step + 1 for step in self.sparse if step not in skipped]
        steps, density = [step + 1 for step in skipped], DENSITY if sparse else 1
        return Skipped(steps=steps, sparse_attention_steps=sparse, attention_density=density)
