"""The benchmarks' arithmetic, and every GPU group at toy size, so that a GPU is not the first to meet a typo."""

import json
import math
import pkgutil

import pytest
import torch

import denoising
import full_size
import lossy
import memory
import run
import whole_video
from extrapolation import extrapolate, extrapolate_jobs
from scales import REAL, TOY, TOY_WAN
from synthetic import WAN_1_3B

ROW_COUNTS = {"gpu-full-size": 4, "gpu-sparse": 1, "gpu-tiles": 4, "gpu-experts": 6, "gpu-video": 3, "gpu-fast": 6}
ROW_COUNTS |= {"gpu-lingbot": 1, "gpu-peak": 1, "gpu-streaming": 2, "gpu-ranks": 6}


def step_seconds(layers, layer=0.1, first_layer=0.063):
    """A made-up cost model: an embedding and a head, a cheap first layer, and ordinary layers."""
    return 0.02 + first_layer + (layers - 1) * layer


def job_marks(layers, steps):
    """The clock at a job's start and after each step. Some of its once-a-job work grows with depth."""
    start, set_up = 100, 0.7 + 0.03 * layers
    return [start, *(start + set_up + done * step_seconds(layers) for done in range(1, steps + 1))]


@pytest.mark.parametrize("depths", [(1, 3), (2, 4), (8, 4)])
def test_two_depths_give_a_whole_models_step_despite_a_cheap_first_layer(depths):
    assert extrapolate({depth: step_seconds(depth) for depth in depths}, 40) == pytest.approx(3.983)


@pytest.mark.parametrize("timed_steps", [2, 3, 5])
def test_once_a_job_work_is_counted_once(timed_steps):
    times = {("ours", depth): whole_video.denoising_times(job_marks(depth, timed_steps)) for depth in (4, 8)}
    assert extrapolate_jobs(times, timed_steps, 48, 40) == {"ours": pytest.approx(2.14 + 40 * 4.783)}


def test_gpu_fast_reports_the_cost_models_whole_steps(monkeypatch):
    layer_seconds = dict(zip(lossy.STEP_KINDS, (0.13, 0.1, 0.05), strict=True))

    def race(contenders, _repeats):
        return {(kind, depth): {"total": step_seconds(depth, layer_seconds[kind])} for kind, depth in contenders}

    monkeypatch.setattr(lossy, "race", race)
    dense, sparse, whole, *_ = lossy.steps(TOY)
    assert [dense["seconds"], sparse["seconds"]] == pytest.approx([3.983, 2.033])
    assert whole["seconds"] == pytest.approx(8 * 3.983 + 12 * 2.033)
    assert dense["baseline_seconds"] == {"our exact step": pytest.approx(5.153)}


@pytest.mark.long
def test_gpu_lingbot_streams_at_both_depths_and_reports_the_cost_models_whole_job(monkeypatch):
    def denoising_by_cost_model(engine, **request):
        stats = engine.generate(memory.VideoRequest(**request)).stats
        depth = len({load["layer"] for load in stats["expert_loads"]})
        misses.setdefault(depth, []).append(stats["cache"]["misses"])
        return lambda: whole_video.denoising_times(job_marks(depth, request["num_inference_steps"]))

    misses = {}
    monkeypatch.setattr(memory, "our_denoising", denoising_by_cost_model)
    (row,) = memory.lingbot(TOY)
    assert row["seconds"] == pytest.approx(2.14 + 40 * 4.783) and 0 < row["resident_share"] < 0.4
    assert len(misses) == 2 and all(streamed > resident for resident, streamed in misses.values())


def test_the_cpu_workload_has_as_much_attention_as_a_real_video():
    real = denoising.attention_share(WAN_1_3B, REAL.wan_480p)
    assert real == pytest.approx(0.7, abs=0.01)
    assert denoising.attention_share(denoising.MODEL, denoising.VIDEO) == pytest.approx(real, abs=0.005)


def test_the_cpu_workload_runs_at_toy_size():
    (row,) = denoising.rows(torch.bfloat16, (1, 2), 1, WAN_1_3B | TOY_WAN, TOY.wan_480p)
    measured = row["measured_seconds"]
    assert row["seconds"] == pytest.approx(29 * measured["ours, depth 2"] - 28 * measured["ours, depth 1"])
    assert row["baseline"] == "diffusers"


@pytest.mark.parametrize("name", run.CPU_GROUPS)
def test_a_cpu_group_names_a_function(name):
    assert callable(pkgutil.resolve_name(run.CPU_GROUPS[name]))


@pytest.mark.long
@pytest.mark.parametrize("name", run.GPU_GROUPS)
def test_a_gpu_group_runs_at_toy_size(name):
    if torch.cuda.is_available():
        pytest.skip("needs Triton's interpreter; `make gpu-check` runs the group at its real size")
    rows = json.loads(json.dumps(list(run.group_rows(name, TOY)), allow_nan=False))
    if name in ROW_COUNTS:
        assert len({row["work"] for row in rows}) == ROW_COUNTS[name]
    else:
        steps = [row for row in rows if "kernel" not in row]
        assert len(steps) == (3 if name == "gpu-profile-wan" else 1)
        for step in steps:
            kernels = [row for row in rows if "kernel" in row and row["work"] == step["work"]]
            assert math.isclose(sum(row["share"] for row in kernels), 1)
            assert any("attention" in row["kernel"] for row in kernels)


@pytest.mark.long
def test_the_full_size_group_serves_a_video_that_agrees_with_diffusers():
    served, *_ = rows = list(full_size.rows(toy=True))
    assert served["streamed"] == "5 frames of 832x480" and served["latents_differ_by"] < 1e-4
    (cold,) = (row for row in rows if "private_gib" in row)
    assert cold["latents_differ_by"] < 0.05
