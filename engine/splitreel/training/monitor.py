"""Reports on a training run."""

import logging
from collections import defaultdict
from pathlib import Path
from statistics import mean

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from splitreel.layers.routing_stats import RoutingStats
from splitreel.stats import GroupLoad

log = logging.getLogger(__name__)

CHECK_EVERY = 100  # The routers are checked on the statistics of this many steps.
UNIFORM_ENTROPY = 0.99
DEAD_SHARE = 0.01  # of an even load


def router_warnings(load: GroupLoad) -> list[str]:
    place, tokens = f"layer {load['layer']}, group {load['group']}", load["tokens"]
    dead = [str(expert) for expert, count in enumerate(tokens) if count < DEAD_SHARE * mean(tokens)]
    found = []
    if load["entropy"] > UNIFORM_ENTROPY:
        found.append(f"the router stays uniform in {place}: its loads are even because it prefers no expert")
    if dead:
        found.append(f"dead experts in {place}: {', '.join(dead)}")
    return found


class Monitor:
    """Shows a progress bar, writes TensorBoard's curves, and warns of routers that do not learn."""

    def __init__(self, folder: Path, start: int, steps: int, router_warmup: float) -> None:
        self._writer = SummaryWriter(str(folder), purge_step=start + 1)  # This hides steps that were never saved.
        self._bar = tqdm(desc=folder.name, initial=start, total=steps, unit="step", disable=None)
        self._steps, self._router_warmup = steps, router_warmup
        self._window, self._warned = RoutingStats(), set[str]()

    def step(self, done: int, metrics: dict[str, float], routing: RoutingStats) -> None:
        curves = defaultdict(list)
        for load in routing.read():
            group, even = load["group"], mean(load["tokens"]) or 1
            curves[f"entropy/{group}"].append(load["entropy"])
            curves[f"load/{group}/busiest"].append(max(load["tokens"]) / even)
            curves[f"load/{group}/idlest"].append(min(load["tokens"]) / even)
            curves[f"load/{group}/dropped"].append(load["dropped"] / (load["dropped"] + sum(load["tokens"])))
        for name, value in (metrics | {name: mean(layers) for name, layers in curves.items()}).items():
            self._writer.add_scalar(name, value, done)
        self._loss = metrics["loss/flow"]
        self._bar.set_postfix(loss=f"{self._loss:.4f}", refresh=False)
        self._bar.update()

        if done > self._router_warmup:
            self._window.merge(routing.totals)
        if (self._steps - done) % CHECK_EVERY == 0:
            for warning in (each for load in self._window.read() for each in router_warnings(load)):
                if warning not in self._warned:
                    log.warning("step %d: %s", done, warning)
                self._warned.add(warning)
            self._window = RoutingStats()

    def validated(self, done: int, loss: float) -> None:
        self._writer.add_scalar("loss/validation", loss, done)
        log.info("step %d: validation loss %.5f", done, loss)

    def saving(self, done: int) -> None:
        if self._bar.disable:  # The output is not a terminal.
            log.info("step %d of %d: loss %.4f", done, self._steps, self._loss)
        self._writer.flush()

    def close(self) -> None:
        self._bar.close()
        self._writer.close()
