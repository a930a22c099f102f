"""Where a guided step's time goes, kernel by kernel. At toy size, torch's CPU operators stand in for the kernels."""

import tempfile
from pathlib import Path

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from guided_step import STEP_KINDS, prepare_step
from scales import NARROW_VAE
from splitreel import Engine
from synthetic import write_lingbot, write_wan
from timing import now, race, timed

NAME_LENGTH = 160  # The names of C++ templates run to thousands of characters.


def kernel_times(step, device):
    """Returns (seconds, launches, name) for each kernel that `step` launches, the slowest first."""
    activity = ProfilerActivity.CUDA if device == "cuda" else ProfilerActivity.CPU
    with profile(activities=[activity]) as profiler:
        step()
        now()  # This waits for the device.
    events = profiler.key_averages()
    if device == "cuda":
        kernels = [event for event in events if event.device_type == DeviceType.CUDA]
        times = [(event.self_device_time_total / 1e6, event.count, event.key) for event in kernels]
    else:
        times = [(event.self_cpu_time_total / 1e6, event.count, event.key) for event in events]
    if not times:
        raise RuntimeError("the profiler recorded no kernels: CUPTI may be missing or not permitted on this machine")
    return sorted(times, reverse=True)


def profile_rows(work, step, scale):
    """One row for the whole step, which is timed without the profiler, and then one for each kernel."""
    seconds = race({"step": timed(step)}, scale.repeats)["step"]["total"]
    kernels = kernel_times(step, scale.device)
    busy = sum(kernel_seconds for kernel_seconds, _, _ in kernels)
    yield {"work": work, "seconds": seconds, "kernel_seconds": busy, "launches": sum(count for _, count, _ in kernels)}
    for kernel_seconds, launches, name in kernels:
        measures = {"share": kernel_seconds / busy, "seconds": kernel_seconds, "launches": launches}
        yield {"work": work, **measures, "kernel": name[:NAME_LENGTH]}


def wan(scale):
    """Two layers, because in the first the branches share self-attention and attention is never sparse."""
    with tempfile.TemporaryDirectory() as folder:
        with torch.device(scale.device):
            write_wan(folder, scale.wan | {"num_layers": 2}, NARROW_VAE, dtype=torch.bfloat16)
        for kind, (quantize, density) in STEP_KINDS.items():
            with Engine.load(folder, device=scale.device, dtype="bfloat16", quantize=quantize) as engine:
                step = prepare_step(engine, scale.wan_480p, density)
                yield from profile_rows(f"two layers of Wan 14B, 480p, {kind}", step, scale)


def lingbot(scale):
    with tempfile.TemporaryDirectory() as name:
        with torch.device(scale.device):
            folder = write_lingbot(Path(name, "model"), scale.lingbot | {"depth": 1})
        with Engine.load(folder, device=scale.device, dtype="bfloat16") as engine:
            step = prepare_step(engine, scale.lingbot_480p)
            yield from profile_rows("one layer of LingBot 30B, 480p, exact", step, scale)
