"""Making one video while every routing decision of its prompt's branch is kept."""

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


class Recorder(RoutingStats, Observer):
    """By "transformer/layer/group", and then by step."""

    def __init__(self, tokens: int, observer: Observer) -> None:
        super().__init__()
        self._tokens, self._observer, self._step = tokens, observer, 0
        self.first: dict[str, dict[int, Tensor]] = defaultdict(dict)
        self.confidence: dict[str, list[float]] = defaultdict(list)
        self.weight: dict[str, dict[int, float]] = defaultdict(dict)

    def progress(self, stage: Any, done: int, total: int) -> None:
        self._step = done if stage == "denoise" else self._step
        self._observer.progress(stage, done, total)

    def add(self, key: str, scores: Tensor, choices: Choices) -> None:
        scores, experts, weights = (each[:1, : self._tokens] for each in (scores, *choices))
        super().add(key, scores, Choices(experts, weights))
        first = experts[0, :, 0]  # a dropped choice was still the router's
        self.first[key][self._step] = first.where(first != DROPPED, scores[0].argmax(-1)).to("cpu", torch.int16)
        self.confidence[key].append(score_shares(scores).amax(-1).mean().item())
        self.weight[key][self._step] = weights[experts != DROPPED].sum().item()


@dataclass(frozen=True)
class Inspection:
    video: Video
    regions: Tensor  # [frames, rows, columns] of tokens
    first: dict[str, dict[int, Tensor]]  # each token's first choice, in that shape
    groups: list[dict[str, Any]]  # each layer's each group, with its loads and measures
    shares: dict[str, dict[int, float]]  # by group's name and step: its part of the routed weight


def inspect(engine: Engine, request: VideoRequest, regions: int, observer: Observer | None = None) -> Inspection:
    """The engine has one device."""
    resolved, config = engine.card.resolve(request), next(iter(engine.checkpoint.transformers.values()))
    shape = engine.checkpoint.latent_shape(resolved)
    grid = [size // patch for size, patch in zip(shape[2:], config.patch_size, strict=True)]
    recorder = Recorder(math.prod(grid), observer or Observer())
    video = engine.generate(resolved, recorder, routing_stats=recorder)

    features = to_patches(video.latents, config.patch_size)[0]
    areas = centre_distances(features, regions, torch.Generator().manual_seed(0)).argmin(1).view(grid)
    first = {key: {step: each.view(grid) for step, each in steps.items()} for key, steps in recorder.first.items()}
    similarities = _similarities(engine)

    def measured(load: GroupLoad) -> dict[str, Any]:
        key = f"{load['transformer']}/{load['layer']}/{load['group']}"
        confidence = sum(recorder.confidence[key]) / len(recorder.confidence[key])
        together = coherence(torch.stack(list(first[key].values())), areas)
        return {**load, "confidence": confidence, "similarity": similarities[key], **together._asdict()}

    weights: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for key, steps in recorder.weight.items():
        for step, weight in steps.items():
            weights[key.rpartition("/")[2]][step] += weight
    shares = {
        group: {
            step: weight / (sum(each.get(step, 0) for each in weights.values()) or 1) for step, weight in steps.items()
        }
        for group, steps in weights.items()
    }
    return Inspection(video, areas, first, list(map(measured, video.stats["expert_loads"])), shares)


def _similarities(engine: Engine) -> dict[str, float | None]:
    """From the files, since not every expert need be on the device."""
    found = {}
    for name, model in engine.networks.transformers.items():
        source = WeightSource(engine.checkpoint, name)
        paths: dict[ExpertGroup, str] = {module: path for path, module in model.named_modules()}
        for key, group in (pair for layer in model.modules() if isinstance(layer, MoELayer) for pair in layer.keyed()):
            own = (each for each, _ in group.named_parameters(paths[group]) if ".router." not in each)
            found[key] = similarity(source.read(stored_key(model, each)) for each in own if each.endswith(".weight"))
    return found
