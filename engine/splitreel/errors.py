"""Defines the errors whose message names the cause, in one line that is fit to show a user."""


class SplitreelError(Exception):
    """The base of every error that Splitreel raises on purpose."""


class CheckpointError(SplitreelError, ValueError):
    """The model cannot be found, or its files do not make a model."""


class OptionError(SplitreelError, ValueError):
    """An option is wrong, or this machine cannot honour it."""


class DataError(SplitreelError, ValueError):
    """A training clip or its caption cannot be read."""


class RequestError(SplitreelError, ValueError):
    """The model cannot make what was asked. `param` is the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class GenerationError(SplitreelError, RuntimeError):
    """One video failed, and the engine is still good for the next."""

    def __init__(self, message: str, code: str = "generation_failed") -> None:
        super().__init__(message)
        self.code = code


class RankLost(GenerationError):
    """Another rank's process has ended. The next video starts the ranks again."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "rank_lost")


class HubUnreachable(CheckpointError):
    """The network or the hub has kept failing. A later try may succeed."""


class NoSuchRevision(CheckpointError):
    """The repository exists, and does not have this branch, tag or commit."""


def one_line(error: Exception) -> str:
    """Describes an unexpected error, whose message may run to pages."""
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:300]}"
