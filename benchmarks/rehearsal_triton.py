"""Triton with no GPU: every launch is compiled for a chosen architecture and inspected, and none is run.

Triton has no public way to do this, so this file replaces its driver and `JITFunction.run` for the whole process.
"""

import contextlib
import io
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from rehearsal_cuda import FakeGpu, Fault, OffsetOverflow, StrayTensor, check_grid, distinct_bytes, last_offset

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}  # a block's limit, by capability
IR_VALUE = r"%[\w.$-]+"


class RegisterSpill(Fault):
    pass


class SharedMemoryOverflow(Fault):
    pass


class PointerUses(NamedTuple):
    """What a kernel does through each pointer, by the names of its parameters."""

    read: set[str]
    written: set[str]
    narrow: set[str]  # used with an offset to which no 64-bit multiplication contributed


class Compiled(NamedTuple):
    name: str
    ptx: str
    shared_bytes: int
    spilled_bytes: int
    pointers: PointerUses


class Launch(NamedTuple):
    kernel: Compiled
    grid: tuple[int, ...]
    tensors: dict[str, Tensor]  # by the names of the kernel's parameters


def pointer_uses(ir: str) -> PointerUses:
    """Follows each pointer parameter through Triton's IR, which has one operation a line and all calls inlined."""
    uses = PointerUses(set(), set(), set())
    origins = {value: {value[1:]} for value in re.findall(rf"({IR_VALUE}): !tt\.ptr", ir)}
    wide: set[str] = set()

    def derive(result: str, operands: list[str], widens: bool = False) -> None:
        origins[result] = set().union(*(origins.get(operand, ()) for operand in operands))
        if widens or wide.intersection(operands):
            wide.add(result)
        else:
            wide.discard(result)  # a name may be used again in a later region

    for line in ir.splitlines():
        match = re.match(rf'\s*(?:({IR_VALUE})[^=]*= )?"?(\w+\.\w+)(.*)', line.partition(" loc(")[0])
        if match is None:
            continue
        result, operation, rest = match.groups()
        operands = re.findall(IR_VALUE, rest)
        if operation in ("tt.load", "tt.store", "tt.atomic_rmw", "tt.atomic_cas"):
            pointers = origins.get(operands[0], set())
            if operation != "tt.store":
                uses.read.update(pointers)
            if operation != "tt.load":
                uses.written.update(pointers)
            if operands[0] not in wide:
                uses.narrow.update(pointers)
            operands = []
        for carried, initial in re.findall(rf"({IR_VALUE}) = ({IR_VALUE})", rest):  # a loop's variables
            derive(carried, [initial])
        if result is not None:
            derive(result, operands, widens=operation in ("arith.muli", "arith.shli") and "i64" in rest)
    return uses


def _as_pointer(value: Any) -> Any:
    """Triton specialises on a pointer's dtype and alignment. Allocations are aligned, so the offset decides that."""
    if not isinstance(value, Tensor):
        return value
    address = value.storage_offset() * value.element_size()
    return SimpleNamespace(dtype=value.dtype, data_ptr=lambda: address)


def compile_instead_of_launching(capability: int, on_launch: Callable[[Launch], None]) -> None:
    """From now on, a Triton launch in this process compiles its kernel and calls `on_launch`."""
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    # Triton prints the report of `ptxas -v`, but only for a kernel that it does not take from its cache on disk.
    triton.knobs.nvidia.dump_ptxas_log = triton.knobs.compilation.always_compile = True
    real_run, compiled = triton.JITFunction.run, {}

    def run(function: triton.JITFunction, *args: Any, grid: Any, warmup: bool, **named: Any) -> None:
        pointers = {name: _as_pointer(value) for name, value in named.items()}
        with contextlib.redirect_stdout(io.StringIO()) as report:
            kernel = real_run(function, *map(_as_pointer, args), grid=grid, warmup=True, **pointers)
        if kernel.hash not in compiled:
            spilled = max(map(int, re.findall(r"(\d+) bytes spill stores", report.getvalue())))
            uses = pointer_uses(kernel.asm["ttir"])
            compiled[kernel.hash] = Compiled(kernel.name, kernel.asm["ptx"], kernel.metadata.shared, spilled, uses)
        arguments = dict(zip(function.arg_names, args, strict=False)) | named
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        on_launch(Launch(compiled[kernel.hash], grid(arguments) if callable(grid) else grid, tensors))

    triton.JITFunction.run = run


def check_resources(kernel: Compiled, capability: int) -> None:
    if kernel.spilled_bytes:
        raise RegisterSpill(f"{kernel.name} spills {kernel.spilled_bytes} bytes of registers on sm_{capability}")
    if kernel.shared_bytes > SHARED_MEMORY[capability]:
        limit = f"sm_{capability} gives a block {SHARED_MEMORY[capability]}"
        raise SharedMemoryOverflow(f"{kernel.name} needs {kernel.shared_bytes} bytes of shared memory, and {limit}")


def launch_on(gpu: FakeGpu, touched_parts: Callable[[Launch], dict[str, Tensor]]) -> None:
    """Checks and counts every Triton launch. `touched_parts` gives the part of each tensor that a launch uses."""

    def on_launch(launch: Launch) -> None:
        kernel, uses = launch.kernel, launch.kernel.pointers
        for name, tensor in launch.tensors.items():
            if not tensor.is_cuda:
                raise StrayTensor(f"{kernel.name} gets {name} on the {tensor.device.type} device")
            if name in uses.narrow and last_offset(tensor) >= 2**31:
                raise OffsetOverflow(f"{kernel.name} has 32-bit offsets into {name}, which spans {last_offset(tensor)}")
        check_grid(kernel.name, launch.grid)
        check_resources(kernel, gpu.capability)
        parts = touched_parts(launch)
        moved = sum(distinct_bytes(parts[name]) for name in (*uses.read, *uses.written))
        gpu.work.add(f"triton {kernel.name.lstrip('_')}", moved)

    compile_instead_of_launching(gpu.capability, on_launch)
