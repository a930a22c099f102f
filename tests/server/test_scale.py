"""Workers of several ranks, and workers on Ray."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from server import LONG_DENOISE, QUICK, Server, gone, until
from splitreel import OptionError
from splitreel_server.settings import ServeSettings
from splitreel_server.workers.cluster import _size_workers


def follower(server):
    return until(lambda: [each for worker in server.workers() for each in worker.children()])[0]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("kill", "rank 1 was killed by signal 9"), pytest.param("suspend", "no progress", marks=pytest.mark.long)],
)
def test_a_rank_that_dies_or_hangs_takes_its_worker_down_and_the_job_resumes(tmp_path, fault, cause):
    ranks = ["--devices", "cpu,cpu", "--parallel", "experts", "--save-every", 0, "--hang-timeout", 5]
    long = QUICK | {"num_inference_steps": 40}
    with Server(tmp_path, *ranks) as server:
        rank, job_id = follower(server), server.create(**long)
        server.await_job(job_id, lambda job: job["step"] >= 5)
        getattr(rank, fault)()
        until(lambda: server.http.get("/ready").status_code == 503)
        video, log = server.video(job_id), " ".join(server.log(job_id))
        assert cause in log and "resumed after" in log and gone(rank)
        assert server.metric("splitreel_expert_tokens_total", group="temporal") > 0

        cancelled = server.create(**LONG_DENOISE)
        server.await_job(cancelled, lambda job: job["step"] >= 1)
        server.http.post(f"/v1/videos/{cancelled}/cancel")
        assert server.video(server.create(**long)) == video and server.metric("splitreel_worker_restarts_total") == 1


@pytest.fixture
def two_nodes():
    script = Path(__file__).parents[1] / "support/two_nodes.py"
    with subprocess.Popen([sys.executable, "-P", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield json.loads(process.stdout.readline()), process.stdin


@pytest.mark.long
def test_jobs_spread_over_two_nodes_and_outlive_the_loss_of_one(two_nodes, tmp_path):
    environment, cluster = two_nodes
    card = tmp_path / "card.json"  # which no node needs to have
    card.write_text('{"limits": {"max_steps": 222}}')
    arguments = ["--ray", environment.pop("address"), "--workers", 3, "--save-every", 0, "--model-card", card]
    with Server(tmp_path, *arguments, environment=environment).start(ready=False) as server:
        card.unlink()
        until(lambda: server.metric("splitreel_workers", state="idle") == 2)
        assert server.metric("splitreel_workers", state="waiting") == 1
        nodes = re.findall(r"ready on cpu of node (\w+)", " ".join(server.log()))
        assert len(set(nodes)) == 2

        long = QUICK | {"num_inference_steps": 222}
        jobs = [server.create(**long) for _ in range(2)]
        until(lambda: all(server.job(job_id)["step"] >= 5 for job_id in jobs))
        cluster.write(f"{nodes[0]}\n".encode()), cluster.flush()
        until(lambda: server.metric("splitreel_worker_restarts_total") == 1)
        assert server.video(jobs[0]) == server.video(jobs[1])
        moved = [job_id for job_id in jobs if any("restarts" in line for line in server.log(job_id))]
        assert len(moved) == 1 and server.metric("splitreel_step_seconds_count") < 2 * 222 + 5  # it did not start over
        assert server.kill(signal.SIGTERM) == 0


def test_a_local_cluster_listens_on_loopback_alone_and_goes_with_the_server(tmp_path):
    with Server(tmp_path, "--ray", "local") as server:
        assert server.video(server.create(**QUICK))
        api = psutil.Process(server.process.pid)
        everyone = [api, *api.children(recursive=True)]
        sockets = [each for process in everyone for each in process.net_connections()]
        assert len(sockets) > 5
        assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} <= {"127.0.0.1", "::1"}
        assert not [each for each in everyone if any(part.endswith("dashboard.py") for part in each.cmdline())]
        assert not [each for each in api.memory_maps() if "libtorch" in each.path]
        assert server.kill(signal.SIGTERM) == 0


@pytest.mark.parametrize(("workers", "cores", "each"), [(3, [8, 8], 4), (4, [16] * 3, 8), (2, [2, 2], 2), (9, [1], 1)])
def test_cpu_workers_are_sized_so_that_all_fit_the_nodes(workers, cores, each):
    settings = ServeSettings(ray="auto", workers=workers)
    assert _size_workers(settings, [{"CPU": count} for count in cores]).resources == {"CPU": each}


def test_a_local_cluster_does_not_wait_for_gpus_that_cannot_come():
    with pytest.raises(OptionError, match="need 4 GPUs, and Ray finds 2"):
        _size_workers(ServeSettings(ray="LOCAL", workers=2, ranks=2), [{"CPU": 8, "GPU": 2}])
