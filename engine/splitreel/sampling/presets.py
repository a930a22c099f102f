"""Decides which lossy shortcuts a request's preset allows. It needs no torch."""

import math
from typing import NamedTuple

from splitreel.request import ResolvedRequest
from splitreel.stats import Skipped

FEW_STEPS = 12  # With this many steps or fewer, a skipped step or block ruins the picture.
EXACT_SHARE = 0.2  # This fraction of the steps, at the start, settles the layout and takes no shortcut.
DENSITY = 0.25  # the fraction of key blocks that sparse attention keeps
MIN_SPARSE_TOKENS = 8192  # below this, attention is cheap and its blocks are too coarse


class Shortcuts(NamedTuple):
    """Lists the steps that may be skipped, and the steps that use sparse attention."""

    skippable: range = range(0)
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
        """Returns the entry for a job's statistics, given the steps that it skipped."""
        sparse = [step + 1 for step in self.sparse if step not in skipped]
        steps, density = [step + 1 for step in skipped], DENSITY if sparse else 1
        return Skipped(steps=steps, sparse_attention_steps=sparse, attention_density=density)
