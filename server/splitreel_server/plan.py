"""`splitreel plan`: whether a model fits a card, with no weights and no GPU."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.errors import OptionError
from splitreel.options import EngineOptions
from splitreel.placement.planner import Planner, in_units, rounded_up
from splitreel.placement.report import Rates, report
from splitreel.request import VideoRequest


def show_plan(options: EngineOptions, request: VideoRequest, link_speed: float, tflops: float, as_json: bool) -> None:
    if len(options.devices) > 1:
        raise OptionError(f"a plan is for one device, and {len(options.devices)} were given")
    device = "cpu" if options.devices == ("cpu",) else "cuda"
    dtype, checkpoint = options.dtype_on(device), Checkpoint.open(options)
    resolved = checkpoint.card.resolve(request)
    plan = report(
        Planner(checkpoint, device, dtype, options.memory_budget), resolved, Rates(link_speed * 1e9, tflops * 1e12)
    )
    if as_json:
        print(plan.model_dump_json(indent=2))
        return

    sizes = (Column(name, justify="right") for name in ("Resident", "Slots", "Streamed"))
    weights = Table("Weights", *sizes, "Used", box=box.SIMPLE_HEAD)
    for each in plan.weights:
        row = each.resident_bytes, each.staging_bytes, each.streamed_bytes
        weights.add_row(each.kind, *(in_units(size) if size else "-" for size in row), each.used)
    facts = Table(box=None, show_header=False, padding=(0, 2))
    for name, value in {
        "Activations": ", ".join(f"{stage} {in_units(size)}" for stage, size in plan.activation_bytes.items()),
        "Peak": in_units(plan.peak_bytes) + (f" of {in_units(plan.budget_bytes)}" if plan.budget_bytes else ""),
        "Smallest budget": rounded_up(plan.smallest_budget_bytes),
        "Prefetch depth": str(plan.prefetch_depth),
        "VAE": f"strips of {plan.vae_strip_rows} latent rows" if plan.vae_strip_rows else "whole frames",
        "Streamed a step": in_units(plan.streamed_bytes_per_step),
        "Compute a step": f"{plan.compute_seconds_per_step:.3g} s at {tflops:g} TFLOP/s",
        "Stall a step": f"{plan.stall_seconds_per_step:.3g} s at {link_speed:g} GB/s",
    }.items():
        facts.add_row(name, value)
    heading = f"{resolved.num_frames} frames of {resolved.width}x{resolved.height} on {device}, in {dtype}"
    Console(highlight=False).print(heading, weights, facts)
