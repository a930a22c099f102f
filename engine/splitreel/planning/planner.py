"""Decides which weights stay on the device and which are streamed, for a model, a memory budget and a request."""

import bisect
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.device.precision import Precision
from splitreel.errors import RequestError
from splitreel.planning import activations, inventory
from splitreel.planning.activations import RankWork
from splitreel.planning.inventory import Unit
from splitreel.planning.parallel import ParallelMode
from splitreel.request import ResolvedRequest
from splitreel.units import in_units, rounded_up

USABLE = 0.9  # The rest of a budget is for the allocator's gaps and the libraries' workspaces.
DEPTHS = (2, 1)  # the prefetch depths to try, best first
SHARES = 1024  # The resident fraction of the weights is a multiple of 1 / SHARES.
MIN_STRIP_ROWS = 8  # latent rows
LARGE_ENCODER_BYTES = 2**30


class Layout(NamedTuple):
    """Says which weights are resident, and how many buffers the others stream through."""

    resident: dict[Unit, int]  # This many of each unit's first items stay on the device.
    depth: int  # Each kind of unit that streams has this many buffers.

    def streamed(self, unit: Unit) -> int:
        return unit.items - self.resident[unit]

    @property
    def streams(self) -> bool:
        return any(map(self.streamed, self.resident))

    def by_kind(self) -> dict[str, list[Unit]]:
        kinds = defaultdict(list)
        for unit in self.resident:
            kinds[unit.kind].append(unit)
        return kinds

    def staging_bytes(self, units: list[Unit]) -> int:
        return self.depth * max(map(self.streamed, units)) * units[0].item_bytes

    @property
    def device_bytes(self) -> int:
        resident = sum(count * unit.item_bytes for unit, count in self.resident.items())
        return resident + sum(map(self.staging_bytes, self.by_kind().values()))


@dataclass(frozen=True)
class MemoryPlan:
    """Says how one rank uses its memory for one request."""

    layout: Layout
    strip_rows: int | None  # the VAE decodes strips of this many latent rows, or whole frames
    fixed_bytes: int
    activation_bytes: dict[str, int]  # by stage
    smallest_budget: int

    @property
    def peak_bytes(self) -> int:
        return self.fixed_bytes + self.layout.device_bytes + max(self.activation_bytes.values())


class Planner:
    """Makes one rank's `MemoryPlan` for each request, and refuses a request that the budget cannot hold."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: str,
        dtype: str,
        budget: int | None,
        parallel: ParallelMode | None = None,
        rank: int = 0,
    ) -> None:
        """With no budget, everything is resident except a large text encoder on a CPU. Only rank 0 encodes text."""
        self.checkpoint, self.budget, self.parallel, self.rank = checkpoint, budget, parallel or ParallelMode(), rank
        self.precision = Precision(device.startswith("cuda"), 4 if dtype == "float32" else 2)
        size, text, configs = self.precision.size, checkpoint.text_encoder, checkpoint.transformers
        self.local_experts = {
            name: self.parallel.local_experts(config.moe, rank) for name, config in configs.items() if config.moe
        }
        self.units = [] if rank else inventory.text_units(text, size)
        self.fixed_bytes = checkpoint.vae.weight_bytes(size) + (0 if rank else text.width * size)
        for name, config in configs.items():
            local_experts = self.local_experts.get(name, {})
            self.units += inventory.transformer_units(name, config, size, local_experts, checkpoint.fp8)
            self.fixed_bytes += inventory.transformer_fixed_bytes(config, size)
        # A CPU reads a large text encoder from its file for each job. Keeping a copy would save little time.
        self._keeps_encoder = self.precision.cuda or text.depth * text.block_numbers() * size < LARGE_ENCODER_BYTES
        self._kinds = Layout(dict.fromkeys(self.units, 0), 0).by_kind()

    @classmethod
    def for_ranks(
        cls, checkpoint: Checkpoint, device: str, dtype: str, budget: int | None, parallel: ParallelMode
    ) -> list[Self]:
        return [cls(checkpoint, device, dtype, budget, parallel, rank) for rank in range(parallel.ranks)]

    def smallest_budget(self, request: ResolvedRequest, whole_frames: bool = False) -> int:
        height = self.checkpoint.latent_shape(request)[3]
        stages = self._activations(request, height if whole_frames else min(height, MIN_STRIP_ROWS))
        peak = self.fixed_bytes + self.layout(0, DEPTHS[-1]).device_bytes + max(stages.values())
        return math.ceil((peak + 1) / USABLE)

    def plan(self, request: ResolvedRequest) -> MemoryPlan:
        """Gives memory to the activations first, then to the streaming buffers, and the rest to resident weights."""
        room = math.inf if self.budget is None else int(USABLE * self.budget) - self.fixed_bytes
        least = self.layout(0, DEPTHS[-1]).device_bytes
        height = self.checkpoint.latent_shape(request)[3]
        for rows in range(height, min(height, MIN_STRIP_ROWS) - 1, -1):  # Strips change pixels, so try tall first.
            stages = self._activations(request, rows)
            if least + max(stages.values()) <= room:
                break
        smallest = self.smallest_budget(request)
        room -= max(stages.values())
        if least > room:
            video = f"{request.num_frames} frames of {request.width}x{request.height}"
            raise RequestError(
                f"a memory budget of {in_units(self.budget or 0, math.floor)} cannot hold {video} with this model: "
                f"the smallest that can is {rounded_up(smallest)} (a budget is never more than the device has free)",
                "num_frames",
            )

        depth = next(depth for depth in DEPTHS if self.layout(0, depth).device_bytes <= room)
        level = bisect.bisect_right(range(2 * SHARES + 1), room, key=lambda at: self.layout(at, depth).device_bytes) - 1
        return MemoryPlan(
            self.layout(level, depth), None if rows == height else rows, self.fixed_bytes, stages, smallest
        )

    def layout(self, level: int, depth: int) -> Layout:
        """Returns the layout for a `level` from 0, where all weights stream, to 2 · SHARES, where all are resident.

        The weights that every step uses become resident first, up to SHARES. Those that a job uses once follow.
        """
        resident = {}
        for units in self._kinds.values():
            share = min(level, SHARES) if units[0].every_step else max(level - SHARES, 0)
            if units[0].component == "text_encoder" and not self._keeps_encoder:
                share = 0
            count, kept = len(units), share * len(units) // SHARES
            for index, unit in enumerate(units):
                if count - (0 if unit.experts else kept) <= depth:  # Their buffers would take as much memory.
                    resident[unit] = unit.items
                elif unit.experts:  # Every layer keeps the same fraction, so transfers are even over a step.
                    resident[unit] = share * unit.experts // SHARES
                else:
                    resident[unit] = (index + 1) * kept // count - index * kept // count
        return Layout(resident, depth)

    def _activations(self, request: ResolvedRequest, strip_rows: int) -> dict[str, int]:
        """Returns the peak bytes of activations in each stage."""
        checkpoint, precision, parallel, is_leader = self.checkpoint, self.precision, self.parallel, self.rank == 0
        shape, guided = checkpoint.latent_shape(request), request.guidance_scale > 1
        frames = 0 if precision.cuda or not is_leader else 3 * request.num_frames * request.height * request.width
        text = checkpoint.text_encoder.planned_tokens([request.prompt, request.negative_prompt])
        work = RankWork(
            branches=2 if guided and not parallel.cfg_parallel else 1,
            sequence_ranks=len(parallel.sequence_ranks(self.rank, guided)),
            expert_ranks=len(parallel.branch_ranks(self.rank)) if parallel.expert_parallel else 1,
            shortcuts=checkpoint.shortcuts(request),
            fp8=checkpoint.fp8,
        )
        # With several ranks, each decodes a band of the strip, and the row on either side of it.
        band = math.ceil(strip_rows / parallel.ranks) + 2 if 1 < parallel.ranks <= strip_rows else strip_rows
        return {
            "text": checkpoint.text_encoder.activation_bytes(text, precision.size) if is_leader else 0,
            "denoise": max(
                activations.denoise_bytes(config, shape, text, work, self.local_experts.get(name), precision)
                for name, config in checkpoint.transformers.items()
            ),
            "decode": checkpoint.vae.decode_bytes(shape, band, precision) + frames,
        }


def plan_ranks(planners: list[Planner], request: ResolvedRequest, allow_strips: bool = True) -> list[MemoryPlan]:
    """Returns each rank's plan. The ranks decode together, so all of them take the shortest strips.

    The rank that needs the most memory is planned first, so that a refusal names a budget that suits every rank.
    """
    neediest_first = sorted(planners, key=lambda planner: -planner.smallest_budget(request))
    plans = {planner: planner.plan(request) for planner in neediest_first}
    strips = min(filter(None, (plan.strip_rows for plan in plans.values())), default=None)
    if strips and not allow_strips:
        needed = rounded_up(max(planner.smallest_budget(request, whole_frames=True) for planner in planners))
        raise RequestError(
            f"whole frames of {request.width}x{request.height} cannot be decoded in "
            f"{in_units(planners[0].budget or 0, math.floor)}, and need {needed}: "
            "ask for a smaller size, or start with --vae-strips, "
            "which decodes them in strips and changes the pixels slightly",
            "width",
        )
    return [replace(plans[planner], strip_rows=strips) for planner in planners]


def strip_rows(height: int, most: int | None) -> list[range]:
    """Cuts the latent rows into evenly spaced strips of `most` rows, which overlap by at least a quarter."""
    if most is None:
        return [range(height)]
    overlap = most // 4
    count = math.ceil((height - overlap) / (most - overlap))
    tops = (index * (height - most) // (count - 1) for index in range(count))
    return [range(top, top + most) for top in tops]
