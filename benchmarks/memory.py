"""The expert cache: what streaming costs, whether a budget holds, and what each kind of sparsity saves."""

import dataclasses
import gc
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

from extrapolation import extrapolate_jobs
from scales import NARROW_VAE, channels, video
from splitreel import Engine, VideoRequest
from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.device.host_memory import private_bytes, private_peak
from splitreel.layers.routing_stats import RoutingStats
from splitreel.models.lingbot.config import EXAMPLE
from splitreel.options import EngineOptions
from splitreel.planning.planner import SHARES, USABLE, Planner
from synthetic import (
    LINGBOT_30B,
    WAN_14B,
    recipe,
    write_configuration,
    write_lingbot,
    write_lingbot_configuration,
    write_sparse,
    write_wan,
)
from timing import race, row
from whole_video import GUIDED, TEXT, diffusers, diffusers_denoising, our_denoising, ours

MIB = 2**20
SIZES = {1000: {"width": 160, "height": 160, "num_frames": 37}, 32760: {"width": 832, "height": 480, "num_frames": 81}}


def _measure(folder, budget, request):
    before = private_bytes()
    request = VideoRequest(**request)
    stats = Engine(EngineOptions(model=folder, devices="cpu", memory_budget=budget), request).generate(request).stats
    peak, planned = (stats["peak_memory_bytes"] - before) / MIB, stats["planned_peak_bytes"] / MIB
    return {"interpreter_mib": before / MIB, "peak_above_it_mib": peak, "planned_mib": planned, "cache": stats["cache"]}


def measure_alone(*arguments):
    """In a new process, whose allocator has nothing left over."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, *arguments).result()


def billion(repeats=3):
    """16 layers with 1.05 billion expert parameters, stored in bfloat16 and run in float32, at 8,000 tokens.

    With no guidance, each transfer serves one branch only, which is the harder case.
    """
    request = {"prompt": TEXT["prompt"], "width": 320, "height": 320, "num_frames": 77}
    request |= {"guidance_scale": 1, "num_inference_steps": 1}
    with tempfile.TemporaryDirectory() as name:
        model = {"num_attention_heads": 2, "ffn_dim": 64, "num_layers": 16, "text_dim": 64}
        dense = write_wan(Path(name, "dense"), model, {"base_dim": 8}, dtype=torch.bfloat16)
        sparse = write_sparse(dense, Path(name, "sparse"), recipe("role-split", 256, 1280, [*range(16)]))
        for budget in ("1GiB", None):
            yield {"work": f"a billion expert parameters, budget {budget}"} | measure_alone(sparse, budget, request)
        contenders = {
            budget: ours(Engine.load(sparse, device="cpu", memory_budget=budget), **request)
            for budget in ("1GiB", None)
        }
        times = race(contenders, repeats, {name: partial(run, num_frames=1) for name, run in contenders.items()})
    yield row("a step, streamed in 1GiB", times["1GiB"]["denoise"], {"all resident": times[None]["denoise"]})


def same_active_width(channels, hidden, layers):
    """Dense, and two sparse models that each do as much work a token, with four experts to a group."""
    top_k = recipe("top-k", channels, hidden // 2, layers) | {"capacity_factor": None}
    top_k["groups"][0]["experts"] = 4
    return {"dense": None, "top-k": top_k, "channel-split": recipe("channel-split", channels, hidden * 2 // 3, layers)}


def idle_share(folder, request):
    """Of the experts in one layer's one call, how many get no token."""
    idle, add = [], RoutingStats.add

    def counting(routing_stats, key, scores, choices):
        idle.append(1 - len(choices.experts.unique()) / scores.shape[-1])
        add(routing_stats, key, scores, choices)

    RoutingStats.add = counting
    try:
        Engine.load(folder).generate(VideoRequest(**request))
    finally:
        RoutingStats.add = add
    return sum(idle) / len(idle)


def claims():
    """Sizes are the planner's for Wan 14B on a GPU. Idle experts are counted on a small model with random routers."""
    with tempfile.TemporaryDirectory() as name:
        small = {"num_attention_heads": 1, "attention_head_dim": 32, "ffn_dim": 96, "num_layers": 2, "text_dim": 32}
        dense = write_wan(Path(name, "small"), small, {"base_dim": 2, "num_res_blocks": 1})
        small_models = same_active_width(32, 96, [0, 1])
        for kind, moe in same_active_width(5120, 13824, [*range(40)]).items():
            (folder := Path(name, kind)).mkdir()
            write_configuration(folder, [WAN_14B | ({"moe": moe} if moe else {})], {})
            checkpoint = Checkpoint.open(EngineOptions(model=folder))
            sparse = moe and write_sparse(dense, Path(name, f"small {kind}"), small_models[kind])
            for tokens, size in SIZES.items():
                request = {"prompt": TEXT["prompt"], "seed": 0, "num_inference_steps": 2} | size
                resolved = checkpoint.card.resolve(VideoRequest(**request))
                resident, tight = (
                    Planner(checkpoint, "cuda", "bfloat16", b).plan(resolved) for b in (None, 24 * 2**30)
                )
                streamed = [tight.layout.streamed(u) * u.item_bytes for u in tight.layout.resident if u.every_step]
                yield {
                    "work": f"{kind}, {tokens} tokens",
                    "resident_peak_gib": resident.peak_bytes / 2**30,
                    "streamed_a_step_in_24_gib": sum(streamed) / 2**30,
                    "idle_share": idle_share(sparse, request | {"guidance_scale": 1}) if sparse else None,
                }


def streaming(scale, layers=4):
    """A guided step with every block streamed, against all resident, beside diffusers' group offload."""
    request, device, dtype = GUIDED | scale.wan_480p | {"num_inference_steps": 3}, scale.device, torch.bfloat16
    with tempfile.TemporaryDirectory() as name:
        with torch.device(device):  # The VAE is narrow, so that denoising decides the smallest budget.
            dense = write_wan(Path(name, "dense"), scale.wan | {"num_layers": layers}, NARROW_VAE, dtype=dtype)
            moe = recipe("role-split", channels(scale.wan), scale.expert_width, [0, 2])
            sparse = write_sparse(dense, Path(name, "sparse"), moe)
        contenders = {"diffusers": diffusers_denoising(dense, device, dtype, **request)}
        contenders["diffusers, offloaded"] = diffusers_denoising(dense, device, dtype, offloaded=True, **request)
        for kind, folder in {"dense": dense, "role-split": sparse}.items():
            resident = Engine.load(folder, device=device, dtype=dtype)
            budget = resident.planner.plan(resident.card.resolve(VideoRequest(**request))).smallest_budget
            streamed = Engine.load(folder, device=device, dtype=dtype, memory_budget=budget)
            contenders[kind] = our_denoising(resident, **request)
            contenders[f"{kind}, streamed"] = our_denoising(streamed, **request)
        times = {name: stages["step"] for name, stages in race(contenders, scale.repeats).items()}
    for kind in ("dense", "role-split"):
        offload = times["diffusers"] / times["diffusers, offloaded"]
        yield row(
            f"{kind}, streamed",
            times[f"{kind}, streamed"],
            {"all resident": times[kind]},
            diffusers_offload_speedup=offload,
        )


def peak_bytes(device, run):
    """Returns what `run` returns, and the most that it reserved on the GPU or that the process held on a CPU."""
    gc.collect()
    if device == "cpu":
        with private_peak(None) as peak:
            return run(), peak()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    return run(), torch.cuda.max_memory_reserved() - before


def gpu_peak(scale):
    """61 frames of 512x512 at Wan 1.3B's size. Ours is given 60% of what dense diffusers needs as its budget."""
    size = scale.wan_480p if scale.toy else video(512, 512, 61)
    fields, model, device = GUIDED | size | {"num_inference_steps": 2}, scale.small_wan, scale.device
    moe = same_active_width(channels(model), model["ffn_dim"], [*range(model["num_layers"])])["channel-split"]
    with tempfile.TemporaryDirectory() as name:
        with torch.device(device):
            dense = write_wan(Path(name, "dense"), model, scale.vae, dtype=torch.bfloat16)
            sparse = write_sparse(dense, Path(name, "sparse"), moe)
        _, theirs = peak_bytes(device, lambda: diffusers(dense, device, torch.bfloat16, **fields)())
        options = EngineOptions(model=sparse, devices=device, dtype="bfloat16", memory_budget=int(0.6 * theirs))
        request = VideoRequest(**fields)
        stats, used = peak_bytes(device, lambda: Engine(options, request).generate(request).stats)
    yield {"work": "peak memory, channel-split against dense diffusers", "share": used / theirs, "bytes": used} | {
        key: stats[key] for key in ("planned_peak_bytes", "vae_tiles")
    }


def lingbot_resident_share(budget):
    """The share of each layer's experts that the plan for the whole LingBot 30B keeps on a GPU."""
    with tempfile.TemporaryDirectory() as name:
        whole = Checkpoint.open(EngineOptions(model=write_lingbot_configuration(Path(name), LINGBOT_30B)))
        plan = Planner(whole, "cuda", "bfloat16", budget).plan(whole.card.resolve(VideoRequest(prompt=EXAMPLE)))
    return next(count / unit.experts for unit, count in plan.layout.resident.items() if unit.experts)


def budget_that_keeps(share, engine, request):
    """The budget in which this share of each layer's experts is resident, and the others stream two layers ahead."""
    layout = engine.planner.layout(int(share * SHARES), 2)
    plan = dataclasses.replace(engine.planner.plan(engine.card.resolve(VideoRequest(**request))), layout=layout)
    return int(plan.peak_bytes / USABLE) + 2


def lingbot(scale, depths=(4, 8), timed_steps=3):
    """Denoising LingBot 30B's video of 40 guided steps, with the same share of the experts resident as in 24 GiB.

    Both depths are well above two, because the planner keeps two layers resident rather than stream them.
    """
    request = scale.lingbot_480p | {"prompt": EXAMPLE, "num_inference_steps": timed_steps}
    share, contenders = lingbot_resident_share(24 * 2**30), {}
    with tempfile.TemporaryDirectory() as name:
        for depth in depths:
            with torch.device(scale.device):
                folder = write_lingbot(Path(name, str(depth)), scale.lingbot | {"depth": depth})
            resident = Engine.load(folder, device=scale.device, dtype="bfloat16")
            budget = budget_that_keeps(share, resident, request)
            streamed = Engine.load(folder, device=scale.device, dtype="bfloat16", memory_budget=budget)
            contenders["all resident", depth] = our_denoising(resident, **request)
            contenders["streamed", depth] = our_denoising(streamed, **request)
        times = race(contenders, scale.repeats)
    seconds = extrapolate_jobs(times, timed_steps, layers=scale.lingbot["depth"], steps=40)
    yield row("LingBot 30B's 40 steps in 24 GiB (extrapolated)", seconds.pop("streamed"), seconds, resident_share=share)
