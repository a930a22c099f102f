"""Measures how much host memory is free, and how much this process holds."""

import contextlib
import ctypes
import mmap
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
SAMPLE_SECONDS = 0.005
TRIM_STEP_BYTES = 2**24


def _fields(path: Path) -> dict[str, int]:
    return {name.rstrip(":"): int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}


def host_available(root: Path = CGROUPS, membership: Path = Path("/proc/self/cgroup")) -> int:
    """Returns the free bytes of the machine, or of its container if that has fewer. Cached files count as free."""
    available = _fields(Path("/proc/meminfo"))["MemAvailable"] * 1024
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):  # These are the forms of cgroups version 2 and version 1.
            name, usage_field = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
            for group in (Path(path), *Path(path).parents):
                limit = root / controllers / group.relative_to("/") / name
                if limit.exists() and (text := limit.read_text().strip()) != "max":
                    stat = limit.with_name("memory.stat")  # gVisor's containers lack this file.
                    used = _fields(stat).get(usage_field) if stat.exists() else None
                    available = min(available, int(text) - (private_bytes() if used is None else used))
    return available


def private_bytes() -> int:
    """Returns this process's resident memory that is not backed by a file."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * mmap.PAGESIZE


@contextlib.contextmanager
def private_peak(ceiling: int | None) -> Iterator[Callable[[], int]]:
    """Yields a function that returns the peak of `private_bytes`. The kernel's own peak includes mapped files.

    glibc keeps freed blocks, which can add a third to a peak. Above `ceiling`, it is told to give them back.
    """
    peak, done = private_bytes(), threading.Event()
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # other C libraries give blocks back by themselves

    def sample() -> None:
        nonlocal peak, ceiling
        while not done.wait(SAMPLE_SECONDS):
            peak = max(peak, now := private_bytes())
            if trim and ceiling is not None and now > ceiling:
                trim(0)
                # What is left is in use, perhaps by the rest of the program. Trimming again would only slow it down.
                ceiling = max(ceiling, private_bytes() + TRIM_STEP_BYTES)

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield lambda: max(peak, private_bytes())
    finally:
        done.set()
