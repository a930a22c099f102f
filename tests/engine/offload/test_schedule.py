"""The real cache and schedule, on a simulated device whose copies are late, out of order and destructive."""

import random

import pytest
import torch

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.device.target import Target
from splitreel.execution.networks import load_networks
from splitreel.offload import buffers, cache
from splitreel.offload.schedule import Schedule
from splitreel.options import EngineOptions
from splitreel.planning.inventory import Unit
from splitreel.planning.planner import SHARES, Planner


class SimulatedDevice:
    """Computation runs in order, some time after it is issued. Copies keep only the order that they are told to."""

    def __init__(self, draw):
        self.draw, self.computation, self.computed, self.copies = draw, [], 0, []

    def start(self, transfers):
        self.copies.append({"transfers": transfers, "after": len(self.computation), "state": "queued"})
        return self.copies[-1]

    def wait(self, ticket):
        self.computation.append(lambda: ticket["state"] == "done")

    def keep_only(self, transfers):
        pass

    def take_stalled_seconds(self):
        return 0.0

    def run(self, actions):
        for _ in range(actions):
            ready = [copy for copy in self.copies if copy["after"] <= self.computed]
            if ready and self.draw.random() < 0.5:
                self.advance(self.draw.choice(ready))
            elif self.computed < len(self.computation) and self.computation[self.computed]():
                self.computed += 1

    def advance(self, copy):
        """A copy first poisons its slots, and fills them only later."""
        for transfer in copy["transfers"]:
            transfer.place.fill_(torch.nan) if copy["state"] == "queued" else transfer.place.copy_(transfer.mapped())
        copy["state"] = "begun" if copy["state"] == "queued" else "done"
        self.copies = [each for each in self.copies if each["state"] != "done"]


def weights_of(networks, unit):
    """The unit's tensors as its module holds them now, each with the slots to read."""
    component = networks.transformers.get(unit.component, networks.text.model)
    parts = unit.parts
    slots = component.get_submodule(parts[0].rpartition(".")[0]).slots.long() if unit.experts else ...
    return [(parameter, slots) for part in parts for parameter in component.get_submodule(part).parameters()]


def device_bytes(networks, units):
    tensors = [tensor for unit in units for tensor, _ in weights_of(networks, unit) if not tensor.is_meta]
    return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}


def run_jobs(folder, seed, monkeypatch, device_class=SimulatedDevice):
    draw = random.Random(seed)
    options, device = EngineOptions(model=folder, devices="cpu"), device_class(draw)
    checkpoint = Checkpoint.open(options)
    planner = Planner(checkpoint, "cpu", "float32", None)
    monkeypatch.setattr(cache, "CpuTransport", lambda: device)
    monkeypatch.setattr(buffers.Weight, "usable_as_stored", False)
    resident, networks = (load_networks(checkpoint, Target.choose(options), planner) for _ in range(2))
    resident.cache.arrange(planner.layout(2 * SHARES, 1))

    def compute(unit):
        held = weights_of(networks, unit)

        def read():
            for (tensor, slots), (expected, own) in zip(held, weights_of(resident, unit), strict=True):
                assert torch.equal(tensor[slots], expected[own]), f"{unit.parts[0]} was read from a wrong slot"
            return True

        device.computation.append(read)

    for job in range(6):
        if job % 3 == 0:
            networks.cache.arrange(layout := planner.layout(draw.randrange(SHARES), draw.choice([1, 2])))
            memory = {}
        passes, steps = draw.randint(0, 1), {name: draw.randint(1, 2) for name in networks.transformers}
        if draw.random() < 0.5:
            del steps["transformer"]  # as for a job that resumes late
        order = [unit for unit in planner.units if unit.component == "text_encoder"] * passes
        for name, count in steps.items():
            own = [unit for unit in planner.units if unit.component == name]
            order += [unit for unit in own if not unit.every_step] + [unit for unit in own if unit.every_step] * count

        # The order that the cache is told may have steps that are skipped, or be another job's, or be missing.
        networks.cache.follow(draw.choice([order, order, 2 * order, draw.sample(order, len(order)), []]))
        cancelled_at, previous = draw.choice([None, draw.randrange(len(order))]), None
        for unit in order[:cancelled_at]:
            if (unit.component, unit.module) != previous:
                previous = unit.component, unit.module
                networks.cache.use([each for each in planner.units if (each.component, each.module) == previous])
            compute(unit)
            memory |= device_bytes(networks, [unit])
            device.run(draw.choice([0, 0, 0, 3, 12]))
        assert sum(memory.values()) <= layout.device_bytes * 1.1  # tiny experts' slots are padded by some per cent
    device.run(20 * len(device.computation))
    assert device.computed == len(device.computation), "deadlock"


@pytest.mark.parametrize("seed", range(18))
def test_no_slot_is_read_before_it_is_filled_or_refilled_while_in_use(checkpoint, monkeypatch, seed):
    run_jobs(checkpoint(f"deep {['channel-split', 'role-split', 'top-k'][seed % 3]}"), seed, monkeypatch)


class ComputationDoesNotWait(SimulatedDevice):
    def wait(self, ticket):
        pass


class CopiesDoNotWait(SimulatedDevice):
    def start(self, transfers):
        ticket = super().start(transfers)
        ticket["after"] = 0
        return ticket


@pytest.mark.parametrize("faulty", [ComputationDoesNotWait, CopiesDoNotWait])
def test_without_either_wait_that_test_fails(checkpoint, monkeypatch, faulty):
    with pytest.raises(AssertionError, match="wrong slot"):
        run_jobs(checkpoint("deep top-k"), 0, monkeypatch, faulty)


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_each_unit_is_copied_once_a_use_and_before_its_turn(depth):
    units = [Unit("transformer", f"blocks.{layer}", (), "FFN", 1) for layer in range(5)]
    schedule, held, copies = Schedule(3 * units, depth), [None] * depth, []
    for number, unit in enumerate(3 * units):
        for slot in schedule.prefetches("FFN", held):
            held[slot.buffer] = slot.unit
            copies.append(slot.unit)
        assert copies == (3 * units)[: number + depth]
        schedule.begin(unit)
        schedule.finish(unit)
