"""What lives where: a function of a model's configuration, a budget and a request. It needs no torch."""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.errors import RequestError
from splitreel.placement import activations, inventory
from splitreel.placement.activations import Numbers
from splitreel.placement.inventory import Unit
from splitreel.request import ResolvedRequest

USABLE = 0.9  # of a budget; the rest is for the allocator's gaps and the libraries' workspaces
DEPTHS = (2, 1)
SHARES = 1024  # steps in which a resident share is tried
MIN_STRIP_ROWS = 8  # latent rows


class Layout(NamedTuple):
    resident: dict[Unit, int]  # how many of each unit's items stay on the device: its first ones
    depth: int  # of the slots for streamed units of each kind

    def streamed(self, unit: Unit) -> int:
        return unit.items - self.resident[unit]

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
class Plan:
    layout: Layout
    strip_rows: int | None  # the VAE decodes strips of this many latent rows, or whole frames
    fixed_bytes: int
    activation_bytes: dict[str, int]  # by stage
    smallest_budget: int

    @property
    def peak_bytes(self) -> int:
        return self.fixed_bytes + self.layout.device_bytes + max(self.activation_bytes.values())


class Planner:
    def __init__(self, checkpoint: Checkpoint, device: str, dtype: str, budget: int | None) -> None:
        """With no budget, everything is resident."""
        self.checkpoint, self.budget = checkpoint, budget
        self.numbers = Numbers(device.startswith("cuda"), 4 if dtype == "float32" else 2)
        size, text = self.numbers.size, checkpoint.text_encoder
        self.units = inventory.text_units(text, size)
        self.fixed_bytes = inventory.vae_bytes(checkpoint.vae, size) + text.d_model * size
        for name, config in checkpoint.transformers.items():
            self.units += inventory.transformer_units(name, config, size)
            self.fixed_bytes += inventory.transformer_fixed_bytes(config, size)
        self._kinds = Layout(dict.fromkeys(self.units, 0), 0).by_kind()

    def plan(self, request: ResolvedRequest) -> Plan:
        """Activations come first, then slots to stream through, and what is left keeps weights resident."""
        room = math.inf if self.budget is None else int(USABLE * self.budget) - self.fixed_bytes
        least = self.layout(0, DEPTHS[-1]).device_bytes
        height = self.checkpoint.latent_shape(request)[3]
        for rows in range(height, min(height, MIN_STRIP_ROWS) - 1, -1):  # strips change pixels, so as tall as can be
            stages = self._activations(request, rows)
            if least + max(stages.values()) <= room:
                break
        smallest = self.fixed_bytes + least + max(self._activations(request, min(height, MIN_STRIP_ROWS)).values())
        smallest = math.ceil((smallest + 1) / USABLE)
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
        return Plan(self.layout(level, depth), None if rows == height else rows, self.fixed_bytes, stages, smallest)

    def layout(self, level: int, depth: int) -> Layout:
        """Up to SHARES, `level` is the resident share of what every step uses. Past it, of what a job uses once."""
        resident = {}
        for units in self._kinds.values():
            share = min(level, SHARES) if units[0].every_step else max(level - SHARES, 0)
            count, kept = len(units), share * len(units) // SHARES
            for index, unit in enumerate(units):
                if count - (0 if unit.experts else kept) <= depth:  # their slots would take as much
                    resident[unit] = unit.items
                elif unit.experts:  # the same share of each layer, so that transfers spread evenly over a step
                    resident[unit] = share * unit.experts // SHARES
                else:
                    resident[unit] = (index + 1) * kept // count - index * kept // count
        return Layout(resident, depth)

    def _activations(self, request: ResolvedRequest, strip_rows: int) -> dict[str, int]:
        checkpoint, numbers = self.checkpoint, self.numbers
        shape, branches = checkpoint.latent_shape(request), 1 + (request.guidance_scale > 1)
        frames = 0 if numbers.cuda else 3 * request.num_frames * request.height * request.width
        configs = checkpoint.transformers.values()
        return {
            "text": activations.text_bytes(checkpoint.text_encoder, numbers),
            "denoise": max(activations.denoise_bytes(config, shape, branches, numbers) for config in configs),
            "decode": activations.decode_bytes(checkpoint.vae, shape, strip_rows, numbers) + frames,
        }


def in_units(size: float, rounded: Callable[[float], int] = round) -> str:
    """In the form that `--memory-budget` reads."""
    name, unit = ("GiB", 2**30) if size >= 2**30 else ("MiB", 2**20) if size >= 2**20 else ("KiB", 2**10)
    return f"{rounded(100 * size / unit) / 100:g}{name}"


def rounded_up(size: int) -> str:
    return in_units(size, math.ceil)
