"""Trains the routers as a recipe asks: with noise, a warm-up, auxiliary losses, prototypes and a balancing bias."""

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from splitreel.layers.embeddings import to_patches
from splitreel.layers.routing_stats import RoutingStats, score_shares
from splitreel.layers.runtime import Runtime
from splitreel.training import losses
from splitreel.training.batches import Batch, derive_seed
from splitreel.training.recipes import SEMANTIC
from splitreel.training.trainable import TrainableTransformer
from splitreel_kernels.interface import DROPPED, Choices

# The prototypes learn from a ring buffer of past features. Each step adds some to it, and samples some from it.
RING_SIZE, RING_INTAKE, RING_SAMPLES = 16_384, 256, 128
TIE_BREAK = 1e-3  # This much noise picks the experts in the warm-up, and leaves their weights almost even.


class TrainingRouting(RoutingStats):
    """Adds noise to the routers in one forward pass, and keeps their logits and choices for the losses.

    Gradient checkpointing runs each layer twice. The noise is seeded, so both runs route alike, and the first is kept.
    """

    def __init__(self, seeds: list[int], noise: float, uniform: bool) -> None:
        super().__init__()
        self._seeds, self._noise, self._uniform = seeds, noise, uniform
        self.logits: dict[str, tuple[Tensor, Tensor]] = {}  # without and with the noise
        self.routed: dict[str, tuple[Tensor, Choices]] = {}
        self.runtime = Runtime(routing_stats=self, adjust_logits=self._add_noise)

    def _add_noise(self, key: str, logits: Tensor) -> Tensor:
        noisy = logits
        if self._uniform or self._noise:
            generators = (torch.Generator(logits.device).manual_seed(derive_seed(seed, key)) for seed in self._seeds)
            noise = torch.stack([torch.randn(logits.shape[1:], generator=g, device=logits.device) for g in generators])
            # Multiplying by 0 keeps the router in the autograd graph during the warm-up.
            noisy = 0 * logits + TIE_BREAK * noise if self._uniform else logits + self._noise / noise.shape[-1] * noise
        self.logits.setdefault(key, (logits, noisy))
        return noisy

    def add(self, key: str, scores: Tensor, choices: Choices) -> None:
        self.routed.setdefault(key, (scores, choices))


class RouterLosses(nn.Module):
    """Computes the routers' auxiliary losses, and owns the prototypes that guide the semantic groups."""

    def __init__(self, transformer: TrainableTransformer, settings: dict[str, float], margin: float, seed: int) -> None:
        super().__init__()
        config = transformer.model.config
        self._groups, self._patch = transformer.groups, config.patch_size
        self._settings, self._margin = settings, margin
        features, generator = config.in_channels * self._patch[1] * self._patch[2], torch.Generator().manual_seed(seed)
        guided = settings["align_weight"] or settings["pull_weight"] or settings["push_weight"]
        self.prototypes = nn.ParameterDict()
        for key, group in self._groups.items():
            if guided and group.config.name == SEMANTIC:
                self.prototypes[key] = F.normalize(torch.randn(group.config.experts, features, generator=generator))
        self.ring = nn.Buffer(torch.zeros(RING_SIZE if self.prototypes else 0, features))
        self._past = torch.empty(0)

    def update_ring(self, clean: Tensor, step: int, seed: int) -> None:
        """Adds some of a clip's features to the ring, and draws this step's samples from it."""
        generator, features = torch.Generator().manual_seed(seed), to_patches(clean[None], self._patch)[0]
        start, filled = step * RING_INTAKE % RING_SIZE, min(RING_SIZE, (step + 1) * RING_INTAKE)
        added = torch.randint(len(features), (RING_INTAKE,), generator=generator)
        self.ring[start : start + RING_INTAKE] = features[added]
        self._past = self.ring[torch.randint(filled, (RING_SAMPLES,), generator=generator)]

    def forward(self, routing: TrainingRouting, batch: Batch) -> dict[str, Tensor]:
        """Gives each loss that is in use, unweighted. It is summed over a layer's groups and averaged over layers."""
        settings, parts = self._settings, defaultdict(list)
        for key, (scores, choices) in routing.routed.items():
            (logits, noisy), shares, config = routing.logits[key], score_shares(scores), self._groups[key].config
            if settings["balance_weight"]:
                chosen = choices.experts.flatten(1) - DROPPED  # Column 0 counts the dropped choices.
                loads = scores.new_zeros(len(scores), config.experts + 1)
                loads.scatter_add_(1, chosen, scores.new_ones(chosen.shape))
                parts["balance"].append(losses.balance(shares, loads[:, 1:]))
            if settings["z_weight"]:
                parts["z"].append(losses.z_loss(logits))
            if settings["load_weight"]:
                noise = (settings["router_noise"] or 1) / config.experts
                parts["load"].append(losses.load_variance(logits, noisy, config.top_k, noise))
            if key in self.prototypes:
                features, prototypes = to_patches(batch.clean, self._patch), self.prototypes[key]
                parts["align"].append(losses.align(shares, features, prototypes))
                parts["pull"].append(losses.pull(features, self._past, prototypes))
                parts["push"].append(losses.push(prototypes, self._margin))
        layers = len({key.rpartition("/")[0] for key in routing.routed})
        return {name: torch.stack(values).sum() / layers for name, values in parts.items()}

    @torch.no_grad()
    def update_biases(self, stats: RoutingStats) -> None:
        rate = self._settings["bias_rate"]
        for key, group in self._groups.items():
            if rate and group.config.name != SEMANTIC:
                group.router.bias.copy_(losses.rebalanced(group.router.bias, stats.loads(key), rate))
