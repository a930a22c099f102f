"""Tests the recipes' published claims on the shapes data at equal active parameters and steps.

Everything is kept in one folder, and a second start goes on where the first stopped.
"""

import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from demo_check import right
from shapes import PROMPTS, psnr, write_clips
from splitreel import Engine, VideoRequest
from splitreel.analysis.inspection import inspect
from splitreel.checkpoints.locate import DEMO
from splitreel.training.options import TrainOptions, UpcycleOptions
from splitreel.training.train import train
from splitreel.training.upcycle import upcycle
from synthetic import DENSE_DEMO, edit_json

DENSE, FOLDER = str(DENSE_DEMO), Path(__file__).parents[1] / "results/study"
MEASURES = ("entropy", "confidence", "similarity", "dominance", "distinctiveness", "jitter", "striping")
SEEDS = (0, 1, 2)
TRAINING = {"steps": 500, "batch_size": 4, "learning_rate": 1e-3, "validation_clips": 48, "save_every": 50}
ROLE_SPLIT = {"recipe": "role-split"}
VARIANTS = {  # Each has its options for upcycling, and for training.
    "dense": (None, {}),
    "top-k": ({"recipe": "top-k", "expert_width": 192}, {}),
    "channel-split": ({"recipe": "channel-split"}, {}),
    "role-split": (ROLE_SPLIT, {}),
    "role-split, no prototypes": (ROLE_SPLIT, {"align_weight": 0, "pull_weight": 0, "push_weight": 0}),
    "role-split, only pull": (ROLE_SPLIT, {"push_weight": 0}),
    "role-split, only push": (ROLE_SPLIT, {"pull_weight": 0}),
    "one balanced group": (ROLE_SPLIT | {"experts": (0, 100), "top_k": (0, 8)}, {}),
}


def trained(folder, name, seed, label="trained", **changes):
    sparse, training = VARIANTS[name]
    clips, start, out = folder / "clips", folder / f"{name}/{seed}/start", folder / f"{name}/{seed}/{label}"
    if not clips.exists():
        write_clips(clips, 12 * len(PROMPTS))
    if sparse and not start.exists():
        upcycle(DENSE, start, UpcycleOptions(layers="1,3", seed=seed, **sparse))
    if not out.exists():
        options = TrainOptions(**TRAINING | training | changes, seed=seed, cache_dir=folder / "encoded")
        train(str(start) if sparse else DENSE, clips, out, options)
    return out


def curve(model, tag):
    events = EventAccumulator(str(model / "logs/transformer")).Reload()
    return {point.step: point.value for point in events.Scalars(tag)}


def routing(models):
    """Gives each group's measures, as means over the layers of two videos of 50 steps from each model."""
    groups, shares = {}, []
    for seed, model in enumerate(models):
        with Engine.load(model, device="cpu") as engine:
            for prompt in PROMPTS[7 * seed :: 25][:2]:
                inspection = inspect(engine, VideoRequest(prompt=prompt, seed=seed, num_inference_steps=50), regions=4)
                if "semantic" in inspection.shares:
                    shares.append(list(inspection.shares["semantic"].values()))
                for group in inspection.groups:
                    groups.setdefault(group["group"], []).append([group[name] for name in MEASURES])
    found = {name: dict(zip(MEASURES, np.mean(rows, 0).tolist(), strict=True)) for name, rows in groups.items()}
    if shares:
        share = np.mean(shares, 0)
        found["semantic"] |= {"share_peaks_at": int(share.argmax()) + 1, "share": [share.min(), share.max()]}
    return found


def rows(folder=FOLDER):
    """Step times come from short runs that take turns, since the long ones may have shared the machine."""
    models = {name: [trained(folder, name, seed) for seed in SEEDS] for name in VARIANTS}
    seconds = {name: [] for name in VARIANTS}
    for _ in range(2):
        for name in VARIANTS:
            short = trained(folder, name, 0, "timed", steps=15, validation_clips=0)
            seconds[name] += list(curve(short, "step_seconds").values())[3:]
            shutil.rmtree(short)
    losses = {name: [curve(model, "loss/validation") for model in runs] for name, runs in models.items()}
    goal = statistics.mean(run[TRAINING["steps"]] for run in losses["dense"])
    for name, runs in losses.items():
        final = [run[TRAINING["steps"]] for run in runs]
        reached = (step for step in runs[0] if statistics.mean(run[step] for run in runs) <= goal)
        yield {
            "work": name,
            "validation_loss": statistics.mean(final),
            "deviation": statistics.stdev(final),
            "reaches_dense_at": next(reached, None),
            "step_seconds": statistics.median(seconds[name]),
            "routing": routing(models[name]) if name != "dense" else None,
        }


def budget_rows(folder=FOLDER):
    """Measures quality and time against `expert_budget`, over 12 prompts. PSNR is against a budget of 1."""
    for name, model in {"demo": DEMO, "top-k": trained(folder, "top-k", 0)}.items():
        with tempfile.TemporaryDirectory() as scratch:
            config = shutil.copytree(model, Path(scratch, "model")) / "transformer/config.json"
            moe = Engine.load(model, device="cpu").checkpoint.transformers["transformer"].moe.model_dump()
            edit_json(config, moe=moe | {"batch_priority": False})
            engines = {
                "priority": Engine.load(model, device="cpu"),
                "position": Engine.load(config.parents[1], device="cpu"),
            }
            cases = [("priority", 1), *((order, budget) for budget in (0.75, 0.5, 0.25) for order in engines)]
            videos = {case: [] for case in cases}
            for seed, prompt in enumerate(PROMPTS[index * 13 % 48] for index in range(12)):
                for order, budget in cases:
                    request = VideoRequest(prompt=prompt, seed=seed, expert_budget=budget)
                    videos[order, budget].append(engines[order].generate(request))
        for (order, budget), made in videos.items():
            quality = [psnr(a.frames, b.frames) for a, b in zip(made, videos[cases[0]], strict=True)]
            yield {
                "work": f"{name}, budget {budget}, by {order}",
                "psnr": statistics.mean(quality) if budget < 1 else None,
                "denoise_seconds": statistics.median(video.stats["seconds"]["denoise"] for video in made),
            } | right(made)
