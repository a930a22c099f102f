"""Starts with another release, another demo or another commit of the model."""

import os
import shutil
import signal
import socket
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import splitreel
from data_folders import contents, copy_old_folder, importing_from, refusal, sql
from hub import serve_hub
from server import QUICK, Server, until

HALF_DONE = QUICK | {"num_inference_steps": 200}


def stop_halfway(server):
    job_id = server.create(**HALF_DONE)
    server.await_job(job_id, lambda job: job["step"] >= 5)
    assert server.kill(signal.SIGTERM) == 0
    return job_id


def change_weights(path):
    save_file({key: tensor * 1.01 for key, tensor in load_file(path).items()}, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)


def test_a_start_that_is_refused_at_once_changes_nothing(checkpoint, tmp_path):
    server = copy_old_folder(Server(tmp_path))
    before = contents(server.data)
    assert "3 unfinished jobs" in refusal(server, "--model", checkpoint("dense"))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in refusal(server, "--port", taken.getsockname()[1])
    assert contents(server.data) == before


@pytest.mark.long
def test_a_start_that_the_worker_refuses_changes_nothing(checkpoint, tmp_path):
    server = copy_old_folder(Server(tmp_path))
    before = contents(server.data)
    assert "the smallest that can is" in refusal(server, "--memory-budget", "1MiB")
    another_model = ["--model", checkpoint("dense"), "--on-model-change", "fail"]
    assert "the smallest that can is" in refusal(server, *another_model, "--memory-budget", "1MiB")
    assert contents(server.data) == before


@pytest.mark.long
def test_demo_jobs_finish_after_an_upgrade_that_changes_the_demo(tmp_path):
    """The jobs of 0.1.0 meet a release with other weights, and a job of that release meets the real one."""
    package = shutil.copytree(Path(splitreel.__file__).parent, tmp_path / "release/splitreel")
    change_weights(package / "demo/transformer/diffusion_pytorch_model.safetensors")
    with copy_old_folder(Server(tmp_path, environment=importing_from(package.parent))) as server:
        ends = [server.await_end(job["id"])["status"] for job in server.http.get("/v1/videos").json()["data"]]
        assert ends == ["completed", "completed", "failed", "completed", "completed"]
        job_id = stop_halfway(server)
        server.environment = {}
        assert "1 unfinished jobs" in refusal(server, "--quantize", "fp8")
        server.start()
        assert server.video(job_id) == server.video(server.create(**HALF_DONE))
        assert any("other weights" in line for line in server.log(job_id))


@pytest.mark.long
def test_a_commit_that_changes_only_the_readme_lets_jobs_resume(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("dense"), tmp_path / "model")
    with (
        serve_hub(model, tmp_path / "home") as hub,
        Server(tmp_path, "--model", hub.model, environment=hub.environment) as server,
    ):
        job_id = stop_halfway(server)
        (model / "README.md").write_text("A better description.")
        hub.commit(model)
        server.start()
        assert server.video(job_id) == server.video(server.create(**HALF_DONE))
        assert any("resumed after" in line for line in server.log(job_id))


@pytest.mark.long
def test_weights_that_are_overwritten_under_the_server_end_it_and_cost_no_job(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("dense"), tmp_path / "model")
    with Server(tmp_path, "--model", model) as server:
        with (model / "transformer/diffusion_pytorch_model.safetensors").open("r+b") as file:
            file.seek(-4096, os.SEEK_END)
            file.write(bytes(4096))
        server.create(**QUICK)
        assert until(server.process.poll) == 2 and "files or the devices have changed" in server.log_path.read_text()
        assert sql(server.data, "SELECT finished_at, tries FROM jobs") == [(None, 0)]
