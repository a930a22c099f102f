"""Plants one fault at a time in a denoising step on the fake GPU, and prints what the rehearsal says of each as JSON.

This is a script, since the fake GPU takes over its process. Each function gets a real activation [B, T, 1536].
"""

import json
from unittest import mock

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import rehearsal_engine
from rehearsal_cuda import Fault
from rehearsal_triton import SHARED_MEMORY
from splitreel_kernels.triton import TRITON


@triton.jit
def _clear_rows(x, D: tl.constexpr, WIDE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) if WIDE else tl.program_id(0)
    tl.store(x + (row * D + tl.arange(0, D).to(tl.int64)), 0.0)  # the cast here comes too late for `row * D`


def clear_rows(x, rows, wide):
    _clear_rows[(rows,)](x.new_empty(rows, 1024), 1024, wide)


def sparse_attention(x, heads):
    qkv = x.new_empty(heads, 128, 128)
    TRITON.sparse_attention(qkv, qkv, qkv, x.new_empty(heads, 1, 1, dtype=torch.int32), 128)


def with_little_shared_memory(x):
    with mock.patch.dict(SHARED_MEMORY, {90: 48 * 1024}):
        sparse_attention(x, 1)


def norm_of_rows_too_wide_for_registers(x):
    vector = x.new_empty(1, 2**16, dtype=torch.float32)
    TRITON.norm_modulate(x.new_empty(1, 4, 2**16), vector, vector, 1e-6)


PLANTED = {
    "a CPU vector in a sum": lambda x: x + torch.ones(1536),
    "CPU indices": lambda x: x[:, torch.arange(3)],
    "a CPU bias in attention": lambda x: F.scaled_dot_product_attention(*[x[None]] * 3, torch.zeros(1, x.shape[1])),
    "a weight left on the meta device": lambda x: F.linear(x, torch.empty(8, 1536, dtype=x.dtype, device="meta")),
    "a CPU tensor in a Triton kernel": lambda x: TRITON.gate_residual(x, x, torch.ones(1, 1536)),
    "item": lambda x: x.sum().item(),
    "tolist": lambda x: x[0, 0].tolist(),
    "bool": lambda x: bool(x.isnan().any()),
    "equal": lambda x: torch.equal(x, x),
    "nonzero": lambda x: x.nonzero(),
    "a boolean mask": lambda x: x[x > 0],
    "bincount": lambda x: x[0, 0].long().bincount(),
    "unique": lambda x: x.unique(),
    "a copy to the host": lambda x: x.cpu(),
    "a copy into a host tensor": lambda x: torch.empty(1536).copy_(x[0, 0]),
    "a blocking upload": lambda x: torch.ones(3).to(x.device),
    "a tensor from a list": lambda x: torch.tensor([1.0], device=x.device),
    "new_tensor": lambda x: x.new_tensor([1.0]),
    "synchronize": lambda x: torch.cuda.synchronize(),
    "a stream's synchronize": lambda x: torch.cuda.current_stream().synchronize(),
    "65,536 heads in sparse attention": lambda x: sparse_attention(x, 65536),
    "32-bit offsets past 2^31": lambda x: clear_rows(x, 2**21 + 1, wide=False),
    "a convolution past 2^31": lambda x: F.conv2d(x.new_empty(1, 128, 4096, 4096), x.new_empty(8, 128, 3, 3)),
    "rows too wide for registers": norm_of_rows_too_wide_for_registers,
    "too little shared memory": with_little_shared_memory,
    # These come close to a fault, and are none.
    "nothing": lambda x: None,
    "a CPU number in a product": lambda x: x * torch.tensor(2.0),
    "item of a CPU tensor": lambda x: torch.ones(3).sum().item(),
    "an upload that does not block": lambda x: torch.ones(3).to(x.device, non_blocking=True),
    "65,535 heads in sparse attention": lambda x: sparse_attention(x, 65535),
    "32-bit offsets up to 2^31": lambda x: clear_rows(x, 2**21, wide=False),
    "64-bit offsets past 2^31": lambda x: clear_rows(x, 2**21 + 1, wide=True),
}


def verdict(plant=PLANTED["nothing"], steps=2, **request):
    def after_module(module, inputs, output):
        if type(module).__name__ == "WanBlock":
            plant(output)

    with torch.nn.modules.module.register_module_forward_hook(after_module):
        try:
            rehearsal_engine.record(gpu, engine, "denoise", steps, num_frames=1, num_inference_steps=3, **request)
        except Fault as fault:
            return type(fault).__name__
    return "passes"


gpu = rehearsal_engine.install(90)
with rehearsal_engine.loaded(gpu, "wan-1.3b", fp8=False, layers=1) as engine:
    verdicts = {name: verdict(plant, sampler="euler") for name, plant in PLANTED.items()}
    verdicts |= {f"the sampler {name}": verdict(steps=3, sampler=name) for name in ("unipc", "dmd", "renoise")}
    with mock.patch.dict(rehearsal_engine.ALLOWED_WAITS, dict.fromkeys(rehearsal_engine.ALLOWED_WAITS, 1)):
        verdicts["more waits than a function is allowed"] = verdict(sampler="unipc")
print(json.dumps(verdicts))
