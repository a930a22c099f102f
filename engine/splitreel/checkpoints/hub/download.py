"""Supervises a download from the hub: it notices stalls, and tries again after failures."""

import json
import logging
import os
import select
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from splitreel.checkpoints.hub.process import COMMAND, HubFailure, remove_abandoned_files
from splitreel.errors import CheckpointError, HubUnreachable, NoSuchRevision

log = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1.0, 60.0
# The limit doubles after a stall, because on a slow link the client reports its progress rarely.
FIRST_STALL_SECONDS, LONGEST_STALL_SECONDS = 60.0, 240.0
POLL_SECONDS = 0.25


class Retries:
    """Counts the failures of one download, and pauses for longer after each."""

    def __init__(self, name: str, tries: int) -> None:
        self._name, self._tries = name, tries
        self._failures = self._stalls = 0

    @property
    def stall_seconds(self) -> float:
        return min(FIRST_STALL_SECONDS * 2**self._stalls, LONGEST_STALL_SECONDS)

    @property
    def without_xet(self) -> bool:
        """On some networks Xet stalls and plain HTTP works, so each stall switches between them."""
        return self._stalls % 2 == 1

    def reset(self) -> None:
        self._failures = 0

    def pause_or_raise(self, failure: HubFailure) -> None:
        message = f"{self._name} could not be fetched from the hub: {failure.message}"
        if failure.kind == "no revision":
            raise NoSuchRevision(message)
        if failure.kind == "refused":
            raise CheckpointError(message)
        self._failures += 1
        if self._failures >= self._tries:
            raise HubUnreachable(message)
        if failure.kind == "stalled":
            self._stalls += 1
        pause = min(FIRST_PAUSE_SECONDS * 2 ** (self._failures - 1), LONGEST_PAUSE_SECONDS)
        log.warning("%s; trying again in %g s%s", message, pause, ", over plain HTTP" if self.without_xet else "")
        time.sleep(pause)


def run_client(
    repository: Path, arguments: dict[str, Any], retries: Retries, advanced: Callable[[], bool] = lambda: False
) -> HubFailure | None:
    """Calls `snapshot_download` once, in a process. `advanced` tells whether more bytes have reached the disk."""
    command = [*COMMAND, str(repository), json.dumps(arguments | {"cache_dir": str(repository.parent)})]
    environment = os.environ | {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_OFFLINE": str(constants.HF_HUB_OFFLINE)}
    if retries.without_xet:
        environment["HF_HUB_DISABLE_XET"] = "1"
    # In a session of its own it outlives a signal to our process group, and so can remove its partial files.
    process = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=environment,
        start_new_session=True,
    )
    with process:
        try:
            return _watch(process, retries.stall_seconds, advanced)
        finally:
            process.kill()
            process.wait()
            remove_abandoned_files(repository)


def _watch(process: subprocess.Popen[bytes], stall_seconds: float, advanced: Callable[[], bool]) -> HubFailure | None:
    """Waits until the process ends or stalls. It prints newlines while bytes arrive, and then any failure."""
    assert process.stdout is not None
    poller = select.poll()
    poller.register(process.stdout, select.POLLIN)
    report, last_progress = b"", time.monotonic()
    while time.monotonic() - last_progress < stall_seconds:
        if poller.poll(1000 * POLL_SECONDS):
            output = os.read(process.stdout.fileno(), 2**16)
            if not output:
                break
            report += output.replace(b"\n", b"")
            last_progress = time.monotonic()
        if advanced():
            last_progress = time.monotonic()
    else:
        return HubFailure("stalled", f"nothing arrived for {stall_seconds:g} s")
    advanced()
    if report:
        return HubFailure(*json.loads(report))
    if process.wait() != 0:
        return HubFailure("temporary", f"the download's process ended with status {process.returncode}")
    return None
