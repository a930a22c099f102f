"""Decides which unit goes into which buffer. It moves nothing, and needs no torch.

Layers run in a cycle and nearly every expert fires in each, so the future is known and recency tells nothing. Each
kind of unit has `depth` buffers, which always hold the next units of that kind in the order of use.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from splitreel.planning.inventory import Unit


class BufferSlot(NamedTuple):
    """Pairs a unit with the buffer of its kind that holds it."""

    unit: Unit
    buffer: int


class Schedule:
    """Lists the streamed units that are still to be used, in order, for each kind."""

    def __init__(self, order: Iterable[Unit], depth: int) -> None:
        self._depth, self.upcoming = depth, defaultdict[str, deque[Unit]](deque)
        for unit in order:
            self.upcoming[unit.kind].append(unit)

    def begin(self, unit: Unit) -> None:
        """Moves on to this unit. Steps may have been skipped, and a unit that the order lacks is fetched on demand."""
        upcoming = self.upcoming[unit.kind]
        while upcoming and upcoming[0] != unit:
            upcoming.popleft()
        if not upcoming:
            upcoming.append(unit)

    def finish(self, unit: Unit) -> None:
        self.upcoming[unit.kind].popleft()

    def prefetches(self, kind: str, held: list[Unit | None]) -> list[BufferSlot]:
        """Lists the copies that put the next units into the kind's buffers, given what each buffer holds."""
        wanted = dict.fromkeys(itertools.islice(self.upcoming[kind], self._depth))
        free = (buffer for buffer, unit in enumerate(held) if unit not in wanted)
        return [BufferSlot(unit, next(free)) for unit in wanted if unit not in held]
