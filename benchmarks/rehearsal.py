"""Rehearses published models on a fake GPU, and prints each step's launches and bytes moved.

It fails on what would fail or stall on a real GPU. See docs/testing-cuda.md.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any


def rows(*arguments: str) -> Iterator[dict[str, Any]]:
    """Runs this command with the given arguments. It gets a process of its own, since it alters torch and Triton."""
    with subprocess.Popen([sys.executable, __file__, "--json", *arguments], stdout=subprocess.PIPE) as process:
        yield from map(json.loads, process.stdout)
    if process.returncode:
        raise RuntimeError("the rehearsal failed, and has printed the cause")


def environment(cache: str | os.PathLike[str]) -> dict[str, str]:
    """The variables that hide any real GPU and make Triton compile into `cache`. Set them before importing torch."""
    return {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}


def print_row(row: dict[str, Any], by_operation: bool) -> None:
    lines = {row["work"]: row}
    if by_operation:
        lines |= {f"    {operation}": counts for operation, counts in row["operations"].items()}
    for label, counts in lines.items():
        print(f"{label:<70}{counts['launches']:>7,} launches{counts['bytes'] / 1e9:>11,.2f} GB", flush=True)


def main() -> None:
    from rehearsal_engine import MODELS, SIZES, VAES, install, rehearse
    from rehearsal_triton import SHARED_MEMORY

    known = [*MODELS, *VAES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=known, default=known, help="default: all")
    parser.add_argument("--size", choices=SIZES, default="480p")
    parser.add_argument("--layers", type=int, help="default: each model's published depth")
    parser.add_argument("--capability", type=int, choices=[each for each in SHARED_MEMORY if each >= 89], default=90)
    parser.add_argument("--operations", action="store_true", help="list each operation, the most bytes first")
    parser.add_argument("--json", action="store_true", help="print one JSON object a row")
    arguments = parser.parse_args()

    gpu = install(arguments.capability)
    for name in arguments.models:
        for kind, work in rehearse(gpu, name, arguments.size, arguments.layers):
            row = {
                "work": f"{name}, {arguments.size}, {kind}",
                "launches": work.launches.total(),
                "bytes": work.bytes.total(),
                "operations": {
                    operation: {"launches": work.launches[operation], "bytes": size}
                    for operation, size in work.bytes.most_common()
                },
            }
            if arguments.json:
                print(json.dumps(row), flush=True)
            else:
                print_row(row, arguments.operations)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(environment(folder))
        main()
