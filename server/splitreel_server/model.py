"""The served model as the API process knows it: from its configuration and tokenizer, without torch."""

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.placement.planner import Planner
from splitreel.request import ResolvedRequest, VideoRequest
from splitreel_server.settings import ServeSettings


class ServedModel:
    def __init__(self, settings: ServeSettings) -> None:
        self._checkpoint = checkpoint = Checkpoint.open(settings)
        self._planners: dict[int, Planner] = {}
        self.card = checkpoint.card
        self.fingerprint, self.commit = checkpoint.fingerprint, checkpoint.location.commit
        own_name = settings.model if self.commit else checkpoint.location.folder.name
        self.names = list(dict.fromkeys([own_name, *settings.served_model_name]))
        checkpoint.count_tokens("")  # a broken tokenizer stops the start, not the first request

    def report_budget(self, worker: int, device: str, dtype: str, budget: int) -> None:
        self._planners[worker] = Planner(self._checkpoint, device, dtype, budget)

    def resolve(self, request: VideoRequest) -> ResolvedRequest:
        """Any worker may get the job, so it must fit the one with the least memory."""
        resolved = self._checkpoint.resolve(request)
        if planners := list(self._planners.values()):
            min(planners, key=lambda planner: planner.budget or 0).plan(resolved)
        return resolved
