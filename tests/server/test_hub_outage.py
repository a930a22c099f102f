"""What a worker reports when it cannot get its model."""

import queue
from types import SimpleNamespace

import pytest

from splitreel.errors import CheckpointError, HubUnreachable
from splitreel.options import EngineOptions
from splitreel_server.workers import protocol, worker


@pytest.mark.parametrize(("error", "permanent"), [(HubUnreachable, False), (CheckpointError, True)])
def test_a_worker_that_loses_the_hub_may_be_started_again(monkeypatch, error, permanent):
    def load(*arguments):
        raise error("the cause")

    monkeypatch.setattr(worker, "_load", load)
    sent = queue.SimpleQueue()
    start = protocol.StartWorker(options=EngineOptions(), index=0, save_every=1)
    worker.Worker(SimpleNamespace(send=sent.put)).handle(start)
    fatal = sent.get(timeout=60)
    assert (fatal.cause, fatal.permanent) == ("the cause", permanent)
