"""Summarises a memory plan for `splitreel plan`."""

from typing import NamedTuple

from splitreel.models.config import TransformerConfig
from splitreel.planning.inventory import block_parts
from splitreel.planning.planner import Planner, plan_ranks
from splitreel.planning.traffic import step_traffic
from splitreel.request import ResolvedRequest
from splitreel.schema import Frozen

USUAL_TEXT_TOKENS = 512


class Placement(Frozen):
    """Says where the weights of one kind are kept."""

    kind: str
    resident_bytes: int
    staging_bytes: int
    streamed_bytes: int  # kept on the host
    used: str


class RankReport(Frozen):
    """Gives one rank's peak memory and its local experts."""

    peak_bytes: int
    experts: dict[str, tuple[int, int]]  # by "transformer/group", a half-open range


class Report(Frozen):
    """The result of `splitreel plan`. The memory figures are those of the rank that needs the most."""

    budget_bytes: int | None
    smallest_budget_bytes: int
    peak_bytes: int
    weights: list[Placement]
    activation_bytes: dict[str, int]
    prefetch_depth: int
    vae_strip_rows: int | None
    streamed_bytes_per_step: int
    compute_seconds_per_step: float
    stall_seconds_per_step: float
    parallel: str
    ranks: list[RankReport]
    exchanged_bytes_per_step: dict[str, int]  # by all ranks together


class Rates(NamedTuple):
    """The speeds of the host-to-device link and of the device, from which times are estimated."""

    link: float  # bytes a second
    compute: float  # FLOP a second


def step_flops(config: TransformerConfig, tokens: int) -> int:
    """Counts the FLOPs of one branch's matmuls and self-attention. Each weight takes two for each token."""
    parts = (pair for layer in range(config.num_layers) for pair in block_parts(config, layer) if pair[0].every_step)
    weights = sum((group.top_k if group else 1) * a * b for part, group in parts for a, b in part.matrices)
    return 2 * tokens * (weights + 2 * config.num_layers * tokens * config.width)


def report(planners: list[Planner], request: ResolvedRequest, rates: Rates) -> Report:
    """Plans the request. With two transformers, the figures for a step are those of the one that stalls longer."""
    plans = dict(zip(planners, plan_ranks(planners, request), strict=True))
    planner = max(planners, key=lambda planner: plans[planner].peak_bytes)
    plan, checkpoint, parallel = plans[planner], planner.checkpoint, planner.parallel
    layout, steps, traffic = plan.layout, [], []
    branches = 2 if request.guidance_scale > 1 else 1
    for name, config in checkpoint.transformers.items():
        units = [unit for unit in planner.units if unit.component == name and unit.every_step]
        streamed = sum(layout.streamed(unit) * unit.item_bytes for unit in units)
        tokens = config.branch_tokens(checkpoint.latent_shape(request), USUAL_TEXT_TOKENS)
        compute = branches * step_flops(config, tokens) / rates.compute / parallel.ranks
        traffic.append(step_traffic(config, parallel, [tokens] * branches, planner.precision.size))
        steps.append((streamed / rates.link - compute, streamed, compute))
    behind, streamed, compute = max(steps)

    always = {"resident_bytes": plan.fixed_bytes, "staging_bytes": 0, "streamed_bytes": 0}
    weights = [Placement(kind="VAE, embedders, routers", used="always", **always)] + [
        Placement(
            kind=kind,
            resident_bytes=sum(layout.resident[unit] * unit.item_bytes for unit in units),
            staging_bytes=layout.staging_bytes(units),
            streamed_bytes=sum(layout.streamed(unit) * unit.item_bytes for unit in units),
            used="each step" if units[0].every_step else "once a job",
        )
        for kind, units in layout.by_kind().items()
    ]
    return Report(
        budget_bytes=planner.budget,
        smallest_budget_bytes=max(each.smallest_budget for each in plans.values()),
        peak_bytes=plan.peak_bytes,
        weights=weights,
        activation_bytes=plan.activation_bytes,
        prefetch_depth=layout.depth if any(each.streamed_bytes for each in weights) else 0,
        vae_strip_rows=plan.strip_rows,
        streamed_bytes_per_step=streamed,
        compute_seconds_per_step=compute,
        stall_seconds_per_step=max(behind, 0),
        parallel=str(parallel),
        ranks=[RankReport(peak_bytes=plans[each].peak_bytes, experts=_local_experts(each)) for each in planners],
        exchanged_bytes_per_step=max(traffic, key=lambda sent: sum(sent.values())),
    )


def _local_experts(planner: Planner) -> dict[str, tuple[int, int]]:
    return {
        f"{name}/{group}": (experts.start, experts.stop)
        for name, groups in planner.local_experts.items()
        for group, experts in groups.items()
        if experts
    }
