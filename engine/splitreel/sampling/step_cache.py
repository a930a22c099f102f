"""Skips steps whose velocity can be predicted. It follows EasyCache (Zhou et al., 2025), and needs no calibration.

The velocity minus the latents changes slowly, so the last computed difference is reused until its estimated error
reaches a threshold. The cache holds the guided velocity, which is equivalent to one cache for each branch.
"""

from torch import Tensor

THRESHOLD = 0.05  # the relative error of the velocity that may add up


def _magnitude(tensor: Tensor) -> Tensor:
    return tensor.abs().mean()


class StepCache:
    """Remembers the last computed velocity of one transformer in one job, and estimates the error of reusing it."""

    def __init__(self, state: dict[str, Tensor]) -> None:
        """`state` is empty, or comes from a resume state. Its tensors are replaced, and never altered in place."""
        self.state = dict(state)

    def forecast(self, latents: Tensor) -> tuple[Tensor, Tensor] | None:
        """Returns a velocity, and whether it is good enough to use. Returns None until two steps are computed."""
        state = self.state
        if "gain" not in state:
            return None
        state["drift"] = state["drift"] + state["gain"] * _magnitude(latents - state["previous"]) / _magnitude(
            state["velocity"]
        )
        state["previous"] = latents
        return latents + (state["velocity"] - state["latents"]), state["drift"] < THRESHOLD

    def computed(self, latents: Tensor, velocity: Tensor) -> None:
        state = self.state
        if "latents" in state:  # The gain is the velocity's change for each unit of change in the latents.
            state["gain"] = _magnitude(velocity - state["velocity"]) / _magnitude(latents - state["latents"])
        state.update(latents=latents, previous=latents, velocity=velocity, drift=velocity.new_zeros(()))
