"""Runs a stage's commands, each in its own process and with a time limit, so that none can hold up the others."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from results import append_result

POLL_SECONDS = 0.05


class Group(NamedTuple):
    name: str
    command: list


class StageRunner:
    """Appends all output to `check.log` in `folder`, and each group's outcome to `results.jsonl`."""

    def __init__(self, folder, environment, grace_seconds=4):
        """Ending a group takes at most three waits of `grace_seconds`, which are kept back from its time limit."""
        folder.mkdir(parents=True, exist_ok=True)
        self.log_path, self.results_path = folder / "check.log", folder / "results.jsonl"
        self._environment, self._grace_seconds = environment, grace_seconds
        self._log_lock, self._interrupted = threading.Lock(), threading.Event()

    def run(self, groups, deadline, processes=1):
        """Returns {group's name: outcome} by `deadline`, which is a reading of `time.monotonic`."""
        queues = [groups[index::processes] for index in range(processes)]
        outcomes = {}
        with ThreadPoolExecutor(processes) as pool:
            try:
                for future in [pool.submit(self._run_queue, queue, deadline) for queue in queues]:
                    outcomes |= future.result()
            except BaseException:  # The groups are in sessions of their own, which Ctrl-C does not reach.
                self._interrupted.set()
                raise
        return outcomes

    def _run_queue(self, groups, deadline):
        """Each group may take an equal share of the time that is left, so one that hangs leaves the rest theirs."""
        outcomes = {}
        for index, group in enumerate(groups):
            if self._interrupted.is_set():
                break
            start = time.monotonic()
            limit = (deadline - start) / (len(groups) - index) - 3 * self._grace_seconds
            self._log(group, f"started, with a limit of {limit:.0f} s")
            # A group that is killed cannot delete its checkpoints, which may take tens of gigabytes.
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                outcome = self._run_group(group, start + limit, scratch)
            seconds = round(time.monotonic() - start, 1)
            self._log(group, f"{outcome} after {seconds} s")
            append_result(self.results_path, {"group": group.name, "outcome": outcome, "seconds": seconds})
            outcomes[group.name] = outcome
        return outcomes

    def _run_group(self, group, deadline, scratch):
        process = subprocess.Popen(
            group.command,
            env=self._environment | {"TMPDIR": scratch},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        reader = threading.Thread(target=self._copy_output, args=(group, process.stdout), daemon=True)
        reader.start()
        while process.poll() is None and time.monotonic() < deadline and not self._interrupted.is_set():
            time.sleep(POLL_SECONDS)
        status = process.poll()
        self._end(process)
        reader.join(self._grace_seconds)
        if status is None:
            return "interrupted" if self._interrupted.is_set() else "timed out"
        if status == pytest.ExitCode.NO_TESTS_COLLECTED and "pytest" in group.command:
            return "skipped"  # The whole file needs a package that is missing, and the log names it.
        return "passed" if status == 0 else "failed"

    def _end(self, process):
        """Ends the process and its children. The interrupt lets pytest report its failures, and Python its stack.

        Neither wait is endless, because a process that is stuck in the GPU's driver may outlive even SIGKILL.
        """
        for signal_number in (signal.SIGINT, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal_number)
                process.wait(self._grace_seconds)

    def _copy_output(self, group, output):
        with output:
            for line in output:
                self._log(group, line.rstrip())

    def _log(self, group, text):
        line = f"[{group.name}] {text}"
        with self._log_lock, self.log_path.open("a", encoding="utf-8") as log:
            print(line, file=log)
            print(line, flush=True)


def all_passed(outcomes):
    return all(outcome in ("passed", "skipped") for outcome in outcomes.values())
