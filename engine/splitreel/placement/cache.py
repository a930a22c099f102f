"""The expert cache: it follows the schedule, as the modules are called. Dense weights stream the same way."""

import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

from splitreel.placement.banks import Bank
from splitreel.placement.inventory import Unit
from splitreel.placement.planner import Layout, in_units
from splitreel.placement.schedule import Seat, Turn, schedule
from splitreel.placement.transport import Transport
from splitreel.stats import CacheUse

log = logging.getLogger(__name__)

Call = tuple[Unit, ...]  # the units of one module


class WeightCache:
    def __init__(self, banks: dict[str, Bank], calls: list[Call], transport: Transport) -> None:
        self._banks, self._calls, self._transport = banks, calls, transport
        self.layout = Layout({}, 0)
        self._held: dict[tuple[str, int], Unit] = {}  # by kind and buffer: what is there, or on its way
        self._tickets: dict[tuple[str, int], Any] = {}  # of the copies that nothing has waited for yet
        self._turns: Iterator[tuple[Call, Turn]] | None = None

    def arrange(self, layout: Layout) -> None:
        """Puts the layout's resident weights on the device, keeping those that are there already."""
        if layout == self.layout:
            return
        self.settle()
        self.layout, self._held = Layout({}, 0), {}  # so that a failure from here on is not mistaken for a layout
        for bank in self._banks.values():
            bank.release(layout)
        with loading_progress(sum(bank.missing_bytes(layout) for bank in self._banks.values())) as loaded:
            for bank in self._banks.values():
                bank.allocate(layout, loaded)
        streamed = (Seat(unit, 0) for unit in layout.resident if layout.streamed(unit))
        self._transport.keep_only([move for seat in streamed for move in self._banks[seat.unit.kind].moves(seat)])
        self.layout = layout

    def settle(self) -> None:
        """After this, the slots may be freed."""
        for buffer in list(self._tickets):
            self._await(buffer)

    def close(self) -> None:
        """Frees the weights and slots now, though a traceback may still hold the modules."""
        empty = Layout(dict.fromkeys(itertools.chain.from_iterable(self._calls), 0), 0)
        self._transport.close()
        for bank in self._banks.values():
            bank.release(empty)

    def _order(self, encodes: bool, steps: dict[str, int]) -> list[Call]:
        def calls(component: str, every_step: bool) -> list[Call]:
            return [call for call in self._calls if (call[0].component, call[0].every_step) == (component, every_step)]

        order = calls("text_encoder", False) if encodes else []
        for name, count in steps.items():
            order += calls(name, False) + calls(name, True) * count
        return order

    def expect(self, encodes: bool, steps: dict[str, int]) -> None:
        """Starts on the first copies for a job that runs the text encoder, and then each transformer, so many times."""
        order = self._order(encodes, steps)
        self._turns = None
        if self.layout.streams and order:  # a follower has nothing to fetch for a job that resumes in its decode
            turns = schedule([list(filter(self.layout.streamed, call)) for call in order], self.layout.depth)
            first = next(turns)
            self._fill(first.fill)
            self._turns = zip(order, itertools.chain([first], turns), strict=True)

    def enter(self, module: str, *_: object) -> None:
        """A hook, called before each module that has units."""
        if self._turns is None:
            return
        call, turn = next(self._turns)
        if call[0].module != module:  # it would compute with another layer's weights
            raise RuntimeError(f"{module} was called where the schedule has {call[0].module}")
        self._fill(turn.fill)
        for seat in turn.read:
            self._await((seat.unit.kind, seat.buffer))
            self._banks[seat.unit.kind].bind(seat)

    def use(self, encodes: bool, steps: dict[str, int]) -> CacheUse:
        """Of a job that has run so many. The stalls are those since the last call."""
        layout, uses = self.layout, Counter(itertools.chain.from_iterable(self._order(encodes, steps))).items()
        return CacheUse(
            hits=sum(times * layout.resident[unit] for unit, times in uses),
            misses=sum(times * layout.streamed(unit) for unit, times in uses),
            bytes_streamed=sum(times * layout.streamed(unit) * unit.item_bytes for unit, times in uses),
            stalled_seconds=self._transport.take_stalled_seconds(),
        )

    def _fill(self, seats: list[Seat]) -> None:
        for seat in seats:
            buffer = seat.unit.kind, seat.buffer
            if self._held.get(buffer) != seat.unit:
                self._await(buffer)  # a copy for a job that was cancelled may still be writing there
                self._held.pop(buffer, None)  # so that Ctrl-C in the next line leaves no false claim
                self._tickets[buffer] = self._transport.start(self._banks[seat.unit.kind].moves(seat))
                self._held[buffer] = seat.unit

    def _await(self, buffer: tuple[str, int]) -> None:
        if buffer in self._tickets:
            unit = self._held.pop(buffer, None)  # a copy that fails leaves the buffer holding nothing
            self._transport.wait(self._tickets.pop(buffer))
            if unit is not None:
                self._held[buffer] = unit


@contextlib.contextmanager
def loading_progress(total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, if loading takes a while, and a log line for each tenth of a large model."""
    done = 0

    def loaded(size: int) -> None:
        nonlocal done
        step = max(total // 10, 2**30)
        if (done + size) // step > done // step and bar.disable:
            log.info("loaded %s of %s", in_units(done + size), in_units(total))
        done += size
        bar.update(size)

    with tqdm(desc="loading", total=total, unit="B", unit_scale=True, delay=1, disable=None) as bar:
        yield loaded
