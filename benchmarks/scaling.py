"""More devices for one video, and more workers for one queue."""

import contextlib
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from extrapolation import extrapolate_contenders
from scales import channels, video
from splitreel import Engine
from synthetic import WAN_1_3B, recipe, write_sparse, write_wan
from timing import race, row
from whole_video import GUIDED, our_denoising, ours

MODES = {"dense": ("guidance", "sequence"), "channel-split": ("experts",)}  # that each kind of model is run in


def write_model(folder, kind, model, vae, device, dtype):
    with torch.device(device):
        dense = write_wan(folder / "dense", model, vae, dtype=dtype)
        if kind == "dense":
            return dense
        expert_width = model["ffn_dim"] * 2 // 3 // 8 * 8
        moe = recipe(kind, channels(model), expert_width, list(range(model["num_layers"])))
        return write_sparse(dense, folder / kind, moe)


def race_modes(kind, model, vae, devices, dtype, make_contender, repeats):
    """Races one rank against each of this kind of model's modes."""
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as engines:
        folder = write_model(Path(name), kind, model, vae, devices[0], dtype)
        options = {"one rank": {"device": devices[0]}}
        options |= {mode: {"devices": devices, "parallel": mode} for mode in MODES[kind]}
        contenders = {
            mode: make_contender(engines.enter_context(Engine.load(folder, dtype=dtype, **each)))
            for mode, each in options.items()
        }
        warm_ups = {mode: partial(run, num_frames=1) for mode, run in contenders.items()}
        return race(contenders, repeats, warm_ups if devices[0] == "cpu" else None)


def cpu_ranks(repeats=3):
    """Two ranks against one, each with one thread.

    One rank computes the first layer's self-attention once for both guidance branches, and two compute it twice.
    With eight layers that holds `guidance` to 1.96 times one rank's speed, which is near enough to a whole model's.
    """
    model, threads = WAN_1_3B | {"num_layers": 8}, torch.get_num_threads()
    make_contender = partial(ours, **GUIDED, **video(256, 256, 5), num_inference_steps=1)
    torch.set_num_threads(1)
    for kind, modes in MODES.items():
        times = race_modes(kind, model, {"base_dim": 16}, ["cpu", "cpu"], torch.float32, make_contender, repeats)
        for mode in modes:
            for stage, seconds in times[mode].items():
                yield row(f"2 ranks, {mode}: {stage}", seconds, {"one rank": times["one rank"][stage]})
    torch.set_num_threads(threads)


def gpu_ranks(scale, depths=(2, 4)):
    """All the GPUs against one: a guided step of Wan 14B in each mode, and the VAE."""
    devices = ["cpu", "cpu"] if scale.toy else [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if len(devices) < 2:
        yield {"work": "several ranks", "skipped": "needs two GPUs"}
        return
    request, layers = GUIDED | scale.wan_480p | {"num_inference_steps": 3}, scale.wan["num_layers"]

    def make_contender(engine):
        denoise, generate = our_denoising(engine, **request), ours(engine, **request)
        return lambda **changes: denoise(**changes) | {"decode": generate(**changes, num_inference_steps=1)["decode"]}

    for kind, modes in MODES.items():
        times = {}
        for depth in depths:
            model = scale.wan | {"num_layers": depth}
            at_depth = race_modes(kind, model, scale.vae, devices, torch.bfloat16, make_contender, scale.repeats)
            times |= {(mode, depth): stages for mode, stages in at_depth.items()}
        step = extrapolate_contenders(times, "step", layers)
        for mode in modes:
            work = f"{len(devices)} ranks, {mode}"
            yield row(f"{work}: a step of {layers} layers (extrapolated)", step[mode], {"one rank": step["one rank"]})
            yield row(f"{work}: decode", at_depth[mode]["decode"], {"one rank": at_depth["one rank"]["decode"]})


def workers(jobs=12, repeats=3):
    """Jobs a minute over HTTP, with one thread a worker. The API process and ffmpeg have no core of their own."""
    from server import Server, until

    def serve(server):
        start = time.perf_counter()
        ids = [server.create(seed=seed, num_inference_steps=50) for seed in range(jobs)]
        for job_id in ids:
            until(lambda: time.sleep(0.1) or server.job(job_id)["status"] == "completed")  # noqa: B023
        return {"total": time.perf_counter() - start}

    one_thread = {"OMP_NUM_THREADS": "1"}
    with (
        tempfile.TemporaryDirectory() as first,
        tempfile.TemporaryDirectory() as second,
        Server(first, "--devices", "cpu", environment=one_thread) as one,
        Server(second, "--devices", "cpu", "--workers", 2, environment=one_thread) as two,
    ):
        until(lambda: two.metric("splitreel_workers", state="idle") == 2)
        warm_ups = {
            each: lambda each=each: [each.video(i) for i in (each.create(), each.create())] for each in (one, two)
        }
        times = race({"one": partial(serve, one), "two": partial(serve, two)}, repeats, warm_ups)
    rates = {name: 60 * jobs / each["total"] for name, each in times.items()}
    yield row("two workers", times["two"]["total"], {"one worker": times["one"]["total"]}, jobs_a_minute=rates)
