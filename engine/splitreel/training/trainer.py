"""Trains one transformer by flow matching."""

import itertools
import math
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from splitreel.errors import GenerationError
from splitreel.layers.routing_stats import RoutingStats
from splitreel.layers.runtime import Runtime
from splitreel.training.batches import NoiseRange, Sample, load_batch
from splitreel.training.dataset import read_cached
from splitreel.training.options import TrainOptions
from splitreel.training.recipes import router_settings
from splitreel.training.router_losses import RouterLosses, TrainingRouting
from splitreel.training.trainable import TrainableTransformer, local_shard, unsharded

WARMUP_SHARE = 0.05  # The learning rate rises over this share of the steps, and then falls along a cosine.
PROTOTYPE_RATE = 0.01  # Prototypes start as random unit vectors, and would hardly move at the model's learning rate.
SAVED_ROUTER_LOSSES = "coach"  # Saved runs have the prototypes and the ring under this name, so it must not change.


class Trainer:
    """Owns one transformer's optimiser, and runs its training and validation steps."""

    def __init__(
        self,
        transformer: TrainableTransformer,
        teacher: TrainableTransformer | None,
        noise: NoiseRange,
        no_caption: Tensor,
        options: TrainOptions,
        micro_batch: int,
        accelerator: Accelerator,
    ) -> None:
        self.transformer, self._teacher, self._noise, self._no_caption = transformer, teacher, noise, no_caption
        self._options, self._micro_batch, self._accelerator = options, micro_batch, accelerator
        moe = transformer.model.config.moe
        self.settings = router_settings(moe.recipe if moe else None, options)
        self.router_losses = RouterLosses(transformer, self.settings, options.push_margin, options.seed)
        self.router_losses.to(accelerator.device)
        # Only matrices decay. The fused optimiser cannot have sharded and unsharded tensors in one group.
        kinds: dict[tuple[bool, bool], list[Tensor]] = defaultdict(list)
        for key, parameter in transformer.named_parameters():
            if parameter.requires_grad:
                is_matrix = key.endswith("weight") and parameter.dim() > 1
                kinds[is_matrix, isinstance(parameter, DTensor)].append(parameter)
        self._parameter_groups = list(kinds.values())
        groups: list[dict[str, Any]] = [
            {"params": parameters, "weight_decay": options.weight_decay if is_matrix else 0}
            for (is_matrix, _), parameters in kinds.items()
        ]
        groups.append({"params": list(self.router_losses.parameters()), "lr": PROTOTYPE_RATE})
        self.optimizer = torch.optim.AdamW(groups, options.learning_rate, (0.9, 0.99), weight_decay=0, fused=True)
        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]

    def _my_share(self, samples: list[Sample]) -> list[Sample]:
        return samples[self._accelerator.process_index :: self._accelerator.num_processes]

    def step(self, step: int, samples: list[Sample]) -> tuple[dict[str, float], RoutingStats]:
        """Takes one optimiser step. Gives its metrics and routing statistics, over all processes."""
        accelerator, settings, mine = self._accelerator, self.settings, self._my_share(samples)
        if self.router_losses.prototypes:
            example, seed = samples[0]
            self.router_losses.update_ring(read_cached(example.latents).to(accelerator.device), step, seed)
        stats = RoutingStats()
        totals: dict[str, Any] = defaultdict(float)
        for start in range(0, len(mine), self._micro_batch):
            part = mine[start : start + self._micro_batch]
            batch = load_batch(part, self._noise, self._options.caption_dropout, self._no_caption, accelerator.device)
            inputs = batch.noisy, batch.sigmas, batch.texts
            routing = TrainingRouting(batch.seeds, settings["router_noise"], uniform=step < settings["router_warmup"])
            with accelerator.autocast():
                with torch.no_grad():
                    target = batch.noise - batch.clean if self._teacher is None else self._teacher(*inputs, Runtime())
                flow = F.mse_loss(self.transformer(*inputs, routing.runtime), target)
            for key, (scores, choices) in routing.routed.items():
                stats.add(key, scores.detach(), choices)
            auxiliary, share = self.router_losses(routing, batch), len(part) / len(mine)
            loss = flow + sum(settings[f"{name}_weight"] * value for name, value in auxiliary.items())
            (loss * share).backward()
            for name, value in (auxiliary | {"flow": flow}).items():
                totals[f"loss/{name}"] += value.detach() * share

        norm = self._reduce_and_clip_gradients()
        if not math.isfinite(norm):
            problem = f"the gradient holds NaN or infinity at step {step + 1}"
            raise GenerationError(f"{problem}: lower --learning-rate", "nan")
        warmup = math.ceil(WARMUP_SHARE * self._options.steps)
        factor = min(1, (step + 1) / warmup) * (1 + math.cos(math.pi * step / self._options.steps)) / 2
        for group, rate in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = factor * rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        stats = RoutingStats(accelerator.reduce(stats.totals, "sum"))
        self.router_losses.update_biases(stats)
        metrics = {name: value.item() for name, value in accelerator.reduce(dict(totals), "mean").items()}
        return metrics | {"gradient_norm": norm, "learning_rate": factor * self._options.learning_rate}, stats

    def _reduce_and_clip_gradients(self) -> float:
        """Averages the gradients that FSDP has not, and clips the transformer's. Gives their norm before clipping."""
        for parameter in itertools.chain(*self._parameter_groups, self.router_losses.parameters()):
            if parameter.grad is None:  # Every choice of its group of experts was dropped.
                parameter.grad = torch.zeros_like(parameter)
            if self._accelerator.num_processes > 1 and not isinstance(parameter, DTensor):
                parameter.grad = self._accelerator.reduce(parameter.grad, "mean")
        gradients = [[each.grad for each in group if each.grad is not None] for group in self._parameter_groups]
        norm = math.hypot(*(unsharded(torch.nn.utils.get_total_norm(group)).item() for group in gradients))
        if 0 < self.settings["clip_norm"] < norm:
            for gradient in itertools.chain(*gradients):
                local_shard(gradient).mul_(self.settings["clip_norm"] / norm)
        return norm

    @torch.no_grad()
    def validate(self, samples: list[Sample]) -> float:
        """Gives the flow-matching loss against the clips, even with a teacher, and routes as inference does."""
        total = torch.zeros((), device=self._accelerator.device)
        for sample in self._my_share(samples):  # They go one at a time, since their lengths may differ.
            batch = load_batch([sample], self._noise, 0, self._no_caption, total.device)
            with self._accelerator.autocast():
                velocity = self.transformer(batch.noisy, batch.sigmas, batch.texts, Runtime())
            total += F.mse_loss(velocity, batch.noise - batch.clean)
        if isinstance(self.transformer, FSDPModule):
            # FSDP keeps the outermost weights whole until a backward pass, and `state` needs their shards.
            self.transformer.reshard()
        return self._accelerator.reduce(total, "sum").item() / len(samples)

    def state(self) -> dict[str, Tensor]:
        """Gives this process's shard of every tensor that a step changes. Copying into them restores a save."""
        tensors = {f"{SAVED_ROUTER_LOSSES}.{key}": tensor for key, tensor in self.router_losses.state_dict().items()}
        tensors |= {f"bias.{key}": group.router.bias for key, group in self.transformer.groups.items()}
        for key, parameter in (*self.transformer.named_parameters(), *self.router_losses.named_parameters()):
            if parameter.requires_grad:
                if not (moments := self.optimizer.state[parameter]):  # AdamW makes these only at its first step.
                    moments["step"] = torch.zeros((), device=parameter.device)
                    moments |= {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                tensors |= {f"{key}.{name}": tensor for name, tensor in moments.items()}
                if key.startswith("model."):
                    tensors[key] = parameter
        return {key: local_shard(tensor).detach() for key, tensor in tensors.items()}
