"""Generates one video, and measures how the tokens of its conditional branch were routed."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from splitreel.analysis.clusters import centre_distances
from splitreel.analysis.measures import coherence, similarity
from splitreel.checkpoints.weights import WeightSource, stored_key
from splitreel.engine import Engine
from splitreel.execution.observer import Observer
from splitreel.layers.embeddings import to_patches
from splitreel.layers.moe.layer import ExpertGroup, MoELayer
from splitreel.layers.routing_stats import RoutingStats, score_shares
from splitreel.media.video import Video
from splitreel.request import VideoRequest
from splitreel.stats import GroupLoad
from splitreel_kernels.interface import DROPPED, Choices


class RoutingRecorder(RoutingStats, Observer):
    """Records the routing of the conditional branch, by "transformer/layer/group" and then by step."""

    def __init__(self, grid: list[int], observer: Observer) -> None:
        super().__init__()
        self._grid, self._observer, self._step = grid, observer, 0
        self.first_choices: dict[str, dict[int, Tensor]] = defaultdict(dict)
        self.confidence: dict[str, list[float]] = defaultdict(list)
        self.weights: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))  # by step and group's name

    def progress(self, stage: Any, done: int, total: int) -> None:
        self._step = done if stage == "denoise" else self._step
        self._observer.progress(stage, done, total)

    def add(self, key: str, scores: Tensor, choices: Choices) -> None:
        scores, experts, weights = (each[:1, : math.prod(self._grid)] for each in (scores, *choices))
        super().add(key, scores, Choices(experts, weights))
        # A first choice that was dropped is recovered from the scores.
        first = experts[0, :, 0].where(experts[0, :, 0] != DROPPED, scores[0].argmax(-1))
        self.first_choices[key][self._step] = first.view(self._grid).to("cpu", torch.int16)
        self.confidence[key].append(score_shares(scores).amax(-1).mean().item())
        self.weights[self._step][key.rpartition("/")[2]] += weights[experts != DROPPED].sum().item()


@dataclass(frozen=True)
class Inspection:
    """Holds a video, and what the routers did while it was made."""

    video: Video
    regions: Tensor  # each token's K-means cluster, as [frames, rows, columns]
    first_choices: dict[str, dict[int, Tensor]]  # by group's key and step, in the same shape
    groups: list[dict[str, Any]]  # the loads and measures of each group in each layer
    shares: dict[str, dict[int, float]]  # by group's name and step: its part of the routed weight


def inspect(engine: Engine, request: VideoRequest, regions: int, observer: Observer | None = None) -> Inspection:
    """Generates the video on an engine that has one device, and divides its tokens into this many `regions`."""
    resolved, config = engine.card.resolve(request), next(iter(engine.checkpoint.transformers.values()))
    shape = engine.checkpoint.latent_shape(resolved)
    grid = [size // patch for size, patch in zip(shape[2:], config.patch_size, strict=True)]
    recorder = RoutingRecorder(grid, observer or Observer())
    video = engine.generate(resolved, recorder, routing_stats=recorder)

    features = to_patches(video.latents, config.patch_size)[0]
    areas = centre_distances(features, regions, torch.Generator().manual_seed(0)).argmin(1).view(grid)
    first, similarities = recorder.first_choices, _similarities(engine)

    def measured(load: GroupLoad) -> dict[str, Any]:
        key = f"{load['transformer']}/{load['layer']}/{load['group']}"
        confidence = sum(recorder.confidence[key]) / len(recorder.confidence[key])
        measures = coherence(torch.stack(list(first[key].values())), areas)
        return {**load, "confidence": confidence, "similarity": similarities[key], **measures._asdict()}

    shares: dict[str, dict[int, float]] = {}
    for step, weights in recorder.weights.items():
        for group, weight in weights.items():
            shares.setdefault(group, {})[step] = weight / (sum(weights.values()) or 1)
    return Inspection(video, areas, dict(first), list(map(measured, video.stats["expert_loads"])), shares)


def _similarities(engine: Engine) -> dict[str, float | None]:
    """Gives each group's similarity. It reads the files, since some experts may not be on the device."""
    found = {}
    for name, model in engine.networks.transformers.items():
        source = WeightSource(engine.checkpoint, name)
        paths: dict[ExpertGroup, str] = {module: path for path, module in model.named_modules()}
        for key, group in (pair for layer in model.modules() if isinstance(layer, MoELayer) for pair in layer.keyed()):
            own = (each for each, _ in group.named_parameters(paths[group]) if ".router." not in each)
            found[key] = similarity(source.read(stored_key(model, each)) for each in own if each.endswith(".weight"))
    return found
