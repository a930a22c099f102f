"""`splitreel plan`: shows whether a model fits a GPU, and needs neither the weights nor the GPU."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.options import EngineOptions
from splitreel.planning.parallel import ParallelMode
from splitreel.planning.planner import Planner, plan_ranks
from splitreel.planning.report import Rates, report
from splitreel.request import VideoRequest
from splitreel.units import in_units, rounded_up


def show_plan(options: EngineOptions, request: VideoRequest, link_speed: float, tflops: float, as_json: bool) -> None:
    device = "cpu" if options.devices[0] == "cpu" else "cuda"
    dtype, checkpoint = options.dtype_on(device), Checkpoint.open(options)
    resolved = checkpoint.card.resolve(request)
    planners = Planner.for_ranks(
        checkpoint, device, dtype, options.memory_budget, ParallelMode.choose(options, checkpoint)
    )
    plan_ranks(planners, resolved, options.allows_strips)  # This refuses what the engine would.
    plan = report(planners, resolved, Rates(link_speed * 1e9, tflops * 1e12))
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
    if len(plan.ranks) > 1:
        sent = plan.exchanged_bytes_per_step
        parts = ", ".join(f"{name} {in_units(size)}" for name, size in sent.items() if size)
        facts.add_row(
            "Parallel", f"{plan.parallel}, on {len(plan.ranks)} devices; the rows above are the fullest one's"
        )
        facts.add_row("Exchanged a step", f"{in_units(sum(sent.values()))} ({parts})")
        for number, rank in enumerate(plan.ranks):
            experts = (
                f"{key.removeprefix('transformer/')} {first}-{end - 1}" for key, (first, end) in rank.experts.items()
            )
            facts.add_row(f"Rank {number}", ", ".join([f"peak {in_units(rank.peak_bytes)}", *experts]))
    heading = f"{resolved.num_frames} frames of {resolved.width}x{resolved.height} on {device}, in {dtype}"
    Console(highlight=False).print(heading, weights, facts)
