"""Checks the host: ffmpeg, memory and the disk."""

import resource
import shutil
import tempfile
from pathlib import Path

import numpy as np

from splitreel.device.host_memory import host_available
from splitreel.media.mp4 import write_mp4
from splitreel.units import in_units
from splitreel_server.commands.doctor.finding import Finding, ok_if

GIB = 2**30
SHARED_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "ceph", "fuse.")


def ffmpeg() -> Finding:
    with tempfile.TemporaryDirectory() as folder:
        write_mp4(Path(folder, "trial.mp4"), np.zeros((5, 32, 32, 3), np.uint8), 16)
    return Finding("ok", "encodes H.264")


def memory() -> Finding:
    free = host_available()
    return ok_if(f"{in_units(free)} free", free > 4 * GIB, "with under 4GiB, no streamed weight is pinned")


def shared_memory(gpus: int) -> Finding:
    size = shutil.disk_usage("/dev/shm").total
    advice = "NCCL and Ray need more between several GPUs, so give the container --shm-size=1g"
    return ok_if(f"/dev/shm holds {in_units(size)}", size >= GIB or gpus < 2, advice)


def locked_memory(gpus: int) -> Finding:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        return Finding("ok", "no limit")
    return ok_if(f"limited to {in_units(limit)}", not gpus, "pinning may be refused, so set --ulimit memlock=-1")


def disk(data_dir: Path) -> Finding:
    folder = next(each for each in (data_dir.resolve(), *data_dir.resolve().parents) if each.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return Finding("failed", f"cannot write in {folder} ({error.strerror}): give another --data-dir")
    mounts = {Path(place): kind for _, place, kind, *_ in map(str.split, Path("/proc/mounts").read_text().splitlines())}
    kind = next(mounts[each] for each in (folder, *folder.parents) if each in mounts)
    if kind.startswith(SHARED_FILE_SYSTEMS) and "overlay" not in kind:
        return Finding("failed", f"{folder} is on {kind}, where SQLite's WAL is not safe: use a local --data-dir")
    free = shutil.disk_usage(folder).free
    return ok_if(f"{in_units(free)} free for {data_dir}", free > 2 * GIB, "jobs pause when it is nearly full")
