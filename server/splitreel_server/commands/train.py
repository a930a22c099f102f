"""`splitreel upcycle`, `train` and `routing`: make and examine sparse models."""

import contextlib
import json
import shlex
from collections.abc import Iterator
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from tqdm.contrib.logging import logging_redirect_tqdm

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.errors import OptionError
from splitreel.options import EngineOptions
from splitreel.request import VideoRequest
from splitreel.training.options import TrainOptions, UpcycleOptions
from splitreel_server import logs
from splitreel_server.commands.generate import progress_bars

MEASURES = ("entropy", "confidence", "similarity", "dominance", "distinctiveness", "jitter", "striping")
TRAIN_EXTRA = ("accelerate", "tensorboard", "matplotlib")


@contextlib.contextmanager
def requires_train_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in TRAIN_EXTRA:
            raise
        raise OptionError(
            f"{error.name} is not installed: in Splitreel's folder, run pip install '.[train]'"
        ) from error


def upcycle(dense: str, out: Path, options: UpcycleOptions) -> None:
    from splitreel.training.upcycle import upcycle

    for name, moe, before, total, active in upcycle(dense, out, options):
        groups = ", ".join(f"{g.name} top-{g.top_k} of {g.experts} × {g.width}" for g in moe.groups)
        print(f"{name}: layers {','.join(map(str, moe.layers))} have {groups}, shared {moe.shared_width}")
        print(f"{name}: {total:,} parameters in total, {active:,} active; the dense one has {before:,}")
    print(f"The routers are random, so the model needs training: splitreel train {shlex.quote(str(out))} --help")


def train(model: str, data: Path, out: Path, options: TrainOptions) -> None:
    with requires_train_extra():
        from splitreel.training.train import train

    logs.configure_plain()
    with logging_redirect_tqdm():
        train(model, data, out, options)


def routing(options: EngineOptions, request: VideoRequest, out: Path, regions: int, step: int | None) -> None:
    checkpoint = Checkpoint.open(options)
    if not checkpoint.card.abilities.routed_experts:
        raise OptionError(f"{options.model} is dense, so it has no routing to show")
    if len(options.devices) > 1:
        raise OptionError("routing runs on one device: a --memory-budget makes a large model fit")
    resolved = checkpoint.resolve(request)
    if step is not None and step > resolved.num_inference_steps:
        raise OptionError(f"--step {step} is past the {resolved.num_inference_steps} steps")
    with requires_train_extra():
        from splitreel.analysis import inspection, pictures
        from splitreel.checkpoints.writing import new_folder
        from splitreel.engine import Engine

    with new_folder(out) as folder:
        with Engine(options, resolved) as engine, progress_bars() as bars:
            inspected = inspection.inspect(engine, resolved, regions, bars)
        if not inspected.groups:
            raise OptionError("no step of this request reaches the sparse transformer: give more steps")
        inspected.video.save(folder / "video.mp4")
        pictures.draw_experts(inspected, step, folder / "experts.png")
        pictures.draw_loads(inspected, folder / "load.png")
        pictures.draw_shares(inspected, folder / "shares.png")
        numbers = {"request": resolved.model_dump(), "groups": inspected.groups, "shares": inspected.shares}
        (folder / "routing.json").write_text(json.dumps(numbers, indent=2))

    table = Table("Layer", "Group", *MEASURES, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for group in inspected.groups:
        layer = str(group["layer"]) if group["transformer"] == "transformer" else f"{group['layer']} low"
        table.add_row(
            layer, group["group"], *("-" if group[name] is None else f"{group[name]:.2f}" for name in MEASURES)
        )
    Console(highlight=False, width=120).print(table)
    print(f"{out}: experts.png, load.png, shares.png, routing.json and video.mp4")
