"""What a person sees of a run: a progress bar, TensorBoard's curves, and warnings about the routers."""

import logging
from collections import defaultdict
from pathlib import Path
from statistics import mean

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from splitreel.layers.routing_stats import RoutingStats
from splitreel.stats import GroupLoad

log = logging.getLogger(__name__)

WINDOW = 100  # steps over which a router is judged
UNIFORM_ENTROPY = 0.99
DEAD_SHARE = 0.01  # of an even load


def complaints(load: GroupLoad) -> list[str]:
    place, tokens = f"layer {load['layer']}, group {load['group']}", load["tokens"]
    dead = [str(expert) for expert, count in enumerate(tokens) if count < DEAD_SHARE * mean(tokens)]
    found = []
    if load["entropy"] > UNIFORM_ENTROPY:
        found.append(f"the router stays uniform in {place}: its even loads come from having no opinion")
    if dead:
        found.append(f"dead experts in {place}: {', '.join(dead)}")
    return found


class Monitor:
    def __init__(self, folder: Path, start: int, steps: int, router_warmup: int) -> None:
        self._writer = SummaryWriter(str(folder), purge_step=start + 1)  # hides what a crash left past the save
        self._bar = tqdm(desc=folder.name, initial=start, total=steps, unit="step", disable=None)
        self._steps, self._router_warmup = steps, router_warmup
        self._window, self._said = RoutingStats(), set[str]()

    def step(self, done: int, figures: dict[str, float], tally: RoutingStats) -> None:
        curves = defaultdict(list)
        for load in tally.read():
            group, even = load["group"], mean(load["tokens"]) or 1
            curves[f"entropy/{group}"].append(load["entropy"])
            curves[f"load/{group}/busiest"].append(max(load["tokens"]) / even)
            curves[f"load/{group}/idlest"].append(min(load["tokens"]) / even)
            curves[f"load/{group}/dropped"].append(load["dropped"] / (load["dropped"] + sum(load["tokens"])))
        for name, value in (figures | {name: mean(layers) for name, layers in curves.items()}).items():
            self._writer.add_scalar(name, value, done)
        self._loss = figures["loss/flow"]
        self._bar.set_postfix(loss=f"{self._loss:.4f}", refresh=False)
        self._bar.update()

        if done > self._router_warmup:
            self._window.merge(tally.totals)
        if (self._steps - done) % WINDOW == 0:
            for complaint in (each for load in self._window.read() for each in complaints(load)):
                if complaint not in self._said:
                    log.warning("step %d: %s", done, complaint)
                self._said.add(complaint)
            self._window = RoutingStats()

    def validated(self, done: int, loss: float) -> None:
        self._writer.add_scalar("loss/validation", loss, done)
        log.info("step %d: validation loss %.5f", done, loss)

    def saving(self, done: int) -> None:
        if self._bar.disable:  # as it is in a log file
            log.info("step %d of %d: loss %.4f", done, self._steps, self._loss)
        self._writer.flush()

    def close(self) -> None:
        self._bar.close()
        self._writer.close()
