"""What a worker reports when it cannot get its model."""

import queue

import pytest

from splitreel.errors import CheckpointError, HubUnreachable
from splitreel.options import EngineOptions
from splitreel_server.workers import protocol, worker


@pytest.mark.parametrize(("error", "permanent"), [(HubUnreachable, False), (CheckpointError, True)])
def test_a_worker_that_loses_the_hub_may_be_started_again(monkeypatch, error, permanent):
    def load(*arguments):
        raise error("the cause")

    def send(message):
        if isinstance(message, protocol.Fatal):
            sent.put(message)
            raise ConnectionError  # which ends the worker's sending thread

    monkeypatch.setattr(worker, "_load", load)
    sent = queue.SimpleQueue()
    worker.Worker(send, leave=lambda: None).handle(protocol.Start(options=EngineOptions(), index=0, save_every=1))
    fatal = sent.get(timeout=60)
    assert (fatal.cause, fatal.permanent) == ("the cause", permanent)
