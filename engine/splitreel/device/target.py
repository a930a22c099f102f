"""Resolves the engine's options to a device, a dtype and kernels on this machine."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from splitreel.device.host_memory import host_available, private_peak
from splitreel.errors import OptionError, SplitreelError
from splitreel.options import EngineOptions
from splitreel_kernels.attention import pick_attention
from splitreel_kernels.interface import Kernels
from splitreel_kernels.reference import TORCH

NVIDIA_DEVICE = Path("/dev/nvidiactl")
OLDEST_DRIVERS = {"12": "525", "13": "580"}  # by CUDA's major version


@dataclass(frozen=True)
class Target:
    """Says where and how one rank computes."""

    device: torch.device
    devices: list[torch.device]  # by rank
    dtype: torch.dtype
    kernels: Kernels
    threads: int | None  # This rank's CPU threads, if there are several ranks.

    @classmethod
    def choose(cls, options: EngineOptions, rank: int = 0, threads: int | None = None) -> "Target":
        devices = [_choose_device(name, index) for index, name in enumerate(options.devices)]
        device = devices[rank]
        if device.type == "cuda" and len(set(devices)) < len(devices):
            raise OptionError(f"a GPU can be only one of a video's devices: {','.join(options.devices)}")
        if len(devices) > 1:
            threads = threads or max(1, torch.get_num_threads() // len(devices))
        cuda = device.type == "cuda"
        capability = _start_cuda(device) if cuda else (0, 0)
        dtype = options.dtype_on(device.type)
        triton = cuda if options.kernels == "auto" else options.kernels == "triton"
        if dtype == "bfloat16" and cuda and capability < (8, 0):
            raise OptionError(f"{torch.cuda.get_device_name(device)} has no bfloat16: use --dtype float32")
        if options.quantize and cuda and (capability < (8, 9) or dtype != "bfloat16"):
            has = f"{torch.cuda.get_device_name(device)} in {dtype}"
            raise OptionError(f"--quantize fp8 needs bfloat16 and an Ada, Hopper or later GPU, and this is {has}")
        return cls(device, devices, getattr(torch, dtype), _load_triton(device) if triton else TORCH, threads)

    def with_attention(self, head_widths: set[int]) -> "Target":
        """Returns a target with the fastest installed attention. The torch kernels keep torch's own."""
        if self.device.type != "cuda" or self.kernels is TORCH:
            return self
        try:
            name, attend = pick_attention(torch.cuda.get_device_capability(self.device)[0], self.dtype, head_widths)
        except ImportError as error:
            raise OptionError(
                f"FlashAttention is installed and cannot be imported ({error}): repair or remove it"
            ) from error
        return replace(self, kernels=replace(self.kernels, attention=attend, attention_name=name))

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes the device current, because Triton launches on the current device wherever its tensors are."""
        with contextlib.ExitStack() as stack:
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
                # Before torch 2.12, the FP8 matmul on Ada runs on the default stream, whichever one is current.
                stack.enter_context(torch.cuda.stream(torch.cuda.default_stream(self.device)))
            if self.threads is not None:
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self.threads)
            yield

    def cap_memory(self, budget: int | None) -> None:
        """Keeps the CUDA allocator's cache within the budget. It affects the whole process, so that must be ours."""
        if self.device.type == "cuda" and budget:
            total = torch.cuda.get_device_properties(self.device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, budget / total), self.device)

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
        """Yields a function that returns the peak memory since the block began."""
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            yield lambda: torch.cuda.max_memory_allocated(self.device)
        else:
            with private_peak(private_ceiling) as peak:
                yield peak


def _choose_device(name: str, rank: int) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if not gpus and torch.version.cuda and NVIDIA_DEVICE.exists() and "CUDA_VISIBLE_DEVICES" not in os.environ:
        _start_cuda(torch.device("cuda", 0))  # There is a GPU that torch does not count. This raises the cause.
    if name == "auto" and not gpus:
        return torch.device("cpu")
    index = int(name.partition(":")[2] or rank)
    if index >= gpus:
        raise OptionError(f"there is no device cuda:{index}: torch {torch.__version__} sees {gpus} GPUs")
    return torch.device("cuda", index)


def _start_cuda(device: torch.device) -> tuple[int, int]:
    """Returns the GPU's compute capability. torch can count GPUs that its driver is too old to run."""
    try:
        return torch.cuda.get_device_capability(device)
    except RuntimeError as error:
        cause, built_for = str(error).partition(". ")[0].strip(), torch.version.cuda or "13"
        needed = OLDEST_DRIVERS.get(built_for.partition(".")[0], "a newer one")
        raise OptionError(
            f"cannot use {device} ({cause}). This torch is built for CUDA {built_for}, which needs NVIDIA driver "
            f"{needed} or later: update the driver, install a torch for an older CUDA, or give --devices cpu"
        ) from error


def _load_triton(device: torch.device) -> Kernels:
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise OptionError("the Triton kernels need a CUDA device: use --kernels torch")
    try:
        from splitreel_kernels.triton import TRITON
    except ImportError as error:
        raise OptionError(f"Triton cannot be imported ({error}): install it, or use --kernels torch") from error
    return TRITON


@contextlib.contextmanager
def out_of_memory_as(replacement: SplitreelError) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch's CPU allocator has no exception type of its own.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise replacement from error
        raise
