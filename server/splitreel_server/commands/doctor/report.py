"""Runs each check, and prints its finding as it comes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from splitreel.options import EngineOptions
from splitreel_server.commands.doctor import devices, host, model
from splitreel_server.commands.doctor.finding import Finding


def run_checks(options: EngineOptions, data_dir: Path, with_model: bool) -> bool:
    """Prints every check's finding, and returns False if one failed."""
    gpus = torch.cuda.device_count()
    checks: dict[str, Callable[[], Finding]] = {
        "driver": devices.driver,
        "devices": partial(devices.devices, options),
        "kernels": partial(devices.kernels, options),
        "attention": partial(devices.attention, options),
        "link": partial(devices.link, options),
        "ffmpeg": host.ffmpeg,
        "host memory": host.memory,
        "shared memory": partial(host.shared_memory, gpus),
        "locked memory": partial(host.locked_memory, gpus),
        "disk": partial(host.disk, data_dir),
    }
    if with_model:
        checks["model"] = partial(model.compare, options)
    verdicts = []
    for name, check in checks.items():
        try:
            verdict, text = check()
        except Exception as error:  # A broken driver may raise anything, and the other checks should still run.
            verdict, text = "failed", " ".join(str(error).split())[:600] or repr(error)
        print(f"{verdict:8}{name:15}{text}", flush=True)
        verdicts.append(verdict)
    return "failed" not in verdicts
