"""A follower is any rank but the first. Its process loads the model, and runs each job that the leader sends."""

import contextlib
import logging
import queue
import signal
import threading
import time
from typing import TYPE_CHECKING, Any

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.errors import HubUnreachable, OptionError, SplitreelError, one_line
from splitreel.execution.messages import RANK_MESSAGES, RankCost, RankDone, RankFailed, RankHeartbeat, RunJob, StartRank
from splitreel.execution.observer import Observer
from splitreel.planning.parallel import ParallelMode
from splitreel.startup import long_lived
from splitreel.subprocesses import ParentProcess

if TYPE_CHECKING:
    from splitreel.execution.model_runner import ModelRunner

log = logging.getLogger(__name__)

GRACE_SECONDS = 0.5


@long_lived()
def load(start: StartRank, leader: ParentProcess) -> "ModelRunner":
    import torch  # on this thread, so that the process can exit during the seconds that it takes

    from splitreel.device.target import Target
    from splitreel.distributed.backends import join_store
    from splitreel.distributed.context import ParallelContext
    from splitreel.execution.model_runner import ModelRunner

    options, checkpoint = start.options, Checkpoint.open(start.options)
    if checkpoint.fingerprint != start.fingerprint:
        raise OptionError("the model's files have changed since the first rank loaded them: load the model again")
    target = Target.choose(options, start.rank, start.threads)
    target.cap_memory(options.memory_budget)
    try:
        torch.zeros(1, device=target.device)
    except RuntimeError as error:  # the GPU is full, or belongs to another program
        raise OptionError(f"cannot use {target.device}: {str(error).splitlines()[0]}") from error
    leader.send(RankDone())
    with target.current():
        mode = ParallelMode.choose(options, checkpoint)
        context = ParallelContext(target.device, mode, start.rank, join_store(start.port))
        return ModelRunner(options, checkpoint, target, context, start.expected, start.budget)


def run(runner: "ModelRunner", job: RunJob) -> RankCost | None:
    """Returns None if the leader cancels the job."""
    from splitreel.distributed.context import CancelledByLeader
    from splitreel.sampling.state import ResumeState

    with runner.target.current(), contextlib.suppress(CancelledByLeader):
        resume = ResumeState.from_bytes(bytes(job.payload), runner.target.device)
        cost = runner.run(runner.plan(job.request, resume), Observer()).cost
        runner.context.synchronize()
        return cost
    return None


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # these reach every process of a group, and the leader decides
        signal.signal(number, signal.SIG_IGN)
    leader, inbox, loaded = ParentProcess(RANK_MESSAGES), queue.SimpleQueue[Any](), threading.Event()

    def work() -> None:
        try:
            runner = load(inbox.get(), leader)
            loaded.set()
            leader.send(RankDone())
            while True:
                leader.send(RankDone(cost=run(runner, inbox.get())))
        except HubUnreachable as error:  # with no code, it counts as a lost rank, and is tried again
            leader.send(RankFailed(cause=str(error)))
        except SplitreelError as error:
            leader.send(RankFailed(cause=str(error), code=getattr(error, "code", "refused")))
        except Exception as error:
            time.sleep(GRACE_SECONDS)  # if another rank's death is the cause, the leader ends this one meanwhile
            log.exception("a rank failed")
            leader.send(RankFailed(cause=one_line(error)))

    threading.Thread(target=work, daemon=True).start()
    leader.listen(inbox.put, lambda: RankHeartbeat(loaded=loaded.is_set()))


if __name__ == "__main__":
    main()
