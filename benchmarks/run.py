"""Runs groups of benchmarks by name, prints their rows, and appends them to a file as lines of JSON."""

import argparse
import gc
import json
from importlib.metadata import version
from pathlib import Path
from pkgutil import resolve_name

import diffusers
import torch
import transformers

from results import append_result
from scales import REAL, TOY

# A group's module is imported only when it runs, because the GPU groups must not need the server's packages.
CPU_GROUPS = {
    "demo": "whole_video:demo",
    "experts": "expert_layer:cpu_rows",
    "float32": "denoising:float32",
    "bfloat16": "denoising:bfloat16",
    "full-vae": "whole_video:full_vae",
    "rehearsal": "rehearsal:rows",
    "full-size": "full_size:rows",
    "cache": "memory:billion",
    "claims": "memory:claims",
    "service": "service:rows",
    "ranks": "scaling:cpu_ranks",
    "workers": "scaling:workers",
    "crowd": "crowd:rows",
    "demo-check": "demo_check:rows",
    "study": "study:rows",
    "expert-budget": "study:budget_rows",
    "fast": "lossy:shapes",
    "interfaces": "interfaces:rows",
    "start": "interfaces:start",
    "growth": "interfaces:growth",
    "upcycle": "interfaces:upcycling",
}
# Each of these takes a `Scale`.
GPU_GROUPS = {
    "gpu-profile-wan": "kernel_profile:wan",
    "gpu-profile-lingbot": "kernel_profile:lingbot",
    "gpu-full-size": "gpu_full_size:rows",
    "gpu-sparse": "lossy:sparse_kernel",
    "gpu-tiles": "expert_layer:tile_rows",
    "gpu-experts": "expert_layer:gpu_rows",
    "gpu-video": "whole_video:real_shapes",
    "gpu-fast": "lossy:steps",
    "gpu-lingbot": "memory:lingbot",
    "gpu-peak": "memory:gpu_peak",
    "gpu-streaming": "memory:streaming",
    "gpu-ranks": "scaling:gpu_ranks",
}


def group_rows(name, scale):
    if name in GPU_GROUPS:
        return resolve_name(GPU_GROUPS[name])(scale)
    return resolve_name(CPU_GROUPS[name])()


def describe_machine():
    machine = {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
    }
    return machine | {name: version(name) for name in ("torch", "transformers", "diffusers")}


def to_four_digits(row):
    return json.loads(json.dumps(row), parse_float=lambda text: float(f"{float(text):.4g}"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=CPU_GROUPS | GPU_GROUPS)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--toy", action="store_true", help="run the GPU groups on the CPU, at toy size")
    arguments = parser.parse_args()
    for library in (diffusers, transformers):
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()

    for name in arguments.names:
        gc.collect()  # This frees the last group's engines.
        append_result(arguments.results, {"group": name, "machine": describe_machine(), "toy": arguments.toy})
        for row in group_rows(name, TOY if arguments.toy else REAL):
            append_result(arguments.results, {"group": name} | row)
            print(json.dumps(to_four_digits(row)))


if __name__ == "__main__":
    main()
