"""The `fast` preset and FP8. Quality is measured on trained weights only, and time per step at a stated density."""

import statistics
import tempfile
from pathlib import Path

import torch

from extrapolation import extrapolate_contenders
from guided_step import DENSITY, STEP_KINDS, prepare_step
from scales import NARROW_VAE
from shapes import PROMPTS, psnr
from splitreel import Engine, VideoRequest
from splitreel_kernels.limits import ATTENTION_BLOCK
from synthetic import DENSE_DEMO, write_wan
from timing import now, race, row, timed
from whole_video import diffusers

DENSE_STEPS, SPARSE_STEPS = 8, 12  # of 40, as the published recipes compute


def shapes(prompts=16, steps=40):
    engine, fp8 = Engine.load(DENSE_DEMO, device="cpu"), Engine.load(DENSE_DEMO, device="cpu", quantize="fp8")
    size = {"width": 64, "height": 64, "num_frames": 81, "num_inference_steps": steps}
    baseline = diffusers(DENSE_DEMO, "cpu", torch.float32, negative_prompt="", guidance_scale=2.0, **size)
    laps = []
    for seed, prompt in enumerate(PROMPTS[index * 13 % 48] for index in range(prompts + 1)):  # the first warms up
        exact, start = engine.generate(request := VideoRequest(prompt=prompt, seed=seed, **size)), now()
        fast = engine.generate(request.model_copy(update={"preset": "fast"}))
        seconds, skipped = now() - start, len(fast.stats["skipped"]["steps"])
        rounded = psnr(fp8.generate(request).frames, exact.frames) if seed % 4 == 1 else None
        laps.append((seconds, baseline(prompt=prompt)["total"], psnr(fast.frames, exact.frames), skipped, rounded))
    ours, theirs, quality, skipped, rounded = zip(*laps[1:], strict=True)
    notes = {"psnr": statistics.mean(quality), "worst_psnr": min(quality), "skipped": statistics.mean(skipped)}
    yield row(
        f"fast, {steps} steps, {prompts} prompts",
        statistics.median(ours),
        {"diffusers": statistics.median(theirs)},
        **notes,
    )
    yield {"work": "FP8 on four of those prompts", "psnr": statistics.mean(filter(None, rounded))}


def steps(scale, depths=(2, 4)):
    """Guided steps of Wan 14B in FP8, with dense and with sparse attention, against our exact step."""
    with tempfile.TemporaryDirectory() as name:
        engines = {}
        for depth in depths:
            with torch.device(scale.device):
                model = scale.wan | {"num_layers": depth}
                folder = write_wan(Path(name, str(depth)), model, NARROW_VAE, dtype=torch.bfloat16)
            for quantize in (None, "fp8"):
                engines[quantize, depth] = Engine.load(folder, device=scale.device, dtype="bfloat16", quantize=quantize)

        for label, size in {"480p": scale.wan_480p, "720p": scale.wan_720p}.items():
            contenders = {
                (kind, depth): timed(prepare_step(engines[quantize, depth], size, density))
                for kind, (quantize, density) in STEP_KINDS.items()
                for depth in depths
            }
            seconds = extrapolate_contenders(race(contenders, scale.repeats), "total", scale.wan["num_layers"])
            exact, dense, sparse = (seconds[kind] for kind in STEP_KINDS)
            yield row(f"a step in FP8 (extrapolated), {label}", dense, {"our exact step": exact})
            yield row(f"a step in FP8 at density {DENSITY} (extrapolated), {label}", sparse, {"our exact step": exact})
            yield row(
                f"40 steps, fast and FP8, {label}, if {DENSE_STEPS} dense and {SPARSE_STEPS} sparse are computed",
                DENSE_STEPS * dense + SPARSE_STEPS * sparse,
                {"our 40 exact steps": 40 * exact},
            )


def sparse_kernel(scale):
    """Our kernel beside FlexAttention, on the same blocks."""
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    from splitreel_kernels.triton import TRITON

    # Triton's interpreter has no correct bfloat16 matmul, and compiling for a CPU takes a C++ compiler.
    heads, blocks, dtype = (1, 4, torch.float32) if scale.toy else (40, 256, torch.bfloat16)
    flex = flex_attention if scale.toy else torch.compile(flex_attention)
    kept, tokens = int(DENSITY * blocks), blocks * ATTENTION_BLOCK
    qkv = torch.randn(3, heads, tokens, 128, device=scale.device, dtype=dtype)
    order = torch.rand(1, heads, blocks, blocks, device=scale.device).argsort().int()
    counts = torch.full((1, heads, blocks), kept, dtype=torch.int32, device=scale.device)
    mask = BlockMask.from_kv_blocks(0 * counts, order, counts, order)
    contenders = {
        "ours": lambda: TRITON.sparse_attention(*qkv, order[0, ..., :kept], tokens),
        "FlexAttention": lambda: flex(*qkv[:, None], block_mask=mask),
    }
    times = race({name: timed(run) for name, run in contenders.items()}, scale.repeats)
    ours, theirs = times["ours"]["total"], times["FlexAttention"]["total"]
    tflops = 4 * heads * tokens * kept * ATTENTION_BLOCK * 128 / ours / 1e12
    yield row(f"sparse attention at density {DENSITY}", ours, {"FlexAttention": theirs}, tflops=tflops)
