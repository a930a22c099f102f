"""Which weights go to which slots, and when: a pure function of the order of use.

Layers run in a cycle and nearly every expert fires in each, so the future is known and recency tells nothing.
Each kind of unit has a ring of `depth` buffers. The moment that one's unit has been used, the buffer is refilled
with the unit that will need it next.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from splitreel.placement.inventory import Unit


class Seat(NamedTuple):
    unit: Unit
    buffer: int  # in the ring of the unit's kind


class Turn(NamedTuple):
    """What happens as a module is called, which also means that the module before it is done with its weights."""

    fill: list[Seat]  # start copying these
    read: list[Seat]  # wait for these, and hand them to the module


def schedule(uses: Sequence[Sequence[Unit]], depth: int) -> Iterator[Turn]:
    """A turn for each use. A use is the streamed units of one module call, each of a different kind."""
    queues: dict[str, list[Unit]] = defaultdict(list)
    fill = []
    for unit in (unit for use in uses for unit in use):
        if len(queues[unit.kind]) < depth:
            fill.append(Seat(unit, len(queues[unit.kind])))
        queues[unit.kind].append(unit)

    used = dict.fromkeys(queues, 0)
    for use in uses:
        read = [Seat(unit, used[unit.kind] % depth) for unit in use]
        yield Turn(fill, read)
        fill = []
        for unit, buffer in read:
            following = used[unit.kind] + depth
            fill += [Seat(successor, buffer) for successor in queues[unit.kind][following : following + 1]]
            used[unit.kind] += 1
