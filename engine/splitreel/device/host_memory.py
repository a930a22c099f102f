"""How much host memory there is, and how much of it this process holds."""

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
    """What the machine has free, or less if a container's limit leaves less. Cached files count as free."""
    available = _fields(Path("/proc/meminfo"))["MemAvailable"] * 1024
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):  # version 2, and version 1
            name, held = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
            for group in (Path(path), *Path(path).parents):
                limit = root / controllers / group.relative_to("/") / name
                if limit.exists() and (text := limit.read_text().strip()) != "max":
                    stat = limit.with_name("memory.stat")  # which gVisor's containers lack
                    used = _fields(stat).get(held) if stat.exists() else None
                    available = min(available, int(text) - (private_bytes() if used is None else used))
    return available


def private_bytes() -> int:
    """Resident, and not backed by a file."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * mmap.PAGESIZE


@contextlib.contextmanager
def private_peak(ceiling: int | None) -> Iterator[Callable[[], int]]:
    """Gives a function for the peak. It is sampled, since the kernel's own includes the mapped checkpoint.

    glibc keeps freed blocks, which can add a third to a peak. Above `ceiling` it is told to give them back.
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
