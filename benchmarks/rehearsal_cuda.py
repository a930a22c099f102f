"""A fake CUDA device. Its tensors have shapes, strides and dtypes but no values, and CPU tensors stay real.

torch has no public way to do this, so this file uses its private API. `FakeGpu.install` changes the whole process for
good, and so belongs in a process of its own.
"""

import contextlib
import ctypes
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
MEMORY = 2**40  # bytes, so that every model is resident
GRID_LIMITS = (2**31 - 1, 65535, 65535)
CUDA_DEVICE_TYPE, META_DEVICE_TYPE = 1, 14  # from c10's DeviceType.h
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

COPIES = {aten._to_copy, aten.copy_}
# These give the host a value from the device.
READS = {aten._local_scalar_dense, aten.equal, aten.allclose, aten._linalg_check_errors}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# These launch nothing, and are not views by their schemas.
FREE = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, aten._unsafe_view}
# These take only a shape, a dtype or a device from their first argument.
FROM_TEMPLATE = {aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full}
FROM_TEMPLATE |= {aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like}
OVERWRITES = {aten.fill_, aten.zero_}
# These read no more of their first argument than they return.
GATHERS = {aten.gather, aten.index, aten.index_select, aten.embedding}


class Fault(Exception):
    """Something that would fail, stall or give a wrong result on a GPU."""


class StrayTensor(Fault):
    pass


class HostWait(Fault):
    pass


class GridTooLarge(Fault):
    pass


class OffsetOverflow(Fault):
    pass


class Work:
    """Launches, and bytes read or written, by operation."""

    def __init__(self) -> None:
        self.launches: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()

    def add(self, operation: str, size: int) -> None:
        self.launches[operation] += 1
        self.bytes[operation] += size


def distinct_bytes(tensor: Tensor) -> int:
    """The size of a tensor, in which an expanded axis counts once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()


def last_offset(tensor: Tensor) -> int:
    """How many elements lie between a tensor's first and last."""
    return sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def check_grid(name: str, grid: Iterable[int]) -> None:
    for axis, size, limit in zip("xyz", grid, GRID_LIMITS, strict=False):
        if size > limit:
            raise GridTooLarge(f"{name} has {size} blocks on the grid's {axis} axis, where CUDA allows {limit}")


def calling_function() -> str:
    """The qualified name of the innermost function that is part of neither torch nor this file."""
    frame = sys._getframe()
    while frame.f_globals["__name__"].partition(".")[0] in ("torch", __name__):
        frame = frame.f_back
    return frame.f_code.co_qualname


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def forbid_wait(function: str, cause: str) -> Any:
    raise HostWait(f"{function} makes the host wait for the GPU, with {cause}")


class FakeGpu(TorchDispatchMode):
    """Checks and counts every torch operation that touches the device."""

    def __init__(self, capability: int) -> None:
        """`capability` is the compute capability without its dot, such as 90 for an H100."""
        super().__init__()
        self.capability = capability
        self.work = Work()
        # Gets the waiting function and the cause whenever the host would wait. It returns what the host reads.
        self.on_wait: Callable[[str, str], Any] = forbid_wait
        self._fake = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)

    def install(self) -> None:
        """Makes `torch.cuda` describe this device. Operations reach it only within `with` this object."""
        # Indexing sets a device guard, and a CPU build has none for CUDA. The meta device's guard does nothing.
        c10 = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libc10.so"))
        guards = (ctypes.c_void_p * (META_DEVICE_TYPE + 1)).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
        guards[CUDA_DEVICE_TYPE] = guards[META_DEVICE_TYPE]
        torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor(data, device=...)` shows its copy
        FakeTensor.new_tensor = _new_tensor

        def synchronize(device: Any = None) -> None:
            self.on_wait(calling_function(), "synchronize")

        stream = SimpleNamespace(synchronize=synchronize)
        answers = {
            "_lazy_init": None,
            "_exchange_device": 0,
            "_maybe_exchange_device": 0,
            "current_device": 0,
            "current_stream": stream,
            "default_stream": stream,
            "device_count": 1,
            "get_device_capability": divmod(self.capability, 10),
            "get_device_name": f"a fake sm_{self.capability}",
            "max_memory_allocated": 0,
            "mem_get_info": (MEMORY, MEMORY),
            "memory_allocated": 0,
            "memory_reserved": 0,
            "reset_peak_memory_stats": None,
            "stream": contextlib.nullcontext(),
        }
        for name, answer in answers.items():
            setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        torch.cuda.synchronize = synchronize

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":  # a tensor is asked for its device
            return func(*args, **kwargs)
        leaves = tree_leaves((args, kwargs))
        if not any(isinstance(leaf, FakeTensor) or _is_cuda_device(leaf) for leaf in leaves):
            return func(*args, **kwargs)
        operation = func.overloadpacket
        if operation is aten.scaled_dot_product_attention:
            return self._attend(*args, **kwargs)
        if operation in (aten.convolution, aten._convolution):
            return self._convolve(*args[:9])
        # In inference mode, operations such as `linear` and `reshape` arrive here before torch has split them up.
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), COMPOSITE):
            with self:
                return func._op_dk(COMPOSITE, *args, **kwargs)
        if operation in READS:
            value = self.on_wait(calling_function(), operation.__name__)
            return None if operation is aten._linalg_check_errors else value
        if operation in COPIES:
            return self._copy(func, args, kwargs)
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if operation in FROM_TEMPLATE:
            inputs = []
        self._check_operands(func, args, inputs)
        with self._fake:
            result = func(*args, **kwargs)
        if not (func.is_view or operation in FREE or torch.Tag.inplace_view in func.tags):
            self._count(operation, inputs, _tensors(result))
        return result

    def _check_operands(self, func: Any, args: Any, inputs: list[Tensor]) -> None:
        # Element-wise kernels take a CPU tensor with no axes as a number. No other kernel can read one.
        takes_numbers = torch.Tag.pointwise in func.tags or func.overloadpacket in (aten.fill_, aten.masked_fill_)
        for tensor in inputs:
            if not tensor.is_cuda and not (tensor.is_cpu and tensor.dim() == 0 and takes_numbers):
                place = f"on the {tensor.device.type} device, of shape {list(tensor.shape)}"
                raise StrayTensor(f"{calling_function()} gives {func} a tensor {place}")
        if func.overloadpacket in INDEXING:
            sized_by_values = any(index.dtype == torch.bool for index in _tensors(args[1]))
        else:
            sized_by_values = torch.Tag.dynamic_output_shape in func.tags
        if sized_by_values:
            forbid_wait(calling_function(), f"{func}, whose size depends on values")

    def _copy(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        in_place = func.overloadpacket is aten.copy_
        source = args[1] if in_place else args[0]
        destination = args[0].device if in_place else kwargs.get("device") or source.device
        non_blocking = kwargs.get("non_blocking") or any(args[2:])
        if source.is_meta:
            raise StrayTensor(f"{calling_function()} copies from a tensor on the meta device")
        if source.device.type != destination.type and not non_blocking:
            self.on_wait(calling_function(), f"a blocking copy from {source.device.type} to {destination.type}")
        if destination.type == "cpu":  # the host gets a real tensor, whose values mean nothing
            result = args[0] if in_place else torch.zeros(source.shape, dtype=kwargs.get("dtype") or source.dtype)
        else:
            with self._fake:
                result = func(*tree_map_only(Tensor, self._without_values, args), **kwargs)
        self.work.add("copy", sum(distinct_bytes(tensor) for tensor in (source, result) if tensor.is_cuda))
        return result

    def _without_values(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, bias: Any = None, *_: Any, **__: Any) -> Tensor:
        """Stands in for fused attention, which a CPU build cannot choose. Its result has tokens before heads."""
        inputs = _tensors((query, key, value, bias))
        self._check_operands(aten.scaled_dot_product_attention.default, (), inputs)
        batch, heads, tokens, _ = query.shape
        check_grid("attention", (1, heads, batch))
        with self._fake:
            aten.bmm(*(torch.empty_like(tensor[:, 0]) for tensor in (query, key.mT)))  # checks shapes and dtypes
            result = query.new_empty(batch, tokens, heads, value.shape[-1]).transpose(1, 2)
        self._count(aten.scaled_dot_product_attention, inputs, [result])
        return result

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
        """Stands in for cuDNN, whose result is channels-last if its input or its weight is."""
        inputs = _tensors((x, weight, bias))
        self._check_operands(aten.convolution.default, (), inputs)
        layouts = {suggest_memory_format(x), suggest_memory_format(weight)} - {torch.contiguous_format}
        with self._fake:
            shape = aten.convolution(x, weight, bias, *settings).shape
            result = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=next(iter(layouts), None))
        largest = max(x.shape[1:].numel(), shape[1:].numel())
        if largest >= 2**31:
            raise OffsetOverflow(f"a convolution has {largest} elements in one sample, too many for 32-bit offsets")
        self._count(aten.convolution, inputs, [result])
        return result

    def _count(self, operation: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        written = sum(map(distinct_bytes, outputs))
        read = [distinct_bytes(tensor) if tensor.is_cuda else 0 for tensor in inputs]
        if operation in OVERWRITES:
            read[0] = 0
        if operation in GATHERS:
            read[0] = min(read[0], written)
        if written:
            self.work.add(operation.__name__, sum(read) + written)


def _new_tensor(like: Tensor, data: Any, **options: Any) -> Tensor:
    """torch's own would put the result on the meta device, which is where a fake tensor really is."""
    return torch.tensor(data, **{"dtype": like.dtype, "device": like.device} | options)


def _is_cuda_device(value: Any) -> bool:
    return isinstance(value, torch.device) and value.type == "cuda"
