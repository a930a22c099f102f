"""Checks Splitreel on a GPU, in stages of under eight minutes each. docs/gpu-check.md describes them."""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import gpu_kit
from stage_runner import Group, StageRunner, all_passed

ROOT = Path(__file__).resolve().parents[1]
STAGE_SECONDS = 460  # The rest of the eight minutes is for starting Python and deleting temporary files.
FIND_GPU_SECONDS = 90
FIND_GPU = "import sys, torch; print(torch.cuda.get_device_name()) if torch.cuda.is_available() else sys.exit(1)"


def gpu_test_files():
    paths = [path for folder in ("kernels", "engine") for path in sorted((ROOT / "tests" / folder).rglob("test_*.py"))]
    return [str(path.relative_to(ROOT)) for path in paths if b"pytest.mark.gpu" in path.read_bytes()]


# The most informative stage is first. Within a stage the slowest group is last, since it gets the time left over.
STAGES = {
    "tests": gpu_test_files(),
    "profile": ["gpu-profile-wan", "gpu-profile-lingbot"],
    "full-size": ["gpu-full-size"],
    "kernels": ["gpu-sparse", "gpu-tiles", "gpu-experts"],
    "wan": ["gpu-video"],
    "steps": ["gpu-fast", "gpu-lingbot"],
    "memory": ["gpu-peak", "gpu-streaming"],
    "ranks": ["gpu-ranks"],
}


def make_group(name, results_path, toy):
    if name in STAGES["tests"]:
        # -P keeps the folder kernels/ from shadowing Hugging Face's package of that name.
        options = ["-m", "gpu", "--verbose", "-rfEs", "--tb=short", "-p", "no:cacheprovider"]
        return Group(name, [sys.executable, "-P", "-m", "pytest", *options, ROOT / name])
    command = [sys.executable, ROOT / "benchmarks/run.py", name, "--results", results_path]
    return Group(name, [*command, "--toy"] if toy else command)


def make_environment(kit_packages, toy):
    module_path = [ROOT / "engine", ROOT / "kernels", kit_packages, os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(folder) for folder in module_path if folder),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "HF_HUB_OFFLINE": "1",
        "TRITON_INTERPRET": "1" if toy else "0",
    }
    if toy:
        environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}  # More threads only slow toy work down.
    return environment


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"stages ({', '.join(STAGES)}) or single groups; by default, all")
    parser.add_argument("--results", type=Path, required=True, help="the folder for check.log and results.jsonl")
    parser.add_argument("--kit", type=Path, help="the folder of wheels that `make gpu-kit` gathered")
    parser.add_argument("--toy", action="store_true", help="run on the CPU at toy size, to try the check itself")
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)), help="test files run at once")
    arguments = parser.parse_args()
    known = [*STAGES, *(name for names in STAGES.values() for name in names)]
    for name in arguments.names:
        if name not in known:
            parser.error(f"{name!r} is not a stage or a group: choose from {', '.join(known)}")
    if arguments.processes < 1:
        parser.error("--processes must be at least 1")
    return arguments


def main():
    stage_start = time.monotonic()  # The first stage's time includes unpacking the kit and finding the GPU.
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    outcomes = {}
    with tempfile.TemporaryDirectory() as kit_packages:
        if arguments.kit:
            gpu_kit.unpack(arguments.kit, kit_packages)
        runner = StageRunner(arguments.results, make_environment(kit_packages, arguments.toy))
        if not arguments.toy:  # With no GPU, the tests would pass on the CPU.
            find_gpu = Group("find-gpu", [sys.executable, "-c", FIND_GPU])
            if not all_passed(runner.run([find_gpu], stage_start + FIND_GPU_SECONDS)):
                sys.exit("error: torch sees no GPU. To try the check on a CPU, add --toy")
        for stage in dict.fromkeys(arguments.names or STAGES):
            groups = [make_group(name, runner.results_path, arguments.toy) for name in STAGES.get(stage, [stage])]
            processes = arguments.processes if stage == "tests" else 1  # A benchmark needs the GPU to itself.
            outcomes |= runner.run(groups, stage_start + STAGE_SECONDS, processes)
            stage_start = time.monotonic()
    for name, outcome in outcomes.items():
        print(f"{outcome:10} {name}")
    print(f"The log and the results are in {arguments.results}")
    sys.exit(0 if all_passed(outcomes) else 1)


if __name__ == "__main__":
    try:
        main()
    except gpu_kit.KitError as error:
        sys.exit(f"error: {error}")
