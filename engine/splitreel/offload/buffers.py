"""A bank owns the device memory for all units of one kind: the resident ones, and the buffers for the others."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from splitreel.checkpoints.loader import Weight
from splitreel.layers.moe.layer import ExpertGroup
from splitreel.offload.schedule import BufferSlot
from splitreel.offload.transfers import Transfer
from splitreel.planning.inventory import Unit
from splitreel.planning.planner import Layout

SLOT_ALIGNMENT = 256  # bytes. BLAS may round differently at another alignment, and a slot must not change a bit

UnitWeights = dict[Unit, list[Weight]]


class Bank:
    """Holds dense units. Each resident one has tensors of its own, so a new layout loads only what it adds."""

    def __init__(self, weights: UnitWeights, device: torch.device) -> None:
        self._weights, self._device = weights, device
        self._resident: dict[Unit, int] = {}
        self._buffers: list[list[Tensor]] = []

    def release(self, layout: Layout) -> None:
        """Frees what the layout has no place for. Every bank does this before any bank allocates."""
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
                while len(self._buffers) < layout.depth:
                    self._buffers.append([weight.allocate(self._device) for weight in weights])
            elif unit not in self._resident:
                for weight in weights:
                    weight.bind(weight.read_into(weight.allocate(self._device)))
                self._resident[unit] = 1
                loaded(unit.item_bytes)

    def transfers(self, slot: BufferSlot) -> list[Transfer]:
        """Lists the copies that put the unit's streamed part into the buffer."""
        pairs = zip(self._weights[slot.unit], self._buffers[slot.buffer], strict=True)
        first = self._resident.get(slot.unit, 0)
        return [Transfer(piece, weight, key, first) for weight, place in pairs for piece, key in weight.pieces(place)]

    def bind(self, slot: BufferSlot) -> None:
        """Points the unit's module at the buffer."""
        for weight, place in zip(self._weights[slot.unit], self._buffers[slot.buffer], strict=True):
            weight.bind(place)


class MappedBank(Bank):
    """Holds units that a CPU uses in place in the mapped file. Streaming one only asks Linux to read it ahead.

    They are never copied, whatever the budget, because BLAS may round differently at another alignment.
    """

    def missing_bytes(self, layout: Layout) -> int:
        return 0

    def allocate(self, layout: Layout, loaded: Callable[[int], object]) -> None:
        for weight in itertools.chain.from_iterable(self._weights.values()):
            weight.bind(weight.source.read(weight.keys[0], weight.rows))

    def transfers(self, slot: BufferSlot) -> list[Transfer]:
        return [Transfer(weight.template, weight, weight.keys[0], 0) for weight in self._weights[slot.unit]]

    def bind(self, slot: BufferSlot) -> None:
        """The modules point at the file already."""


class ExpertBank(Bank):
    """Holds one expert group of all layers in one pool: each layer's resident experts, and then the buffers.

    Every layer's module holds the whole pool. Only its table of slots, which says where each expert is, changes.
    """

    def __init__(self, weights: UnitWeights, groups: dict[Unit, ExpertGroup], device: torch.device) -> None:
        super().__init__(weights, device)
        self._groups, self._first = groups, next(iter(weights))
        self._tables: dict[BufferSlot, Tensor] = {}

    def release(self, layout: Layout) -> None:
        buffers = layout.depth if layout.streamed(self._first) else 0
        if (self._resident.get(self._first), len(self._buffers)) != (layout.resident[self._first], buffers):
            self._resident, self._tables = {}, {}
            super().release(layout)

    def allocate(self, layout: Layout, loaded: Callable[[int], object]) -> None:
        if self._resident:
            return
        kept, streamed = layout.resident[self._first], layout.streamed(self._first)
        *starts, size = (kept * len(self._weights) + streamed * buffer for buffer in range(layout.depth + 1))
        pools = [_pool(weight.template, size, self._device) for weight in self._weights[self._first]]
        for index, (unit, weights) in enumerate(self._weights.items()):
            own = range(index * kept, (index + 1) * kept)
            for weight, pool in zip(weights, pools, strict=True):
                weight.read_into(pool[own.start : own.stop], read_again=bool(streamed))
                weight.bind(pool)
            for buffer, start in enumerate(starts):
                slots = [*own, *range(start, start + streamed)]
                self._tables[BufferSlot(unit, buffer)] = torch.tensor(slots, dtype=torch.int32, device=self._device)
            self.bind(BufferSlot(unit, 0))
            loaded(kept * unit.item_bytes)
        self._buffers = [[pool[start : start + streamed] for pool in pools] for start in starts if streamed]
        self._resident = dict.fromkeys(self._weights, kept)

    def bind(self, slot: BufferSlot) -> None:
        self._groups[slot.unit].slots = self._tables[slot]


def make_bank(weights: UnitWeights, groups: dict[Unit, ExpertGroup], device: torch.device) -> Bank:
    """`weights` are those of one kind of unit. `groups` has the module of every unit that is an expert group."""
    of_experts = [unit for unit in weights if unit.experts]
    if device.type == "cpu" and all(weight.usable_as_stored for some in weights.values() for weight in some):
        for unit in of_experts:
            groups[unit].slots = torch.arange(unit.experts, dtype=torch.int32)
        return MappedBank(weights, device)
    return ExpertBank(weights, groups, device) if of_experts else Bank(weights, device)


def _pool(template: Tensor, slots: int, device: torch.device) -> Tensor:
    shape, step = template.shape[1:], SLOT_ALIGNMENT // template.element_size()
    padded = math.ceil(shape.numel() / step) * step if device.type == "cpu" else shape.numel()
    return torch.empty(slots, padded, dtype=template.dtype, device=device)[:, : shape.numel()].unflatten(1, shape)
