"""An unexpected error in any background task leaves the server running and its jobs whole."""

import socket

import pytest

from data_folders import FAULTS, sql
from server import PROMPT, QUICK, Server, until
from splitreel_server.jobs.supervisor import is_hung
from splitreel_server.settings import ServeSettings
from splitreel_server.workers.protocol import WorkerHeartbeat


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("background")
    (folder / "keys").write_text("key\n")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        webhook = ["--webhook-url", f"http://127.0.0.1:{deaf.getsockname()[1]}", "--webhook-secret", "whsec_c2VjcmV0"]
        options = ["--ttl", 3600, "--save-every", 0, "--api-key-file", folder / "keys", *webhook]
        with Server(folder, *options, key="key", environment=FAULTS | {"FAULT_FOLDER": str(folder)}) as server:
            server.expected = server.video(server.create(**QUICK))
            yield server


def plant(server, *names):
    triggers = [server.log_path.with_name(name) for name in names]
    for trigger in triggers:
        trigger.touch()
    return lambda: not any(trigger.exists() for trigger in triggers)


@pytest.mark.long
def test_a_chore_that_fails_runs_again(server):
    busy = server.create(width=256, height=256, num_inference_steps=200)
    chores = ["reserve", "expiry", "webhooks", "key file", "progress"]
    for _ in range(2):
        until(plant(server, *chores))
    server.http.post(f"/v1/videos/{busy}/cancel")
    until(lambda: all(server.metric("splitreel_task_errors_total", task=task) == 2 for task in chores))


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["read state", "write state", "append", "publish", "clean up", "finish", "metrics", "take", "send"]
)
def test_an_error_around_a_job_does_not_cost_it_or_the_next_one(server, name):
    has_struck = plant(server, name)
    jobs = [server.create(**QUICK) for _ in range(2)]
    assert [server.video(job_id) for job_id in jobs] == [server.expected] * 2
    assert has_struck() and f"planted in {name}" in server.log_path.read_text()


@pytest.mark.long
def test_a_job_that_could_not_be_stored_does_not_exist(server):
    before = server.http.get("/v1/videos").json()["first_id"]
    plant(server, "insert")
    assert server.http.post("/v1/videos", json={"prompt": PROMPT}, headers={"Connection": "close"}).status_code == 500
    assert server.http.get("/v1/videos").json()["first_id"] == before and server.metric("splitreel_jobs") == 0


@pytest.mark.long
def test_a_job_that_takes_its_ranks_down_costs_the_next_job_no_try(server):
    failing = server.create(negative_prompt="ranks", **QUICK | {"num_frames": 81})
    behind = server.create(**QUICK)
    assert "took its ranks down" in server.await_end(failing)["error"]["message"]
    until(lambda: server.metric("splitreel_workers", state="loading"))
    assert sql(server.data, "SELECT tries FROM jobs WHERE id = ?", behind) == [(0,)]
    assert server.video(behind) == server.expected and server.log(behind)[:2] == ["accepted", "started"]


@pytest.mark.parametrize(
    ("options", "device", "idle_seconds", "hung"),
    [({}, "cpu", 1, False), ({}, "cpu", 301, True), ({}, "cuda:0", 1, True), ({"hang_timeout": 300}, "cpu", 1, True)],
)
def test_by_default_a_cpu_that_still_computes_is_not_hung(options, device, idle_seconds, hung):
    heartbeat = WorkerHeartbeat(stalled_seconds=301, idle_seconds=idle_seconds)
    assert is_hung(heartbeat, device, ServeSettings(**options)) == hung
