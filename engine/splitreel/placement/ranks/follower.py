"""A rank other than the first, as a process. It does what the leader does, apart from the text and the frames."""

import contextlib
import logging
import os
import queue
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from splitreel.checkpoints.locate import HubUnreachable
from splitreel.errors import GenerationError, OptionError, SplitreelError
from splitreel.observer import Observer
from splitreel.placement.ranks.messages import Answer, Cost, Job, Start
from splitreel.startup import long_lived

if TYPE_CHECKING:
    from splitreel.pipeline import Pipeline

log = logging.getLogger(__name__)

BEAT_SECONDS = GRACE_SECONDS = 0.5


@long_lived()
def load(start: Start, answer: Callable[[Answer], None]) -> "Pipeline":
    import torch  # on this thread, so that the process can leave during the seconds that it takes

    from splitreel.checkpoints.checkpoint import Checkpoint
    from splitreel.pipeline import Pipeline
    from splitreel.placement.ranks.modes import Parallel
    from splitreel.placement.ranks.sharing import Ranks
    from splitreel.placement.ranks.team import JOIN_TIMEOUT, LOOPBACK
    from splitreel.placement.target import Target

    options, checkpoint = start.options, Checkpoint.open(start.options)
    if checkpoint.fingerprint != start.fingerprint:
        raise OptionError("the model's files have changed since the first rank loaded them: load the model again")
    target = Target.choose(options, start.rank, start.threads)
    target.cap_memory(options.memory_budget)
    try:
        torch.zeros(1, device=target.device)
    except RuntimeError as error:  # a GPU that is full, or another program's alone
        raise OptionError(f"cannot use {target.device}: {str(error).splitlines()[0]}") from error
    answer(Answer())
    with target.current():
        store = torch.distributed.TCPStore(LOOPBACK, start.port, timeout=JOIN_TIMEOUT)
        ranks = Ranks(target.device, Parallel.choose(options, checkpoint), start.rank, store)
        return Pipeline(options, checkpoint, target, ranks, start.expected)


def take_part(pipeline: "Pipeline", job: Job, texts: bytes, state: bytes) -> Cost | None:
    """None if the leader calls the job off."""
    import safetensors.torch

    from splitreel.pipeline import out_of_memory_in
    from splitreel.placement.ranks.sharing import CalledOff
    from splitreel.sampling.state import ResumeState

    target, plan = pipeline.target, pipeline.planner.plan(job.request)
    with target.current(), pipeline.measure(plan) as cost, contextlib.suppress(CalledOff):
        with out_of_memory_in("denoise", target):
            course = pipeline.begin(job.request, plan, ResumeState.from_bytes(state, target.device), encodes=False)
            branches = [text.to(target.device, copy=True) for _, text in sorted(safetensors.torch.load(texts).items())]
            latents = pipeline.denoise(course, branches, Observer()).latents
        with out_of_memory_in("decode", target):
            deque(pipeline.decode(course, latents, job.strip_rows, lambda: None), 0)
        pipeline.ranks.agree()
        return cost()
    return None


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # these reach every process of a group, and the leader decides
        signal.signal(number, signal.SIG_IGN)
    connection, inbox = Connection(int(sys.argv[1])), queue.SimpleQueue[bytes]()

    sending, loaded = threading.Lock(), threading.Event()

    def answer(message: Answer | None) -> None:
        """None is a heartbeat."""
        with sending:
            connection.send_bytes(message.model_dump_json().encode() if message else b"")

    def work() -> None:
        try:
            pipeline = load(Start.model_validate_json(inbox.get()), answer)
            loaded.set()
            answer(Answer())
            while True:
                answer(Answer(cost=take_part(pipeline, Job.model_validate_json(inbox.get()), inbox.get(), inbox.get())))
        except HubUnreachable as error:  # with no kind, it counts as a lost rank, and is tried again
            answer(Answer(trouble=str(error)))
        except SplitreelError as error:
            answer(Answer(trouble=str(error), kind=error.code if isinstance(error, GenerationError) else "refused"))
        except Exception as error:
            time.sleep(GRACE_SECONDS)  # if another rank's death is the cause, this one is ended meanwhile
            log.exception("a rank failed")
            answer(Answer(trouble=f"{type(error).__name__}: {str(error).partition(chr(10))[0][:300]}"))

    threading.Thread(target=work, daemon=True).start()
    try:
        while True:
            if connection.poll(BEAT_SECONDS):
                inbox.put(connection.recv_bytes())
            elif loaded.is_set():
                answer(None)
    finally:
        os._exit(0)  # the leader is gone: free the device now, whatever the other thread is doing


if __name__ == "__main__":
    main()
