"""What a request's preset allows. It needs no torch."""

import math
from typing import NamedTuple

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.request import ResolvedRequest

FEW_STEPS = 12  # up to which a skipped step or block ruins the picture
EXACT_SHARE = 0.2  # of the steps: the first ones, which settle the layout
DENSITY = 0.25
MIN_SPARSE_TOKENS = 8192  # below this, attention is cheap and its blocks are too coarse


class Shortcuts(NamedTuple):
    skippable: range = range(0)  # steps
    sparse: range = range(0)

    @classmethod
    def allowed(cls, request: ResolvedRequest, checkpoint: Checkpoint) -> "Shortcuts":
        steps = request.num_inference_steps
        few = min(steps, checkpoint.card.defaults.num_inference_steps or steps) <= FEW_STEPS
        if request.preset == "exact" or few or request.sampler in ("dmd", "renoise"):
            return cls()
        tokens = next(iter(checkpoint.transformers.values())).video_tokens(checkpoint.latent_shape(request))
        later = range(math.ceil(EXACT_SHARE * steps), steps)
        return cls(later[:-1], later if tokens >= MIN_SPARSE_TOKENS else range(0))
