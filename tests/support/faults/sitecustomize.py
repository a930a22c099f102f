"""Plants faults in a server that has this folder on its PYTHONPATH.

A worker meets the fault that a job's negative prompt names, at the job's second step. In the API process, each
function in BREAKABLE raises one error whenever a file of its name appears in the folder $FAULT_FOLDER.
"""

import functools
import os
import pkgutil
import signal
import sys
import time
from pathlib import Path

BREAKABLE = {
    "reserve": "splitreel_server.storage.folder:DataFolder.keep_reserve",
    "expiry": "splitreel_server.storage.job_store:JobStore.finished_before",
    "webhooks": "splitreel_server.storage.job_store:JobStore.webhooks_due",
    "key file": "splitreel_server.api.keys:ApiKeys.reload",
    "progress": "splitreel_server.storage.job_store:JobStore.update_stats",
    "insert": "splitreel_server.storage.job_store:JobStore.insert",
    "read state": "splitreel_server.storage.folder:DataFolder.read_state",
    "write state": "splitreel_server.storage.folder:DataFolder.write_state",
    "append": "splitreel_server.storage.folder:DataFolder.append",
    "publish": "splitreel_server.storage.folder:DataFolder.publish",
    "clean up": "splitreel_server.storage.folder:DataFolder.clean_up",
    "finish": "splitreel_server.storage.storage:Storage.finish",
    "metrics": "splitreel_server.metrics:observe_video",
    "take": "splitreel_server.jobs.queue:JobQueue.take",
    "send": "splitreel.subprocesses:Channel.write",
}


def break_on_demand(name, target):
    module, _, attribute = target.partition(":")
    holder_name, _, function_name = attribute.rpartition(".")
    holder = pkgutil.resolve_name(f"{module}:{holder_name}")
    function, trigger = getattr(holder, function_name), Path(os.environ["FAULT_FOLDER"], name)

    @functools.wraps(function)
    def breakable(*arguments, **keywords):
        if trigger.exists():
            trigger.unlink()
            raise ZeroDivisionError(f"planted in {name}")
        return function(*arguments, **keywords)

    setattr(holder, function_name, breakable)


if "serve" in sys.orig_argv and "FAULT_FOLDER" in os.environ:
    for name, target in BREAKABLE.items():
        break_on_demand(name, target)

if "splitreel_server.workers.process" in sys.orig_argv:
    from splitreel.errors import GenerationError
    from splitreel_server.workers.worker import AttemptObserver

    report = AttemptObserver.progress

    def progress(attempt, stage, done, total):
        report(attempt, stage, done, total)
        match stage, done, attempt.run.request.negative_prompt:
            case "denoise", 1, "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            case "denoise", 1, "cuda":
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
            case "denoise", 1, "hang" if attempt.run.attempt % 2:
                time.sleep(1000)
            case "denoise", 1, "oom":
                sys.modules["torch"].empty(2**60)
            case "denoise", 1, "ranks":
                sys.modules["splitreel.engine"].Engine.ranks_alive = False
                raise GenerationError("the job failed and took its ranks down")

    AttemptObserver.progress = progress
