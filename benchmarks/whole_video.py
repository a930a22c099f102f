"""Prompt to frames, beside diffusers' `WanPipeline`."""

import contextlib
import tempfile
from functools import partial
from pathlib import Path

import torch
from diffusers import WanPipeline

from extrapolation import extrapolate_contenders
from scales import NARROW_VAE, channels, video
from splitreel import Engine, Observer, VideoRequest
from splitreel_kernels.cpu.features import NATIVE_BFLOAT16
from synthetic import DENSE_DEMO, WAN_1_3B, recipe, write_sparse, write_wan
from timing import now, race, row

TEXT = {"prompt": "a red circle moving left " * 8, "negative_prompt": "a blue square moving up " * 25}  # 41, 126 tokens
GUIDED = TEXT | {"guidance_scale": 5}


def ours(engine, **request):
    def run(**changes):
        start = now()
        seconds = engine.generate(VideoRequest(seed=0, **request | changes)).stats["seconds"]
        return {"total": now() - start, "denoise": seconds["text"] + seconds["denoise"], "decode": seconds["decode"]}

    return run


def denoising_times(marks):
    """From the clock at a job's start and after each step. "step" leaves out the first, which has once-a-job work."""
    start, first_step, last_step = marks[0], marks[1], marks[-1]
    times = {"denoise": last_step - start}
    if len(marks) > 2:
        times["step"] = (last_step - first_step) / (len(marks) - 2)
    return times


class DenoisingDone(Exception):
    pass


class StepClock(Observer):
    """Reads the clock after each step, and ends the job before it decodes."""

    def __init__(self):
        self.marks = [now()]

    def progress(self, stage, done, total):
        if stage == "denoise" and done > 0:
            self.marks.append(now())
        elif stage == "decode":
            raise DenoisingDone


def our_denoising(engine, **request):
    def run(**changes):
        clock = StepClock()
        with contextlib.suppress(DenoisingDone):
            engine.generate(VideoRequest(seed=0, **request | changes), clock)
        return denoising_times(clock.marks)

    return run


def load_diffusers(folder, device, dtype, compiled=False, offloaded=False):
    # Where bfloat16 is emulated, one decode would take hours. diffusers' own examples keep the VAE in float32.
    vae = dtype if device == "cuda" or NATIVE_BFLOAT16 else torch.float32
    pipeline = WanPipeline.from_pretrained(folder, dtype={"default": dtype, "vae": vae}).to(device)
    pipeline.set_progress_bar_config(disable=True)
    if compiled:
        pipeline.transformer.compile_repeated_blocks()
    if offloaded:
        by_block = {"offload_type": "block_level", "num_blocks_per_group": 1, "use_stream": device == "cuda"}
        pipeline.transformer.to("cpu").enable_group_offload(torch.device(device), **by_block)
    return pipeline


def run_diffusers(pipeline, request):
    """Returns the clock at the start and after each step."""
    marks = [now()]

    def mark_step(*_):
        marks.append(now())
        return {}

    pipeline(**request, generator=torch.Generator().manual_seed(0), callback_on_step_end=mark_step)
    return marks


def diffusers(folder, device, dtype, **request):
    pipeline = load_diffusers(folder, device, dtype)

    def run(**changes):
        marks, end = run_diffusers(pipeline, request | changes), now()
        return {"total": end - marks[0], "denoise": marks[-1] - marks[0], "decode": end - marks[-1]}

    return run


def diffusers_denoising(folder, device, dtype, compiled=False, offloaded=False, **request):
    pipeline = load_diffusers(folder, device, dtype, compiled, offloaded)
    return lambda **changes: denoising_times(run_diffusers(pipeline, request | changes | {"output_type": "latent"}))


def stage_rows(work, times):
    baselines = {name: stages for name, stages in times.items() if name != "ours"}
    for stage, seconds in times["ours"].items():
        yield row(f"{work}: {stage}", seconds, {name: stages[stage] for name, stages in baselines.items()})


def full_vae(repeats=3):
    """Nine frames, with the whole VAE and four layers of Wan 1.3B's width."""
    request = GUIDED | video(256, 256, 9) | {"num_inference_steps": 1}
    with tempfile.TemporaryDirectory() as folder:
        write_wan(folder, WAN_1_3B | {"num_layers": 4}, {})
        contenders = {
            "ours": ours(Engine.load(folder, device="cpu"), **request),
            "diffusers": diffusers(folder, "cpu", torch.float32, **request),
        }
        warm_ups = {name: partial(run, num_frames=5) for name, run in contenders.items()}
        yield from stage_rows("the whole VAE, 9 frames, 1 step, float32", race(contenders, repeats, warm_ups))


def demo(repeats=3):
    engine = Engine.load(DENSE_DEMO, device="cpu")
    settings = {"prompt": "a red circle moving left", "negative_prompt": "", "guidance_scale": 2.0}
    baseline = diffusers(DENSE_DEMO, "cpu", torch.float32, **settings, num_inference_steps=20)
    for width, height, frames in [(64, 64, 1), (64, 64, 81), (96, 160, 161)]:
        size = {"width": width, "height": height, "num_frames": frames}
        times = race({"ours": ours(engine, **settings, **size), "diffusers": partial(baseline, **size)}, repeats)
        yield next(stage_rows(f"dense shapes model, {width}x{height}, {frames} frames", times))


class FrameClock(Observer):
    """Reads the clock as decoding starts, and as each few frames arrive."""

    def __init__(self):
        self.marks = []

    def progress(self, stage, done, total):
        if stage == "decode" and done == 0:
            self.marks.append(now())

    def frames(self, frames):
        self.marks.append(now())


def decode_row(scale):
    """Also says how far into the decode the first frames are ready for the video encoder."""
    request, dtype = GUIDED | scale.wan_480p | {"num_inference_steps": 1}, torch.bfloat16
    with tempfile.TemporaryDirectory() as folder:
        with torch.device(scale.device):
            write_wan(folder, scale.small_wan | {"num_layers": 1}, scale.vae, dtype=dtype)
        with Engine.load(folder, device=scale.device, dtype=dtype) as engine:
            baseline = diffusers(folder, scale.device, dtype, **request)
            times = race({"ours": ours(engine, **request), "diffusers": baseline}, scale.repeats)
            engine.generate(VideoRequest(**request), clock := FrameClock())
    share = (clock.marks[1] - clock.marks[0]) / (clock.marks[-1] - clock.marks[0])
    baselines = {"diffusers": times["diffusers"]["decode"]}
    return row("VAE decode, 480p", times["ours"]["decode"], baselines, first_frames_share=share)


def real_shapes(scale, depths=(2, 4)):
    """The VAE; a guided step of Wan 14B; and a `role-split` step against a dense one."""
    yield decode_row(scale)

    request, device, dtype = GUIDED | scale.wan_480p | {"num_inference_steps": 3}, scale.device, torch.bfloat16
    contenders = {}
    with tempfile.TemporaryDirectory() as name:
        for depth in depths:
            with torch.device(device):
                dense = write_wan(Path(name, str(depth)), scale.wan | {"num_layers": depth}, NARROW_VAE, dtype=dtype)
            contenders["ours", depth] = our_denoising(Engine.load(dense, device=device, dtype=dtype), **request)
            contenders["diffusers", depth] = diffusers_denoising(dense, device, dtype, **request)
            if not scale.toy:  # On a CPU, compiling takes minutes and a C++ compiler.
                compiled = diffusers_denoising(dense, device, dtype, compiled=True, **request)
                contenders["diffusers, compiled", depth] = compiled
        layers = scale.wan["num_layers"]
        seconds = extrapolate_contenders(race(contenders, scale.repeats), "step", layers)
        yield row(f"a guided step of {layers} layers (extrapolated), 480p", seconds.pop("ours"), seconds)

        with torch.device(device):  # One layer in four is sparse, as 10 of 40 are in the recipe.
            moe = recipe("role-split", channels(scale.wan), scale.expert_width, [2])
            sparse = write_sparse(dense, Path(name, "sparse"), moe)
        role_split = our_denoising(Engine.load(sparse, device=device, dtype=dtype), **request)
        times = race({"dense": contenders["ours", depth], "sparse": role_split}, scale.repeats)
    baselines = {"our dense step": times["dense"]["step"]}
    yield row(f"a role-split step of {depth} layers, 480p", times["sparse"]["step"], baselines)
