"""What a recipe does to the routers in training: noise, warm-up, losses, prototypes and the bias."""

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from splitreel.layers.embeddings import to_patches
from splitreel.layers.moe.layer import ExpertGroup
from splitreel.layers.routing_stats import RoutingStats, score_shares
from splitreel.layers.runtime import Runtime
from splitreel.models.config import TransformerConfig
from splitreel.training import losses
from splitreel.training.batches import Batch, derive_seed
from splitreel.training.recipes import SEMANTIC, Weights
from splitreel_kernels.interface import DROPPED, Choices

RING, RING_SAMPLES, RING_INTAKE = 16_384, 128, 256  # past features: kept, used a step, and added a step
TIE_BREAK = 1e-3  # noise that picks experts in the warm-up, and leaves their weights even


class Pass(RoutingStats):
    """One forward pass's routing. Gradient checkpointing calls it twice, and gets the same answers."""

    def __init__(self, seeds: list[int], noise: float, uniform: bool) -> None:
        super().__init__()
        self._seeds, self._noise, self._uniform = seeds, noise, uniform
        self.logits: dict[str, tuple[Tensor, Tensor]] = {}  # the router's own, and those routed by
        self.routed: dict[str, tuple[Tensor, Choices]] = {}
        self.runtime = Runtime(routing_stats=self, adjust_logits=self._steer)

    def _steer(self, key: str, logits: Tensor) -> Tensor:
        steered = logits
        if self._uniform or self._noise:
            generators = (torch.Generator(logits.device).manual_seed(derive_seed(seed, key)) for seed in self._seeds)
            noise = torch.stack([torch.randn(logits.shape[1:], generator=g, device=logits.device) for g in generators])
            steered = (
                0 * logits + TIE_BREAK * noise if self._uniform else logits + self._noise / noise.shape[-1] * noise
            )
        self.logits.setdefault(key, (logits, steered))
        return steered

    def add(self, key: str, scores: Tensor, choices: Choices) -> None:
        self.routed.setdefault(key, (scores, choices))


class RouterLosses(nn.Module):
    def __init__(
        self, config: TransformerConfig, groups: dict[str, ExpertGroup], weights: Weights, margin: float, seed: int
    ) -> None:
        super().__init__()
        self._groups, self._weights, self._margin, self._patch = groups, weights, margin, config.patch_size
        features, generator = config.in_channels * self._patch[1] * self._patch[2], torch.Generator().manual_seed(seed)
        guided = weights.align_weight or weights.pull_weight or weights.push_weight
        self.prototypes = nn.ParameterDict()
        for key, group in groups.items():
            if guided and key.endswith(f"/{SEMANTIC}"):
                self.prototypes[key] = F.normalize(torch.randn(group.config.experts, features, generator=generator))
        self.ring = nn.Buffer(torch.zeros(RING if self.prototypes else 0, features))
        self._past = torch.empty(0)

    def remember(self, clean: Tensor, step: int, seed: int) -> None:
        """Adds some of a clip's features to the ring, and draws this step's samples from it."""
        generator, features = torch.Generator().manual_seed(seed), to_patches(clean[None], self._patch)[0]
        start = step * RING_INTAKE % RING
        self.ring[start : start + RING_INTAKE] = features[
            torch.randint(len(features), (RING_INTAKE,), generator=generator)
        ]
        self._past = self.ring[torch.randint(min(RING, (step + 1) * RING_INTAKE), (RING_SAMPLES,), generator=generator)]

    def begin(self, batch: Batch, step: int) -> Pass:
        return Pass(batch.seeds, self._weights.router_noise, uniform=step < self._weights.router_warmup)

    def judge(self, done: Pass, batch: Batch, tally: RoutingStats) -> dict[str, Tensor]:
        """Each loss that has a weight, unweighted: summed over a layer's groups, and averaged over the layers."""
        weights, parts = self._weights, defaultdict(list)
        for key, (scores, choices) in done.routed.items():
            tally.add(key, scores.detach(), choices)
            (logits, noisy), shares, config = done.logits[key], score_shares(scores), self._groups[key].config
            if weights.balance_weight:
                chosen = choices.experts.flatten(1) - DROPPED
                loads = scores.new_zeros(len(scores), config.experts + 1).scatter_add_(
                    1, chosen, scores.new_ones(chosen.shape)
                )
                parts["balance"].append(losses.balance(shares, loads[:, 1:]))
            if weights.z_weight:
                parts["z"].append(losses.z_loss(logits))
            if weights.load_weight:
                noise = (weights.router_noise or 1) / config.experts
                parts["load"].append(losses.load_variance(logits, noisy, config.top_k, noise))
            if key in self.prototypes:
                features, prototypes = to_patches(batch.clean, self._patch), self.prototypes[key]
                parts["align"].append(losses.align(shares, features, prototypes))
                parts["pull"].append(losses.pull(features, self._past, prototypes))
                parts["push"].append(losses.push(prototypes, self._margin))
        layers = len({key.rpartition("/")[0] for key in done.routed})
        return {name: torch.stack(values).sum() / layers for name, values in parts.items()}

    def weigh(self, parts: dict[str, Tensor]) -> Tensor | int:
        return sum(getattr(self._weights, f"{name}_weight") * value for name, value in parts.items())

    @torch.no_grad()
    def rebalance(self, tally: RoutingStats) -> None:
        for key, group in self._groups.items():
            if self._weights.bias_rate and not key.endswith(f"/{SEMANTIC}"):
                group.router.bias.copy_(losses.rebalanced(group.router.bias, tally.loads(key), self._weights.bias_rate))
