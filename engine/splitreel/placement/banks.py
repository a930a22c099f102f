"""Device memory for the units of one kind, and pointing their modules at it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from splitreel.checkpoints.weights import EVERY_ROW, Form, WeightSource
from splitreel.placement.inventory import Unit
from splitreel.placement.planner import Layout
from splitreel.placement.schedule import Seat
from splitreel.placement.transport import Move

SLOT_ALIGNMENT = 256  # bytes. BLAS may round differently at another alignment, and a slot must not change a bit


class Weight(NamedTuple):
    """One parameter of a module, and the tensors in the mapped file that make it when concatenated."""

    owner: nn.Module
    name: str
    template: Tensor  # on the meta device, with the shape, dtype and strides that the parameter needs
    source: WeightSource
    keys: list[str]
    rows: slice = EVERY_ROW  # the experts that this rank holds
    form: Form = "plain"

    @property
    def usable_as_stored(self) -> bool:
        """Whether the file holds exactly the numbers that the parameter needs."""
        return len(self.keys) == 1 and self.source.holds_as(self.keys[0], self.template.dtype) and self.form == "plain"

    def allocate(self, device: torch.device) -> Tensor:
        return torch.empty_like(self.template, device=device)

    def moves(self, place: Tensor, first: int = 0) -> list[Move]:
        parts = zip(place.tensor_split(len(self.keys)), self.keys, strict=True)
        return [Move(part, self.source, key, self.rows, self.form, first) for part, key in parts]

    def read_into(self, place: Tensor, streamed_too: bool = False) -> Tensor:
        """Fills `place`, which may have room for only the first few experts. What is costly is kept if streamed."""
        for move in self.moves(place):
            self.source.read_ahead(move.key)
            move.place.copy_((move.mapped() if streamed_too else move.read())[: len(move.place)])
        for key in self.keys:
            self.source.let_go(key)
        return place

    def bind(self, tensor: Tensor) -> None:
        setattr(self.owner, self.name, nn.Parameter(tensor, requires_grad=False))


class Bank:
    """Dense units. Each resident one has tensors of its own, so a new layout reloads only what it adds."""

    def __init__(self, weights: dict[Unit, list[Weight]], device: torch.device) -> None:
        self._weights, self._device = weights, device
        self._resident: dict[Unit, int] = {}
        self._buffers: list[list[Tensor]] = []

    def release(self, layout: Layout) -> None:
        """Frees what the layout has no place for. Every bank does this before any allocates."""
        self._buffers = []
        for unit, weights in self._weights.items():
            if not (layout.resident[unit] and unit in self._resident):
                self._resident.pop(unit, None)
                for weight in weights:
                    weight.bind(weight.template)

    def missing_bytes(self, layout: Layout) -> int:
        return sum(layout.resident[unit] * unit.item_bytes for unit in self._weights if unit not in self._resident)

    def allocate(self, layout: Layout, loaded: Callable[[int], object]) -> None:
        for unit, weights in self._weights.items():
            if layout.streamed(unit):
                self._buffers = self._buffers or [
                    [w.allocate(self._device) for w in weights] for _ in range(layout.depth)
                ]
            elif unit not in self._resident:
                for weight in weights:
                    weight.bind(weight.read_into(weight.allocate(self._device)))
                self._resident[unit] = 1
                loaded(unit.item_bytes)

    def moves(self, seat: Seat) -> list[Move]:
        pairs = zip(self._weights[seat.unit], self._buffers[seat.buffer], strict=True)
        return [move for weight, place in pairs for move in weight.moves(place, self._resident.get(seat.unit, 0))]

    def bind(self, seat: Seat) -> None:
        for weight, place in zip(self._weights[seat.unit], self._buffers[seat.buffer], strict=True):
            weight.bind(place)


class MappedBank(Bank):
    """Units that a CPU uses where they lie in the mapped file. Streaming one only asks Linux to read it ahead.

    They are never copied, whatever the budget: BLAS may round differently at another alignment.
    """

    def __init__(self, weights: dict[Unit, list[Weight]]) -> None:
        super().__init__(weights, torch.device("meta"))

    def missing_bytes(self, layout: Layout) -> int:
        return 0

    def allocate(self, layout: Layout, loaded: Callable[[int], object]) -> None:
        for weights in self._weights.values():
            for weight in weights:
                weight.bind(weight.source.read(weight.keys[0], weight.rows))

    def moves(self, seat: Seat) -> list[Move]:
        return [move for weight in self._weights[seat.unit] for move in weight.moves(weight.template)]

    def bind(self, seat: Seat) -> None:
        """The modules point at the file already."""


class ExpertBank(Bank):
    """One pool of slots for a group in all layers: each layer's resident experts, and then the ring of buffers.

    Every layer's module holds the whole pool. Only its table of slots changes.
    """

    def __init__(self, weights: dict[Unit, list[Weight]], groups: dict[Unit, nn.Module], device: torch.device) -> None:
        super().__init__(weights, device)
        self._groups = groups
        self._tables: dict[Seat, Tensor] = {}

    def release(self, layout: Layout) -> None:
        first = next(iter(self._weights))
        rings = layout.depth if layout.streamed(first) else 0
        if (self._resident.get(first), len(self._buffers)) != (layout.resident[first], rings):
            self._resident, self._tables = {}, {}
            super().release(layout)

    def allocate(self, layout: Layout, loaded: Callable[[int], object]) -> None:
        if self._resident:
            return
        first = next(iter(self._weights))
        kept, streamed = layout.resident[first], layout.streamed(first)
        ring = [kept * len(self._weights) + streamed * buffer for buffer in range(layout.depth + 1)]
        pools = [_pool(weight.template, ring[-1], self._device) for weight in self._weights[first]]
        for index, (unit, weights) in enumerate(self._weights.items()):
            own = range(index * kept, (index + 1) * kept)
            for weight, pool in zip(weights, pools, strict=True):
                weight.read_into(pool[own.start : own.stop], streamed_too=bool(streamed))
                weight.bind(pool)
            for buffer, start in enumerate(ring[:-1]):
                slots = [*own, *range(start, start + streamed)]
                self._tables[Seat(unit, buffer)] = torch.tensor(slots, dtype=torch.int32, device=self._device)
            self.bind(Seat(unit, 0))
            loaded(kept * unit.item_bytes)
        self._buffers = [[pool[start : start + streamed] for pool in pools] for start in ring[:-1] if streamed]
        self._resident = dict.fromkeys(self._weights, kept)

    def bind(self, seat: Seat) -> None:
        self._groups[seat.unit].slots = self._tables[seat]


def _pool(template: Tensor, slots: int, device: torch.device) -> Tensor:
    shape, step = template.shape[1:], SLOT_ALIGNMENT // template.element_size()
    padded = math.ceil(shape.numel() / step) * step if device.type == "cpu" else shape.numel()
    return torch.empty(slots, padded, dtype=template.dtype, device=device)[:, : shape.numel()].unflatten(1, shape)
