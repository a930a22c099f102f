"""The queue, cancelling, and following a job live."""

import json
import random
import socket
import time

import httpx
import numpy as np
import pytest

from compare import read_mp4
from server import LONG_DECODE, LONG_DENOISE, PROMPT, QUICK, Server, until
from splitreel_server.api.videos import HEARTBEAT_SECONDS


def cancel(server, job_id):
    return server.http.post(f"/v1/videos/{job_id}/cancel").json()


def files_of(server, job_id):
    return [name for name in server.files() if job_id in name]


def raw_request(server, text):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", server.port))
    connection.sendall(text.encode())
    return connection


def test_of_three_jobs_one_runs_and_two_wait_in_order(demo):
    ids = [demo.create(**LONG_DENOISE), demo.create(**QUICK), demo.create(**QUICK)]
    demo.await_job(ids[0], lambda job: job["step"] > 1)
    states = [(job["status"], job["queue_position"]) for job in map(demo.job, ids)]
    assert states == [("in_progress", None), ("queued", 1), ("queued", 2)]
    assert demo.metric("splitreel_jobs", status="queued") == 2 and demo.metric("splitreel_oldest_queued_seconds") > 0
    cancel(demo, ids[0])
    demo.video(ids[2])
    entries = map(json.loads, demo.log_path.read_text().splitlines())
    assert [entry["job"] for entry in entries if entry["message"] == "started"][-3:] == ids


def test_a_cancel_frees_the_worker_within_a_step_without_restarting_it(demo):
    slow = demo.create(width=256, height=256, num_inference_steps=200)
    behind = demo.create(**QUICK)
    demo.await_job(slow, lambda job: job["step"] >= 1)
    job = cancel(demo, slow)
    steps = demo.metric("splitreel_step_seconds_count")
    assert (job["status"], job["error"]["code"]) == ("failed", "cancelled") and cancel(demo, slow) == job
    assert job["step"] >= 1 and job["stats"]["seconds"]["denoise"] > 0
    demo.video(behind)
    assert demo.metric("splitreel_step_seconds_count") - steps <= 1 + QUICK["num_inference_steps"]
    assert demo.metric("splitreel_worker_restarts_total") == 0 and not files_of(demo, slow)
    assert cancel(demo, behind)["status"] == "completed"


@pytest.mark.parametrize("action", ["cancel", "delete"])
def test_stopping_a_job_at_any_moment_leaves_one_end_and_no_file(demo, action):
    expected, draw = demo.video(demo.create(**QUICK)), random.Random(0)
    moments = [lambda job: True, lambda job: job["stage"] == "decode" and job["progress"] > 91]
    for index in range(24):
        blocker = demo.create(**LONG_DENOISE) if index == 0 else None
        job_id = demo.create(**LONG_DECODE if index < 2 else QUICK)
        demo.await_job(job_id, moments[index]) if index < 2 else time.sleep(draw.uniform(0, 0.15))
        if action == "delete":
            assert demo.http.delete(f"/v1/videos/{job_id}").json()["deleted"]
            assert demo.http.get(f"/v1/videos/{job_id}").status_code == 404 and not files_of(demo, job_id)
        elif (job := cancel(demo, job_id))["status"] == "completed":
            assert demo.video(job_id) == expected and len(files_of(demo, job_id)) == 4
        else:
            assert demo.job(job_id) == job and job["error"]["code"] == "cancelled" and not files_of(demo, job_id)
        if blocker:
            cancel(demo, blocker)
    assert demo.video(demo.create(**QUICK)) == expected
    assert not [name for name in demo.files() if name.startswith("work")]


def test_a_stream_plays_while_the_vae_decodes_and_has_the_files_frames(demo):
    job_id, received, stage = demo.create(**LONG_DECODE), b"", None
    with demo.http.stream("GET", f"/v1/videos/{job_id}/stream") as response:
        for chunk in response.iter_raw():
            received += chunk
            if stage is None and received.count(b"moof") > 1:
                stage = demo.job(job_id)["stage"]
                assert len(read_mp4(received[: received.rindex(b"moof") - 4])) >= 1
    assert stage == "decode"
    frames, late = read_mp4(demo.video(job_id)), demo.http.get(f"/v1/videos/{job_id}/stream").content
    assert len(frames) == 121 and b"moof" in late
    assert np.array_equal(read_mp4(received), frames) and np.array_equal(read_mp4(late), frames)


@pytest.mark.parametrize("fault", ["cancel", "delete", "kill"])
def test_a_stream_whose_job_stops_or_restarts_is_broken_off(demo, fault):
    job_id = demo.create(**LONG_DECODE)
    with demo.http.stream("GET", f"/v1/videos/{job_id}/stream") as response:
        chunks = response.iter_raw()
        next(chunks)
        if fault == "kill":
            demo.workers()[0].kill()
        else:
            cancel(demo, job_id) if fault == "cancel" else demo.http.delete(f"/v1/videos/{job_id}")
        with pytest.raises(httpx.RemoteProtocolError):
            list(chunks)
    if fault == "kill":
        assert len(read_mp4(demo.http.get(f"/v1/videos/{job_id}/stream").content)) == 121
    assert "Traceback" not in demo.log_path.read_text()


def test_a_stream_is_refused_where_a_break_could_not_be_seen(demo):
    with raw_request(
        demo, f"GET /v1/videos/{demo.create(**QUICK)}/stream HTTP/1.0\r\nHost: localhost\r\n\r\n"
    ) as client:
        assert client.recv(12) == b"HTTP/1.1 505"


def test_clients_that_stall_or_leave_hold_nobody_up(demo):
    job_id = demo.create(**LONG_DECODE)
    stalled, leaving = (
        [raw_request(demo, f"GET /v1/videos/{job_id}/{route} HTTP/1.1\r\nHost: localhost\r\n\r\n") for route in routes]
        for routes in [("stream", "events")] * 2
    )
    demo.await_job(job_id, lambda job: job["stage"] == "decode")
    for connection in leaving:
        connection.close()
    assert len(read_mp4(demo.http.get(f"/v1/videos/{job_id}/stream").content)) == 121
    for connection in stalled:
        assert connection.recv(12) == b"HTTP/1.1 200"
        connection.close()
    assert "Traceback" not in demo.log_path.read_text()


def test_events_report_stage_step_and_time_left_until_the_end(demo):
    text = demo.http.get(f"/v1/videos/{demo.create(num_inference_steps=40)}/events").text
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: ")]
    assert {"denoise", "decode"} <= {event["stage"] for event in events} and events[-1]["status"] == "completed"
    for field in ("progress", "step"):
        assert [event[field] for event in events] == sorted(event[field] for event in events)
    etas = [event["eta_seconds"] for event in events if event["stage"] == "denoise" and event["step"]]
    assert len(etas) > 10 and max(etas) > etas[-1] >= 0


def test_a_client_that_leaves_sync_cancels_its_job_unless_it_has_a_key(demo):
    for header, code in [("", "cancelled"), ("Idempotency-Key: stay\r\n", None)]:
        body = json.dumps({"prompt": PROMPT, "num_inference_steps": 80})
        head = f"POST /v1/videos/sync HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n{header}"
        with raw_request(demo, f"{head}Content-Length: {len(body)}\r\n\r\n{body}"):
            (job,) = until(lambda: [j for j in demo.http.get("/v1/videos").json()["data"] if j["stage"] == "denoise"])
        assert (demo.await_end(job["id"])["error"] or {}).get("code") == code


def test_a_full_queue_says_when_to_retry_and_a_waiting_job_gets_heartbeats(tmp_path):
    with Server(tmp_path, "--max-queue", 2) as server:
        server.await_job(server.create(width=256, height=256, num_inference_steps=200), lambda job: job["stage"])
        waiting = [server.create(**QUICK) for _ in range(2)]
        refusal = server.http.post("/v1/videos", json={"prompt": PROMPT})
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "5")
        with server.http.stream("GET", f"/v1/videos/{waiting[1]}/events", timeout=HEARTBEAT_SECONDS + 5) as response:
            lines = response.iter_lines()
            assert next(line for line in lines if not line.startswith("data") and line).startswith(":")
            cancel(server, waiting[0])
            assert json.loads(next(line for line in lines if line.startswith("data"))[6:])["queue_position"] == 1
        assert server.create(**QUICK)


@pytest.mark.long
def test_two_workers_share_the_queue(tmp_path):
    with Server(tmp_path, "--workers", 2, "--devices", "cpu,cpu") as server:
        until(lambda: server.metric("splitreel_workers", state="idle") == 2)
        ids = [server.create(num_inference_steps=40) for _ in range(3)]
        assert [server.job(job_id)["status"] for job_id in ids] == ["in_progress", "in_progress", "queued"]
        assert len({server.video(job_id) for job_id in ids}) == 1
