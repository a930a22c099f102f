"""Describes the served model to the API process, from its configuration and tokenizer, without torch."""

import hashlib

from splitreel.card import CardFile
from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.planning.parallel import ParallelMode
from splitreel.planning.planner import Planner, plan_ranks
from splitreel.request import ResolvedRequest, VideoRequest
from splitreel_server.jobs.rewriter import PromptRewriter
from splitreel_server.settings import ServeSettings
from splitreel_server.storage.record import JobRecord


class ServedModel:
    """Checks requests against the model and the workers' memory, and holds the options that workers load it with."""

    def __init__(self, settings: ServeSettings) -> None:
        self._checkpoint = checkpoint = Checkpoint.open(settings)
        self._planners: dict[int, list[Planner]] = {}  # for each worker that has been ready, the planners of its ranks
        pinned = checkpoint.pinned(settings.model_copy(update={"devices": settings.worker_devices(0)}))
        # A prompt's words are checked when its job is accepted. A job that an earlier release accepted must still run.
        limits = checkpoint.card.limits.model_copy(update={"prompt_words": ()})
        workers_card = CardFile(defaults=checkpoint.card.defaults, limits=limits)
        self.options = pinned.model_copy(update={"model_card": workers_card})
        self._parallel = ParallelMode.choose(self.options, checkpoint)
        self.card = checkpoint.card
        self.fingerprint = checkpoint.fingerprint
        self.demo_variant = _demo_variant(checkpoint) if settings.model == "demo" else None
        own_name = settings.model if checkpoint.location.commit else checkpoint.location.folder.name
        self.names = list(dict.fromkeys([own_name, *settings.served_model_name]))
        self.rewriter = PromptRewriter(settings, checkpoint) if settings.prompt_rewriter else None
        checkpoint.tokenizer.count("")  # A broken tokenizer should stop the start, not the first request.

    def can_finish(self, record: JobRecord) -> bool:
        """Says whether this model can run a stored job. A demo job runs on any version of the demo."""
        same_demo = self.demo_variant is not None and record.demo_variant == self.demo_variant
        return same_demo or self._checkpoint.same_model(record.fingerprint)

    def report_budget(self, worker: int, device: str, dtype: str, budget: int) -> None:
        self._planners[worker] = Planner.for_ranks(self._checkpoint, device, dtype, budget, self._parallel)

    @property
    def has_been_ready(self) -> bool:
        return bool(self._planners)

    def resolve(self, request: VideoRequest) -> ResolvedRequest:
        """Fills in the defaults and checks the request. Any worker may get it, so it must fit the smallest budget."""
        resolved = self._checkpoint.resolve(request)
        if planners := list(self._planners.values()):
            plan_ranks(min(planners, key=lambda ranks: ranks[0].budget or 0), resolved, self.options.allows_strips)
        return resolved


def _demo_variant(checkpoint: Checkpoint) -> str:
    """Identifies what the operator has added to the demo. Unlike the fingerprint, it leaves the weights out."""
    additions = [lora.identity() for lora in checkpoint.loras]
    if checkpoint.fp8:
        additions.append("fp8")
    return hashlib.sha256(repr(additions).encode()).hexdigest()[:40] if additions else "plain"
