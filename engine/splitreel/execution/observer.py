"""Lets a program follow a generation as it runs."""

from typing import TYPE_CHECKING

from splitreel.media import Frames
from splitreel.stats import Stage

if TYPE_CHECKING:
    from splitreel.sampling.state import ResumeState


class Observer:
    """Override what you need. An exception from any method ends the generation and leaves the engine usable."""

    def progress(self, stage: Stage, done: int, total: int) -> None:
        """Called as a stage begins, and after each of its prompts, steps or latent frames."""

    def heartbeat(self) -> None:
        """Called after each block of the text encoder, the transformer and the VAE, and within a long one on a CPU."""

    def resumable(self, state: "ResumeState") -> None:
        """Called after each step. The state is never changed afterwards, and costs nothing until it is saved."""

    def frames(self, frames: Frames) -> None:
        """Called with the next few frames as soon as they are decoded."""
