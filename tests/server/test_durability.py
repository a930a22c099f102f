"""Crashes, restarts and full disks."""

import contextlib
import json
import os
import random
import re
import shutil
import signal
import sqlite3
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch
from imageio_ffmpeg import get_ffmpeg_exe
from safetensors.torch import load_file, save_file

from data_folders import FAULTS, refusal, sql
from server import LONG_DECODE, LONG_DENOISE, PROMPT, QUICK, Server, until


def resumed_steps(server, job_id):
    return [int(step) for step in re.findall(r"resumed after step (\d+)", " ".join(server.log(job_id)))]


def test_a_job_resumes_after_each_kind_of_stop_and_gives_the_same_video(tmp_path):
    with Server(tmp_path) as server:  # at the default --save-every, only SIGTERM saves this job
        job_id, behind = server.create(**LONG_DENOISE), server.create(**QUICK)
        server.await_job(job_id, lambda job: job["step"] >= 10)
        assert not server.files()
        began = time.monotonic()
        assert server.kill(signal.SIGTERM) == 0 and time.monotonic() - began < 10

        server.start("--save-every", 0, ready=False)
        assert (job := server.job(job_id))["status"] == "queued" and job["step"] >= 10
        server.await_job(job_id, lambda job: job["step"] >= 50)
        server.workers()[0].kill()
        until(lambda: server.http.get("/ready").status_code == 503)
        assert server.http.get("/health").status_code == 200 and server.metric("splitreel_ready") == 0
        server.await_job(job_id, lambda job: job["step"] >= 90)
        assert server.metric("splitreel_worker_restarts_total") == 1
        server.kill()

        ((stats,),) = sql(server.data, "SELECT stats FROM jobs WHERE id = ?", job_id)
        server.start()
        assert server.video(job_id) == server.video(server.create(**LONG_DENOISE)) and server.video(behind)
        assert server.job(job_id)["stats"]["seconds"]["denoise"] > json.loads(stats)["seconds"]["denoise"] > 0
        first, second, third = resumed_steps(server, job_id)
        assert 10 <= first < second < third


@pytest.mark.long
def test_a_damaged_state_restarts_its_job_and_a_damaged_row_fails_only_its_own(tmp_path):
    request = QUICK | {"num_inference_steps": 200}
    with Server(tmp_path) as server:
        job_id, bad_row, bad_state = server.create(**request), server.create(**QUICK), server.create(**QUICK)
        server.await_job(job_id, lambda job: job["step"] >= 5)
        server.kill(signal.SIGTERM)
        (path,) = server.data.glob("work/*/state.safetensors")
        data = path.read_bytes()
        path.write_bytes(data[:-4096] + bytes(4096))
        sql(server.data, "UPDATE jobs SET request = CAST(x'ff' AS TEXT) || request WHERE id = ?", bad_row)
        server.start(ready=False)
        (server.data / "work" / bad_state / "state.safetensors").mkdir(parents=True)
        assert server.video(job_id) == server.video(server.create(**request)) and server.video(bad_state)
        assert any("damaged" in line for line in server.log(job_id))
        assert server.job(bad_row)["error"]["code"] == "damaged" and "damaged" in server.log(bad_row)[-1]
        assert [job["id"] for job in server.http.get("/v1/videos?status=failed").json()["data"]] == [bad_row]


@pytest.mark.long
def test_faults_in_a_worker_cost_only_the_job_that_causes_them(tmp_path):
    with Server(tmp_path, "--hang-timeout", 3, environment=FAULTS) as server:
        hang, oom, crash, behind = (
            server.create(negative_prompt=fault, **QUICK) for fault in ("hang", "oom", "crash", "")
        )
        assert server.video(hang) and any("no progress" in line for line in server.log(hang))
        assert server.job(hang)["stats"]["seconds"]["denoise"] > 3  # The try that hung is counted too.
        assert (job := server.await_end(oom))["error"]["code"] == "out_of_memory"
        assert job["step"] == 1 and job["stats"]["seconds"]["denoise"] > 0
        error = server.await_end(crash)["error"]
        assert error["code"] == "worker_lost" and "signal 9" in error["message"]
        assert server.log(crash).count("started") == 3 and server.video(behind)
        assert re.findall(r"restarts in (\S+) s", " ".join(server.log())) == ["0.25", "0.25", "0.5", "1"]

        server.workers()[0].suspend()
        assert server.video(server.create(**QUICK)) == server.video(behind)


@pytest.mark.long
def test_a_cuda_error_restarts_the_worker_and_a_restart_of_the_server_is_no_try(tmp_path):
    with Server(tmp_path, environment=FAULTS) as server:
        job_id = server.create(negative_prompt="cuda", **QUICK)
        until(lambda: server.metric("splitreel_worker_restarts_total") == 2)
        until(lambda: server.job(job_id)["status"] == "queued")
        server.kill()
        server.start(ready=False)
        assert "illegal memory access" in server.await_end(job_id)["error"]["message"]
        assert server.log(job_id).count("started") == 3


def test_nan_fails_its_job_and_leaves_the_worker_running(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("demo"), tmp_path / "model")
    tensors = {key: tensor.clone() for key, tensor in load_file(model / "text_encoder/model.safetensors").items()}
    tensors["shared.weight"][7] = torch.nan  # "blue"
    save_file(tensors, model / "text_encoder/model.safetensors")
    with Server(tmp_path, "--model", model) as server:
        job = server.await_end(server.create(prompt="blue", **QUICK))
        assert job["error"]["code"] == "nan" and "NaN" in job["error"]["message"]
        assert server.http.post("/v1/videos/sync", json={"prompt": "blue"}).json()["error"]["code"] == "nan"
        assert server.video(server.create(**QUICK)) and server.metric("splitreel_worker_restarts_total") == 0


@pytest.mark.long
def test_unfinished_jobs_are_not_given_to_another_model_or_dtype(checkpoint, tmp_path):
    with Server(tmp_path) as server:
        done, unfinished = server.create(**QUICK), server.create(**LONG_DENOISE)
        video = server.video(done)
        assert "another server is using" in refusal(server, "--port", 0)
        server.kill()
        for change in [("--model", checkpoint("wan2.1")), ("--dtype", "bfloat16")]:
            assert re.search("1 unfinished jobs .*demo, float32.* --on-model-change fail", refusal(server, *change))
        server.start("--model", checkpoint("wan2.1"), "--on-model-change", "fail")
        assert server.job(unfinished)["error"]["code"] == "model_changed" and server.video(done) == video


def test_deleting_and_expiry_leave_no_trace_of_the_prompt(tmp_path):
    def traces(word):
        return [path for path in server.data.rglob("*") if path.is_file() and word.encode() in path.read_bytes()]

    with Server(tmp_path) as server:
        deleted, expiring = (
            server.create(prompt=f"{word} " * 400, user=word, **QUICK) for word in ("yellow", "triangle")
        )
        server.video(expiring)
        assert traces("yellow")
        server.http.delete(f"/v1/videos/{deleted}")
        assert not traces("yellow") and traces("triangle")
        server.kill()
        server.start("--ttl", 3600, ready=False)
        assert (job := server.job(expiring))["expires_at"] == job["completed_at"] + 3600
        server.kill()
        server.start("--ttl", 1, ready=False)
        until(lambda: server.http.get(f"/v1/videos/{expiring}").status_code == 404 and not server.files())
        assert not traces("triangle")


@pytest.mark.long
def test_trouble_that_passes_fails_no_job(tmp_path):
    """ffmpeg is killed in the worker and in the API process, and then the API process runs out of descriptors."""
    ffmpeg, mine = tmp_path / "ffmpeg", tmp_path / "data/work/video_edits/mine.txt"
    ffmpeg.write_text(f'#!/bin/sh\nmkdir "{tmp_path}/$#" 2>/dev/null && kill $$\nexec {get_ffmpeg_exe()} "$@"\n')
    ffmpeg.chmod(0o755)
    mine.parent.mkdir(parents=True)
    mine.write_text("not the server's")
    with Server(tmp_path, environment={"IMAGEIO_FFMPEG_EXE": str(ffmpeg)}) as server:
        video = server.video(server.create(**QUICK))
        assert len(list(tmp_path.glob("[0-9]*"))) == 2 and mine.exists()

        api = psutil.Process(server.process.pid)
        limits = api.rlimit(psutil.RLIMIT_NOFILE)
        api.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
        job_id = server.create(**QUICK)
        time.sleep(1.5)
        assert server.job(job_id)["status"] == "in_progress"
        api.rlimit(psutil.RLIMIT_NOFILE, limits)
        assert server.video(job_id) == video

        with contextlib.closing(sqlite3.connect(server.data / "jobs.sqlite3")) as other:
            job_id = server.create()
            other.execute("BEGIN IMMEDIATE")  # so that the job's end cannot be written
            server.await_job(job_id, lambda job: job["stage"] == "encode")
            began = time.monotonic()
            assert server.kill(signal.SIGTERM) == 0 and time.monotonic() - began < 10
        assert server.start().video(job_id)


def test_the_first_format_opens_and_a_newer_one_is_refused(checkpoint, tmp_path):
    server = Server(tmp_path, "--model", checkpoint("dense"))
    server.data.mkdir()
    with sqlite3.connect(server.data / "jobs.sqlite3") as database:
        database.executescript(Path(__file__).with_name("database_0001.sql").read_text())
    database.close()
    with server:
        queued, failed, completed = server.http.get("/v1/videos").json()["data"]
        assert (completed["status"], completed["prompt"], completed["request"]["seed"]) == ("completed", PROMPT, 0)
        assert failed["error"]["code"] == "cancelled" and queued["request"]["num_inference_steps"] == 150
    with sqlite3.connect(server.data / "jobs.sqlite3") as database:
        database.execute("UPDATE alembic_version SET version_num = '9999'")
    assert "newer Splitreel" in refusal(server)


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("cannot mount a small file system")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_disk_that_fills_pauses_the_jobs_and_spares_the_videos(small_disk, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("log"), "--min-free", "8MiB")
    server.data = small_disk
    with server:
        earlier, spare = server.create(**QUICK), server.create(**QUICK)
        video, _ = server.video(earlier), server.video(spare)
        caught, behind = server.create(**LONG_DECODE), server.create(**QUICK)
        server.await_job(caught, lambda job: job["stage"] == "decode")
        subprocess.run(["dd", "if=/dev/zero", f"of={small_disk}/filler", "bs=4k"], capture_output=True)
        assert server.await_job(caught, lambda job: job["status"] != "in_progress")["status"] == "queued"

        subprocess.run(["dd", "if=/dev/zero", f"of={small_disk}/more", "bs=4k"], capture_output=True)
        answer = server.http.post("/v1/videos", json={"prompt": PROMPT})
        assert (answer.status_code, answer.json()["error"]["code"]) == (503, "disk_full")
        assert server.http.get("/ready").status_code == 503 and server.video(earlier) == video
        assert server.http.delete(f"/v1/videos/{spare}").status_code == 200
        assert server.job(behind)["status"] == "queued"
        (small_disk / "filler").unlink()
        assert server.video(caught) and server.video(behind) == video


@pytest.mark.long
def test_a_seeded_run_of_kills_and_cancels_loses_nothing(tmp_path):
    """FAULT_JOBS=200 is the full run, with 34 kills and more."""
    count, draw = int(os.environ.get("FAULT_JOBS", 24)), random.Random(0)
    requests, stopped, kills = {}, {}, 0
    with Server(tmp_path, "--save-every", 0.05) as server:
        while len(requests) < count:
            batch = []
            for _ in range(min(6, count - len(requests))):
                size = {"width": draw.choice([32, 48, 64]), "num_frames": draw.choice([1, 17, 49])}
                fields = size | {"num_inference_steps": draw.randint(2, 30), "seed": draw.randrange(2**63)}
                batch.append(server.create(**fields))
                requests[batch[-1]] = fields
            server.await_job(batch[0], lambda job: job["status"] != "queued")
            time.sleep(draw.uniform(0, 0.8))
            victim = draw.choice(batch)
            if draw.random() < 0.3:
                stopped[victim] = server.http.delete(f"/v1/videos/{victim}").json()["object"]
            else:
                stopped[victim] = server.http.post(f"/v1/videos/{victim}/cancel").json()["status"]
            for _ in range(draw.choice([1, 1, 1, 2])):  # a second kill lands in the start-up
                kills += 1
                if draw.random() < 0.5:
                    until(server.workers)[0].kill()
                else:
                    server.kill()
                    server.start(ready=False)

        kept = [job_id for job_id in requests if stopped.get(job_id) != "video.deleted"]
        ends = {job_id: server.await_end(job_id)["status"] for job_id in kept}
        assert ends == {job_id: stopped.get(job_id, "completed") for job_id in kept}
        completed = [job_id for job_id in kept if ends[job_id] == "completed"]
        names = ("", "/spritesheet.jpg", "/thumbnail.jpg", "/video.mp4")
        assert server.files() == [f"videos/{job_id}{name}" for job_id in completed for name in names]
        assert server.http.get("/v1/videos?order=asc&limit=100").json()["last_id"] == kept[:100][-1]
        for job_id in completed:
            assert server.video(job_id) == server.video(server.create(**requests[job_id]))
        resumes = sum("resumed after" in line for line in server.log())
        print(json.dumps({"jobs": count, "kills": kills, "completed": len(completed), "resumes": resumes}))
        assert kills >= count // 6 and "Traceback" not in server.log_path.read_text()
