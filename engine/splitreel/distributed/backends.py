"""Connects the ranks with NCCL or gloo, on loopback only.

This uses torch's private options, because its public calls can only make groups inside the default process group,
which belongs to the user's program, and let gloo listen on the machine's outward address.
"""

import os
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

LOOPBACK = "127.0.0.1"
JOIN_TIMEOUT = timedelta(minutes=2)
EXCHANGE_TIMEOUT = timedelta(hours=6)  # a rank that dies is noticed at once, and a server has its own limit


def host_store() -> dist.TCPStore:
    """Starts the store through which the ranks find each other. Left to itself, it would listen on every address."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(LOOPBACK, port, is_master=True, timeout=JOIN_TIMEOUT, master_listen_fd=listener.detach())


def join_store(port: int) -> dist.TCPStore:
    return dist.TCPStore(LOOPBACK, port, timeout=JOIN_TIMEOUT)


def connect_backend(store: dist.Store, rank: int, size: int, device: torch.device) -> Any:
    if device.type == "cuda":
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        options: Any = dist.ProcessGroupNCCL.Options()
        options._timeout = EXCHANGE_TIMEOUT
        return dist.ProcessGroupNCCL(store, rank, size, options)
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout = [dist.ProcessGroupGloo.create_device(hostname=LOOPBACK)], JOIN_TIMEOUT
    backend: Any = dist.ProcessGroupGloo(store, rank, size, options)
    backend.set_timeout(EXCHANGE_TIMEOUT)
    return backend
