"""The device, dtype and kernels that the options mean on this machine."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from splitreel.errors import OptionError
from splitreel.options import EngineOptions
from splitreel.placement.memory import host_available, private_peak
from splitreel_kernels.interface import Kernels
from splitreel_kernels.twins import TORCH


@dataclass(frozen=True)
class Target:
    device: torch.device
    dtype: torch.dtype
    kernels: Kernels

    @classmethod
    def choose(cls, options: EngineOptions) -> "Target":
        if len(options.devices) > 1:
            raise OptionError(f"an engine runs on one device, and {len(options.devices)} were given")
        device = _choose_device(options.devices[0])
        cuda = device.type == "cuda"
        dtype = options.dtype_on(device.type)
        triton = cuda if options.kernels == "auto" else options.kernels == "triton"
        if dtype == "bfloat16" and cuda and torch.cuda.get_device_capability(device)[0] < 8:
            raise OptionError(f"{torch.cuda.get_device_name(device)} has no bfloat16: use --dtype float32")
        return cls(device, getattr(torch, dtype), _load_triton(device) if triton else TORCH)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def current(self) -> contextlib.AbstractContextManager[object]:
        """Triton launches on the thread's current device, wherever its tensors are."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def free_memory(self) -> int:
        if self.device.type == "cuda":
            cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
            return torch.cuda.mem_get_info(self.device)[0] + cached
        return host_available()

    @contextlib.contextmanager
    def peak_memory(self, private_ceiling: int | None) -> Iterator[Callable[[], int]]:
        """Gives a function for the most that has been held within the block."""
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            yield lambda: torch.cuda.max_memory_allocated(self.device)
        else:
            with private_peak(private_ceiling) as peak:
                yield peak


def _choose_device(name: str) -> torch.device:
    gpus = torch.cuda.device_count()
    if name == "cpu" or (name == "auto" and not gpus):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= gpus:
        raise OptionError(f"there is no device {name}: torch {torch.__version__} sees {gpus} GPUs")
    return torch.device("cuda", index)


def _load_triton(device: torch.device) -> Kernels:
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise OptionError("the Triton kernels need a CUDA device: use --kernels torch")
    try:
        from splitreel_kernels.fused import TRITON
    except ImportError as error:
        raise OptionError(f"Triton cannot be imported ({error}): install it, or use --kernels torch") from error
    return TRITON
