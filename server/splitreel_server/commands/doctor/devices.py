"""Checks the driver, the GPUs and their kernels."""

import itertools
import time
from pathlib import Path

import torch

from splitreel.device.target import Target
from splitreel.engine import Engine
from splitreel.offload.transfers import pinned_bytes
from splitreel.options import EngineOptions
from splitreel.request import VideoRequest
from splitreel.units import in_units
from splitreel_kernels.attention import FLASH
from splitreel_kernels.check import checked
from splitreel_kernels.reference import TORCH
from splitreel_server.commands.doctor.finding import Finding, ok_if

SLOW_LINK = 10  # GB/s; sixteen lanes of PCIe 3 give 12


def driver() -> Finding:
    build = f"torch {torch.__version__}" + (f" for CUDA {torch.version.cuda}" if torch.version.cuda else " for CPUs")
    if torch.cuda.is_available():
        return Finding("ok", f"{build} has a working driver")
    if not Path("/dev/nvidiactl").exists():
        return Finding("warning", f"{build}, and no NVIDIA driver: a container needs --gpus all to see one")
    advice = "update the driver, or install a torch for its CUDA" if torch.version.cuda else "install a CUDA build"
    return Finding("failed", f"{build} cannot use this machine's GPUs: {advice}")


def devices(options: EngineOptions) -> Finding:
    target = Target.choose(options)
    if target.device.type == "cpu":
        return Finding(
            "ok", f"the CPU, with {torch.get_num_threads()} threads and {torch.backends.cpu.get_cpu_capability()}"
        )
    cards = {index: torch.cuda.mem_get_info(index) for index in range(torch.cuda.device_count())}
    listed = (f"cuda:{i} {torch.cuda.get_device_name(i)}, {in_units(free)} free" for i, (free, _) in cards.items())
    return ok_if(
        "; ".join(listed), all(2 * free > total for free, total in cards.values()), "another program is using one"
    )


def kernels(options: EngineOptions) -> Finding:
    """Makes a demo video. Loading compares each kernel with its reference, and several devices also connect."""
    with Engine(
        options.model_copy(update={"model": "demo", "revision": None, "model_card": None, "lora": ()})
    ) as engine:
        engine.generate(VideoRequest(prompt="a red circle", num_frames=5, num_inference_steps=5))
    how = "the torch kernels" if engine.target.kernels is TORCH else "the Triton kernels match their references, and"
    return Finding("ok", f"{how} made a video on {', '.join(map(str, engine.target.devices))}")


def attention(options: EngineOptions) -> Finding:
    target = Target.choose(options).with_attention({128})
    with target.current():
        checked(target.kernels).attention(*torch.randn(3, 1, 1024, 2, 128).to(target.device, target.dtype))
    name = target.kernels.attention_name
    could = target.device.type == "cuda" and torch.cuda.get_device_capability(target.device)[0] in FLASH[0][3]
    slower = could and name.startswith("SDPA") and target.kernels is not TORCH and target.dtype == torch.bfloat16
    return ok_if(name, not slower, "FlashAttention 4 is faster here: pip install '.[flash]'")


def link(options: EngineOptions) -> Finding:
    device = Target.choose(options).device
    if device.type == "cpu":
        return Finding("ok", "none to measure without a GPU")
    source, copy = pinned_bytes(2**28), torch.empty(2**28, dtype=torch.uint8, device=device)
    copy.copy_(source)
    start = time.perf_counter()
    copy.copy_(source)
    rate = len(source) / (time.perf_counter() - start) / 1e9
    fact = f"{rate:.0f} GB/s from the host"
    pairs = itertools.combinations(range(torch.cuda.device_count()), 2)
    if not all(torch.cuda.can_device_access_peer(*pair) for pair in pairs):
        return Finding("warning", f"{fact}; some GPUs have no direct path, so use --parallel guidance")
    return ok_if(fact, rate > SLOW_LINK, "streamed weights may stall; check the PCIe slot")
