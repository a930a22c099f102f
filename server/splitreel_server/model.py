"""The served model as the API process knows it: from its configuration and tokenizer, without torch."""

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel_server.settings import ServeSettings


class ServedModel:
    def __init__(self, settings: ServeSettings) -> None:
        checkpoint = Checkpoint.open(settings)
        self.card, self.resolve = checkpoint.card, checkpoint.resolve
        self.fingerprint, self.commit = checkpoint.fingerprint, checkpoint.location.commit
        own_name = settings.model if self.commit else checkpoint.location.folder.name
        self.names = list(dict.fromkeys([own_name, *settings.served_model_name]))
        checkpoint.count_tokens("")  # a broken tokenizer stops the start, not the first request
