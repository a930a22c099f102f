"""The device, dtype and kernels that the options mean on this machine."""

import contextlib
import os
import resource
import sys
from dataclasses import dataclass

import torch

from splitreel.errors import OptionError
from splitreel.options import EngineOptions
from splitreel_kernels import TORCH, Kernels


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
        dtype = ("bfloat16" if cuda else "float32") if options.dtype == "auto" else options.dtype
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

    def reset_peak_memory(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)

    def peak_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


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
