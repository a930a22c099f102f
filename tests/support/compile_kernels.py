"""Runs the Triton wrappers at real widths and several token counts, compiling each launch instead of running it.

This is a script, since Triton either interprets or compiles for a whole process. It prints one JSON line for each
compiled kernel, and fails if one spills registers or needs too much shared memory.
"""

import json
import sys

import torch

from rehearsal_triton import check_resources, compile_instead_of_launching
from splitreel_kernels.interface import FP8, Choices, FeedForwardWeights
from splitreel_kernels.triton import TRITON, tiles

capability, seen = int(sys.argv[1]), set()
tiles.capability_of = sys.modules[f"{tiles.__package__}.sparse_attention"].capability_of = lambda _: capability // 10


def report(launch):
    kernel = launch.kernel
    if id(kernel) in seen:
        return
    seen.add(id(kernel))
    check_resources(kernel, capability)
    instructions = {"wgmma": "wgmma.mma_async", "pipelined": "cp.async", "tf32": ".tf32", "fp8": "e4m3"}
    found = {name: text in kernel.ptx for name, text in instructions.items()}
    print(json.dumps({"name": kernel.name, "tokens": tokens, "dtype": str(dtype)} | found))


compile_instead_of_launching(capability, report)


def empty(*shape, kind=None):
    return torch.empty(shape, dtype=kind or dtype)


def fp8(pool):
    matrices = {name: each for name, each in pool._asdict().items() if each is not None and each.dim() == 3}
    scales = {f"{name}_scale": empty(*each.shape[:2], kind=torch.float32) for name, each in matrices.items()}
    return pool._replace(**scales, **{name: empty(*each.shape, kind=FP8) for name, each in matrices.items()})


for tokens in (70, 1, 64, 1001):
    for dtype in (torch.bfloat16, torch.float32)[: 1 + (capability == 89)]:  # its tiles are the same on every GPU
        x, vector = empty(1, tokens, 5120), empty(1, 5120, kind=torch.float32)
        TRITON.norm_modulate(x, vector, vector, 1e-6)
        TRITON.norm_modulate(x, vector, vector, 1e-6, False)
        TRITON.gate_residual(x, x, vector)
        TRITON.gate_residual(x, x, vector, 1e-6)
        rope = empty(tokens, 64, 2, kind=torch.float32)
        TRITON.rms_norm_rope(empty(1, tokens, 3 * 5120)[..., 5120:10240], empty(5120), 1e-6, rope)
        TRITON.rms_norm_rope(empty(1, tokens, 3 * 2048)[..., :2048], empty(128, kind=torch.float32), 1e-6, rope)
        TRITON.rms_norm_rope(empty(1, tokens, 96), empty(96), 1e-6, None, True)
        TRITON.top_experts(empty(tokens, 128, kind=torch.float32), 8, 4, 2)
        heads = empty(2, 128 * tokens, 128)
        TRITON.sparse_attention(heads, heads, heads, empty(2, tokens, tokens, kind=torch.int32), 128 * tokens - 1)
        gelu = FeedForwardWeights(empty(1, 1536, 2560), empty(1, 1536), empty(1, 2560, 1536), empty(1, 2560))
        swiglu = FeedForwardWeights(empty(1, 768, 2048), None, empty(1, 2048, 768), None, empty(1, 768, 2048))
        rounded = [(fp8(swiglu), 128, 8)] if dtype == torch.bfloat16 and capability >= 89 else []
        for pool, count, k in ((gelu, 80, 6), (swiglu, 128, 8), *rounded):
            choices = Choices(empty(tokens, k, kind=torch.int64), empty(tokens, k, kind=torch.float32))
            part = x[0, :, : pool.up.shape[2]]
            TRITON.add_experts(part, part, choices, pool, empty(count, kind=torch.int32))
