"""The expert cache. A hook on each module prefetches the units that come next, and waits for the module's own."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any, Self

import torch

from splitreel.checkpoints.loader import Component, Weight
from splitreel.checkpoints.progress import byte_progress
from splitreel.layers.moe.layer import ExpertGroup
from splitreel.offload.buffers import Bank, make_bank
from splitreel.offload.schedule import BufferSlot, Schedule
from splitreel.offload.transfers import CpuTransport, CudaTransport, Transport
from splitreel.planning.inventory import Unit
from splitreel.planning.planner import Layout
from splitreel.stats import CacheUse


class ExpertCache:
    """Keeps a layout's resident weights on the device, and streams the others. Dense weights stream as experts do."""

    def __init__(self, banks: dict[str, Bank], transport: Transport) -> None:
        self._banks, self._transport = banks, transport
        self.layout = Layout({}, 0)
        self._schedule, self._in_use = Schedule([], 0), list[Unit]()
        self._held: dict[str, list[Unit | None]] = {}  # by kind and buffer: what is there, or on its way
        self._copies: dict[tuple[str, int], Any] = {}  # the tickets of copies that nothing has waited for yet

    @classmethod
    def attach(cls, components: dict[str, Component], units: list[Unit], device: torch.device) -> Self:
        """Takes over the units' weights from their components, and hooks the modules that use them."""
        kinds: dict[str, dict[Unit, list[Weight]]] = defaultdict(dict)
        groups: dict[Unit, ExpertGroup] = {}
        for unit in units:
            component = components[unit.component]
            kinds[unit.kind][unit] = [component.weights.pop(key) for key in component.keys_under(unit.parts)]
            if unit.experts:
                groups[unit] = component.module.get_submodule(unit.parts[0].rpartition(".")[0])
        banks = {kind: make_bank(weights, groups, device) for kind, weights in kinds.items()}
        cache = cls(banks, CudaTransport(device) if device.type == "cuda" else CpuTransport())
        for (name, path), together in itertools.groupby(units, lambda unit: (unit.component, unit.module)):
            components[name].module.get_submodule(path).register_forward_pre_hook(partial(cache.use, list(together)))
        return cache

    def arrange(self, layout: Layout) -> None:
        """Puts the layout's resident weights on the device, and keeps those that are there already."""
        if layout == self.layout:
            return
        self.wait_for_copies()
        self.layout, self._held = Layout({}, 0), {}  # so that a failure from here on is not mistaken for a layout
        for bank in self._banks.values():
            bank.release(layout)
        with byte_progress("loading", sum(bank.missing_bytes(layout) for bank in self._banks.values())) as loaded:
            for bank in self._banks.values():
                bank.allocate(layout, loaded)
        streamed = [BufferSlot(unit, 0) for unit in layout.resident if layout.streamed(unit)]
        self._transport.keep_only([copy for slot in streamed for copy in self._banks[slot.unit.kind].transfers(slot)])
        self.layout, self._held = layout, {slot.unit.kind: [None] * layout.depth for slot in streamed}
        self.follow([])

    def follow(self, order: list[Unit]) -> None:
        """Starts to prefetch for this order of use. A wrong order costs only time, never a wrong weight."""
        self._schedule, self._in_use = Schedule(filter(self.layout.streamed, order), self.layout.depth), []
        self._transport.take_stalled_seconds()  # those of a job that did not finish
        self._prefetch(self._schedule.upcoming)

    def use(self, units: list[Unit], *_: object) -> None:
        """Runs before each module that has units. The module before it is then done with its own."""
        finished, self._in_use = self._in_use, list(filter(self.layout.streamed, units))
        for unit in finished:
            self._schedule.finish(unit)
        for unit in self._in_use:
            self._schedule.begin(unit)
        self._prefetch(unit.kind for unit in (*self._in_use, *finished))
        for unit in self._in_use:
            buffer = self._held[unit.kind].index(unit)
            self._wait(unit.kind, buffer)
            self._banks[unit.kind].bind(BufferSlot(unit, buffer))

    def usage(self, order: list[Unit]) -> CacheUse:
        """Counts the hits and misses of a job that has used these units, and its stalls."""
        layout, uses = self.layout, Counter(order).items()
        return CacheUse(
            hits=sum(times * layout.resident[unit] for unit, times in uses),
            misses=sum(times * layout.streamed(unit) for unit, times in uses),
            bytes_streamed=sum(times * layout.streamed(unit) * unit.item_bytes for unit, times in uses),
            stalled_seconds=self._transport.take_stalled_seconds(),
        )

    def wait_for_copies(self) -> None:
        """After this, the buffers may be freed."""
        for kind, buffer in list(self._copies):
            self._wait(kind, buffer)

    def close(self) -> None:
        """Frees the weights and buffers now, even if a traceback still holds the modules."""
        self._transport.close()
        for bank in self._banks.values():
            bank.release(Layout(defaultdict(int), 0))

    def _prefetch(self, kinds: Iterable[str]) -> None:
        for kind in kinds:
            held = self._held[kind]
            for slot in self._schedule.prefetches(kind, held):
                self._wait(kind, slot.buffer)  # a copy for a job that was cancelled may still be writing there
                held[slot.buffer] = None  # so that Ctrl-C in the next line leaves no false claim
                self._copies[kind, slot.buffer] = self._transport.start(self._banks[kind].transfers(slot))
                held[slot.buffer] = slot.unit

    def _wait(self, kind: str, buffer: int) -> None:
        """Ctrl-C during the wait leaves the ticket in place, because the copy is still writing to the buffer."""
        if (kind, buffer) in self._copies:
            try:
                self._transport.wait(self._copies[kind, buffer])
            except Exception:
                self._held[kind][buffer] = None  # a copy that fails leaves the buffer holding nothing
                del self._copies[kind, buffer]
                raise
            del self._copies[kind, buffer]
